"""Measures how unsure a model is of an image: the number of its answers that it expects to be wrong."""

import numpy as np

_LEAST = 1e-6


def expected_mistakes(scores: np.ndarray, thresholds: np.ndarray | float) -> np.ndarray:
    """Returns the sum along the last axis, for answers that are each a yes from their threshold on.

    A score at the threshold could as well be right as wrong, and counts a half. That falls evenly to nothing at the
    scores 0 and 1. With a threshold of 0.5 it is the model's own probability of being wrong.
    """
    thresholds = np.clip(thresholds, _LEAST, 1 - _LEAST)
    return np.minimum(scores / thresholds, (1 - scores) / (1 - thresholds)).clip(min=0).sum(axis=-1) / 2
