"""Digests the labels of a user's own datasets, whose fingerprints look at only three samples."""

from contextlib import suppress

import numpy as np

from runner.data.custom import CustomSplit
from runner.data.splits import Split, digest


def label_digests(splits: dict[str, Split]) -> dict[str, str]:
    """Returns a digest for each split whose dataset lists whole numbers in `targets`. No sample is loaded."""
    digests = {}
    for name, split in splits.items():
        if isinstance(split, CustomSplit):
            with suppress(TypeError, ValueError, RuntimeError):  # The attribute can hold anything.
                targets = np.asarray(getattr(split.samples, "targets", None))
                if targets.dtype.kind in "iub":
                    digests[name] = digest(targets.astype(np.int64))
    return digests
