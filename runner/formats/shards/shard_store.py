"""Images that lie inside large files, and are read in place through an index."""

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from runner.data.stores import Blob, ImageFile, Store, key_of
from runner.packed import Names

# `part` is -1 where `place` is a byte offset. Otherwise the image is that row of that compressed part of the shard.
PLACES = np.dtype([("shard", "<i4"), ("part", "<i4"), ("place", "<i8"), ("size", "<u4")])


class ShardIndex:
    """Collects one shard's images. `plain` is the form that is cached."""

    def __init__(self) -> None:
        self._places: list[tuple[int, int, int, int]] = []
        self._names: list[bytes] = []
        self._keys: list[int] = []

    def add(self, name: str, image: ImageFile, size: int, place: int, part: int = -1) -> None:
        self._places.append((0, part, place, size))
        self._names.append(os.fsencode(name))
        self._keys.append(key_of(image))

    def plain(self) -> dict[str, Any]:
        places, keys = np.array(self._places, PLACES), np.array(self._keys, "<u8")
        return {"places": places.tobytes(), "keys": keys.tobytes(), "names": b"\0".join(self._names)}


@dataclass(frozen=True)
class Slice:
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
    places: np.ndarray
    unpack: Callable[[Path, int, int], bytes] | None = None  # from a shard, a part and a row

    @classmethod
    def of(
        cls, indexes: dict[Path, dict[str, Any]], unpack: Callable[[Path, int, int], bytes] | None = None
    ) -> "ShardStore":
        parts = [np.frombuffer(index["places"], PLACES) for index in indexes.values()]
        places = np.concatenate(parts)
        places["shard"] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        names = (
            os.fsdecode(name) for index in indexes.values() if index["places"] for name in index["names"].split(b"\0")
        )
        store = cls(Names(names), list(indexes), places, unpack)
        store.remember_keys(np.concatenate([np.frombuffer(index["keys"], "<u8") for index in indexes.values()]))
        return store

    def file(self, index: int) -> ImageFile:
        shard, part, place, size = self.places[index].tolist()
        if part < 0:
            return Slice(self.names[index], self.shards[shard], place, size)
        assert self.unpack
        return Blob(self.names[index], self.unpack(self.shards[shard], part, place))

    def byte_size(self, index: int) -> int:
        return int(self.places["size"][index])

    def _part(self, indices: list[int]) -> "ShardStore":
        return ShardStore(self.names.take(indices), self.shards, self.places[indices], self.unpack)
