"""Scores one class by how its images are ranked."""

import numpy as np


def average_precision(true: np.ndarray, values: np.ndarray, subsets: np.ndarray) -> np.ndarray:
    """Returns the class's AP on each subset, which is NaN for one that lacks the class."""
    order, ends = _ranking(values)
    kept = subsets[:, order]
    hits, given = (kept & true[order]).cumsum(axis=1)[:, ends], kept.cumsum(axis=1)[:, ends]
    with np.errstate(invalid="ignore"):
        return (np.diff(hits, prepend=0) * hits / np.maximum(given, 1)).sum(axis=1) / hits[:, -1]


def best_threshold(true: np.ndarray, values: np.ndarray) -> float:
    """Returns the threshold with the best F1, halfway between the last image that passes it and the next."""
    if not true.any():
        return 0.5
    order, ends = _ranking(values)
    best = ends[np.argmax(2 * true[order].cumsum()[ends] / (ends + 1 + true.sum()))]
    last, following = np.append(values[order], 0)[best : best + 2]
    middle = (last + following) / 2
    return float(max(middle if middle > following else last, np.finfo(np.float32).tiny))


def _ranking(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the order from the highest value down, and the places in it where a run of equal values ends."""
    order = np.argsort(-values, kind="stable")
    return order, np.append(np.flatnonzero(np.diff(values[order])), len(values) - 1)
