"""Estimates how many times fewer steps an arm needs than the baseline, from finished runs at several budgets."""

import math
import statistics
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from runner.stats.statistics import Sample, difference, weighted_sum

Curve = Mapping[int, Sample]  # an arm's runs by their number of steps, signed so that higher is better

_POINTS_A_DOUBLING = 8  # how finely the ratios are tried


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
    if not (ours.rises or theirs.rises):
        return Speedup()

    # From here on, a ratio is its logarithm to base 2.
    ends = theirs.places[0] - ours.top, theirs.top - ours.places[0]
    grid = np.arange(math.ceil(ends[0] * _POINTS_A_DOUBLING), ends[1] * _POINTS_A_DOUBLING) / _POINTS_A_DOUBLING
    ratios = np.union1d(ends, grid)
    places, baseline_places = np.minimum(ours.top, theirs.top - ratios), np.minimum(theirs.top, ours.top + ratios)
    pairs = list(zip(ours.at(places), theirs.at(baseline_places), strict=True))
    leads = np.array([one.score - other.score for one, other in pairs])
    widths = np.array([difference(a.line, b.line).half_width(alpha) + a.doubt + b.doubt for a, b in pairs])

    # A curve that never rises may have reached its score long before its smallest budget.
    low = _end_of_lead(ratios, leads - widths) if theirs.rises else -math.inf
    high = -_end_of_lead(-ratios[::-1], (-leads - widths)[::-1]) if ours.rises else math.inf
    # An arm that is not shown to pass the other's top may never do so, however soon it flattens. That end of the
    # interval therefore counts all of its steps.
    both_tops = theirs.top - ours.top
    if low < both_tops:
        low -= ours.places[-1] - ours.top
    if high > both_tops:
        high += theirs.places[-1] - theirs.top
    if not (ours.rises and theirs.rises and (roots := _roots(ratios, leads))):
        return Speedup(interval=(2**low, 2**high))
    ratio = min(roots, key=abs)  # Where the curves meet more than once, the most modest claim counts.
    baseline_steps = 2 ** min(theirs.top, ours.top + ratio)
    score = float(np.interp(ratio, ratios, [other.score for _, other in pairs]))
    return Speedup(2**ratio, (2**low, 2**high), Match(score, baseline_steps / 2**ratio, baseline_steps))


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
class _Reading:
    score: float
    doubt: float  # the most by which interpolation is taken to err
    line: Sample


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
        beaten = [any(_gains(later, sample) for later in samples[index + 1 :]) for index, sample in enumerate(samples)]
        return cls(places, samples, places[beaten.index(False)])

    @property
    def rises(self) -> bool:
        return self.top > self.places[0]

    def at(self, places: np.ndarray) -> list[_Reading]:
        """Returns the curve at each of the places.

        Its noise is that of the straight line between two budgets, and its score lies on a monotone cubic. The bend
        from the one to the other is a guess, so all of it counts as doubt.
        """
        from scipy.interpolate import PchipInterpolator  # Few comparisons need it, and it is slow to import.

        means = [sample.mean for sample in self.samples]
        bends, readings = self._bends(), {}
        distinct = np.unique(places)
        for place, score in zip(distinct, PchipInterpolator(self.places, means)(distinct), strict=True):
            left = bisect(self.places, place, lo=1, hi=len(means) - 1) - 1
            share = (place - self.places[left]) / (self.places[left + 1] - self.places[left])
            line = weighted_sum(self.samples[left : left + 2], [1 - share, share])
            doubt = max(abs(score - line.mean), share * (1 - share) * bends[left])
            readings[place] = _Reading(float(score), doubt, line)
        return [readings[place] for place in places]

    def _bends(self) -> np.ndarray:
        """Returns, for each gap, four times the most by which a parabola through the next budget leaves the line.

        Unlike the cubic, a parabola can peak between two budgets.
        """
        gaps, rises = np.diff(self.places), np.diff([sample.mean for sample in self.samples])
        if len(gaps) == 1:  # Two budgets show no bend, so halfway between them the score may be that of either.
            return 2 * np.abs(rises)
        curvatures = np.abs(np.diff(rises / gaps)) / (gaps[:-1] + gaps[1:])
        return np.append(curvatures, curvatures[-1]) * gaps**2


def _gains(later: Sample, earlier: Sample) -> bool:
    """Returns whether the longer runs are better by over two standard errors, or at all if their noise is unknown.

    A t-test would be too strict: with two or three seeds it finds most curves flat.
    """
    gap = difference(later, earlier)
    error = math.sqrt(gap.seed_variance + gap.image_variance)
    return gap.value > (2 * error if math.isfinite(error) else 0)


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
