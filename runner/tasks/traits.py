"""What reports must know about a task's metrics. It imports no torch.

A package here describes its own metrics with a `traits_of` function in its `traits.py`, if it has one.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType


@dataclass(frozen=True)
class MetricTraits:
    moves_by_one_image: bool = False  # It is the fraction of the images that are right.
    averages_classes: bool = False  # It is a mean over classes, which cannot be pooled from folds.
    is_detail: bool = False  # It is left out of the terminal's line for an evaluation.
    validation_caution: str = ""  # This says why its value on validation is too good.


def traits_of(metric: str, metrics: Collection[str] = ()) -> MetricTraits:
    """Returns the traits of one of a run's `metrics`. The names have no prefix such as `val/`."""
    found = (module.traits_of(metric, metrics) for module in _modules())
    return next(filter(None, found), MetricTraits())


@cache
def _modules() -> list[ModuleType]:
    files = sorted(Path(__file__).parent.glob("*/traits.py"))
    return [import_module(f"{__package__}.{file.parent.name}.traits") for file in files]
