"""The Logger interface, and the guard that keeps a logger's failure from costing the run."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from runner.storage.mistakes import Mistake

log = logging.getLogger(__name__)


class Logger(Protocol):
    """Receives a run's metrics, on rank 0.

    Its constructor is given `run_dir` (a Path), `run_name` and `config` (a plain dict) if its signature
    names them. It may also define `log_images(step, files)`, which receives the paths of drawn pictures.
    """

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """One row. None stands for a value that is not finite. After a kill, steps may come again."""

    def close(self, status: str) -> None:
        """Called once, with finished, paused, interrupted, diverged or failed."""


class Loggers:
    def __init__(self, loggers: Mapping[str, Logger]) -> None:
        self._loggers = dict(loggers)
        self._broken: set[str] = set()

    def log(self, row: Mapping[str, Any]) -> None:
        metrics = {name: value for name, value in row.items() if name != "step"}
        for name, logger in self._loggers.items():
            if name not in self._broken:
                self._guarded(name, partial(logger.log, row["step"], dict(metrics)))

    def log_images(self, step: int, files: Sequence[Path]) -> None:
        for name, logger in self._loggers.items():
            if name not in self._broken and hasattr(logger, "log_images"):
                self._guarded(name, partial(logger.log_images, step, files))

    def log_mistakes(self, make: Callable[[], Iterable[Mistake]]) -> None:
        """Drawing takes time, so only a logger that shows them calls `make`."""
        for name, logger in self._loggers.items():
            if name not in self._broken and hasattr(logger, "show_mistakes"):
                self._guarded(name, partial(logger.show_mistakes, make))

    def close(self, status: str) -> None:
        for name, logger in self._loggers.items():
            self._guarded(name, partial(logger.close, str(status)))

    def _guarded(self, name: str, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:
            self._broken.add(name)
            log.warning(f"The {name} logger failed and is now off; metrics.jsonl has every row. ({error!r})")
