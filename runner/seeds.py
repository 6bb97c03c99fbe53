"""Every random stream is a hash of where it is used, so no checkpoint needs generator state."""

import hashlib
import random
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch


def derive(*parts: int | str) -> int:
    """Returns a seed of 32 bits, as torch's CPU generator ignores more. Sums such as seed + epoch would collide."""
    text = "/".join(map(str, parts)).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=4).digest(), "big")


def numpy_stream(*parts: int | str) -> np.random.RandomState:
    """RandomState, unlike Generator, promises the same numbers in every NumPy version."""
    return np.random.RandomState(derive(*parts))


def seed_globals(seed: int, device: "torch.device | None" = None) -> None:
    """Seeds the generators that models and users' datasets draw from."""
    import torch

    # torch.manual_seed costs a hundred times more, and would reseed accelerators from loader workers.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device is not None and device.type == "mps":
        torch.mps.manual_seed(seed)
