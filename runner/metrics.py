"""What every layer knows about metrics."""

import math
import re
from typing import Any, TypeGuard

Metrics = dict[str, Any]

_LOWER_IS_BETTER = {"loss", "error", "err", "mse", "mae", "rmse", "nll", "seconds", "memory", "wait", "skipped"}


def natural_mode(metric: str) -> str:
    """Returns `min` if the metric's name says that lower is better, and otherwise `max`."""
    words = set(re.split(r"[^a-z0-9]+", "/".join(metric.lower().split("/")[:2])))
    return "min" if words & _LOWER_IS_BETTER else "max"


def is_finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def of_split(metrics: Metrics, split: str) -> Metrics:
    """Returns the split's metrics, without its prefix."""
    return {name.removeprefix(f"{split}/"): value for name, value in metrics.items() if name.startswith(f"{split}/")}
