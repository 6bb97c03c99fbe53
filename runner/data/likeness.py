"""Finds the images that look alike, in time and memory that grow in step with their number.

Every sum here is of whole numbers that a float holds exactly, so no result depends on threads or on the processor.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from runner.data.features import FeatureCache
from runner.data.images import Levels, UnreadableImage, core_range_of, deep_values, range_of, read_image
from runner.data.splits import digest
from runner.data.stores import ImageFile, Store
from runner.machine import in_threads
from runner.seeds import numpy_stream

log = logging.getLogger(__name__)

T = TypeVar("T")

# Saved runs rely on their splits staying the same, so the signature, the levels and the search can never change.
_SIDE, _FREQUENCIES = 32, 16
_TERMS = _FREQUENCIES**2
SIGNATURE = np.dtype((np.void, _TERMS + 3))  # It holds the terms, and half of the mean red, green and blue.
# These are correlations. From 0.95 on, the gap to 1 shrinks by a factor of 2.5 to 3 from each to the next.
LEVELS = (0.85, 0.9, 0.95, 0.98, 0.992, 0.997, 0.999, 0.9996, 0.99985, 0.99995)
FAINT, LOOSE, STRICT = 0, 1, 3
_OTHER_COLOUR = 24  # Images whose halved means differ by more are no strict copies, whatever their pattern.
_EXHAUSTIVE = 2048  # Up to this many images, every pair is compared.
_TREES, _LEAF = 20, 256

_STEPS = np.arange(_FREQUENCIES)
_COSINES = np.rint(1024 * np.cos(np.pi * np.outer(_STEPS, np.arange(_SIDE) + 0.5) / _SIDE))
_WEIGHTS = np.sqrt(_STEPS[:, None] ** 2 + _STEPS**2)  # Without them, the few lowest terms would decide alone.

_CACHE_MB = 2048
_BATCH = 1024
_SECONDS_BETWEEN_LINES = 5


@dataclass(frozen=True)
class CopySearch:
    cache: Path | None = None  # Signatures and finished searches are kept in this folder.

    def signatures(self, store: Store) -> np.ndarray:
        """Returns each image's signature. Only images that the cache has not met, under any name, are decoded."""
        if store.signatures is None:
            keys, rows = store.content_keys(), np.zeros((len(store), SIGNATURE.itemsize), np.int8)
            with closing(self._opened()) as cache:
                for start in _with_progress(range(0, len(store), _BATCH), f"Reading {len(store):,} images"):
                    names, part = [key.tobytes() for key in keys[start : start + _BATCH]], rows[start : start + _BATCH]
                    new = np.flatnonzero(~cache.read(names, part))
                    part[new] = _signatures_at(store, start + new)
                    new = new[part[new].any(axis=1)]  # An unreadable file may be readable next time.
                    cache.write([names[row] for row in new], part[new])
            store.signatures = rows.view(SIGNATURE)[:, 0]
        return store.signatures

    def chains(self, signatures: np.ndarray) -> np.ndarray:
        """Returns a row for each of the LEVELS, in which images share a number if a chain of such pairs links them."""
        distinct, places = np.unique(signatures, return_inverse=True)  # Sorted, they forget the order of the files.
        rows = distinct.view(np.int8).reshape(len(distinct), SIGNATURE.itemsize)
        found, name = np.empty((1, len(LEVELS) * len(rows)), np.int32), [f"{digest(rows)} at {LEVELS}".encode()]
        with closing(self._opened()) as cache:
            if not cache.read(name, found)[0]:
                found[0] = _chains(rows).ravel()
                cache.write(name, found)
        chains = found.reshape(len(LEVELS), len(rows))[:, places]
        blank = np.flatnonzero(np.count_nonzero(rows[:, :_TERMS], axis=1)[places] == 0)
        chains[:, blank] = len(rows) + blank  # An image without a pattern resembles no other.
        return chains

    def _opened(self) -> FeatureCache:
        return FeatureCache(Path(self.cache or "", "copies.sqlite"), b"", _CACHE_MB if self.cache else 0)


def _signatures_at(store: Store, indices: np.ndarray) -> np.ndarray:
    found = in_threads(lambda place: signature(store.file(int(indices[place]))), range(len(indices)))
    return np.fromiter(found, (np.int8, SIGNATURE.itemsize), len(indices))


def signature(file: ImageFile) -> np.ndarray:
    """Returns the lowest DCT terms of a grey thumbnail, and the mean colour. An unreadable image gives zeros."""
    found = np.zeros(SIGNATURE.itemsize, np.int8)
    with suppress(UnreadableImage):  # The checks report it.
        small = _clear_thumbnail(file)
        grey = small @ [77.0, 150.0, 29.0]
        if np.ptp(grey) > 2 * 256:  # Anything fainter is rounding.
            terms = _WEIGHTS * (_COSINES @ (grey - grey.sum() // grey.size) @ _COSINES.T)
            found[:_TERMS] = np.rint(terms.ravel() * (127 / max(1, np.abs(terms).max())))
        found[_TERMS:] = small.sum(axis=(0, 1)) // (2 * _SIDE**2)
    return found


def _clear_thumbnail(file: ImageFile) -> np.ndarray:
    """Scales a deep image that is faint or has no usual scale by its own range. The set around it must not matter."""
    small = None
    with suppress(UnreadableImage):
        small = _thumbnail(file)
    if (small is None or np.ptp(small) < 64) and (values := deep_values(file)) is not None:
        black, white = core_range_of(values) if small is None else range_of(values)
        if black < white:
            return _thumbnail(file, (black, white))
    return _thumbnail(file) if small is None else small


def _thumbnail(file: ImageFile, levels: Levels | None = None) -> np.ndarray:
    pixels = read_image(file, 3, 2 * _SIDE, levels).permute(1, 2, 0).numpy()
    return np.asarray(Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))


def _chains(rows: np.ndarray) -> np.ndarray:
    """Keeps only a spanning forest of the closest pairs, which links the same images at each level as all pairs do."""
    from scipy import sparse  # It is slow to import.
    from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

    forest = sparse.csr_array((len(rows), len(rows)))
    for leaves in _partitions(rows[:, :_TERMS]):
        first, second, distances = map(np.concatenate, zip(*(_close_pairs(rows, leaf) for leaf in leaves), strict=True))
        forest = minimum_spanning_tree(forest.maximum(sparse.csr_array((distances, (first, second)), forest.shape)))
    links = [(forest > 0) != (forest > distance) for distance in range(len(LEVELS), 0, -1)]
    return np.array([connected_components(within, directed=False)[1] for within in links])


def _partitions(terms: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yields several ways to divide the images into small sets, so that a close pair shares a set in at least one.

    Each is a random projection tree, which halves the images again and again along random directions.
    """
    everything = np.arange(len(terms), dtype=np.int32)
    if len(terms) <= _EXHAUSTIVE:
        yield [everything]
        return
    depth = ((len(terms) - 1) // _LEAF).bit_length()
    for tree in _with_progress(range(_TREES), f"Comparing {len(terms):,} images"):
        directions = numpy_stream("near copies", tree).choice([-1, 1], (_TERMS, depth)).astype(np.float32)
        heights = np.concatenate([terms[start : start + _BATCH] @ directions for start in everything[::_BATCH]])
        leaves = [everything]
        for height in heights.T:
            ordered = (leaf[np.argsort(height[leaf], kind="stable")] for leaf in leaves)
            leaves = [half for leaf in ordered for half in np.array_split(leaf, 2)]
        yield [np.sort(leaf) for leaf in leaves]


def _close_pairs(rows: np.ndarray, leaf: np.ndarray) -> tuple[Any, Any, Any]:
    """Returns pairs of the leaf's images, each with a distance: 1 at the highest level, and 1 more for each below."""
    terms, colours = rows[leaf, :_TERMS].astype(np.float32), rows[leaf, _TERMS:]
    products = terms @ terms.T
    lengths = np.sqrt(np.maximum(products.diagonal(), 1))
    correlations = products / np.outer(lengths, lengths)
    first, second = np.divmod(np.flatnonzero(correlations >= LEVELS[0]), len(leaf))
    first, second = first[first < second], second[first < second]
    reached = np.searchsorted(np.array(LEVELS, np.float32), correlations[first, second], side="right")
    distances = len(LEVELS) + 1.0 - reached
    other_colour = np.abs(colours[first] - colours[second]).max(axis=1) > _OTHER_COLOUR
    distances[other_colour] = np.maximum(distances[other_colour], len(LEVELS) - STRICT + 1)
    if len(first) > 4 * len(leaf):  # Among plain images, the pairs would fill the memory.
        from scipy import sparse
        from scipy.sparse.csgraph import minimum_spanning_tree

        tree = minimum_spanning_tree(sparse.csr_array((distances, (first, second)), products.shape)).tocoo()
        first, second, distances = tree.row, tree.col, tree.data
    return leaf[first], leaf[second], distances


def _with_progress(steps: Sequence[T], doing: str) -> Iterator[T]:
    said = time.monotonic()
    for done, step in enumerate(steps):
        if time.monotonic() - said >= _SECONDS_BETWEEN_LINES:
            log.info(f"{doing} to find near copies: {done / len(steps):.0%}.")
            said = time.monotonic()
        yield step
