"""Defines the samplers. Each has a fixed pass length, and gives a pass's order as a pure function of the epoch."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from runner.clock import ceil_div
from runner.data.subsets import image_counts, strata
from runner.errors import UserError
from runner.seeds import numpy_stream


class Sampler(Protocol):
    """Decides which samples training sees, and in what order.

    Its constructor is given `size` (of the training set), `batch_size`, `seed` and `labels` if its
    signature names them. `labels` holds each sample's class index, or for detection a list of them.
    If the images are cut into tiles, the samples are the tiles, and `images` holds the index of each one's image.
    """

    def __len__(self) -> int:
        """Returns the number of samples in every pass. Batches straddle passes unless the batch size divides it."""

    def order(self, epoch: int) -> Sequence[int] | np.ndarray:
        """Returns `len(self)` dataset indices, which must be the same for an epoch on every call and every rank."""


def _whole_batches(count: int, batch_size: int) -> int:
    """Returns the count rounded up to a multiple of the batch size."""
    return ceil_div(count, batch_size) * batch_size


class _Shuffled:
    """Gives a new permutation of `pool` for each pass, repeated from its start until it has `length` samples."""

    def __init__(self, pool: np.ndarray, length: int, seed: int) -> None:
        self._pool, self._length, self._seed = pool, length, seed

    def __len__(self) -> int:
        return self._length

    def order(self, epoch: int) -> np.ndarray:
        random = numpy_stream(self._seed, "order", epoch)
        return np.resize(random.permutation(self._members(random)), self._length)

    def _members(self, random: np.random.RandomState) -> np.ndarray:
        """Returns the indices that one pass shuffles. An index may occur more than once."""
        return self._pool


class EpochSampler(_Shuffled):
    def __init__(self, size: int, batch_size: int, seed: int) -> None:
        super().__init__(np.arange(size), _whole_batches(size, batch_size), seed)


class StreamSampler(_Shuffled):
    def __init__(self, size: int, seed: int) -> None:
        super().__init__(np.arange(size), size, seed)


class EpochSubsetSampler(_Shuffled):
    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int,
        subset_ratio: float,
        subset_size: int | None,
        subset_seed: int,
        images: np.ndarray | None = None,
    ) -> None:
        pool = _subset(size, subset_ratio, subset_size, subset_seed, images)
        super().__init__(pool, _whole_batches(len(pool), batch_size), seed)


class StreamSubsetSampler(_Shuffled):
    def __init__(
        self,
        size: int,
        seed: int,
        subset_ratio: float,
        subset_size: int | None,
        subset_seed: int,
        images: np.ndarray | None = None,
    ) -> None:
        pool = _subset(size, subset_ratio, subset_size, subset_seed, images)
        super().__init__(pool, len(pool), seed)


def _subset(size: int, ratio: float, count: int | None, seed: int, images: np.ndarray | None = None) -> np.ndarray:
    """Returns the samples of a random subset of the images."""
    if images is not None and images.max() + 1 < size:
        return np.flatnonzero(np.isin(images, _subset(int(images.max()) + 1, ratio, count, seed)))
    if count is not None and count > size:
        raise UserError(f"sampler.subset_size={count} is more than the {size} training samples.")
    # The small term keeps 0.29 * 100 from coming out as 28.
    return numpy_stream(seed, "subset").permutation(size)[: count or max(1, math.floor(ratio * size + 1e-9))]


class BalancedSampler(_Shuffled):
    """Draws all classes equally often.

    In each pass the classes' counts differ by at most one, and so do the counts of the samples within a class.
    """

    def __init__(self, size: int, batch_size: int, seed: int, labels: Any) -> None:
        super().__init__(np.arange(size), _whole_batches(size, batch_size), seed)
        groups = strata(labels)
        ordered = np.argsort(groups, kind="stable")
        self._classes = np.split(ordered, np.flatnonzero(np.diff(groups[ordered])) + 1)

    def _members(self, random: np.random.RandomState) -> np.ndarray:
        per_class, extra = divmod(self._length, len(self._classes))
        counts = per_class + (random.permutation(len(self._classes)) < extra)
        return np.concatenate(
            [np.resize(random.permutation(own), n) for own, n in zip(self._classes, counts, strict=True)]
        )


class RepeatFactorSampler(_Shuffled):
    """Repeats an image max(1, sqrt(threshold / f)) times, where f is the fraction of images with its rarest class."""

    def __init__(self, size: int, batch_size: int, seed: int, labels: Any, threshold: float) -> None:
        by_class = np.sqrt(threshold * size / np.maximum(image_counts(labels), 1))
        factors = np.array([max([1.0, *by_class[np.atleast_1d(own).astype(int)]]) for own in labels])
        self._whole = np.floor(factors).astype(int)
        self._fractions = factors - self._whole
        self._extra = round(self._fractions.sum())
        super().__init__(np.arange(size), _whole_batches(int(self._whole.sum()) + self._extra, batch_size), seed)

    def _members(self, random: np.random.RandomState) -> np.ndarray:
        # Rounding each factor on its own would change the length from pass to pass. Evenly spaced
        # marks along the summed fractions keep the expected counts and give a fixed total.
        shuffled = random.permutation(len(self._pool))
        edges = np.cumsum(self._fractions[shuffled])
        marks = (np.arange(self._extra) + random.random_sample()) * edges[-1] / max(self._extra, 1)
        chosen = shuffled[np.minimum(np.searchsorted(edges, marks, side="right"), len(shuffled) - 1)]
        return np.concatenate([np.repeat(self._pool, self._whole), chosen])
