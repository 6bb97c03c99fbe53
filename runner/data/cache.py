"""Keeps a bounded number of decoded images in memory that the loader workers can use too."""

import mmap
import os
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch

_HEADER = 16


class ImageCache:
    """The first images that fit the budget each own a slot. Under shuffling, evicting would gain nothing.

    Memory is only committed as it is written, and two workers that race for a slot write the same bytes.
    """

    def __init__(self, sizes: np.ndarray, budget_mb: float) -> None:
        """`sizes` holds the most bytes that each image can need."""
        starts = np.concatenate([[0], np.cumsum((sizes + _HEADER + 15) // 16 * 16)])
        self._starts = starts[starts <= budget_mb * 2**20]
        self._memory = _SharedBytes(int(self._starts[-1])) if len(self._starts) > 1 else None

    def get(self, index: int, decode: Callable[[int], torch.Tensor]) -> torch.Tensor:
        """Returns the uint8 image. A hit and a miss have the same pixels and layout."""
        if self._memory is None or index + 1 >= len(self._starts):
            return interleaved(decode(index))
        start, end = self._starts[index : index + 2]
        slot = np.frombuffer(self._memory.map, np.uint8, end - start, start)
        header, pixels = slot[:_HEADER].view(np.int32), slot[_HEADER:]
        if header[0]:
            height, width, channels = header[1:].tolist()
            stored = pixels[: height * width * channels].reshape(height, width, channels)
            return torch.from_numpy(stored.copy()).permute(2, 0, 1)
        image = interleaved(decode(index))
        if image.numel() <= len(pixels):
            stored = image.permute(1, 2, 0).numpy()
            pixels[: stored.size] = stored.reshape(-1)
            header[1:] = stored.shape
            header[0] = 1  # This comes last, so that no other process sees half an image.
        return image


class _SharedBytes:
    """Holds zeroed memory that a spawned worker can open. Unlike /dev/shm it has no small limit or name to leak."""

    def __init__(self, size: int, handle: Any = None) -> None:
        self._size = size
        if sys.platform == "win32":
            self._handle = handle or uuid.uuid4().hex
            self.map = mmap.mmap(-1, size, self._handle)
            return
        self._handle = handle.detach() if handle else _empty_file(size)
        weakref.finalize(self, os.close, self._handle)
        self.map = mmap.mmap(self._handle, size)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedBytes, (self._size, self._handle if sys.platform == "win32" else reduction.DupFd(self._handle))


def _empty_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("image-cache")
    else:
        descriptor, name = tempfile.mkstemp()
        os.unlink(name)
    os.ftruncate(descriptor, size)
    return descriptor


def interleaved(image: torch.Tensor) -> torch.Tensor:
    """Returns the image with its channels last in memory, as decoders give it and as torch resizes it fastest."""
    return image.permute(1, 2, 0).contiguous().permute(2, 0, 1)
