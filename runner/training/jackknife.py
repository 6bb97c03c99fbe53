"""Scores a split with each of some fixed groups of images left out, so that a verdict can count the images' luck."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.metrics import Metrics
from runner.seeds import numpy_stream
from runner.tasks.task import Task

_GROUPS = 50


def group_numbers(images: int, groups: np.ndarray | None = None) -> np.ndarray:
    """Returns the group with which each image is left out. Saved runs are paired by it, so it can never change."""
    # The images of one patient, say, are lucky together, so they are left out together.
    units = np.arange(images) if groups is None else np.unique(groups, return_inverse=True)[1]
    return (numpy_stream("jackknife").permutation(units.max() + 1) % _GROUPS)[units]


def jackknife(
    task: Task, predictions: Sequence[Any], dataset: Any, scores: Metrics, groups: np.ndarray | None = None
) -> dict[str, list[float]]:
    """Leaves out a metric whose value on all images is not the one in `scores`, as when a subclass redefines it."""
    numbers = group_numbers(len(dataset), groups)
    if numbers.max() < 2:
        return {}
    subsets = numbers != np.arange(-1, numbers.max() + 1)[:, None]  # The first subset keeps every image.
    return {
        name: [float(value) for value in values[1:]]
        for name, values in task.subset_scores(predictions, dataset, subsets).items()
        if np.isfinite(values).all() and math.isclose(values[0], scores.get(name) or 0, rel_tol=1e-6, abs_tol=1e-9)
    }
