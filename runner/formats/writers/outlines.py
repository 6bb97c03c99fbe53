"""Turns a predicted mask into polygons with few enough points to correct by hand."""

from functools import reduce
from typing import Any

import numpy as np
from contourpy import contour_generator
from scipy.spatial import KDTree

from runner.coco import masks
from runner.formats.boxes.geometry import as_polygon

_TOLERANCE = 0.6  # in pixels. It is just enough to straighten the stairs of a slanted edge.


def outlines(found: dict[str, Any]) -> list[np.ndarray]:
    """Returns a polygon for each part of the object's mask, or its box if the mask is empty."""
    left, top, width, height = map(int, masks.box(found["segmentation"]))
    if not width:
        return [np.reshape(as_polygon(found["bbox"]), (4, 2))]
    patch = np.pad(masks.decode(found["segmentation"])[top : top + height, left : left + width], 1)
    parts: Any = contour_generator(z=patch, fill_type="OuterOffset").filled(0.5, 2)
    # A part is its outer ring and then its holes. The contours count from the centre of the padding's first pixel.
    return [
        joined([_simplified(ring) for ring in np.split(points, starts[1:-1])]) + np.array([left, top]) - 0.5
        for points, starts in zip(*parts, strict=True)
    ]


def joined(polygons: list[np.ndarray]) -> np.ndarray:
    """Returns one polygon, in which a seam with no area leads to each further part or hole and back."""

    def join(whole: np.ndarray, part: np.ndarray) -> np.ndarray:
        distances, nearest = KDTree(whole).query(part)
        entry = int(np.argmin(distances))
        leaving = nearest[entry]
        return np.concatenate([whole[: leaving + 1], part[entry:], part[: entry + 1], whole[leaving:]])

    return reduce(join, polygons)


def _simplified(ring: np.ndarray) -> np.ndarray:
    """Drops points by Douglas and Peucker's method. The ring ends with its first point, and the result does not."""
    kept, spans = [0], [(0, len(ring) - 1)]
    while spans:
        first, last = spans.pop()
        chord, offsets = ring[last] - ring[first], ring[first : last + 1] - ring[first]
        along = np.clip(offsets @ chord / (chord @ chord or 1), 0, 1)
        gaps = np.linalg.norm(offsets - along[:, None] * chord, axis=1)
        if gaps.max() > _TOLERANCE:
            kept.append(middle := first + int(gaps.argmax()))
            spans += [(first, middle), (middle, last)]
    return ring[sorted(kept)] if len(kept) > 3 else ring[:-1]
