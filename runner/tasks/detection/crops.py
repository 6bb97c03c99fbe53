"""Draws single objects from close up, so that even the smallest can be checked against their labels."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from runner.tasks.detection.dataset import inside
from runner.tasks.detection.review import draw_target
from runner.tasks.detection.split import ObjectSplit
from runner.tasks.detection.tiles import cut, target_of
from runner.tasks.drawing import Captioned

_SIZE = 384
_CONTEXT = 2  # A crop has this many times the object's longer side.
_LEAST_SIDE = 24


def object_crops(split: ObjectSplit, rows: np.ndarray) -> Iterator[Captioned]:
    """Yields a picture of each of these objects, with its own label alone, and its file and size as the caption."""
    truth = split.annotations
    for image, group in itertools.groupby(rows.tolist(), truth.image_of_objects().item):
        own, size = np.array(list(group)), split.stated_size(image)
        sides = np.clip(_CONTEXT * truth.boxes[own, 2:].max(axis=1), _LEAST_SIDE, max(size))
        pixels = split.pixels(image, math.ceil(min(size) * _SIZE / sides.min()))
        for row, side in zip(own, sides, strict=True):
            corner, extent = truth.boxes[row, :2], truth.boxes[row, 2:]
            crop = cut(pixels, size, np.append(corner + (extent - side) / 2, side), _SIZE)
            target = inside(target_of(truth, image, np.array([row]), crop), _SIZE, _SIZE)
            caption = f"{split.name(image)}\n{extent[0]:.0f} x {extent[1]:.0f} px at {corner[0]:.0f}, {corner[1]:.0f}"
            yield draw_target(crop.pixels, target, split.classes, named=False), caption
