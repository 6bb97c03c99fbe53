"""Chooses among a split's samples: by class, for validation, and for a quicker evaluation."""

import unicodedata
from typing import Any

import numpy as np

from runner.data.splits import Split
from runner.errors import UserError
from runner.seeds import derive, numpy_stream


def strata(labels: Any) -> np.ndarray:
    """One class for each sample. An image with several counts for its rarest, and one with none for -1."""
    if isinstance(labels, np.ndarray) or not len(labels) or np.ndim(labels[0]) == 0:
        return np.asarray(labels, dtype=np.int64)
    frequency = image_counts(labels)
    return np.array([min(own, key=lambda c: (frequency[c], c)) if len(own) else -1 for own in labels], dtype=np.int64)


def image_counts(labels: Any) -> np.ndarray:
    """In how many samples each class appears."""
    return np.bincount(np.array([c for own in labels for c in set(np.atleast_1d(own).tolist())], dtype=np.int64))


def hold_out(split: Split, fraction: float, keys: np.ndarray | None = None) -> tuple[Split, Split]:
    """A fixed, stratified validation set. Each image is ranked by a hash, so adding a file moves few of the others.

    A hash of its content, from `keys`, survives any renaming, and keeps copies of an image on one side.
    """
    groups, held = strata(split.labels()), np.zeros(len(split), dtype=bool)
    if keys is not None:
        distinct, first, copies = np.unique(keys, return_index=True, return_inverse=True)
        held = _lowest_ranked(groups[first], distinct, fraction, split.label_kind)[copies]
    if not held.any():  # also where each class is one image over and over, of which the checks then warn
        names = (unicodedata.normalize("NFC", split.name(index)) for index in range(len(split)))
        ranks = np.fromiter((derive("hold out", name) for name in names), np.int64, len(split))
        held = _lowest_ranked(groups, ranks, fraction, split.label_kind)
    if not held.any():
        raise UserError(
            f"With {len(split)} image(s) and no class of two or more, none can be held out for validation. "
            "Add images, or give a validation split."
        )
    return split.take(np.flatnonzero(~held)), split.take(np.flatnonzero(held))


def _lowest_ranked(groups: np.ndarray, rank: np.ndarray, fraction: float, label_kind: str | None) -> np.ndarray:
    """Marks that share of each group: at least one of its members, and never all."""
    order = np.lexsort((rank, groups))
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    counts = np.minimum(np.maximum(1, np.rint(fraction * sizes)), sizes - 1)
    held = np.zeros(len(groups), dtype=bool)
    held[order] = np.arange(len(groups)) < np.repeat(starts + counts, sizes)
    if not held.any() and len(groups) > 1 and label_kind == "objects":
        held[np.argmin(rank)] = True  # each image has a rarest class of its own, but they share others
    return held


def fixed_subset(split: Split, size: float) -> Split:
    """`size` is a count if it is an int, and otherwise a fraction."""
    count = size if isinstance(size, int) else max(1, round(size * len(split)))
    return split.take(np.sort(numpy_stream("evaluation subset").permutation(len(split))[:count]))
