"""A frozen model's features: as a dataset, and in a bounded cache on disk that all runs share."""

import hashlib
import logging
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from runner.data.datasets import InMemory, to_device
from runner.data.splits import Split

log = logging.getLogger(__name__)

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, used REAL, checksum INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS by_use ON features (used);
"""
_USED_BYTES = """
SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""


class Features(InMemory):
    def __init__(self, split: Split, features: torch.Tensor, device: torch.device) -> None:
        self.split, self.classes = split, split.classes
        self.features, self.labels = features.to(device), torch.from_numpy(split.targets).to(device)  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: np.ndarray, draws: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        rows = to_device(indices, self.labels.device)
        return self.features.index_select(0, rows), self.labels.index_select(0, rows)


class FeatureCache:
    """The least recently used features go first. Whatever is wrong with the file costs only time."""

    def __init__(self, file: Path, model: bytes, megabytes: float) -> None:
        """`model` stands for all that decides a feature, besides its image."""
        self._file, self._model, self._limit = file, model, megabytes * 2**20
        self._database: sqlite3.Connection | None = None
        if megabytes:
            with self._harmlessly():
                file.parent.mkdir(parents=True, exist_ok=True)
                self._database = sqlite3.connect(file, timeout=60)
                self._database.executescript(_SCHEMA)

    def read(self, images: Sequence[bytes], features: np.ndarray) -> np.ndarray:
        """Fills the rows of `features` that the cache has, and returns a mask of them."""
        found = np.zeros(len(images), dtype=bool)
        if self._database:
            with self._harmlessly(), self._database as database:
                keys, now = [self._key(image) for image in images], time.time()
                for row, key in enumerate(keys):
                    saved = database.execute("SELECT checksum, value FROM features WHERE key = ?", [key]).fetchone()
                    if saved and saved[0] == zlib.crc32(saved[1]):
                        features[row], found[row] = np.frombuffer(saved[1], features.dtype), True
                database.executemany("UPDATE features SET used = ? WHERE key = ?", ((now, key) for key in keys))
        return found

    def write(self, images: Sequence[bytes], features: np.ndarray) -> None:
        if self._database:
            with self._harmlessly(), self._database as database:
                rows = zip(map(self._key, images), map(np.ndarray.tobytes, features), strict=True)
                database.executemany(
                    "REPLACE INTO features VALUES (?, ?, ?, ?)",
                    ((key, time.time(), zlib.crc32(value), value) for key, value in rows),
                )
                evict = "DELETE FROM features WHERE rowid IN (SELECT rowid FROM features ORDER BY used LIMIT ?)"
                while database.execute(_USED_BYTES).fetchone()[0] > self._limit:
                    if not database.execute(evict, [len(images)]).rowcount:
                        break

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _key(self, image: bytes) -> bytes:
        return hashlib.sha256(self._model + image).digest()[:16]

    @contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            # SQLite raises the base class for a damaged file, and subclasses for a full or read-only one.
            is_damaged = type(error) is sqlite3.DatabaseError
            remedy = "Delete it" if is_damaged else "Set XDG_CACHE_HOME to a writable folder with free space"
            log.warning(f"The feature cache {self._file} cannot be used ({error}). {remedy}, to save time later.")
            self.close()
