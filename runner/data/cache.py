"""Keeps a bounded number of decoded images in memory that the loader workers can use too."""

import logging
import mmap
import os
import shutil
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch

log = logging.getLogger(__name__)

_HEADER = 16


class ImageCache:
    """The first images that fit the budget each own a slot. Under shuffling, evicting would gain nothing.

    Memory is only committed as it is written, and two workers that race for a slot write the same bytes.
    """

    def __init__(self, sizes: np.ndarray, budget_mb: float, disk: float = 0) -> None:
        """`sizes` holds the most bytes that each image can need.

        Images past the budget go to a temporary file, which may take the fraction `disk` of the free space.
        """
        starts = np.concatenate([[0], np.cumsum((sizes + _HEADER + 15) // 16 * 16)])
        self._in_memory = int(np.count_nonzero(starts[1:] <= budget_mb * 2**20))
        held = int(starts[self._in_memory])
        room = disk * shutil.disk_usage(tempfile.gettempdir()).free if disk else 0
        self._starts = starts[starts <= held + room]
        spilt = int(self._starts[-1]) - held
        self._memory = _SharedBytes(held) if held else None
        try:
            self._disk = _SharedBytes(spilt, on_disk=True) if spilt else None
        except OSError:  # A quota may allow less than the disk has free.
            self._disk, self._starts = None, starts[: self._in_memory + 1]
        if disk and len(self._starts) < len(starts):
            log.warning(
                f"{len(starts) - len(self._starts):,} of {len(sizes):,} decoded images fit neither data.cache_mb nor "
                f"{tempfile.gettempdir()}, so they are decoded at every use. TMPDIR names a larger disk."
            )

    def get(self, index: int, decode: Callable[[int], torch.Tensor]) -> torch.Tensor:
        """Returns the uint8 image. A hit and a miss have the same pixels and layout."""
        image = self.view(index, decode)
        if index + 1 >= len(self._starts):
            return image
        return torch.from_numpy(image.permute(1, 2, 0).numpy().copy()).permute(2, 0, 1)

    def view(self, index: int, decode: Callable[[int], torch.Tensor]) -> torch.Tensor:
        """Returns the image without copying it, so the caller must not change it."""
        if index + 1 >= len(self._starts):
            return interleaved(decode(index))
        start, end = self._starts[index : index + 2]
        home, first = (self._memory, 0) if index < self._in_memory else (self._disk, self._starts[self._in_memory])
        assert home is not None
        slot = np.frombuffer(home.map, np.uint8, end - start, start - first)
        header, pixels = slot[:_HEADER].view(np.int32), slot[_HEADER:]
        if header[0]:
            height, width, channels = header[1:].tolist()
            stored = pixels[: height * width * channels].reshape(height, width, channels)
            return torch.from_numpy(stored).permute(2, 0, 1)
        image = interleaved(decode(index))
        if image.numel() <= len(pixels):
            stored = image.permute(1, 2, 0).numpy()
            pixels[: stored.size] = stored.reshape(-1)
            header[1:] = stored.shape
            header[0] = 1  # This comes last, so that no other process sees half an image.
        return image


class _SharedBytes:
    """Holds zeroed memory that a spawned worker can open. Unlike /dev/shm it has no small limit or name to leak."""

    def __init__(self, size: int, handle: Any = None, on_disk: bool = False) -> None:
        self._size = size
        if sys.platform == "win32":  # The paging file backs this memory.
            self._handle = handle or uuid.uuid4().hex
            self.map = mmap.mmap(-1, size, self._handle)
            return
        self._handle = handle.detach() if handle else _empty_file(on_disk)
        weakref.finalize(self, os.close, self._handle)
        if not handle:
            os.ftruncate(self._handle, size)
        if on_disk and hasattr(os, "posix_fallocate"):  # Writing to a mapped file on a full disk kills the process.
            os.posix_fallocate(self._handle, 0, size)
        self.map = mmap.mmap(self._handle, size)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedBytes, (self._size, self._handle if sys.platform == "win32" else reduction.DupFd(self._handle))


def _empty_file(on_disk: bool) -> int:
    if hasattr(os, "memfd_create") and not on_disk:
        descriptor = os.memfd_create("image-cache")
    else:
        descriptor, name = tempfile.mkstemp()
        os.unlink(name)
    return descriptor


def interleaved(image: torch.Tensor) -> torch.Tensor:
    """Returns the image with its channels last in memory, as decoders give it and as torch resizes it fastest."""
    return image.permute(1, 2, 0).contiguous().permute(2, 0, 1)
