"""Chooses among a split's samples by class: for validation, for folds, and for a quicker evaluation."""

import itertools
import unicodedata
from typing import Any

import numpy as np

from runner.data.groups import merged_keys
from runner.data.splits import Split
from runner.errors import UserError
from runner.seeds import derive, numpy_stream


def spaced_indices(total: int, count: int) -> np.ndarray:
    """Returns `count` evenly spaced indices below `total`, or all of them if there are fewer."""
    return np.linspace(0, total - 1, min(count, total)).astype(int)


def strata(labels: Any) -> np.ndarray:
    """Returns one class for each sample. An image with several counts for its rarest, and one with none for -1."""
    if isinstance(labels, np.ndarray) or not len(labels) or np.ndim(labels[0]) == 0:
        return np.asarray(labels, dtype=np.int64)
    frequency = image_counts(labels)
    return np.array([min(own, key=lambda c: (frequency[c], c)) if len(own) else -1 for own in labels], dtype=np.int64)


def image_counts(labels: Any) -> np.ndarray:
    """Returns the number of samples in which each class appears."""
    return np.bincount(np.array([c for own in labels for c in set(np.atleast_1d(own).tolist())], dtype=np.int64))


def hold_out(split: Split, fraction: float, keys: np.ndarray | None = None) -> tuple[Split, Split]:
    """Returns the rest of the split, and a fixed, stratified validation set.

    Each image is ranked by a hash, so adding a file moves few of the others. A hash of its content, from `keys`,
    survives any renaming, and keeps copies of an image on one side.
    """
    classes, held = strata(split.labels()), np.zeros(len(split), dtype=bool)
    if keys is not None:
        distinct, first, copies = np.unique(keys, return_index=True, return_inverse=True)
        held = _lowest_ranked(classes[first], distinct, fraction, split.may_hold_out_only_example)[copies]
    if not held.any():  # This also happens where each class repeats one image, which the checks then find.
        held = _lowest_ranked(classes, _ranks_by_name(split), fraction, split.may_hold_out_only_example)
    if not held.any():
        raise UserError(
            f"With {len(split)} image(s) and no class of two or more, none can be held out for validation. "
            "Add images, or give a validation split."
        )
    return split.take(np.flatnonzero(~held)), split.take(np.flatnonzero(held))


def _ranks_by_name(split: Split) -> np.ndarray:
    names = (unicodedata.normalize("NFC", split.name(index)) for index in range(len(split)))
    return np.fromiter((derive("hold out", name) for name in names), np.int64, len(split))


def with_groups_held_out(split: Split, fraction: float, by_name: bool) -> tuple[Split, Split] | None:
    """Does what `hold_out` does for a split whose groups are content keys, or returns None if no group can be spared.

    The groups come in order of rank, and each is taken if its classes have room for it. So a few groups among single
    images move few of those. The smallest of the rest then follow, where they fit best or a class has none yet.
    """
    from scipy import sparse  # It is slow to import.

    assert split.groups is not None
    ranks = merged_keys(_ranks_by_name(split), split.groups) if by_name else split.groups
    units, classes = (np.unique(values, return_inverse=True)[1] for values in (ranks, strata(split.labels())))
    counts = sparse.coo_array((np.ones(len(split), np.int64), (units, classes))).tocsr()
    cells = list(zip(counts.indices.tolist(), counts.data.tolist(), strict=True))
    groups = [cells[start:end] for start, end in itertools.pairwise(counts.indptr.tolist())]
    totals = np.bincount(classes).tolist()
    wanted = [min(max(1, round(fraction * total)), total - 1) for total in totals]
    held, chosen = [0] * len(totals), set()

    def take(unit: int) -> None:
        if unit not in chosen and all(held[label] + count < totals[label] for label, count in groups[unit]):
            chosen.add(unit)
            for label, count in groups[unit]:
                held[label] += count

    def room(unit: int, part: float) -> float:
        """Returns how far the group's classes would be below their share with that part of it held out."""
        return sum(count * (wanted[label] - held[label] - part * count) for label, count in groups[unit])

    for unit in range(len(groups)):
        if room(unit, 1) >= 0:
            take(unit)
    for unit in np.argsort(np.bincount(units), kind="stable").tolist():
        if room(unit, 0.5) > 0 or not all(held[label] for label, _ in groups[unit]):
            take(unit)
    marks = np.isin(units, list(chosen))
    return (split.take(np.flatnonzero(~marks)), split.take(np.flatnonzero(marks))) if chosen else None


def _lowest_ranked(classes: np.ndarray, rank: np.ndarray, fraction: float, at_least_one: bool) -> np.ndarray:
    """Marks that fraction of each class: at least one of its members, and never all."""
    order = np.lexsort((rank, classes))
    _, starts, sizes = np.unique(classes[order], return_index=True, return_counts=True)
    counts = np.minimum(np.maximum(1, np.rint(fraction * sizes)), sizes - 1)
    held = np.zeros(len(classes), dtype=bool)
    held[order] = np.arange(len(classes)) < np.repeat(starts + counts, sizes)
    if not held.any() and len(classes) > 1 and at_least_one:
        held[np.argmin(rank)] = True
    return held


def with_fold_held_out(split: Split, folds: int, fold: int, keys: np.ndarray | None) -> tuple[Split, Split]:
    """Returns the other folds, and that one. Identical images, and the samples of one group, stay in one fold."""
    held = _fold_numbers(split, folds, keys) == fold
    return split.take(np.flatnonzero(~held)), split.take(np.flatnonzero(held))


def _fold_numbers(split: Split, folds: int, keys: np.ndarray | None) -> np.ndarray:
    """Returns each image's fold, which follows from its key and not its place. Saved runs rely on this staying so."""
    classes = np.unique(strata(split.labels()), return_inverse=True)[1]
    keys = np.arange(len(split), dtype=np.uint64) if keys is None else keys
    keys = keys if split.groups is None else merged_keys(keys, split.groups)
    _, first, units = np.unique(keys, return_index=True, return_inverse=True)  # They are numbered in hash order.
    if len(first) < folds:
        if split.groups is None:
            raise UserError(f"The data has {len(first)} distinct image(s), too few for {folds} folds.")
        raise UserError(
            f"The data has {len(first)} group(s), too few for {folds} folds. `check` shows them. If they are wrong, "
            "set data.group_column=none or data.near_copies=false."
        )
    if split.groups is None:
        dealt = np.empty(len(first), dtype=np.int64)
        dealt[np.argsort(classes[first], kind="stable")] = np.arange(len(first)) % folds
        return dealt[units]
    from scipy import sparse  # It is slow to import.

    return _by_groups(sparse.coo_array((np.ones(len(split)), (units, classes))).tocsr(), folds)[units]


def _by_groups(counts: Any, folds: int) -> np.ndarray:
    """Returns each group's fold, given its count of each class.

    The largest groups go first, each to the fold that has least of its classes.
    """
    sizes, totals = counts.sum(axis=1), counts.sum(axis=0)
    held, filled = np.zeros((folds, counts.shape[1])), np.zeros(folds)
    dealt = np.empty(len(sizes), dtype=np.int64)
    for group in np.argsort(-sizes, kind="stable"):
        row = slice(*counts.indptr[group : group + 2])
        own, fractions = counts.indices[row], counts.data[row] / totals[counts.indices[row]]
        fold = dealt[group] = np.lexsort((filled, (held[:, own] * fractions).sum(axis=1).round(12)))[0]
        held[fold, own] += fractions
        filled[fold] += sizes[group]
    return dealt


def fixed_subset(split: Split, size: float) -> Split:
    """Returns the same samples in every run. `size` is a count if it is an int, and otherwise a fraction."""
    count = size if isinstance(size, int) else max(1, round(size * len(split)))
    return split.take(np.sort(numpy_stream("evaluation subset").permutation(len(split))[:count]))
