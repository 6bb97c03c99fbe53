"""Splits of images with boxes, masks and keypoints."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from runner.coco.annotations import Annotations
from runner.coco.reading import parse_coco
from runner.coco.scoring import COCO_LIMIT, crowding, limit_for, most_objects
from runner.config.tree import Settings, get
from runner.data.datasets import View
from runner.data.images import read_image, size_mismatch, upright_size
from runner.data.preprocessing import Preprocessing, Sizes
from runner.data.splits import Implied, Members, Samples, Split, class_mapping, digest, new_indices, numbered
from runner.data.stores import DiskStore, Store, joined_stores
from runner.errors import Problem, UserError
from runner.packed import Names
from runner.tasks.classes import SplitWithClasses
from runner.tasks.detection.dataset import ObjectDataset
from runner.tasks.detection.tiles import TiledImages, TrainingTiles, training_windows, window_labels
from runner.tasks.detection.tiling import most_in_a_tile, size_advice

_SIDE = re.compile(
    r"left|right|Left|Right|LEFT|RIGHT|(?<![A-Za-z])[lr](?![a-z])|(?<![A-Z])[LR](?![a-z])|(?<![A-Za-z])[LR](?=[A-Z])"
)
_OTHER_SIDE = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
_OTHER_SIDE |= {right: left for left, right in _OTHER_SIDE.items()}


def mirrored_keypoints(names: Sequence[str]) -> list[int] | None:
    """Returns the index of each keypoint's twin in a mirror, or None if the names do not tell."""
    twins = [_SIDE.sub(lambda side: _OTHER_SIDE[side.group()], name) for name in names]
    if twins == list(names) or sorted(twins) != sorted(names) or len(set(names)) < len(names):
        return None
    return [names.index(twin) for twin in twins]


@dataclass
class ObjectSplit(SplitWithClasses):
    label_kind = "objects"
    batches_are_alike = False
    may_hold_out_only_example = True  # Each image may have a rarest class of its own, and still share the others.

    annotations: Annotations
    store: Store | None = None  # A subclass that makes its own pixels has none.
    sigmas: Sequence[float] | None = None
    twins: list[int] | None = None  # each keypoint's twin in a mirror, if the labels state them
    groups: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.classes = self.annotations.classes

    @classmethod
    def unlabelled(cls, store: Store, classes: list[str]) -> Self:
        sizes = (upright_size(store.file(index)) for index in range(len(store)))
        images = [{"id": index, "width": width, "height": height} for index, (width, height) in enumerate(sizes)]
        return cls(parse_coco({"images": images, "categories": []}, "images").annotations, store)

    def __len__(self) -> int:
        return len(self.annotations)

    def labels(self) -> list[list[int]]:
        truth = self.annotations
        return [truth.labels[rows][~truth.crowd[rows]].tolist() for rows in map(slice, truth.starts, truth.starts[1:])]

    def class_counts(self) -> np.ndarray:
        return np.bincount(self.annotations.labels[~self.annotations.crowd], minlength=len(self.classes))

    def annotation_count(self) -> int:
        return len(self.annotations.labels)

    def keypoint_twins(self) -> list[int] | None:
        return self.twins or mirrored_keypoints(self.annotations.keypoint_names)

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
        return read_image(file, 3, at_least, self.store.levels)

    def picture(self, index: int, at_least: int | None = None) -> torch.Tensor:
        return self.pixels(index, at_least)

    def take(self, indices: np.ndarray) -> Self:
        store = None if self.store is None else self.store.take(indices)
        groups = None if self.groups is None else self.groups[indices]
        return replace(self, annotations=self.annotations.take(indices), store=store, groups=groups)

    def joined(self, other: Self) -> Self:
        if self.store is None or other.store is None:
            return super().joined(other)
        groups = None if self.groups is None or other.groups is None else np.concatenate([self.groups, other.groups])
        annotations, store = self.annotations.joined(other.annotations), joined_stores(self.store, other.store)
        return replace(self, annotations=annotations, store=store, groups=groups)

    def with_classes(self, classes: list[str], name: str) -> Self:
        truth = self.annotations
        own = truth.classes
        is_positional = truth.category_ids == list(range(len(own)))
        if is_positional and classes == numbered(len(classes)) and set(own).isdisjoint(classes):
            own = numbered(len(own))  # The model was trained on YOLO labels before they had a list of names.
        ids = dict(zip(own, truth.category_ids, strict=True))
        labels = class_mapping(own, truth.labels, classes, name)[truth.labels]
        return replace(
            self, annotations=replace(truth, classes=classes, labels=labels, category_ids=[ids.get(c) for c in classes])
        )

    def relabelled(self, members: Members) -> Self:
        truth = self.annotations
        labels = new_indices(members, len(truth.classes))[truth.labels]
        ids = [truth.category_ids[former[0]] if former else None for former in members.values()]
        truth = replace(truth, classes=list(members), category_ids=ids, labels=labels)
        return replace(self, annotations=truth.with_objects(np.flatnonzero(labels >= 0)))

    def fingerprint(self) -> str:
        truth = self.annotations
        contents = (self.store or DiskStore(Path(), Names([]))).digest()
        shapes = truth.masks and truth.masks.checksum()
        arrays = truth.sizes, truth.starts, truth.labels, truth.boxes, truth.areas, truth.crowd, truth.keypoints
        return digest(contents, self.classes, *arrays, shapes)

    def details(self) -> dict[str, Any]:
        truth = self.annotations
        points = {"keypoints": truth.keypoint_names, "skeleton": truth.skeleton} if truth.keypoint_names else {}
        return {"category_ids": truth.category_ids} | points

    def require_details(self, recorded: Mapping[str, Any]) -> None:
        if self.details().get("keypoints") != recorded.get("keypoints"):
            raise UserError(f"This data's keypoints are not the model's: {recorded.get('keypoints')}.")

    def preprocessing(self, sizes: Sizes) -> Preprocessing:
        side = sizes.image_size or 800
        whole = Preprocessing(self.label_kind, 3, side, max_size=sizes.max_size or side * 5 // 3, model_normalises=True)
        if not isinstance(sizes.tile, int):
            return whole
        limit = limit_for(most_in_a_tile(self.annotations, sizes.tile, COCO_LIMIT)) or COCO_LIMIT
        return replace(whole, max_size=side, tile=sizes.tile, tile_detections=limit)

    def dataset(self, view: View) -> ObjectDataset:
        if not view.preprocessing.tile:
            return ObjectDataset(self, view)
        return TrainingTiles(self, view) if view.training else TiledImages(self, view)

    def training_samples(self, sizes: Sizes) -> Samples:
        if not isinstance(sizes.tile, int):
            return super().training_samples(sizes)
        images, windows = training_windows(self.annotations, sizes.tile)
        return Samples(images, partial(window_labels, self.annotations, images, windows), lambda: None)

    def implied_settings(self, splits: Mapping[str, Split]) -> Implied:
        most = _most_objects(splits)
        return {"task.max_detections": (limit_for(most), f"An image has at most {most:,} objects.")}

    def advice(self, splits: Mapping[str, Split], sizes: Sizes, settings: Settings) -> list[Problem]:
        limit = get(settings, "task.max_detections")  # A task of the user's own may hold anything there.
        crowded = crowding(_most_objects(splits), limit if isinstance(limit, int) else None, "task.max_detections")
        whole = self.preprocessing(replace(sizes, tile=None))
        return crowded + size_advice(self.annotations, self.preprocessing(sizes), whole)


def _most_objects(splits: Mapping[str, Split]) -> int:
    return most_objects(*(split.annotations for split in splits.values() if isinstance(split, ObjectSplit)))


SPLIT = ObjectSplit
