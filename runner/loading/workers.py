"""Runs the loader processes of a run. They serve training and every evaluation in turn."""

import copy
import errno
import gc
import multiprocessing
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from runner.errors import MAIN_GUARD, RunError, UserError
from runner.loading.batch_packing import pack, unpack
from runner.machine import exit_with_parent
from runner.signals import CHILD_SIGNALS, STOP_SIGNALS, deferred, handling

_END = object()
_COULD_NOT_START = f"A loader process could not start; its own error is above. {MAIN_GUARD}"
_NO_SHARED_MEMORY = (
    "The loader processes have filled /dev/shm, through which they send their batches. Enlarge it (docker run "
    "--shm-size=8g), or use fewer, such as data.workers=0: the result is the same."
)
_SECONDS_TO_END = 3


def start_method() -> str:
    """Returns the start method that the program has set, unless that is a launcher's private one, as joblib's is.

    On Linux the default is fork, even where Python's default is not, because it shares the data and starts at once.
    """
    chosen = multiprocessing.get_start_method(allow_none=True)
    if chosen in ("fork", "spawn", "forkserver"):
        return chosen
    return "fork" if sys.platform == "linux" else "spawn"


@dataclass
class _Stream:
    """Holds the requests of one caller, such as the training loop or an evaluation."""

    requests: Iterator[tuple[int, Any]]
    ready: deque[Any] = field(default_factory=deque)  # batches made before another stream took the workers


class _Feed:
    """Acts as the DataLoader's sampler. A pass over it ends early when another stream takes over."""

    def __init__(self) -> None:
        self.stream: _Stream | None = None

    def __iter__(self) -> Iterator[Any]:
        while self.stream and (request := next(self.stream.requests, None)):
            yield request


class _Pickled:
    """Pickles a value at once, and arrives in the other process as the value itself.

    A queue pickles in a background thread, which drops what it cannot send and leaves the reader waiting for ever.
    """

    def __init__(self, value: Any) -> None:
        self._bytes = bytes(ForkingPickler.dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


@dataclass
class _Makers(Dataset[Any]):
    """Acts as the DataLoader's dataset. Its index is a batch maker's number and a request for that maker."""

    makers: list[Callable[[Any], Any]]

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        try:
            return _sendable(self.makers[request[0]](request[1]))
        except Exception as error:
            # torch sends the error's class, which cannot be pickled if a function defined it, so try that here.
            _Pickled(type(error))
            raise


def _sendable(batch: Any) -> _Pickled:
    """Returns the batch pickled, or a UserError in its place if it cannot be pickled."""
    try:
        return _Pickled(pack(batch))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        return _Pickled(
            UserError(
                f"A loader process cannot send its batch ({error}). Have the dataset return only what can be pickled, "
                "or set data.workers=0."
            )
        )


class Workers:
    """Holds a pool of loader processes. They start when a batch is first asked for, and start again after `close`."""

    def __init__(self, count: int, pin_memory: bool = False) -> None:
        self.count, self._pin_memory = count, pin_memory
        self._makers: list[Callable[[Any], Any]] = []
        self._makers_sent = 0  # how many makers the running processes have a copy of
        self._feed = _Feed()
        self._loader: DataLoader[Any] | None = None
        self._batches: Any = None
        self._processes: list[BaseProcess] = []
        self._has_served = False
        self._end_all: Callable[[], object] = lambda: None

    def add(self, maker: Callable[[Any], Any]) -> int:
        """Registers a function that makes a batch from a request, and returns its number.

        The workers copy these functions as they start, so adding one later makes them restart.
        """
        self._makers.append(maker)
        return len(self._makers) - 1

    def made(self, maker: int, requests: Iterable[Any]) -> Generator[Any, None, None]:
        """Yields the batch that the maker with this number makes for each request, in order."""
        stream = _Stream((maker, request) for request in requests)
        while True:
            with self._naming_the_cause():
                if not stream.ready and self._feed.stream is not stream:
                    self._turn_to(stream)
                batch = stream.ready.popleft() if stream.ready else next(self._batches, _END)
            self._has_served = True
            if batch is _END:
                return
            yield unpack(batch)

    def close(self) -> None:
        """Ends the processes within seconds, whatever they are doing."""
        batches, self._batches, self._loader, self._feed.stream = self._batches, None, None, None
        deadline = threading.Timer(_SECONDS_TO_END, _kill, [self._processes])  # torch would wait 10 s for each.
        try:
            if batches is not None:
                deadline.start()
                with suppress(RuntimeError):  # torch reports a killed worker from its SIGCHLD handler.
                    batches._shutdown_workers()
        finally:
            deadline.cancel()
            self._end_all()
            self._processes = []

    def _turn_to(self, stream: _Stream) -> None:
        """Points the workers at the stream, and starts or restarts them if necessary."""
        previous, self._feed.stream = self._feed.stream, None
        if previous:
            previous.ready.extend(self._batches)  # It keeps the batches that were prefetched for it.
        if self._makers_sent < len(self._makers):
            self.close()
        self._feed.stream = stream
        if self._loader is None:
            self._start()
        else:
            self._batches = iter(self._loader)

    def _start(self) -> None:
        self._makers_sent = len(self._makers)
        # At exit, multiprocessing sends its children SIGTERM, which workers ignore, and then waits for them.
        # Its own finalizers are the one hook that is sure to run before that.
        self._end_all = Finalize(None, _end, [self._processes], exitpriority=0)
        self._loader = DataLoader(
            _Makers(self._makers),
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,
            num_workers=self.count,
            worker_init_fn=_start_worker,
            pin_memory=self._pin_memory,
            prefetch_factor=batches_ahead(self.count),
            persistent_workers=True,
            multiprocessing_context=_recording_context(self._processes),
            generator=torch.Generator(),  # Without this, starting would draw from the global generator.
        )
        if start_method() != "fork" and sys.platform != "win32":
            resource_tracker.ensure_running()  # Starting it later would unblock the signals.
        with deferred():  # A worker inherits the blocked signals, so it survives one that comes before it ignores them.
            try:
                self._batches = iter(self._loader)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE):
                    raise
                raise RunError(
                    f"This machine cannot start {self.count} loader processes ({error.strerror}). Use fewer, such as "
                    "data.workers=0: the result is the same."
                ) from error

    @contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        """Replaces the errors of a failed worker with errors that name the likely cause."""
        try:
            yield
        except RuntimeError as error:
            if "DataLoader worker (pid" in str(error) and not self._has_served and start_method() != "fork":
                raise RunError(_COULD_NOT_START) from error
            if "/torch_" in str(error) and "No space left" in str(error):  # Shared tensors are /torch_* files.
                raise RunError(_NO_SHARED_MEMORY) from error
            raise
        except (ConnectionError, EOFError, FileNotFoundError) as error:
            if self._batches is None:  # A worker ended before it had read its copy of the data.
                raise RunError(_COULD_NOT_START) from error
            # A batch is fetched through its worker's socket, which breaks a moment before torch sees the death.
            pids: dict[Any, int | None] = {worker.sentinel: worker.pid for worker in self._processes}
            if dead := connection.wait(list(pids), timeout=2):
                raise RuntimeError(f"DataLoader worker (pid {pids[dead[0]]}) exited unexpectedly") from error
            raise


def batches_ahead(workers: int) -> int:
    """Returns how many batches each of that many workers makes before they are needed."""
    return 4 if workers < 8 else 2


def _recording_context(processes: list[BaseProcess]) -> Any:
    """Returns a multiprocessing context that appends each process that it makes to `processes`.

    The list is needed because torch loses track of its workers if one of them cannot start.
    """
    context: Any = copy.copy(multiprocessing.get_context(start_method()))
    make = context.Process

    def noted(**options: Any) -> BaseProcess:
        processes.append(make(**options))
        return processes[-1]

    context.Process = noted
    return context


def _kill(processes: list[BaseProcess]) -> None:
    for process in processes:
        if process.pid is not None:
            process.kill()


def _end(processes: list[BaseProcess]) -> None:
    """Kills the processes and waits for them.

    torch's SIGCHLD handler is off meanwhile, because it would raise at the first death and leave the others alive.
    """
    with handling(lambda _: None, CHILD_SIGNALS):
        _kill(processes)
        for process in processes:
            if process.pid is not None:
                process.join()


def _start_worker(worker: int) -> None:
    # A forked worker inherits the parent's garbage. Freeing a pinned or CUDA tensor in it would abort the worker.
    gc.freeze()
    # A terminal or Slurm signals the whole group. The main process needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent()


def _unchanged(batch: Any) -> Any:
    return batch
