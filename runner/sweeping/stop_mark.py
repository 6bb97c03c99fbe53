"""A file that tells the jobs in other processes that the sweep was interrupted."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from runner.errors import Interrupted
from runner.machine import collect_garbage_seldom, exit_with_parent
from runner.signals import STOP_SIGNALS, handling

STOP_MARK = ".stop"


@contextmanager
def stopping_gently(directory: Path, workers: bool) -> Iterator[list[int]]:
    """Asks the workers to save and stop on a signal, where joblib would kill them. Yields the signals received."""
    received: list[int] = []

    def ask(number: int) -> None:
        if number == signal.SIGINT and number in received:
            os._exit(128 + number)  # The workers end with their parent.
        received.append(number)
        (directory / STOP_MARK).write_text(str(number))

    try:
        with handling(ask, STOP_SIGNALS if workers else ()):
            yield received
    except Exception:
        if received:  # A worker that was still starting died of the terminal's Ctrl-C.
            raise Interrupted(received[0]) from None
        raise


def stop_signal(directory: Path) -> int:
    """Returns the signal that interrupted the sweep, or 0 if none has."""
    try:
        return int((directory / STOP_MARK).read_text())
    except (OSError, ValueError):
        return 0


@cache
def become_worker() -> None:
    """Prepares a launcher's worker process, the first time that it is called there."""
    exit_with_parent()
    collect_garbage_seldom()
    for number in (signal.SIGINT, signal.SIGTERM):  # Outside training, the stop mark speaks for these.
        signal.signal(number, lambda *_: None)


@contextmanager
def obeying_stop_mark(directory: Path) -> Iterator[None]:
    """Sends this process SIGTERM when the stop mark appears, so that its job saves and stops."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.25):
            if stop_signal(directory):
                signal.raise_signal(signal.SIGTERM)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
