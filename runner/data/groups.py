"""Finds the images that belong together, and so must be split, and left out by the jackknife, as one."""

import copy
import re
from typing import Any

import numpy as np

from runner.data.likeness import FAINT, LOOSE, STRICT, CopySearch
from runner.data.listing import composed
from runner.data.splits import Split
from runner.errors import Problem

# Roboflow names each augmented copy NAME_jpg.rf.HASH.jpg.
_ROBOFLOW = re.compile(r"(?:.*/)?(.+)\.rf\.[0-9a-zA-Z]+(\.\w+)?")

LONGEST_CHAIN = 32  # A longer chain of alike images may only show that the data is plain, as in scanned digits.
_APART = 1.1  # A group stands apart if the next looser level makes it no more than this much larger.
FEW = 4  # This many images can be a group in a set of any size.


def copy_keys(split: Split, by_name: bool, problems: list[Problem]) -> np.ndarray | None:
    """Returns a number for each image that its copies share. With `by_name`, Roboflow's copies do too."""
    keys = split.content_keys()
    if keys is None or not (by_name and split.store):
        return keys
    originals = roboflow_originals(split.store.names)
    if (count := len(set(originals))) == len(split):
        return keys
    message = (
        f"By their names, the {len(split):,} images are Roboflow's copies of {count:,} photographs. "
        "The copies of each stay together, unless data.group_copies=false."
    )
    problems.append(Problem("info", message))
    return merged_keys(keys, originals)


def roboflow_originals(names: Any) -> list[str]:
    """Returns the photograph that each image was made from. An image that Roboflow did not name has its own."""
    return [
        composed(match.group(1)) if ".rf." in name and (match := _ROBOFLOW.fullmatch(name)) else f"/{index}"
        for index, name in enumerate(names)
    ]


def with_groups(
    split: Split, name: str, search: CopySearch, by_name: bool, problems: list[Problem], to_divide: bool = False
) -> Split:
    """Returns the split with one grouping, merged from its reader's groups, the images' names and their content.

    A group is known by the lowest content key in it, so it depends on neither the order nor the names of the files.
    """
    if not (split.store and (stated := copy_keys(split, by_name, problems)) is not None):
        return split
    if split.groups is not None:
        stated = merged_keys(stated, split.groups)
    labels = split.labels() if to_divide else None
    classes = labels if isinstance(labels, np.ndarray) else None
    keys, crowded = _with_near_copies(stated, search.chains(search.signatures(split.store)), classes)
    if len(found := np.unique(keys[keys != stated])):
        what = "near copies" if split.groups is None else "near copies and with the others of their group column"
        message = (
            f"{np.isin(keys, found).sum():,} {name} images form {len(found):,} group(s) with {what}. Each stays "
            "together in splits and intervals, unless data.near_copies=false."
        )
        problems.append(Problem("info", message))
    if crowded:
        message = (
            f"{crowded:,} {name} images look like too many others to form groups, so each counts alone. If they are "
            "frames of a few videos, a table can name those in data.group_column."
        )
        problems.append(Problem("info", message))
    grouped = copy.copy(split)
    grouped.groups = keys if len(np.unique(keys)) < len(keys) else None
    return grouped


def _with_near_copies(stated: np.ndarray, chains: np.ndarray, classes: np.ndarray | None) -> tuple[np.ndarray, int]:
    """Returns the keys with near copies merged, and the number of images that have some and were left as they were.

    Plain images all resemble a neighbour, and so chain. A chain counts as a group if it is short, or if it stands apart
    from all other images as a video's frames do. Any other is tried again at the next stricter level.
    """
    keys, unsettled = stated.copy(), np.ones(len(stated), dtype=bool)
    firsts = np.unique(stated, return_index=True)[1]
    looser, unsettled_after = sizes_of(merged_keys(stated, chains[FAINT])), []
    for chain in chains[LOOSE : STRICT + 1]:
        linked = merged_keys(stated, chain)
        _, numbers, counts = np.unique(linked, return_inverse=True, return_counts=True)
        sizes, links = counts[numbers], np.bincount(numbers[firsts])[numbers]
        is_group = ((links <= LONGEST_CHAIN) | (looser <= _APART * sizes)) & ~_too_large(numbers, sizes, classes)
        keys[unsettled & is_group] = linked[unsettled & is_group]
        unsettled, looser = unsettled & ~is_group & (links > 1), sizes
        unsettled_after.append(unsettled)
    return keys, int((unsettled_after[0] & (sizes_of(keys) == sizes_of(stated))).sum())


def _too_large(numbers: np.ndarray, sizes: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """Marks the groups too large to hold out: over a quarter of the images, or most of a class that is not rare."""
    large = 4 * sizes > len(sizes)
    if classes is not None:
        holds_most = 2 * sizes_of(numbers * (classes.max() + 1) + classes) > sizes_of(classes)
        large |= np.isin(numbers, numbers[holds_most]) & (2 * sizes * len(np.unique(classes)) > len(sizes))
    return large & (sizes > FEW)


def sizes_of(values: np.ndarray) -> np.ndarray:
    """Returns, for each value, how often it occurs."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[places]


def members_of(split: Split) -> list[list[str]]:
    """Returns the names in each group of two images or more, with the largest group first."""
    groups: dict[Any, list[str]] = {}
    for index, group in enumerate([] if split.groups is None else split.groups.tolist()):
        groups.setdefault(group, []).append(split.name(index))
    return sorted((names for names in groups.values() if len(names) > 1), key=len, reverse=True)


def merged_keys(keys: np.ndarray, groups: Any) -> np.ndarray:
    """Gives all the images that a chain of equal keys and equal groups links the lowest of their keys."""
    from scipy import sparse  # It is slow to import.
    from scipy.sparse.csgraph import connected_components

    # The graph has a node for each key and for each group, and an edge for each image.
    starts, ends = (np.unique(values, return_inverse=True)[1] for values in (keys, groups))
    ends += starts.max() + 1
    graph = sparse.coo_array((np.ones(len(keys)), (starts, ends)), shape=(ends.max() + 1,) * 2)
    components = connected_components(graph, directed=False)[1][starts]
    lowest = np.full(components.max() + 1, keys.max())
    np.minimum.at(lowest, components, keys)
    return lowest[components]
