"""Notices objects that the default settings would serve badly."""

import math
from collections.abc import Iterable

import numpy as np

from runner.coco.annotations import Annotations
from runner.coco.scoring import crowding
from runner.data.preprocessing import Preprocessing
from runner.errors import Problem
from runner.tasks.detection.dataset import fitting_scales

_SMALL_BOX = 8  # This many pixels make one cell of the light detectors' finest feature map.


def crowded_images(splits: Iterable[Annotations], limit: int | None) -> list[Problem]:
    most = max(int(np.diff(truth.starts).max(initial=0)) for truth in splits)
    message = crowding(most, limit, "task.max_detections=")
    return [Problem("warning", message)] if message else []


def small_boxes(truth: Annotations, prep: Preprocessing) -> list[Problem]:
    if not len(truth.boxes) or not prep.size:
        return []
    scales = fitting_scales(truth.sizes, prep)[truth.image_of_objects()]
    side = float(np.median(np.sqrt(truth.boxes[:, 2:].prod(axis=1)) * scales))
    if side >= _SMALL_BOX:
        return []
    message = (
        f"At data.image_size={prep.size} half of the boxes are under {side:.1f} px across, which a detector can hardly "
        f"find. data.image_size={math.ceil(prep.size * 2 * _SMALL_BOX / side / 32) * 32} would make them "
        f"{2 * _SMALL_BOX} px; or cut the images into tiles."
    )
    return [Problem("warning", message)]
