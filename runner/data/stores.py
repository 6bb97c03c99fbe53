"""Where a split's encoded images lie. Nothing else assumes that an image has a path."""

import hashlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, Protocol

from runner.packed import Names, Packed

_HASHED_FILES = 500
_HASHED_BYTES = 2**16


class ImageFile(Protocol):
    """A path, or anything else that opens as one does. Messages name it by its `str`."""

    def open(self, mode: Literal["rb"]) -> IO[bytes]: ...


@dataclass(frozen=True)
class Blob:
    name: str
    content: bytes

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return self.name


class Store(ABC):
    names: Names

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def file(self, index: int) -> ImageFile: ...

    @abstractmethod
    def byte_size(self, index: int) -> int:
        """Raises OSError if the image is not there."""

    @abstractmethod
    def take(self, indices: Iterable[int]) -> "Store": ...

    def digest(self) -> str:
        """Every image's size, and the first bytes of evenly spaced ones: reading all would take too long."""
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

    def take(self, indices: Iterable[int]) -> "DiskStore":
        return DiskStore(self.root, Names(self.names[index] for index in indices))


@dataclass
class MemoryStore(Store):
    names: Names
    contents: Packed

    def file(self, index: int) -> Blob:
        return Blob(self.names[index], self.contents[index])

    def byte_size(self, index: int) -> int:
        return len(self.contents[index])

    def take(self, indices: Iterable[int]) -> "MemoryStore":
        chosen = list(indices)
        return MemoryStore(Names(self.names[i] for i in chosen), Packed(self.contents[i] for i in chosen))
