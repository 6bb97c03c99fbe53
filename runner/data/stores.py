"""Stores hold a split's encoded images. Nothing else assumes that an image has a path."""

import copy
import hashlib
import io
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, Protocol, Self

import numpy as np

from runner.machine import in_threads
from runner.packed import Names, Packed

log = logging.getLogger(__name__)

_HASHED_FILES = 500
_HASHED_BYTES = 2**16
_QUIET_FILES = 100_000
_PIECE = 2048
_COMPRESSED = (b"\xff\xd8", b"\x89PNG", b"RIFF")  # JPEG, PNG and WebP


def content_key(content: bytes | memoryview) -> int:
    """Returns a number for the content. Automatic splits go by it, so this function can never change."""
    return int.from_bytes(hashlib.sha1(content).digest()[:8], "big")


class ImageFile(Protocol):
    """It is a path, or anything else that opens as one does. Messages name it by its `str`."""

    def open(self, mode: Literal["rb"]) -> IO[bytes]: ...


@dataclass(frozen=True)
class Blob:
    name: str
    content: bytes

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return self.name


def key_of(file: ImageFile) -> int:
    """Returns the content key of a file, for which pieces of a large compressed one are enough."""
    with file.open("rb") as stream:
        start, size = stream.read(_PIECE), stream.seek(0, os.SEEK_END)
        # In a compressed file a change moves all that follows. Raw pixels can differ anywhere alone.
        if size <= 4 * _PIECE or not start.startswith(_COMPRESSED):
            stream.seek(0)
            return content_key(stream.read())
        pieces = [start, size.to_bytes(8, "big")]
        for place in (size // 2, size - _PIECE):
            stream.seek(place)
            pieces.append(stream.read(_PIECE))
        return content_key(b"".join(pieces))


class Store(ABC):
    """Every attribute that is an array, `Names` or `Packed` has one item for each image, and `take` selects from it."""

    names: Names
    levels: tuple[float, float] | None = None  # the values of its deep images that are black and white
    keys: np.ndarray | None = None  # the content keys, once they are known
    group_keys: np.ndarray | None = None  # a number for its value in the group column, the same in any set, or 0
    signatures: np.ndarray | None = None  # what each image looks like, once that is known

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def file(self, index: int) -> ImageFile: ...

    @abstractmethod
    def byte_size(self, index: int) -> int:
        """Returns the size of the encoded image. Raises OSError if it is not there."""

    def take(self, indices: Iterable[int]) -> Self:
        part, chosen = copy.copy(self), indices.tolist() if isinstance(indices, np.ndarray) else list(indices)
        for name, column in vars(self).items():
            if isinstance(column, np.ndarray | Names | Packed):
                setattr(part, name, column.take(chosen))
        return part

    def content_keys(self) -> np.ndarray:
        """Returns a number for each image that its copies share, whatever their names."""
        if self.keys is None:
            if len(self) > _QUIET_FILES:
                log.info(f"Reading a piece of each of {len(self):,} images, to find identical ones.")
            self.keys = np.fromiter(in_threads(self._content_key, range(len(self))), np.uint64, len(self))
        return self.keys

    def content_hashes(self) -> list[bytes]:
        def hashed(index: int) -> bytes:
            try:
                with self.file(index).open("rb") as stream:
                    return hashlib.sha256(stream.read()).digest()
            except OSError:  # Decoding the image reports that.
                return b""

        return list(in_threads(hashed, range(len(self))))

    def _content_key(self, index: int) -> int:
        try:
            return key_of(self.file(index))
        except OSError:  # The checks report that.
            return content_key(os.fsencode(self.names[index]))

    def digest(self) -> str:
        """Hashes every image's size, and the first bytes of evenly spaced ones. Reading all would take too long."""
        hashed = hashlib.sha256()
        for index in range(len(self)):
            with suppress(OSError):
                hashed.update(self.byte_size(index).to_bytes(8, "big"))
                if index % (1 + len(self) // _HASHED_FILES) == 0:
                    with self.file(index).open("rb") as stream:
                        hashed.update(stream.read(_HASHED_BYTES))
        return hashed.hexdigest()


@dataclass
class DiskStore(Store):
    root: Path
    names: Names  # relative to the root, or absolute

    def file(self, index: int) -> Path:
        return self.root / self.names[index]

    def byte_size(self, index: int) -> int:
        return os.stat(os.path.join(self.root, self.names[index])).st_size


@dataclass
class MemoryStore(Store):
    names: Names
    contents: Packed

    def file(self, index: int) -> Blob:
        return Blob(self.names[index], self.contents[index])

    def byte_size(self, index: int) -> int:
        return len(self.contents[index])


@dataclass
class _JoinedStore(Store):
    names: Names
    stores: tuple[Store, Store]
    places: np.ndarray  # each image's index, counting through both stores

    def file(self, index: int) -> ImageFile:
        store, place = self._where(index)
        return store.file(place)

    def byte_size(self, index: int) -> int:
        store, place = self._where(index)
        return store.byte_size(place)

    def _where(self, index: int) -> tuple[Store, int]:
        place, (first, second) = int(self.places[index]), self.stores
        return (first, place) if place < len(first) else (second, place - len(first))


def joined_stores(first: Store, second: Store) -> Store:
    """Joins the stores of training and validation. If they share a name, every name says where its image is from."""
    train, val = list(first.names), list(second.names)
    if not set(train).isdisjoint(val):
        train, val = [f"train/{name}" for name in train], [f"val/{name}" for name in val]
    names = Names(train + val)
    joined = _JoinedStore(names, (first, second), np.arange(len(names)))
    joined.levels = first.levels
    if first.group_keys is not None and second.group_keys is not None:
        joined.group_keys = np.concatenate([first.group_keys, second.group_keys])
    return joined


@dataclass
class ListStore(Store):
    """Holds both files and images in memory."""

    names: Names
    blobs: dict[int, Blob]  # The other images are the files of their names.

    def file(self, index: int) -> ImageFile:
        return self.blobs.get(index) or Path(self.names[index])

    def byte_size(self, index: int) -> int:
        return len(self.blobs[index].content) if index in self.blobs else os.stat(self.names[index]).st_size

    def take(self, indices: Iterable[int]) -> Self:
        part = super().take(chosen := list(indices))
        part.blobs = {place: self.blobs[index] for place, index in enumerate(chosen) if index in self.blobs}
        return part
