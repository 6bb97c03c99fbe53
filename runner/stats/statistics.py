"""Estimates that count two sources of noise: the seeds, and the sample of images that all runs are scored on."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special  # scipy.stats has the same distribution, and takes a second longer to import.


@dataclass(frozen=True)
class Sample:
    """One arm's runs, by seed."""

    scores: Mapping[int, float]
    groups: Mapping[int, np.ndarray] = field(default_factory=dict)  # what each group of images adds to the score
    images: str = ""  # This is equal for two samples exactly when their groups hold the same images.
    resolution: float = 0.0  # the step in which the scores move
    diverged: frozenset[int] = frozenset()
    is_fixed: bool = False  # It stands for one trained model and not for a way of training, so the seed is no noise.

    @property
    def mean(self) -> float:
        return math.fsum(self.scores.values()) / len(self.scores)

    def signed(self, sign: int) -> "Sample":
        """Returns the sample with its scores multiplied by `sign`, so that higher is better.

        The groups are left as they are, because only their spread counts.
        """
        return replace(self, scores={seed: sign * score for seed, score in self.scores.items()})

    def only(self, seeds: Collection[int]) -> "Sample":
        scores = {seed: score for seed, score in self.scores.items() if seed in seeds}
        groups = {seed: values for seed, values in self.groups.items() if seed in seeds}
        return replace(self, scores=scores, groups=groups, diverged=self.diverged.intersection(seeds))


@dataclass(frozen=True)
class Estimate:
    value: float
    seeds: int
    seed_variance: float  # This is infinite if there are too few seeds to estimate it.
    seed_freedom: float = 1  # degrees of freedom
    image_variance: float = 0.0
    image_freedom: float = 1

    def image_term(self, alpha: float) -> float:
        """Returns the part of the half-width that comes from the images, which no number of seeds removes."""
        return _t(self.image_freedom, alpha) * math.sqrt(self.image_variance)

    def half_width(self, alpha: float) -> float:
        return math.hypot(_t(self.seed_freedom, alpha) * math.sqrt(self.seed_variance), self.image_term(alpha))

    def interval(self, alpha: float) -> tuple[float, float] | None:
        half = self.half_width(alpha)
        return (self.value - half, self.value + half) if math.isfinite(half) else None

    def p(self) -> float | None:
        """Returns the p-value: the lowest alpha at which the interval excludes zero, found by bisection."""
        if not math.isfinite(self.seed_variance):
            return None
        low, high = -30.0, 0.0  # powers of ten
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (low, middle) if abs(self.value) > self.half_width(10**middle) else (middle, high)
        return 10**high


def group_effects(left_out: Sequence[float] | np.ndarray) -> np.ndarray:
    """Returns the jackknife's pseudo-values minus their mean, given a run's score with each group left out.

    For an accuracy the pseudo-values are the groups' own accuracies. They play that part for AP too, although AP is not
    a mean over images.
    """
    values = np.asarray(left_out, dtype=np.float64)
    return (len(values) - 1) * (values.mean() - values)


def interval_over_images(
    value: float, left_out: Sequence[float], images: int, is_fraction: bool
) -> tuple[float, float]:
    """Returns the 95% interval of one run's score, from its score with each group of images left out.

    A fraction (`is_fraction`) gets Wilson's interval with the jackknife's variance, which keeps a width at a score of
    100%.
    """
    effects = group_effects(left_out)
    variance, t = float(effects.var(ddof=1)) / len(effects), _t(len(effects) - 1, 0.05)
    if not (is_fraction and 0 <= value <= 1):
        return value - t * variance**0.5, value + t * variance**0.5
    pull = t**2 * (variance / (value * (1 - value)) if variance > 1e-20 and 0 < value < 1 else 1 / images)
    middle, half = value + pull / 2, (pull * value * (1 - value) + pull**2 / 4) ** 0.5
    return max(0, (middle - half) / (1 + pull)), min(1, (middle + half) / (1 + pull))


def pooled_effects(parts: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Returns the group effects of a union of image sets, whose score is the sets' mean weighted by `sizes`."""
    groups = sum(map(len, parts))
    return np.concatenate(
        [part * size / sum(sizes) * groups / len(part) for part, size in zip(parts, sizes, strict=True)]
    )


def level(sample: Sample) -> Estimate:
    """Returns the estimate of one arm's mean score."""
    count = len(sample.scores)
    seed_variance = 0.0 if sample.is_fixed and sample.groups else math.inf
    if count > 1:  # The variance is at least that of rounding, so that equal scores still get a width.
        seed_variance = max(_mean_square(_stacked(sample.scores)), sample.resolution**2 / 12) / count
    return Estimate(sample.mean, count, seed_variance, max(1, count - 1), *_own_image_noise(sample))


def difference(first: Sample, second: Sample) -> Estimate:
    """Returns the estimate of the first mean minus the second, over all their runs.

    Shared seeds and shared images are paired, which removes the noise that the two samples have in common.
    """
    value, seeds = first.mean - second.mean, min(len(first.scores), len(second.scores))
    if (first.is_fixed or second.is_fixed) and first.groups and second.groups:
        return _against_fixed(first, second)
    if seeds < 2:
        return Estimate(value, seeds, math.inf)
    variance, freedom = _noise(first.scores, second.scores)
    # An accuracy often gives equal differences by chance, which must not pass for a spread of zero.
    variance = max(variance, max(first.resolution, second.resolution) ** 2 / 6 / seeds)
    if seeds == 2 and value and variance <= (1e-7 * value) ** 2:
        variance = math.inf  # Two equal differences are too few to show that there is no noise.

    if first.images == second.images and min(len(first.groups), len(second.groups)) > 1:
        effects = _stacked(first.groups).mean(axis=0) - _stacked(second.groups).mean(axis=0)
        image_noise = _image_noise(effects, _noise(first.groups, second.groups)[0])
    else:
        own = _own_image_noise(first), _own_image_noise(second)
        image_noise = own[0][0] + own[1][0], max(own[0][1], own[1][1])
    return Estimate(value, seeds, variance, freedom, *image_noise)


def _against_fixed(first: Sample, second: Sample) -> Estimate:
    """Returns the difference of two samples on the same images, of which one or both are fixed models."""
    other = second if first.is_fixed else first  # Any noise of the seeds is this one's.
    groups = _stacked(other.groups)
    effects = _stacked(first.groups).mean(axis=0) - _stacked(second.groups).mean(axis=0)
    variance, freedom = _image_noise(effects, _mean_square(groups) / len(groups) if len(groups) > 1 else 0.0)
    # Two models may disagree on very few images. As in Agresti and Min's interval, one more disagreement is counted.
    variance += max(first.resolution, second.resolution) ** 2
    variance = variance or len(effects) ** -2  # Nor does agreeing in every group make the difference certain.
    return replace(level(other), value=first.mean - second.mean, image_variance=variance, image_freedom=freedom)


def average(samples: Sequence[Sample]) -> Sample:
    """Returns the average of the samples, seed by seed, over the seeds that they all have."""
    return weighted_sum(samples, [1 / len(samples)] * len(samples))


def weighted_sum(samples: Sequence[Sample], weights: Sequence[float]) -> Sample:
    """Returns the weighted sum of the samples, seed by seed, over the seeds that they all have."""
    factors = np.array(weights)
    seeds = sorted(set.intersection(*(set(sample.scores) for sample in samples)))
    paired = len({sample.images for sample in samples}) == 1
    return Sample(
        {seed: float(factors @ [sample.scores[seed] for sample in samples]) for seed in seeds},
        {
            seed: factors @ np.array([sample.groups[seed] for sample in samples])
            for seed in seeds
            if paired and all(seed in sample.groups for sample in samples)
        },
        samples[0].images,
        samples[0].resolution * float(np.linalg.norm(factors)),
    )


def _noise(first: Mapping[int, object], second: Mapping[int, object]) -> tuple[float, float]:
    """Returns the variance that the seeds give a difference of means, and its degrees of freedom.

    With the same seeds these are the paired t-test's, and with no shared seeds they are Welch's. In between, they are
    those of the test for partially overlapping samples (Derrick, Russ, Toher and White, 2017).
    """
    shared, counts = [seed for seed in first if seed in second], (len(first), len(second))
    if len(shared) == max(counts):
        return _mean_square(_stacked(first, shared) - _stacked(second, shared)) / len(shared), len(shared) - 1
    squares = _mean_square(_stacked(first)), _mean_square(_stacked(second))
    parts = squares[0] / counts[0], squares[1] / counts[1]
    variance = sum(parts)
    if not variance:
        return 0.0, min(counts) - 1
    welch = variance**2 / (parts[0] ** 2 / (counts[0] - 1) + parts[1] ** 2 / (counts[1] - 1))
    if len(shared) < 3:  # Two pairs always seem perfectly correlated.
        return variance, welch
    one, other = (values - values.mean(axis=0) for values in (_stacked(first, shared), _stacked(second, shared)))
    correlation = np.sum(one * other) / (math.sqrt(np.sum(one**2) * np.sum(other**2)) or 1)
    variance -= 2 * correlation * math.sqrt(squares[0] * squares[1]) * len(shared) / (counts[0] * counts[1])
    unshared = 1 - 2 * len(shared) / sum(counts)
    return max(0.0, float(variance)), max(1, len(shared) - 1 + (welch - len(shared) + 1) * unshared)


def _own_image_noise(sample: Sample) -> tuple[float, float]:
    if not sample.groups:
        return 0.0, 1
    groups = _stacked(sample.groups)
    return _image_noise(groups.mean(axis=0), _mean_square(groups) / len(groups) if len(groups) > 1 else 0.0)


def _image_noise(effects: np.ndarray, from_seeds: float) -> tuple[float, float]:
    """Returns the variance that the images give a score, and its degrees of freedom.

    `from_seeds` is what the seeds add to the groups' variance. It is subtracted, because the seed term counts it.
    """
    return max(0.0, float(effects.var(ddof=1)) - from_seeds) / len(effects), len(effects) - 1


def _stacked(by_seed: Mapping[int, object], seeds: Sequence[int] | None = None) -> np.ndarray:
    """Returns the values as a matrix with a row for each seed."""
    values = np.array([by_seed[seed] for seed in seeds or by_seed], dtype=np.float64)
    return values.reshape(len(values), -1)


def _mean_square(rows: np.ndarray) -> float:
    """Returns the residual mean square, after each column's mean is subtracted.

    A row of several columns holds group effects, which sum to zero. That costs one column's degrees of freedom.
    """
    count, width = rows.shape
    return float(np.sum((rows - rows.mean(axis=0)) ** 2)) / ((count - 1) * max(1, width - 1))


def _t(freedom: float, alpha: float) -> float:
    """Returns the two-sided critical value of Student's t distribution."""
    return -float(special.stdtrit(freedom, alpha / 2))
