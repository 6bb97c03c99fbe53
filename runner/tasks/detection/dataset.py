"""Prepares images for a detector, and keeps their boxes, masks and keypoints in step through augmentation."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as TF

from runner.coco import masks
from runner.data.augmentation import as_pixels, call_transform
from runner.data.cache import ImageCache
from runner.data.datasets import Prepared, View
from runner.errors import UserError
from runner.tasks.detection.tiling import fitting_scales

if TYPE_CHECKING:
    from runner.tasks.detection.split import ObjectSplit

_STRONG_SCALES = (0.5, 1.6)
_MIN_SIDE = 0.5  # A box must keep this many pixels, because torchvision raises on one with none.

Target = dict[str, Any]


class ObjectDataset(Prepared):
    """Items are (image, target) as torchvision's detectors take them, already at the model's size.

    A training target has boxes (x1, y1, x2, y2), labels (from 1) and, where the model predicts them, masks
    and keypoints. An evaluation target has the image's index and its original size.
    """

    def __init__(self, split: "ObjectSplit", view: View) -> None:
        self.split = split
        self.classes = split.classes
        self._view = view
        self._twins = split.keypoint_twins()
        can_mirror = self._twins is not None or split.annotations.keypoints is None
        self._flip = view.augment != "none" and view.flip and can_mirror
        self._scales = {"none": (1.0, 1.0), "basic": view.scale_range, "strong": _STRONG_SCALES}[view.augment]
        self._colour = v2.RandomApply([v2.ColorJitter(0.3, 0.3, 0.3, 0.03)], p=0.8)

        sizes = np.maximum(split.annotations.sizes, 1)
        self._fit = fitting_scales(sizes, view.preprocessing)
        # An image is cached at the largest size that any draw needs, and never above its own.
        cached_scales = np.minimum(self._fit * max(self._scales), 1)
        self._cached_sizes = np.maximum(np.rint(sizes * cached_scales[:, None]), 1).astype(np.int64)
        disk = view.cache_disk if view.training and view.preprocessing.tile else 0  # Each tile needs its image again.
        self._cache = ImageCache(3 * self._cached_sizes.prod(axis=1), view.cache_mb, disk)

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Target]:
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
            image = TF.crop(image, top, left, crop_height, crop_width)
            _crop(target, left, top, crop_width, crop_height)
        return self._augmented(image, target, draw_flip)

    def _augmented(self, image: torch.Tensor, target: Target, draw_flip: float) -> tuple[torch.Tensor, Target]:
        """Applies the steps that follow scaling and cropping."""
        height, width = image.shape[1:]
        if self._view.augment == "strong":
            image = self._colour(image)
        if self._flip and draw_flip < 0.5:
            image = TF.horizontal_flip(image)
            _mirror(target, width, self._twins)
        if self._view.transforms:
            image, target = _transformed(self._view, image, inside(target, width, height))
            height, width = image.shape[1:]
        return image, inside(target, width, height)

    def finish(self, batch: Any) -> Any:
        return [image.float().div_(255) for image in batch[0]], batch[1]

    def _decode(self, index: int) -> torch.Tensor:
        width, height = self._cached_sizes[index].tolist()
        return TF.resize(self.split.pixels(index, min(width, height)), [height, width])

    def _target(self, index: int, width: int, height: int) -> Target:
        truth, original = self.split.annotations, self.split.stated_size(index)
        rows = truth.single_objects(index).tolist()
        scale = np.array([width / original[0], height / original[1]])
        corner, extent = truth.boxes[rows, :2], truth.boxes[rows, 2:]
        target = {
            "boxes": torch.tensor(np.hstack([corner * scale, (corner + extent) * scale]), dtype=torch.float32),
            "labels": torch.tensor(truth.labels[rows] + 1),  # Label 0 is the background.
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


def _transformed(view: View, image: torch.Tensor, target: Target) -> tuple[torch.Tensor, Target]:
    """Applies the user's transforms. Keypoints could not swap sides in a mirror, so with them nothing may move."""
    boxes = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=tuple(image.shape[1:]))
    result, moving = tv_tensors.Image(image), {"boxes": boxes, "labels": target["labels"]}
    if "masks" in target:
        moving["masks"] = tv_tensors.Mask(target["masks"])
    for transform in view.transforms:
        if type(transform).__module__ == "torchvision.transforms.transforms":
            raise UserError(
                f"data.transforms: only the {type(transform).__name__} of torchvision.transforms.v2 moves boxes."
            )
        result, moving = call_transform(transform, result, moving)
    moved = {name: value.as_subclass(torch.Tensor) for name, value in moving.items()}
    if "keypoints" in target and (result.shape != image.shape or not torch.equal(moved["boxes"], target["boxes"])):
        raise UserError("data.transforms cannot move keypoints. Keep to those that change colours, or blur.")
    return as_pixels(result, len(image)), target | moved


def _crop(target: Target, left: int, top: int, width: int, height: int) -> None:
    target["boxes"] -= torch.tensor([left, top, left, top])
    if "masks" in target:
        target["masks"] = TF.crop(target["masks"], top, left, height, width)
    if "keypoints" in target:
        target["keypoints"] -= torch.tensor([left, top, 0])


def _mirror(target: Target, width: int, twins: list[int] | None) -> None:
    target["boxes"][:, [0, 2]] = width - target["boxes"][:, [2, 0]]
    if "masks" in target:
        target["masks"] = TF.horizontal_flip(target["masks"])
    if "keypoints" in target:
        target["keypoints"] = target["keypoints"][:, twins]
        target["keypoints"][..., 0] = width - target["keypoints"][..., 0]


def inside(target: Target, width: int, height: int) -> Target:
    """Clips boxes to the image, drops the objects that leaves empty, and hides keypoints outside it."""
    limit = torch.tensor([width, height], dtype=torch.float32)
    boxes = target["boxes"] = target["boxes"].clamp(min=0).minimum(limit.repeat(2))
    if "keypoints" in target:
        points = target["keypoints"]
        seen = (points[..., 2] > 0) & ((points[..., :2] >= 0) & (points[..., :2] <= limit)).all(dim=-1)
        target["keypoints"] = points * seen[..., None]
    keep = (boxes[:, 2:] - boxes[:, :2] >= _MIN_SIDE).all(dim=1)
    return {name: value[keep] for name, value in target.items()}
