"""Finds what the user's own splits share, so that training can leave it out."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from runner.data.groups import FEW, LONGEST_CHAIN, roboflow_originals, sizes_of
from runner.data.likeness import FAINT, LOOSE, STRICT, CopySearch
from runner.data.splits import Split
from runner.errors import Problem, are_many, some


def _linked(chain: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Marks the images whose chain of near copies holds a `marked` one. A long chain is no sign of copying."""
    return np.isin(chain, chain[marked]) & (sizes_of(chain) <= LONGEST_CHAIN)


def copies_of(chains: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Marks the strict copies of the `marked` images.

    Different parts under one camera can be more alike than a photograph and its brighter copy, so no level suits all
    data. In a crowd of alike images, copies are the few that stand apart: the next looser level adds no image to them.
    """
    sizes = [sizes_of(chain) for chain in chains]
    holds_marked = [np.isin(chain, chain[marked]) for chain in chains]
    is_crowded = sizes[FAINT] > np.clip(len(marked) // 4, FEW, LONGEST_CHAIN)
    found = holds_marked[STRICT] & ~is_crowded
    for level in range(STRICT, len(chains)):
        are_few = sizes[level] <= FEW
        if not are_many(int((~are_few).sum()), len(marked)):  # Otherwise it is usual for this data to be so alike.
            found |= holds_marked[level] & are_few & (sizes[level] == sizes[level - 1])
    return found


def have_the_same_images(first: Split, second: Split) -> bool:
    if not (first.store and second.store and len(first) == len(second) > 0):
        return False
    return np.array_equal(np.sort(first.store.content_keys()), np.sort(second.store.content_keys()))


def leaked_keys(
    train: Split, scored: Sequence[Split], search: CopySearch | None, problems: list[Problem]
) -> np.ndarray:
    """Returns the content keys of the training images that are strict copies of scored ones, or in their groups."""
    stores = [split.store for split in (train, *scored) if split.store]
    if not (train.store and stores[1:]):
        return np.empty(0, np.uint64)
    keys = np.concatenate([store.content_keys() for store in stores])
    is_scored = np.arange(len(keys)) >= len(train)
    leaks = np.isin(keys, keys[is_scored])
    for split in scored:
        if train.groups is not None and split.groups is not None:
            leaks[: len(train)] |= np.isin(train.groups, split.groups)
    if search:
        chains = search.chains(np.concatenate([search.signatures(store) for store in stores]))
        leaks |= copies_of(chains, is_scored)
        names = [name for store in stores for name in store.names]
        originals = np.unique(roboflow_originals(names), return_inverse=True)[1]
        namesakes = np.flatnonzero(_linked(originals, ~leaks) & is_scored)
        resembles = _linked(chains[LOOSE], ~leaks) | _linked(chains[STRICT], ~leaks)
        alike = np.union1d(np.flatnonzero(resembles & is_scored), namesakes)
        if are_many(len(namesakes), int(is_scored.sum())):  # A few may be other photographs of the same name.
            message = (
                f"By their names, {len(namesakes):,} scored images are Roboflow's copies of training photographs, "
                f"which inflates the score: {some([names[index] for index in namesakes], 3)}. Split the set before it "
                "is augmented, or deal training and validation anew with data.folds=5."
            )
            problems.append(Problem("warning", message))
        elif len(alike):
            message = (
                f"{len(alike):,} scored image(s) resemble a training image, or have its name from Roboflow, but are no "
                f"strict copy of it, so both stay: {some([names[index] for index in alike], 3)}."
            )
            problems.append(Problem("info", message))
    return keys[leaks & ~is_scored]


def without_leaks(splits: Mapping[str, Split], leaked: np.ndarray, problems: list[Problem]) -> Split:
    """Returns the training split without the `leaked` images, and without any that another split has too."""
    train = splits["train"]
    if not train.store:
        return train
    others = [split.store.content_keys() for name, split in splits.items() if name != "train" and split.store]
    leaks = np.isin(train.store.content_keys(), np.concatenate([leaked, *others]))
    if not leaks.any():
        return train
    what = "occur in a scored split too, as themselves, as strict copies or through their group"
    if leaks.all():
        message = (
            f"All {len(train):,} training image(s) {what}, so none is left to train on. Give splits that differ, or "
            "deal training and validation anew with data.folds=5. Otherwise data.near_copies=false counts only "
            "identical files as copies, data.group_column=none ignores the groups, and data.drop_leaks=false trains "
            "on every image."
        )
        problems.append(Problem("error", message))
        return train
    message = f"Training leaves out {leaks.sum():,} image(s) that {what}: {named(train, leaks)}."
    problems.append(Problem("info", message))
    return train.take(np.flatnonzero(~leaks))


def shared_images(splits: Mapping[str, Split]) -> list[Problem]:
    """Reports each two splits that have identical images."""
    keys = {name: found for name, split in splits.items() if (found := split.content_keys()) is not None}
    problems = []
    for first, second in itertools.combinations(keys, 2):
        shared, here, there = np.intersect1d(keys[first], keys[second], return_indices=True)
        if len(shared):
            pairs = [f"{splits[first].name(here[i])} = {splits[second].name(there[i])}" for i in np.argsort(here)]
            is_leak = first == "train" and splits[first].store is not None  # A built-in set stays as it was published.
            effect = f"inflate the {second} score" if is_leak else "stay in both"
            message = f"{len(shared)} identical image(s) in both {first} and {second} {effect}: {some(pairs, 3)}."
            problems.append(Problem("warning" if is_leak else "info", message))
    return problems


def shared_groups(train: Split, scored: Mapping[str, Split]) -> list[Problem]:
    """Warns of each split that has images of a group of the reader's which training has too."""
    problems = []
    for name, split in scored.items():
        if train.groups is None or split.groups is None:
            continue
        if shared := np.intersect1d(train.groups, split.groups).tolist():
            message = f"{len(shared)} group(s) have images in both train and {name}, which inflates its score"
            problems.append(Problem("warning", f"{message}: {some(shared)}."))
    return problems


def named(split: Split, marks: np.ndarray) -> str:
    return some([split.name(index) for index in np.flatnonzero(marks).tolist()], 3)
