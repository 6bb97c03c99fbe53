"""Reads images in place from inside large files, through an index."""

import io
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import msgspec
import numpy as np

from runner.data.stores import Blob, ImageFile, Store, key_of
from runner.formats.tables.group_column import GroupCells
from runner.packed import Names

# `part` is -1 where `start` is a byte offset. Otherwise the image is in that row of that compressed part of the shard.
_PLACE = np.dtype([("shard", "<i4"), ("part", "<i4"), ("start", "<i8"), ("size", "<u4")])

Unpack = Callable[[Path, int, int], bytes]  # It returns an image, given its shard, its compressed part and its row.


class ShardIndex(msgspec.Struct):
    """Holds what is cached of one shard. The names, places and keys are packed, since a set may have millions."""

    names: bytearray = bytearray()  # Each ends in a NUL.
    places: bytearray = bytearray()
    keys: bytearray = bytearray()
    labels: list[Any] = []
    splits: list[str | None] = []  # It is empty unless the samples can state their splits.
    group_cells: dict[int, GroupCells] = {}  # It holds only the images that have any.
    classes: list[str] | None = None  # if the shard lists them
    without_image: list[str] = []

    def add(self, name: str, image: ImageFile, size: int, start: int, part: int = -1) -> None:
        self.names += os.fsencode(name) + b"\0"
        self.places += struct.pack("<iiqI", 0, part, start, size)
        self.keys += struct.pack("<Q", key_of(image))

    def compressed_bytes(self) -> int:
        places = np.frombuffer(self.places, _PLACE)
        return int(places["size"][places["part"] >= 0].sum())


@dataclass(frozen=True)
class Slice:
    """Opens a range of a shard's bytes as a file."""

    name: str
    shard: Path
    start: int
    size: int

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BufferedReader(_Window(io.FileIO(self.shard), self))

    def __str__(self) -> str:
        return f"{self.name} in {self.shard}"


class _Window(io.RawIOBase):
    def __init__(self, file: io.FileIO, part: Slice) -> None:
        self._file, self._part, self._at = file, part, 0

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
        self._file.close()
        super().close()


@dataclass
class ShardStore(Store):
    names: Names
    shards: Sequence[Path]
    places: np.ndarray
    unpack: Unpack | None = None

    @classmethod
    def of(cls, shards: dict[Path, ShardIndex], unpack: Unpack | None) -> "ShardStore":
        parts = [np.frombuffer(index.places, _PLACE) for index in shards.values()]
        places = np.concatenate(parts)
        places["shard"] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        names = Names(name for index in shards.values() for name in bytes(index.names).split(b"\0")[:-1])
        store = cls(names, list(shards), places, unpack)
        store.keys = np.concatenate([np.frombuffer(index.keys, "<u8") for index in shards.values()])
        return store

    def file(self, index: int) -> ImageFile:
        shard, part, start, size = self.places[index].tolist()
        if part < 0:
            return Slice(self.names[index], self.shards[shard], start, size)
        assert self.unpack
        return Blob(self.names[index], self.unpack(self.shards[shard], part, start))

    def byte_size(self, index: int) -> int:
        return int(self.places["size"][index])
