"""The loader processes of a run. They start once, and serve training and every evaluation in turn."""

import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import connection, resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from runner.data.parcels import pack, unpack
from runner.errors import MAIN_GUARD, RunError
from runner.machine import exit_with_parent
from runner.signals import STOP_SIGNALS, deferred

_END = object()
_COULD_NOT_START = f"A loader process could not start; its own error is above. {MAIN_GUARD}"


def start_method() -> str:
    """The program's own choice, unless that is a launcher's private kind, as joblib's is.

    On Linux the default is fork, also where Python's is not: it shares the data, and starts at once.
    """
    chosen = multiprocessing.get_start_method(allow_none=True)
    if chosen in ("fork", "spawn", "forkserver"):
        return chosen
    return "fork" if sys.platform == "linux" else "spawn"


@dataclass
class _Stream:
    requests: Iterator[tuple[int, Any]]
    ready: deque[Any] = field(default_factory=deque)  # made before another stream took the workers


class _Feed:
    """The DataLoader's sampler. A pass over it ends early when another stream takes over."""

    def __init__(self) -> None:
        self.stream: _Stream | None = None

    def __iter__(self) -> Iterator[Any]:
        while self.stream and (request := next(self.stream.requests, None)):
            yield request


@dataclass
class _Makers(Dataset[Any]):
    makers: list[Callable[[Any], Any]]

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        return pack(self.makers[request[0]](request[1]))


class Workers:
    def __init__(self, count: int, pin_memory: bool = False) -> None:
        self.count, self._pin_memory = count, pin_memory
        self._makers, self._feed = _Makers([]), _Feed()
        self._loader: DataLoader[Any] | None = None
        self._batches: Any = None
        self._has_served = False

    def add(self, maker: Callable[[Any], Any]) -> int:
        """Before the first batch is asked for: the workers get their copies when they start."""
        self._makers.makers.append(maker)
        return len(self._makers.makers) - 1

    def made(self, maker: int, requests: Iterable[Any]) -> Generator[Any, None, None]:
        """What that maker gives for each request, in order."""
        stream = _Stream((maker, request) for request in requests)
        while True:
            with self._naming_a_death():
                if not stream.ready and self._feed.stream is not stream:
                    self._turn_to(stream)
                batch = stream.ready.popleft() if stream.ready else next(self._batches, _END)
            self._has_served = True
            if batch is _END:
                return
            yield unpack(batch)

    def close(self) -> None:
        batches, self._batches, self._loader, self._feed.stream = self._batches, None, None, None
        if batches is not None:
            batches._shutdown_workers()
            for worker in batches._workers:
                worker.kill()  # they ignore the SIGTERM with which torch ends a slow one
                worker.join()

    def _turn_to(self, stream: _Stream) -> None:
        earlier, self._feed.stream = self._feed.stream, None
        if earlier:
            earlier.ready.extend(self._batches)  # what it had asked for ahead
        self._feed.stream = stream
        if self._loader is not None:
            self._batches = iter(self._loader)
            return
        self._loader = DataLoader(
            self._makers,
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,
            num_workers=self.count,
            worker_init_fn=_start_worker,
            pin_memory=self._pin_memory,
            prefetch_factor=4 if self.count < 8 else 2,
            persistent_workers=True,
            multiprocessing_context=start_method(),
            generator=torch.Generator(),  # or starting it would draw from the global generator
        )
        if start_method() != "fork" and sys.platform != "win32":
            resource_tracker.ensure_running()  # starting it later would unblock the signals
        with deferred():  # a worker inherits that, and so survives a signal that comes before it can ignore one
            self._batches = iter(self._loader)

    @contextmanager
    def _naming_a_death(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "DataLoader worker (pid" in str(error) and not self._has_served and start_method() != "fork":
                raise RunError(_COULD_NOT_START) from error
            raise
        except (ConnectionError, EOFError, FileNotFoundError) as error:
            if self._batches is None:  # it ended before it had read its copy of the data
                raise RunError(_COULD_NOT_START) from error
            # A batch is fetched through its worker's socket, which breaks a moment before torch sees the death.
            pids = {worker.sentinel: worker.pid for worker in self._batches._workers}
            if dead := connection.wait(list(pids), timeout=2):
                raise RuntimeError(f"DataLoader worker (pid {pids[dead[0]]}) exited unexpectedly") from error
            raise


def _start_worker(worker: int) -> None:
    # A terminal or Slurm signals the whole group. The main process needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent()


def _unchanged(batch: Any) -> Any:
    return batch
