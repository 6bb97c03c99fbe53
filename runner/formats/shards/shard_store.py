"""Reads images in place from inside large files, through an index."""

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import msgspec
import numpy as np

from runner.data.stores import Blob, ImageFile, Store, key_of
from runner.packed import Names

_PLACE = np.dtype([("shard", "<i4"), ("part", "<i4"), ("start", "<i8"), ("size", "<u4")])

Unpack = Callable[[Path, int, int], bytes]  # It returns an image, given its shard, its compressed part and its row.


class ShardIndex(msgspec.Struct):
    """What is cached of one shard. The first four lists have an item for each image."""

    names: list[bytes] = []
    keys: list[int] = []
    # A place is a part, a start and a size. The start is a byte offset if the part is -1, and otherwise a row.
    places: list[tuple[int, int, int]] = []
    labels: list[Any] = []
    splits: list[str | None] = []  # empty unless the samples can state their splits
    classes: list[str] | None = None  # if the shard lists them
    without_image: list[str] = []

    def add(self, name: str, image: ImageFile, size: int, start: int, part: int = -1) -> None:
        self.names.append(os.fsencode(name))
        self.keys.append(key_of(image))
        self.places.append((part, start, size))


@dataclass(frozen=True)
class Slice:
    """A range of a shard's bytes that opens as a file does."""

    name: str
    shard: Path
    start: int
    size: int

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BufferedReader(_Window(self))

    def __str__(self) -> str:
        return f"{self.name} in {self.shard}"


class _Window(io.RawIOBase):
    def __init__(self, part: Slice) -> None:
        self._part, self._at = part, 0
        self._file = io.FileIO(part.shard)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._part.size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._part.start + self._at)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._part.size - self._at)]) or 0
        self._at += count
        return count

    def close(self) -> None:
        if not self.closed and hasattr(self, "_file"):
            self._file.close()
        super().close()


@dataclass
class ShardStore(Store):
    names: Names
    shards: Sequence[Path]
    places: np.ndarray  # each image's shard, and its place as in `ShardIndex`
    unpack: Unpack | None = None

    @classmethod
    def of(cls, shards: dict[Path, ShardIndex], unpack: Unpack | None) -> "ShardStore":
        indexes = list(shards.values())
        places = ((shard, *place) for shard, index in enumerate(indexes) for place in index.places)
        names = Names(name for index in indexes for name in index.names)
        store = cls(names, list(shards), np.fromiter(places, _PLACE), unpack)
        store.keys = np.fromiter((key for index in indexes for key in index.keys), np.uint64)
        return store

    def file(self, index: int) -> ImageFile:
        shard, part, start, size = self.places[index].tolist()
        if part < 0:
            return Slice(self.names[index], self.shards[shard], start, size)
        assert self.unpack
        return Blob(self.names[index], self.unpack(self.shards[shard], part, start))

    def byte_size(self, index: int) -> int:
        return int(self.places["size"][index])
