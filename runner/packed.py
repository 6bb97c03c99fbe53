"""Many small byte strings in one buffer."""

import os
import zlib
from array import array
from collections.abc import Iterable, Iterator


class Packed:
    """A list of Python objects is copied into every forked loader worker as its reference counts change.
    One buffer and one array are not.
    """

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

    def checksum(self) -> int:
        return zlib.crc32(self._buffer)


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self._packed = Packed(map(os.fsencode, names))

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self._packed[index])

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def take(self, indices: Iterable[int]) -> "Names":
        part = Names(())
        part._packed = Packed(map(self._packed.__getitem__, indices))
        return part
