"""Holds many small byte strings or names in one buffer.

A list of Python objects is copied into every forked loader worker as its reference counts change. A buffer is not.
"""

import os
import zlib
from array import array
from collections.abc import Iterable, Iterator


class Packed:
    def __init__(self, items: Iterable[bytes]) -> None:
        buffer, ends = bytearray(), array("q", [0])
        for item in items:
            buffer += item
            ends.append(len(buffer))
        self._buffer = buffer
        self._ends = ends

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(self._buffer[self._ends[index] : self._ends[index + 1]])

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))

    def take(self, indices: Iterable[int]) -> "Packed":
        return Packed(map(self.__getitem__, indices))

    def checksum(self) -> int:
        return zlib.crc32(self._buffer)


class Names:
    def __init__(self, names: Iterable[str | bytes]) -> None:
        self._packed = Packed(map(os.fsencode, names))

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self._packed[index])

    def __iter__(self) -> Iterator[str]:
        return map(os.fsdecode, self._packed)

    def take(self, indices: Iterable[int]) -> "Names":
        return Names(map(self._packed.__getitem__, indices))
