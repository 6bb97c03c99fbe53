"""Finds what would make a score wrong or stop a run late: damaged files, and leaks between splits."""

import itertools
from collections.abc import Callable

import numpy as np

from runner.data.images import UnreadableImage, size_mismatch, verify
from runner.data.splits import Split
from runner.data.stores import Store
from runner.errors import Problem, some
from runner.machine import in_threads

# A larger split is only sampled at the start of training. `runner check` reads all of it.
QUICK_CHECK_FILES = 20_000


def damaged_images(
    store: Store, thorough: bool, stated_size: Callable[[int], tuple[int, int] | None] = lambda index: None
) -> dict[int, str]:
    """Returns the reason for each image that cannot be used, by its index."""

    def examine(index: int) -> str | None:
        file, stated = store.file(index), stated_size(index)
        try:
            size = verify(file, thorough)
        except UnreadableImage as error:
            return str(error)
        return size_mismatch(file, size, stated) if stated else None

    indices = range(0, len(store), 1 if thorough else 1 + max(0, len(store) - 1) // QUICK_CHECK_FILES)
    return {index: reason for index, reason in zip(indices, in_threads(examine, indices), strict=True) if reason}


def leaks(splits: dict[str, Split]) -> list[Problem]:
    """Returns a warning for each two splits that share images or groups, which inflates the later one's score."""
    pairs = list(itertools.combinations(splits, 2))
    keys = {name: split.content_keys() for name, split in splits.items()} if pairs else {}
    messages = []
    for first, second in pairs:
        one, other, its_keys, other_keys = splits[first], splits[second], keys[first], keys[second]
        if its_keys is not None and other_keys is not None:
            shared, here, there = np.intersect1d(its_keys, other_keys, return_indices=True)
            if len(shared):
                examples = [f"{one.name(here[i])} = {other.name(there[i])}" for i in np.argsort(here)[:3]]
                messages.append(
                    f"{len(shared)} identical image(s) in both {first} and {second} inflate the {second} score: "
                    f"{some_of(examples, len(shared))}."
                )
        if one.groups is not None and other.groups is not None:
            shared = np.intersect1d(one.groups, other.groups)
            if len(shared):
                messages.append(
                    f"{len(shared)} group(s) have images in both {first} and {second}, which inflates the {second} "
                    f"score: {some(shared.tolist())}."
                )
    return [Problem("warning", message) for message in messages]


def some_of(examples: list[str], count: int) -> str:
    """Returns the examples, and says how many more of the `count` there are."""
    return some(examples + [""] * (count - len(examples)), len(examples))
