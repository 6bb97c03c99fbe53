"""Many small byte strings in one buffer."""

import os
import zlib
from collections.abc import Iterable

import numpy as np


class Packed:
    """A list of Python objects is copied into every forked loader worker as its reference counts change.
    One buffer and one array are not.
    """

    def __init__(self, items: Iterable[bytes]) -> None:
        buffer, ends = bytearray(), [0]
        for item in items:
            buffer += item
            ends.append(len(buffer))
        self._buffer = buffer
        self._ends = np.array(ends, dtype=np.int64)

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
