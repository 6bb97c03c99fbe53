"""Names the signals that the runner meets, and handles or defers them."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# Slurm warns with USR1 or USR2, as `--signal` says. HUP is a closed terminal.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP") if hasattr(signal, name)
]
HANG_UP = getattr(signal, "SIGHUP", None)
CHILD_SIGNALS = [signal.SIGCHLD] if hasattr(signal, "SIGCHLD") else []


@contextmanager
def handling(handler: Callable[[int], None], numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """Calls the handler for these signals during the block. Python delivers them to the main thread only."""
    on_main = threading.current_thread() is threading.main_thread()
    # Under nohup a closed terminal stays ignored.
    heard = [n for n in numbers if on_main and not (n == HANG_UP and signal.getsignal(n) == signal.SIG_IGN)]
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in heard}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextmanager
def deferred() -> Iterator[None]:
    """Holds the signals back until the block ends. A process that starts in it holds them back for good."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
