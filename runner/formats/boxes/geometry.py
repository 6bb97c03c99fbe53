"""Turns the ways in which formats write a box into COCO's x, y, width and height."""

import math
from collections.abc import Sequence

from runner.errors import UserError
from runner.text import finite_number


def upright(values: object, form: str, place: str) -> list[float]:
    """Returns the box that is written in the `form` xywh, xyxy, centre or corners."""
    if not isinstance(values, list) or len(values) != (8 if form == "corners" else 4):
        raise UserError(f"{place}: a box must be four numbers, not {str(values)[:60]}.")
    box = [finite_number(value, place, "a coordinate") for value in values]
    if form == "corners":
        return hull(box)
    x, y, third, fourth = box
    if form == "xyxy":
        return [x, y, third - x, fourth - y]
    return [x - third / 2, y - fourth / 2, third, fourth] if form == "centre" else box


def hull(points: Sequence[float]) -> list[float]:
    """Returns the upright box around the points, which are given as x and y in turn."""
    xs, ys = points[0::2], points[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def as_polygon(box: Sequence[float]) -> list[float]:
    """Returns the box's four corners, as x and y in turn."""
    x, y, width, height = box
    return [x, y, x + width, y, x + width, y + height, x, y + height]


def turned_hull(x: float, y: float, width: float, height: float, radians: float) -> list[float]:
    """Returns the upright box around one that is turned about its centre (x, y)."""
    cos, sin = math.cos(radians), math.sin(radians)
    halves = [(a * width / 2, b * height / 2) for a, b in [(-1, -1), (1, -1), (1, 1), (-1, 1)]]
    return hull([value for u, v in halves for value in (x + u * cos - v * sin, y + u * sin + v * cos)])


def in_pixels(fractions: Sequence[float], size: Sequence[float]) -> list[float]:
    """Scales values that are fractions of an image's width and height in turn."""
    return [value * size[index % 2] for index, value in enumerate(fractions)]


def in_fractions(boxes: list[list[float]]) -> bool:
    return bool(boxes) and max(map(max, boxes)) <= 1.01 and any(value % 1 for box in boxes for value in box)
