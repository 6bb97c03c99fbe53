"""Finds what would make a score wrong or stop a run late: damaged files, leaks between splits, empty classes."""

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
    """The reason for each image that cannot be used, by index."""

    def examine(index: int) -> str | None:
        file, stated = store.file(index), stated_size(index)
        try:
            size = verify(file, thorough)
        except UnreadableImage as error:
            return str(error)
        return size_mismatch(file, size, stated) if stated else None

    indices = range(0, len(store), 1 if thorough else 1 + max(0, len(store) - 1) // QUICK_CHECK_FILES)
    return {index: reason for index, reason in zip(indices, in_threads(examine, indices), strict=True) if reason}


def identical_images(splits: dict[str, Split]) -> list[Problem]:
    """Images whose bytes are in two splits, which inflates the score of the later one."""
    keys = {
        name: found for name, split in splits.items() if len(splits) > 1 and (found := split.content_keys()) is not None
    }
    problems = []
    for first, second in itertools.combinations(keys, 2):
        shared, here, there = np.intersect1d(keys[first], keys[second], return_indices=True)
        if len(shared):
            earliest = np.argsort(here)[:3]
            pairs = [f"{splits[first].name(here[i])} = {splits[second].name(there[i])}" for i in earliest]
            message = f"{len(shared)} identical image(s) in both {first} and {second} inflate the {second} score"
            problems.append(Problem("warning", f"{message}: {some(pairs + [''] * (len(shared) - 3), 3)}."))
    return problems


def shared_groups(splits: dict[str, Split]) -> list[Problem]:
    problems = []
    for (first, one), (second, other) in itertools.combinations(splits.items(), 2):
        if (
            one.groups is not None
            and other.groups is not None
            and len(shared := np.intersect1d(one.groups, other.groups))
        ):
            message = (
                f"{len(shared)} group(s) have images in both {first} and {second}, which inflates the {second} score"
            )
            problems.append(Problem("warning", f"{message}: {some(shared.tolist())}."))
    return problems


def thin_classes(splits: dict[str, Split], has_own_validation: bool) -> list[Problem]:
    problems = [
        Problem("error", f"The {name} split has no samples.") for name, split in splits.items() if not len(split)
    ]
    if problems or any(split.label_kind is None for split in splits.values()):
        return problems  # counting a user's dataset could mean loading all of it
    counts = {name: split.class_counts() for name, split in splits.items()}
    problems = [
        Problem("error", f"The {name} split has no usable annotations.") for name in counts if not counts[name].any()
    ]
    if problems or "train" not in splits:
        return problems
    classes = np.array(splits["train"].classes, dtype=object)
    if len(classes) < 2 and splits["train"].label_kind == "class":
        return [
            Problem(
                "error",
                f"Classification needs two classes or more, but the data has only {classes[0]!r}. Check data.root.",
            )
        ]
    if has_own_validation and "val" in counts and not ((counts["train"] > 0) & (counts["val"] > 0)).any():
        message = (
            f"No class of the val split ({some(list(classes[counts['val'] > 0]))}) has a sample in training "
            f"({some(list(classes[counts['train'] > 0]))}), so nothing that is scored can be learned. Name the classes "
            "alike in both splits."
        )
        return [Problem("error", message)]
    for name in [name for name in splits if name != "train"]:
        if len(absent := classes[(counts["train"] > 0) & (counts[name] == 0)]):
            problems.append(
                Problem(
                    "warning",
                    f"The {name} split has no sample of {some(list(absent))}, so its score leaves them out.",
                )
            )
        if len(unseen := classes[(counts["train"] == 0) & (counts[name] > 0)]):
            problems.append(
                Problem("warning", f"The {name} split has {some(list(unseen))}, of which training has no sample.")
            )
    return problems
