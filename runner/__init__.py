"""An experiment runner for image classification and COCO detection.

The names in `__all__` and in `runner.components` are the public Python interface; every other
module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from runner.version import VERSION

if TYPE_CHECKING:
    from runner.api import Run, Verdict, compare, diff, fork, load, sweep, train
    from runner.errors import RunError, UserError
    from runner.loading.samplers import Sampler
    from runner.loggers.interface import Logger
    from runner.reports.frames import history, runs
    from runner.tasks.task import Task
    from runner.training.watching import Watcher

__version__ = VERSION
__all__ = [
    "Logger",
    "Run",
    "RunError",
    "Sampler",
    "Task",
    "UserError",
    "Verdict",
    "Watcher",
    "compare",
    "diff",
    "fork",
    "history",
    "load",
    "runs",
    "sweep",
    "train",
]

# Imported on first use, so that `--help`, config errors and `compare` never wait for torch.
_HOMES = {
    "Run": "api",
    "Verdict": "api",
    "compare": "api",
    "diff": "api",
    "fork": "api",
    "load": "api",
    "sweep": "api",
    "train": "api",
    "history": "reports.frames",
    "runs": "reports.frames",
    "Sampler": "loading.samplers",
    "RunError": "errors",
    "UserError": "errors",
    "Logger": "loggers.interface",
    "Task": "tasks.task",
    "Watcher": "training.watching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(import_module(f"runner.{_HOMES[name]}"), name)
