"""Finds the images that are copies of one photograph, and so must not be split between training and validation."""

import re
from collections.abc import Sequence

import numpy as np

from runner.data.folds import connected
from runner.data.listing import composed
from runner.packed import Names

_ROBOFLOW = re.compile(r"(?:.*/)?(.+)\.rf\.[0-9a-zA-Z]+(\.\w+)?")


def originals_of(names: Names) -> list[str]:
    """Returns the photograph that each image was made from, or nothing if no two were made from the same.

    Roboflow names each augmented copy NAME_jpg.rf.HASH.jpg.
    """
    originals = [
        composed(match.group(1)) if ".rf." in name and (match := _ROBOFLOW.fullmatch(name)) else f"/{index}"
        for index, name in enumerate(names)
    ]
    return originals if len(set(originals)) < len(originals) else []


def merged_keys(keys: np.ndarray, originals: Sequence[str]) -> np.ndarray:
    """Gives all the images that share a key or an original the lowest of their keys."""
    groups = connected(np.unique(keys, return_inverse=True)[1], np.unique(originals, return_inverse=True)[1])
    lowest = np.full(groups.max() + 1, keys.max())
    np.minimum.at(lowest, groups, keys)
    return lowest[groups]
