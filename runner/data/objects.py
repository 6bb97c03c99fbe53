"""Detection data: images with boxes, masks and keypoints, kept in step through augmentation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as TF

from runner.coco import masks
from runner.coco.annotations import Annotations
from runner.data.augmentation import transformed_objects
from runner.data.cache import ImageCache
from runner.data.images import read_image, size_mismatch, upright_size
from runner.data.preprocessing import Prepared, Preprocessing, Sizes, View
from runner.data.splits import Split, class_mapping, digest, numbered
from runner.data.stores import DiskStore, Store, joined_stores
from runner.errors import UserError
from runner.packed import Names

_STRONG_SCALES = (0.5, 1.6)
_MIN_SIDE = 0.5  # in pixels, after clipping and augmentation; torchvision raises on a box with none
_SIDE = re.compile(
    r"left|right|Left|Right|LEFT|RIGHT|(?<![A-Za-z])[lr](?![a-z])|(?<![A-Z])[LR](?![a-z])|(?<![A-Za-z])[LR](?=[A-Z])"
)
_OTHER_SIDE = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
_OTHER_SIDE |= {right: left for left, right in _OTHER_SIDE.items()}


def mirrored_keypoints(names: Sequence[str]) -> list[int] | None:
    """Each keypoint's twin in a mirror, by name. None if the names do not say."""
    twins = [_SIDE.sub(lambda side: _OTHER_SIDE[side.group()], name) for name in names]
    if twins == list(names) or sorted(twins) != sorted(names) or len(set(names)) < len(names):
        return None
    return [names.index(twin) for twin in twins]


@dataclass
class ObjectSplit(Split):
    label_kind = "objects"

    annotations: Annotations
    store: Store | None = None  # None for a subclass that makes its own pixels
    sigmas: Sequence[float] | None = None
    twins: list[int] | None = None  # each keypoint's in a mirror, if the labels state them

    def __post_init__(self) -> None:
        self.classes = self.annotations.classes

    def __len__(self) -> int:
        return len(self.annotations)

    def labels(self) -> list[list[int]]:
        truth = self.annotations
        return [truth.labels[rows][~truth.crowd[rows]].tolist() for rows in map(slice, truth.starts, truth.starts[1:])]

    def class_counts(self) -> np.ndarray:
        return np.bincount(self.annotations.labels[~self.annotations.crowd], minlength=len(self.classes))

    def annotation_count(self) -> int:
        return len(self.annotations.labels)

    def aspect_ratios(self) -> np.ndarray:
        return self.annotations.sizes[:, 0] / np.maximum(self.annotations.sizes[:, 1], 1)

    def stated_size(self, index: int) -> tuple[int, int]:
        width, height = self.annotations.sizes[index].tolist()
        return width, height

    def pixels(self, index: int, at_least: int | None = None) -> torch.Tensor:
        assert self.store is not None
        file = self.store.file(index)
        if mismatch := size_mismatch(file, upright_size(file), self.stated_size(index)):
            raise UserError(mismatch)
        return read_image(file, 3, at_least, self.store.white)

    def picture(self, index: int, at_least: int | None = None) -> torch.Tensor:
        return self.pixels(index, at_least)

    def take(self, indices: np.ndarray) -> Self:
        store = None if self.store is None else self.store.take(indices)
        return replace(self, annotations=self.annotations.take(indices), store=store)

    def joined(self, other: Self) -> Self:
        if self.store is None or other.store is None:
            return super().joined(other)
        return replace(
            self, annotations=self.annotations.joined(other.annotations), store=joined_stores(self.store, other.store)
        )

    def with_classes(self, classes: list[str], name: str) -> Self:
        truth = self.annotations
        own = truth.classes
        if (
            truth.category_ids == list(range(len(own)))
            and classes == numbered(len(classes))
            and set(own).isdisjoint(classes)
        ):
            own = numbered(len(own))  # the model was trained on YOLO labels before they had a list of names
        ids = dict(zip(own, truth.category_ids, strict=True))
        labels = class_mapping(own, truth.labels, classes, name)[truth.labels]
        return replace(
            self, annotations=replace(truth, classes=classes, labels=labels, category_ids=[ids.get(c) for c in classes])
        )

    def fingerprint(self) -> str:
        truth = self.annotations
        contents = (self.store or DiskStore(Path(), Names([]))).digest()
        shapes = truth.masks and truth.masks.checksum()
        return digest(
            contents,
            self.classes,
            truth.sizes,
            truth.starts,
            truth.labels,
            truth.boxes,
            truth.areas,
            truth.crowd,
            truth.keypoints,
            shapes,
        )

    def details(self) -> dict[str, Any]:
        truth = self.annotations
        points = {"keypoints": truth.keypoint_names, "skeleton": truth.skeleton} if truth.keypoint_names else {}
        return {"category_ids": truth.category_ids} | points

    def preprocessing(self, sizes: Sizes) -> Preprocessing:
        side = sizes.image_size or 800
        return Preprocessing("detection", 3, side, max_size=sizes.max_size or side * 5 // 3)

    def dataset(self, view: View) -> "Objects":
        return Objects(self, view)


class Objects(Prepared):
    """Items are (image, target) as torchvision's detectors take them, already at the model's size.

    A training target has boxes (x1, y1, x2, y2), labels (from 1) and, where the model predicts them, masks
    and keypoints. An evaluation target has the image's index and its original size.
    """

    def __init__(self, split: ObjectSplit, view: View) -> None:
        self.split = split
        self.classes = split.classes
        self._view = view
        self._twins = split.twins or mirrored_keypoints(split.annotations.keypoint_names)
        self._flip = (
            view.augment != "none" and view.flip and (self._twins is not None or split.annotations.keypoints is None)
        )
        self._scales = {"none": (1.0, 1.0), "basic": view.scale_range, "strong": _STRONG_SCALES}[view.augment]
        self._colour = v2.RandomApply([v2.ColorJitter(0.3, 0.3, 0.3, 0.03)], p=0.8)

        sizes, prep = np.maximum(split.annotations.sizes, 1), view.preprocessing
        assert prep.size and prep.max_size
        self._fit = np.minimum(prep.size / sizes.min(axis=1), prep.max_size / sizes.max(axis=1))
        # Held at the largest size that any draw needs, and never above the original.
        self._held = np.maximum(np.rint(sizes * np.minimum(self._fit * max(self._scales), 1)[:, None]), 1).astype(
            np.int64
        )
        self._cache = ImageCache(3 * self._held.prod(axis=1), view.cache_mb)

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, Any]]:
        original = self.split.stated_size(index)
        draw_scale, draw_flip, draw_x, draw_y = torch.rand(4).tolist()
        scale = self._fit[index] * (self._scales[0] + draw_scale * (self._scales[1] - self._scales[0]))
        width, height = (max(1, round(side * scale)) for side in original)
        image = TF.resize(self._cache.get(index, self._decode), [height, width])
        if not self._view.training:
            return image, {"index": index, "size": original}

        target = self._target(index, width, height)
        if self._view.augment == "strong":
            crop_width, crop_height = (
                min(now, max(1, round(side * self._fit[index])))
                for now, side in zip((width, height), original, strict=True)
            )
            left, top = int(draw_x * (width - crop_width + 1)), int(draw_y * (height - crop_height + 1))
            image = self._colour(TF.crop(image, top, left, crop_height, crop_width))
            _crop(target, left, top, crop_width, crop_height)
            width, height = crop_width, crop_height
        if self._flip and draw_flip < 0.5:
            image = TF.horizontal_flip(image)
            _mirror(target, width, self._twins)
        if self._view.transforms:
            image, target = transformed_objects(self._view, image, _inside(target, width, height))
            height, width = image.shape[1:]
        return image, _inside(target, width, height)

    def finish(self, batch: Any) -> Any:
        return [image.float().div_(255) for image in batch[0]], batch[1]

    def _decode(self, index: int) -> torch.Tensor:
        width, height = self._held[index].tolist()
        return TF.resize(self.split.pixels(index, min(width, height)), [height, width])

    def _target(self, index: int, width: int, height: int) -> dict[str, torch.Tensor]:
        truth, original = self.split.annotations, self.split.stated_size(index)
        rows = [row for row in truth.objects(index) if not truth.crowd[row]]
        scale = np.array([width / original[0], height / original[1]])
        corner, extent = truth.boxes[rows, :2], truth.boxes[rows, 2:]
        target = {
            "boxes": torch.tensor(np.hstack([corner * scale, (corner + extent) * scale]), dtype=torch.float32),
            "labels": torch.tensor(truth.labels[rows] + 1),  # 0 is the background
        }
        if truth.masks is not None:
            target["masks"] = torch.zeros((len(rows), height, width), dtype=torch.uint8)
            for place, row in enumerate(rows):
                bitmap = torch.from_numpy(masks.decode(masks.to_rle(truth.segmentation(row), *original)))
                target["masks"][place] = TF.resize(bitmap[None], [height, width], InterpolationMode.NEAREST_EXACT)[0]
        if truth.keypoints is not None:
            points = truth.keypoints[rows]
            target["keypoints"] = torch.tensor(
                np.concatenate([points[..., :2] * scale, points[..., 2:] > 0], axis=2), dtype=torch.float32
            )
        return target


def _crop(target: dict[str, torch.Tensor], left: int, top: int, width: int, height: int) -> None:
    target["boxes"] -= torch.tensor([left, top, left, top])
    if "masks" in target:
        target["masks"] = TF.crop(target["masks"], top, left, height, width)
    if "keypoints" in target:
        target["keypoints"] -= torch.tensor([left, top, 0])


def _mirror(target: dict[str, torch.Tensor], width: int, twins: list[int] | None) -> None:
    target["boxes"][:, [0, 2]] = width - target["boxes"][:, [2, 0]]
    if "masks" in target:
        target["masks"] = TF.horizontal_flip(target["masks"])
    if "keypoints" in target:
        target["keypoints"] = target["keypoints"][:, twins]
        target["keypoints"][..., 0] = width - target["keypoints"][..., 0]


def _inside(target: dict[str, torch.Tensor], width: int, height: int) -> dict[str, torch.Tensor]:
    """Clips boxes to the image, drops the objects that leaves empty, and hides keypoints outside it."""
    limit = torch.tensor([width, height], dtype=torch.float32)
    boxes = target["boxes"] = target["boxes"].clamp(min=0).minimum(limit.repeat(2))
    if "keypoints" in target:
        points = target["keypoints"]
        seen = (points[..., 2] > 0) & ((points[..., :2] >= 0) & (points[..., :2] <= limit)).all(dim=-1)
        target["keypoints"] = points * seen[..., None]
    keep = (boxes[:, 2:] - boxes[:, :2] >= _MIN_SIDE).all(dim=1)
    return {name: value[keep] for name, value in target.items()}
