"""Where an image's tiles lie, and which tile suits a set's objects.

A window is a square of the image: its left, top and side, in the image's own pixels. It may reach past the right and
the bottom of a smaller image. Windows of the tile's side show the small objects, and a few larger ones the large.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from runner.coco.annotations import Annotations
from runner.data.preprocessing import TILE_OVERLAP, Preprocessing
from runner.errors import Problem

_ZOOM_OUT = 4  # Each level of windows has this many times the side of the one before.

# These are sizes of objects in the model's pixels.
_TOO_SMALL = 16  # Detectors' smallest anchors have 32 px, and their finest features 4 or 8.
_WANTED = 24
_HOPELESS = 8
_MOST_ENLARGED = 2
_LEAST_GAIN = 1.5  # Tiles that enlarge the objects by less are not worth their seams.
_SMALL_QUANTILE = 0.2
_FULL_CLASS = 20  # A class with fewer objects has less of a say, since they may be slips of the hand.


def _window_sides(tile: int, longest: int) -> list[int]:
    """Returns the side of each level's windows. One window of the last level holds the whole image."""
    sides = [tile]
    while 2 * _ZOOM_OUT * sides[-1] < longest:
        sides.append(_ZOOM_OUT * sides[-1])
    return [*sides, longest] if longest > tile else sides


@lru_cache(maxsize=256)
def windows_of(width: int, height: int, tile: int, overlap: float = TILE_OVERLAP) -> np.ndarray:
    """Returns evenly spaced windows that cover the image at each level, the smallest first."""

    def starts(length: int, side: int) -> list[int]:
        spare = max(length - side, 0)
        return np.linspace(0, spare, math.ceil(spare / (side * (1 - overlap))) + 1).round().astype(int).tolist()

    sides = _window_sides(tile, max(width, height))
    return np.array([(x, y, side) for side in sides for y in starts(height, side) for x in starts(width, side)])


def objects_in(windows: np.ndarray, boxes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields, for each window, the indices of the boxes whose centres it holds."""
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    for window in windows:
        yield np.flatnonzero(((centres >= window[:2]) & (centres <= window[:2] + window[2])).all(axis=1))


def most_in_a_tile(truth: Annotations, tile: int, above: int) -> int:
    """Returns the most objects that a tile of evaluation holds, or `above` if none holds more."""
    most = above
    for image in np.flatnonzero(np.diff(truth.starts) > above).tolist():
        windows = windows_of(*truth.sizes[image].tolist(), tile)
        most = max(most, *map(len, objects_in(windows[windows[:, 2] == tile], truth.boxes[truth.objects(image)])))
    return most


def fitting_scales(sizes: np.ndarray, prep: Preprocessing) -> np.ndarray:
    """Returns the factor that brings each image to the model's scale, given its width and height."""
    assert prep.size and prep.max_size
    if prep.tile:
        return np.full(len(sizes), prep.size / prep.tile)
    sizes = np.maximum(sizes, 1)
    return np.minimum(prep.size / sizes.min(axis=1), prep.max_size / sizes.max(axis=1))


def small_side(truth: Annotations, prep: Preprocessing | None = None) -> float:
    """Returns the size of the set's small objects: in the model's pixels, or without `prep` in the images' own.

    A fifth of the objects are no larger, if every class has the same weight, as it has in AP.
    """
    sides, counted = np.sqrt(truth.boxes[:, 2:].prod(axis=1)), np.flatnonzero(~truth.crowd)
    if not len(counted):
        return math.inf
    if prep:
        sides = sides * fitting_scales(truth.sizes, prep)[truth.image_of_objects()]
    rising = counted[np.argsort(sides[counted], kind="stable")]
    labels = truth.labels[rising]
    summed = np.cumsum(1 / np.maximum(np.bincount(labels), _FULL_CLASS)[labels])
    return float(sides[rising[np.searchsorted(summed, _SMALL_QUANTILE * summed[-1])]])


def fitting_tile(truth: Annotations, whole: Preprocessing, before: Preprocessing | None = None) -> int | None:
    """Returns the tile for objects that shrinking the `whole` images makes too small, or None if it does not.

    A model that was trained `before` keeps the scale that it knows, if that is near enough to the best one.
    """
    assert whole.size
    own, shrunk = small_side(truth), small_side(truth, whole)
    if not 0 < own < math.inf:
        return None
    scale = min(_WANTED / own, max(1, _TOO_SMALL / own), _MOST_ENLARGED)
    if before and before.tile and before.size == whole.size and 0.5 <= whole.size / before.tile / scale <= 2:
        return before.tile
    if shrunk >= min(_TOO_SMALL, own) or scale * own < _LEAST_GAIN * shrunk:
        return None
    step = 32 if whole.size / scale >= 256 else 8
    return step * max(2, round(whole.size / scale / step))


def size_advice(truth: Annotations, used: Preprocessing, whole: Preprocessing) -> list[Problem]:
    """Says what the tiles do for the small objects, and warns if those stay too small."""
    assert used.size
    side, problems = small_side(truth, used), []
    if used.tile:
        gain = f": small objects have {side:.0f} px, and would have {small_side(truth, whole):.0f} without"
        message = f"Images are cut into tiles of {used.tile} px (data.tile){gain if side < math.inf else ''}."
        problems.append(Problem("info", message))
    if 0 < side < _HOPELESS:
        tile, larger = fitting_tile(truth, whole), math.ceil(used.size * _TOO_SMALL / side / 32) * 32
        if tile and tile < (used.tile or math.inf):
            keys, then = f"data.tile={tile}", small_side(truth) * used.size / tile
        else:
            keys, then = f"data.image_size={larger} data.tile={used.tile or 'none'}", side * larger / used.size
        message = (
            f"The model sees the small objects at {side:.1f} px across, and can hardly find them. {keys} would make "
            f"them {then:.0f} px."
        )
        problems.append(Problem("warning", message))
    return problems
