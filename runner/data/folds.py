"""Deals a split into stratified folds. Identical images, and the samples of one group, stay in one fold."""

from typing import Any

import numpy as np

from runner.data.groups import merged_keys
from runner.data.splits import Split
from runner.data.subsets import strata
from runner.errors import UserError


def with_fold_held_out(split: Split, folds: int, fold: int, keys: np.ndarray | None) -> tuple[Split, Split]:
    held = fold_numbers(split, folds, keys) == fold
    return split.take(np.flatnonzero(~held)), split.take(np.flatnonzero(held))


def fold_numbers(split: Split, folds: int, keys: np.ndarray | None) -> np.ndarray:
    """Returns each image's fold, which follows from its key and not its place. Saved runs rely on this staying so."""
    classes = np.unique(strata(split.labels()), return_inverse=True)[1]
    keys = np.arange(len(split), dtype=np.uint64) if keys is None else keys
    keys = keys if split.groups is None else merged_keys(keys, split.groups)
    _, first, units = np.unique(keys, return_index=True, return_inverse=True)  # They are numbered in hash order.
    if len(first) < folds:
        what = "distinct image(s)" if split.groups is None else "group(s)"
        raise UserError(f"The data has {len(first)} {what}, too few for {folds} folds.")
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
