"""Finds the images that belong together, and so must not be split between training and validation."""

import re
from typing import Any

import numpy as np

from runner.data.listing import composed
from runner.data.splits import Split
from runner.errors import Problem

# Roboflow names each augmented copy NAME_jpg.rf.HASH.jpg.
_ROBOFLOW = re.compile(r"(?:.*/)?(.+)\.rf\.[0-9a-zA-Z]+(\.\w+)?")


def copy_keys(split: Split, by_name: bool, problems: list[Problem]) -> np.ndarray | None:
    """Returns a number for each image that its copies share. With `by_name`, Roboflow's copies do too."""
    keys = split.content_keys()
    if keys is None or not (by_name and split.store):
        return keys
    originals = [
        composed(match.group(1)) if ".rf." in name and (match := _ROBOFLOW.fullmatch(name)) else f"/{index}"
        for index, name in enumerate(split.store.names)
    ]
    if (count := len(set(originals))) == len(split):
        return keys
    message = (
        f"By their names, the {len(split):,} images are Roboflow's copies of {count:,} photographs. "
        "The copies of each stay on one side of the split, unless data.group_copies=false."
    )
    problems.append(Problem("info", message))
    return merged_keys(keys, originals)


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
