"""Finds what would make a score wrong or stop a run late: damaged files, leaks between splits, empty classes."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from runner.data.images import UnreadableImage, size_mismatch, verify
from runner.data.splits import Split
from runner.data.stores import Store
from runner.data.tensors import TensorSplit
from runner.errors import Problem, some
from runner.machine import available_cores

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
    found: dict[int, str] = {}
    with ThreadPoolExecutor(min(16, available_cores())) as pool:
        for start in range(0, len(indices), 1024):  # in parts, so that Ctrl-C does not wait for all
            part = indices[start : start + 1024]
            found |= {index: reason for index, reason in zip(part, pool.map(examine, part), strict=True) if reason}
    return found


def identical_images(splits: dict[str, Split], thorough: bool) -> list[Problem]:
    """Images whose bytes are in two splits, which inflates the score of the later one."""
    if not thorough and sum(map(len, splits.values())) > QUICK_CHECK_FILES:
        return []
    sizes = {name: _file_sizes(split) for name, split in splits.items()}
    seen: dict[bytes, dict[str, str]] = defaultdict(dict)
    for name, split in splits.items():
        elsewhere = {size for other in splits if other != name for size in sizes[other].values()}
        if isinstance(split, TensorSplit):
            for index, image in enumerate(split.images.numpy()):
                seen[hashlib.sha1(image.tobytes()).digest()][name] = split.name(index)
        for index, size in sizes[name].items():
            if size in elsewhere and split.store:
                with suppress(OSError), split.store.file(index).open("rb") as file:
                    seen[hashlib.sha1(file.read()).digest()][name] = split.name(index)
    problems = []
    for first, second in itertools.combinations(splits, 2):
        pairs = [f"{names[first]} = {names[second]}" for names in seen.values() if first in names and second in names]
        if pairs:
            message = f"{len(pairs)} identical image(s) in both {first} and {second} inflate the {second} score"
            problems.append(Problem("warning", f"{message}: {some(pairs, 3)}."))
    return problems


def _file_sizes(split: Split) -> dict[int, int]:
    sizes = {}
    for index in range(len(split.store or ())):
        with suppress(OSError):
            sizes[index] = split.store.byte_size(index) if split.store else 0
    return sizes


def thin_classes(splits: dict[str, Split]) -> list[Problem]:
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
