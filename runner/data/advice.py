"""Notices data that the default settings would serve badly."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from runner.coco.annotations import Annotations
from runner.coco.scoring import crowding
from runner.config.tree import Settings, get
from runner.data.assembly import Data
from runner.data.images import UnreadableImage, brightest_of_sixteen_bits, upright_size
from runner.data.preprocessing import Preprocessing
from runner.data.splits import Split
from runner.data.stores import ImageFile
from runner.errors import Problem

T = TypeVar("T")

_SAMPLES = 64
_LONG = 2.0  # from this shape on, a square crop loses over half of an image
_UNEQUAL = 10
_SMALL_BOX = 8  # in pixels: one cell of the light detectors' finest feature map


def long_images(train: Split) -> list[Problem]:
    shapes = [max(size) / min(size) for size in _sampled(train, upright_size)]
    if not shapes or np.median(shapes) <= _LONG:
        return []
    message = (
        f"Most images are {np.median(shapes):.1f} times as long as they are wide, so a square crop shows the model "
        "only their middle. data.resize=squash or data.resize=pad keeps all of each."
    )
    return [Problem("warning", message)]


def dark_images(train: Split) -> list[Problem]:
    if train.store is None or train.store.white:
        return []
    brightest = max(filter(None, _sampled(train, brightest_of_sixteen_bits)), default=0)
    if not 0 < brightest < 2**14:
        return []
    bits = max(8, brightest.bit_length())
    message = (
        f"The 16-bit images reach only {brightest:,} of 65,535, so the model sees them nearly black. If they hold "
        f"{bits}-bit data, set data.pixel_max={2**bits - 1}."
    )
    return [Problem("warning", message)]


def unequal_classes(data: Data, settings: Settings) -> list[Problem]:
    train = data.splits["train"]
    if train.label_kind != "class":
        return []
    counts = train.class_counts()
    most, least = counts.argmax(), np.where(counts > 0, counts, counts.max()).argmin()
    is_weighed = get(settings, "task.class_weights") or "Balanced" in settings["sampler"]["_target_"]
    remedies = [] if is_weighed else ["task.class_weights=balanced weighs the rare classes more."]
    if not str(settings["monitor"]["metric"]).endswith(("macro_f1", "balanced_accuracy")):
        remedies.append("Top-1 hides how they fare, and monitor.metric=val/macro_f1 does not.")
    if counts[most] < _UNEQUAL * counts[least] or not remedies:
        return []
    sizes = f"{data.classes[most]} has {counts[most]:,} training images and {data.classes[least]} {counts[least]:,}"
    return [Problem("warning", f"The classes are very unequal: {sizes}. {' '.join(remedies)}")]


def _sampled(split: Split, look: Callable[[ImageFile], T]) -> list[T]:
    if not split.store:
        return []
    found = []
    for index in range(0, len(split), 1 + len(split) // _SAMPLES):
        with suppress(UnreadableImage):  # the checks report it
            found.append(look(split.store.file(index)))
    return found


def crowded_images(data: Data, limit: int | None) -> list[Problem]:
    most = max(int(np.diff(split.annotations.starts).max(initial=0)) for split in data.splits.values())  # type: ignore[attr-defined]
    message = crowding(most, limit, "task.max_detections=")
    return [Problem("warning", message)] if message else []


def small_boxes(train: Split, used: Preprocessing) -> list[Problem]:
    truth: Annotations = train.annotations  # type: ignore[attr-defined]
    if not len(truth.boxes) or not (used.size and used.max_size):
        return []
    sizes = np.maximum(truth.sizes[truth.image_of_objects()], 1)
    scales = np.minimum(used.size / sizes.min(axis=1), used.max_size / sizes.max(axis=1))
    side = float(np.median(np.sqrt(truth.boxes[:, 2:].prod(axis=1)) * scales))
    if side >= _SMALL_BOX:
        return []
    message = (
        f"At data.image_size={used.size} half of the boxes are under {side:.1f} px across, which a detector can hardly "
        f"find. data.image_size={math.ceil(used.size * 2 * _SMALL_BOX / side / 32) * 32} would make them "
        f"{2 * _SMALL_BOX} px; or cut the images into tiles."
    )
    return [Problem("warning", message)]
