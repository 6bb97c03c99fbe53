"""A split's scores with each of some fixed groups of images left out, from which a verdict takes the images' luck."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.metrics import Metrics
from runner.seeds import numpy_stream
from runner.tasks.task import Task

_GROUPS = 50


def leaving_out_groups(images: int) -> np.ndarray:
    """(groups, images): the images that each subset keeps. Saved runs are paired by it, so it can never change."""
    groups = min(_GROUPS, images)
    return numpy_stream("jackknife").permutation(images) % groups != np.arange(groups)[:, None]


def jackknife(
    task: Task, predictions: Sequence[Any], dataset: Any, scores: Metrics, groups: np.ndarray | None = None
) -> dict[str, list[float]]:
    """For the metrics whose `scores` the task also gives on all images: a subclass may have redefined one."""
    # The images of one patient, say, are lucky together, so they are left out together.
    units = np.arange(len(dataset)) if groups is None else np.unique(groups, return_inverse=True)[1]
    if units.max() < 2:
        return {}
    subsets = np.vstack([np.ones(len(dataset), dtype=bool), leaving_out_groups(units.max() + 1)[:, units]])
    return {
        name: [float(value) for value in values[1:]]
        for name, values in task.subset_scores(predictions, dataset, subsets).items()
        if np.isfinite(values).all() and math.isclose(values[0], scores.get(name) or 0, rel_tol=1e-6, abs_tol=1e-9)
    }
