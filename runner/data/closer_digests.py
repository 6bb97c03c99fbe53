"""Digests what a split's fingerprint only samples: the content of image files, and a user's own dataset's labels."""

from contextlib import suppress

import numpy as np

from runner.data.custom import CustomSplit
from runner.data.splits import Split, digest


def closer_digests(splits: dict[str, Split]) -> dict[str, str]:
    """Returns a digest for each split of image files, or whose dataset lists whole numbers in `targets`."""
    digests = {}
    for name, split in splits.items():
        if split.store is not None:
            digests[name] = digest(split.store.content_keys())
        elif isinstance(split, CustomSplit):
            with suppress(TypeError, ValueError, RuntimeError):  # The attribute can hold anything.
                targets = np.asarray(getattr(split.samples, "targets", None))
                if targets.dtype.kind in "iub":
                    digests[name] = digest(targets.astype(np.int64))
    return digests
