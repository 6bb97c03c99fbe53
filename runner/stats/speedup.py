"""Estimates how many times fewer steps an arm needs than the baseline, from finished runs at several budgets."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from runner.stats.statistics import Sample, difference, weighted_sum

Curve = Mapping[int, Sample]  # an arm's runs by their number of steps, signed so that higher is better

_NEAREST = 4  # A score between budgets lies on the polynomial through this many of them.
_RISE_LEVEL = 0.1  # of the two-sided interval that must show a longer run to be better
_POINTS_A_DOUBLING = 16  # how finely the ratios are tried


@dataclass(frozen=True)
class Match:
    """A score, signed as the curves are, and the steps in which each arm reaches it."""

    score: float
    steps: float
    baseline_steps: float


@dataclass(frozen=True)
class Speedup:
    """The baseline's steps divided by the arm's. The defaults say that the runs show nothing."""

    ratio: float | None = None  # This is None if the curves do not meet within the budgets.
    interval: tuple[float, float] = (0.0, math.inf)  # An end is 0 or infinite where it reaches past the budgets.
    match: Match | None = None

    @property
    def is_faster(self) -> bool:
        return self.interval[0] > 1

    @property
    def is_slower(self) -> bool:
        return self.interval[1] < 1


def speedup(arm: Curve, baseline: Curve, alpha: float) -> Speedup | None:
    """Returns the arm's speed-up, or None unless both curves have two budgets at which no run diverged.

    A ratio is tried by comparing the baseline at some number of steps with the arm at that number divided by the ratio.
    Both are as late as they can be without passing their curve's top. The interval holds every ratio at which the two
    scores cannot be told apart.
    """
    if not (ours := _Interpolation.of(arm)) or not (theirs := _Interpolation.of(baseline)):
        return None

    def places(ratio: float) -> tuple[float, float]:
        return min(ours.top, theirs.top - ratio), min(theirs.top, ours.top + ratio)

    def lead(ratio: float) -> tuple[float, float]:
        (first, first_error), (second, second_error) = map(_Interpolation.at, (ours, theirs), places(ratio))
        gap = difference(first, second)
        return gap.value, gap.half_width(alpha) + first_error + second_error

    # From here on, a ratio is its logarithm to base 2.
    ends = theirs.places[0] - ours.top, theirs.top - ours.places[0]
    if ends[0] == ends[1]:
        return Speedup()
    whole = np.arange(math.ceil(ends[0] * _POINTS_A_DOUBLING), ends[1] * _POINTS_A_DOUBLING)
    ratios = np.union1d(ends, whole / _POINTS_A_DOUBLING)
    leads, widths = np.array([lead(ratio) for ratio in ratios]).T

    # A curve that never rises may have reached its score long before its smallest budget.
    low = _end_of_lead(ratios, leads - widths) if theirs.rises else -math.inf
    high = -_end_of_lead(-ratios[::-1], (-leads - widths)[::-1]) if ours.rises else math.inf
    found = Speedup(interval=(2**low, 2**high))
    if not (ours.rises and theirs.rises and (roots := _roots(ratios, leads))):
        return found
    ratio = min(roots, key=abs)  # Where the curves meet more than once, the most modest claim counts.
    place, baseline_place = places(ratio)
    return replace(found, ratio=2**ratio, match=Match(ours.at(place)[0].mean, 2**place, 2**baseline_place))


def geometric_mean(speedups: Sequence[Speedup]) -> Speedup:
    """Returns the geometric mean of an arm's speed-ups on several workloads.

    Workloads share seeds, and may share images, so their errors need not cancel. The ends of the interval are therefore
    the means of their ends, which holds however the errors are correlated.
    """
    lows, highs = zip(*(one.interval for one in speedups), strict=True)
    ratios = [one.ratio for one in speedups if one.ratio is not None]
    return Speedup(
        statistics.geometric_mean(ratios) if len(ratios) == len(speedups) else None,
        (statistics.geometric_mean(lows) if all(lows) else 0.0, statistics.geometric_mean(highs)),
    )


@dataclass(frozen=True)
class _Interpolation:
    """A curve between its budgets. A place is the logarithm to base 2 of a number of steps."""

    places: list[float]
    samples: list[Sample]
    top: float  # the first budget that no larger one beats, beyond which the curve is flat or falls

    @classmethod
    def of(cls, curve: Curve) -> "_Interpolation | None":
        """Leaves out each budget with a diverged run, whose score is only a stand-in, and the seeds that some lack."""
        budgets = sorted(steps for steps, sample in curve.items() if sample.scores and not sample.diverged)
        if len(budgets) < 2 or not (seeds := set.intersection(*(set(curve[steps].scores) for steps in budgets))):
            return None
        places, samples = list(map(math.log2, budgets)), [curve[steps].only(seeds) for steps in budgets]

        def is_beaten(index: int) -> bool:
            gaps = (difference(later, samples[index]) for later in samples[index + 1 :])
            return any(gap.value > (gap.half_width(_RISE_LEVEL) if len(seeds) > 1 else 0) for gap in gaps)

        return cls(places, samples, next(place for index, place in enumerate(places) if not is_beaten(index)))

    @property
    def rises(self) -> bool:
        return self.top > self.places[0]

    def at(self, place: float) -> tuple[Sample, float]:
        """Returns the runs' scores at this place, and the error of interpolating them.

        That error is taken to be what the furthest of the polynomial's budgets adds to it.
        """
        nearest = sorted(range(len(self.places)), key=lambda index: abs(self.places[index] - place))[:_NEAREST]
        nodes, samples = [self.places[index] for index in nearest], [self.samples[index] for index in nearest]
        whole = weighted_sum(samples, _lagrange_weights(nodes, place))
        rough = np.dot([sample.mean for sample in samples[:-1]], _lagrange_weights(nodes[:-1], place))
        return whole, abs(whole.mean - float(rough))


def _lagrange_weights(nodes: Sequence[float], place: float) -> list[float]:
    """Returns the weight of each node's value in the value at `place` of the polynomial through them."""
    return [math.prod((place - other) / (node - other) for other in nodes if other != node) for node in nodes]


def _roots(ratios: np.ndarray, values: np.ndarray) -> list[float]:
    """Returns the ratios at which the values are zero, or pass it on a straight line."""
    (before,) = np.nonzero(np.sign(values[:-1]) * np.sign(values[1:]) < 0)
    shares = values[before] / (values[before] - values[before + 1])
    return sorted([*ratios[values == 0].tolist(), *(ratios[before] + shares * np.diff(ratios)[before]).tolist()])


def _end_of_lead(ratios: np.ndarray, certain: np.ndarray) -> float:
    """Returns the ratio up to which the certain part of a lead stays above zero, starting from the first."""
    if certain[0] <= 0:
        return -math.inf
    return min(_roots(ratios, certain), default=float(ratios[-1]))
