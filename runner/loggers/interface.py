"""The Logger interface, and the guard that keeps a logger's failure from costing the run."""

import copy
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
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
        """Receives one row. None stands for a value that is not finite. After a kill, steps may come again."""

    def close(self, status: str) -> None:
        """Is called once, with finished, paused, interrupted, diverged or failed."""


class Loggers:
    """Passes each call on to every logger. A logger that has raised is only closed."""

    def __init__(self, loggers: Mapping[str, Logger]) -> None:
        self._loggers = dict(loggers)
        self._broken: set[str] = set()

    def log(self, row: Mapping[str, Any]) -> None:
        self._call("log", row["step"], {name: value for name, value in row.items() if name != "step"})

    def log_inherited(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Passes on the rows of steps that were taken in another run, unless a logger has read the history itself."""
        lacking = Loggers({name: one for name, one in self._loggers.items() if not getattr(one, "has_history", False)})
        for row in rows:
            lacking.log(row)
        self._broken |= lacking._broken

    def log_images(self, step: int, files: Sequence[Path]) -> None:
        self._call("log_images", step, files, optional=True)

    def log_mistakes(self, make: Callable[[], Iterable[Mistake]]) -> None:
        """Drawing takes time, so only a logger that shows them calls `make`."""
        self._call("show_mistakes", make, optional=True)

    def close(self, status: str) -> None:
        self._broken.clear()
        self._call("close", str(status))

    def _call(self, method: str, *arguments: object, optional: bool = False) -> None:
        for name, logger in self._loggers.items():
            if name in self._broken or (optional and not hasattr(logger, method)):
                continue
            try:
                getattr(logger, method)(*map(copy.copy, arguments))  # A logger may change the row that it gets.
            except Exception as error:
                self._broken.add(name)
                log.warning(f"The {name} logger failed and is now off; metrics.jsonl has every row. ({error!r})")
