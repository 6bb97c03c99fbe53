"""Intervals and paired tests over seeds."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special  # scipy.stats has the same distribution, and takes a second longer to import

ALPHA = 0.05
MOST_SEEDS = 1000


def interval(values: Sequence[float], resolution: float = 0.0) -> tuple[float, float] | None:
    """The 95% t interval of the mean. Scores that are equal only by rounding to `resolution` still get a width."""
    if len(values) < 2:
        return None
    spread = _spread(values, resolution / math.sqrt(2))  # a score is rounded once, and a difference twice
    mean, error = float(np.mean(values)), spread / math.sqrt(len(values))
    half = float(special.stdtrit(len(values) - 1, 1 - ALPHA / 2)) * error
    return mean - half, mean + half


def paired_p(differences: Sequence[float], resolution: float = 0.0) -> float | None:
    """The two-sided p of a paired t-test, or None with fewer than two pairs.

    A score that moves in steps of `resolution`, as accuracy does, often gives equal differences by chance.
    They must not pass for a spread of zero, so the spread is at least that of the rounding.
    """
    count = len(differences)
    if count < 2:
        return None
    mean, spread = abs(float(np.mean(differences))), _spread(differences, resolution)
    if spread <= 1e-12 * mean or not mean:
        return 0.0 if mean and count > 2 else 1.0
    return float(2 * special.stdtr(count - 1, -mean / spread * math.sqrt(count)))


def unpaired_p(first: Sequence[float], second: Sequence[float], resolution: float = 0.0) -> float | None:
    """Welch's two-sided test, for arms that share too few seeds."""
    if min(len(first), len(second)) < 2:
        return None
    variances = [_spread(values, resolution) ** 2 / len(values) for values in (first, second)]
    if not sum(variances):
        return 1.0
    freedom = sum(variances) ** 2 / (variances[0] ** 2 / (len(first) - 1) + variances[1] ** 2 / (len(second) - 1))
    return float(2 * special.stdtr(freedom, -abs(np.mean(first) - np.mean(second)) / math.sqrt(sum(variances))))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding stays at the level that they are held against."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.minimum(1, np.array(p_values)[order] * np.arange(len(order), 0, -1)))
    return adjusted.tolist()


def seeds_needed(differences: Sequence[float], tests: int, resolution: float = 0.0) -> int | None:
    """Seeds for an 80% chance of finding the observed difference, if it is real. None if over MOST_SEEDS."""
    mean, spread = abs(float(np.mean(differences))), _spread(differences, resolution)
    counts = np.arange(len(differences) + 1, MOST_SEEDS + 1)
    needed = special.stdtrit(counts - 1, 1 - ALPHA / tests / 2) + special.stdtrit(counts - 1, 0.8)
    enough = counts[mean * np.sqrt(counts) >= needed * spread]
    return int(enough[0]) if len(enough) and mean else None


def _spread(values: Sequence[float], resolution: float) -> float:
    return max(float(np.std(values, ddof=1)), resolution / math.sqrt(6))
