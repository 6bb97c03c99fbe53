"""Checks and converts COCO's masks, which are polygons or run-length encodings (RLE)."""

import warnings
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

_MAX_COORDINATE = 10**6  # pycocotools allocates memory along each edge.


def checked(segmentation: Any, width: int, height: int) -> Any:
    """Returns polygons of three points or more, or a compressed RLE. Raises ValueError with the reason.

    pycocotools trusts its input, and can hang or write out of bounds on a bad one.
    """
    if isinstance(segmentation, list) and len(segmentation) == 1 and isinstance(segmentation[0], dict):
        segmentation = segmentation[0]
    if isinstance(segmentation, dict):
        return _checked_rle(segmentation, width, height)
    if not isinstance(segmentation, list) or not segmentation:
        raise ValueError("no mask")
    flat = not isinstance(segmentation[0], list)
    points = not flat and len(segmentation) > 2 and all(isinstance(p, list) and len(p) == 2 for p in segmentation)
    written, polygons = [segmentation] if flat or points else segmentation, []
    for polygon in written:
        try:
            values = np.array(polygon, dtype=np.float64).reshape(-1)
        except (TypeError, ValueError, OverflowError):
            raise ValueError("a polygon that is not a list of numbers") from None
        if len(values) % 2 or not (np.abs(values) <= _MAX_COORDINATE).all():
            raise ValueError("a polygon that is not pairs of finite coordinates")
        if len(values) >= 6:
            polygons.append(values.tolist())
    return polygons


def _checked_rle(rle: dict[str, Any], width: int, height: int) -> dict[str, Any]:
    counts = rle.get("counts")
    try:
        size = [int(float(side)) for side in rle["size"]]
        if isinstance(counts, str) and counts.startswith("b'"):  # A script has called str() on bytes.
            counts = counts[2:-1].replace("\\\\", "\\")
        runs = _runs(counts) if isinstance(counts, str) else [int(float(count)) for count in rle["counts"]]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError("an RLE mask without a readable size and counts") from None
    if size != [height, width]:
        raise ValueError(f"an RLE mask of size {size}, but its image's height and width are {[height, width]}")
    if sum(runs) != width * height or min(runs) < 0:
        raise ValueError("an RLE mask whose counts do not add up to its size")
    if not isinstance(counts, str):
        counts = coco_mask.frPyObjects({"size": size, "counts": runs}, height, width)["counts"].decode()  # type: ignore
    return {"size": size, "counts": counts}


def _runs(text: str) -> list[int]:
    """Returns the runs of a compressed RLE.

    A character holds five bits, and a sixth that says that more follow. From the fourth run on, a difference is stored.
    """
    runs: list[int] = []
    value = shift = 0
    for code in (byte - 48 for byte in text.encode("ascii")):
        if not 0 <= code < 64 or shift > 35:
            raise ValueError
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (1 << shift) if code & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    if shift:
        raise ValueError
    return runs


def to_rle(segmentation: Any, width: int, height: int) -> dict[str, Any]:
    """Returns the RLE of a mask that `checked` has returned."""
    if isinstance(segmentation, dict):
        return segmentation
    if not segmentation:
        return encode(np.zeros((height, width), dtype=bool))
    return union(coco_mask.frPyObjects(segmentation, height, width))  # type: ignore[arg-type]


def encode(bitmap: np.ndarray) -> dict[str, Any]:
    return _plain(coco_mask.encode(np.asfortranarray(bitmap, dtype=np.uint8)))


def encode_at(bitmap: np.ndarray, left: int, top: int, width: int, height: int) -> dict[str, Any]:
    """Returns the RLE of an image of that size, which is empty but for the bitmap at that place."""
    columns, rows = np.nonzero(np.diff(bitmap.T, axis=1, prepend=False, append=False))
    places, times = np.unique((columns + left) * height + rows + top, return_counts=True)
    changes = places[(times == 1) & (places < width * height)]  # A run may go on from one column into the next.
    runs = np.diff(changes, prepend=0, append=width * height).tolist()
    return _plain(coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width))  # type: ignore


def sampled(rle: dict[str, Any], xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Returns the mask on a grid of pixels, without decoding all of it. It is false outside the image."""
    left, top, width, height = box(rle)
    rows = np.flatnonzero((ys >= top) & (ys < top + height))
    columns = np.flatnonzero((xs >= left) & (xs < left + width))
    places = xs[columns, None] * rle["size"][0] + ys[rows]
    bitmap = np.zeros((len(ys), len(xs)), dtype=bool)
    bitmap[np.ix_(rows, columns)] = np.searchsorted(np.cumsum(_runs(rle["counts"])), places, side="right").T % 2
    return bitmap


def union(rles: list[dict[str, Any]]) -> dict[str, Any]:
    return _plain(coco_mask.merge(rles))  # type: ignore[arg-type]


def decode(rle: dict[str, Any]) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools' __array__ predates NumPy 2
        return coco_mask.decode(rle)  # type: ignore[arg-type]


def area(rle: dict[str, Any]) -> float:
    return float(coco_mask.area(rle))  # type: ignore[arg-type]


def box(segmentation: Any) -> list[float]:
    if isinstance(segmentation, dict):
        return coco_mask.toBbox(segmentation).tolist()  # type: ignore[arg-type]
    return box_around(np.concatenate([[], *segmentation]).reshape(-1, 2))


def box_around(points: np.ndarray) -> list[float]:
    return [*points.min(axis=0), *np.ptp(points, axis=0)] if len(points) else [0.0] * 4


def _plain(rle: Any) -> dict[str, Any]:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}
