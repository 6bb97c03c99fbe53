"""Holds a COCO file in compact arrays, with images and classes numbered from 0."""

import marshal
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from runner.packed import Names, Packed


@dataclass(frozen=True)
class Annotations:
    classes: list[str]
    category_ids: list[Any]  # the file's own, for each class; None for a class that it does not have
    keypoint_names: list[str]
    skeleton: list[list[int]]  # pairs of keypoint indices, from 0

    files: Names
    image_ids: Packed  # the file's own, of any type
    sizes: np.ndarray  # (images, 2): width and height; 0 where the file does not say
    starts: np.ndarray  # (images + 1): the objects of image i are starts[i]:starts[i + 1]

    labels: np.ndarray
    boxes: np.ndarray  # (objects, 4): x, y, width, height, as labelled: not clipped
    areas: np.ndarray
    crowd: np.ndarray
    masks: Packed | None  # polygons or RLE; held only for a model that predicts masks
    keypoints: np.ndarray | None  # (objects, keypoints, 3)

    def __len__(self) -> int:
        return len(self.sizes)

    def objects(self, image: int) -> range:
        return range(self.starts[image], self.starts[image + 1])

    def single_objects(self, image: int) -> np.ndarray:
        """Returns the rows of the image's objects, without its crowds."""
        first, end = self.starts[image : image + 2]
        return first + np.flatnonzero(~self.crowd[first:end])

    def image_of_objects(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def image_id(self, image: int) -> Any:
        return marshal.loads(self.image_ids[image])

    def segmentation(self, index: int) -> Any:
        assert self.masks is not None
        return marshal.loads(self.masks[index])

    def joined(self, other: Self) -> Self:
        """Adds the images of the other, which has the same classes. If they share an id, all are numbered anew."""
        ids = [*self.image_ids, *other.image_ids]
        arrays: dict[str, Any] = {
            name: np.concatenate([array, getattr(other, name)])
            for name, array in vars(self).items()
            if isinstance(array, np.ndarray)
        }
        arrays["starts"] = np.concatenate([self.starts, self.starts[-1] + other.starts[1:]])
        return replace(
            self,
            files=Names([*self.files, *other.files]),
            image_ids=Packed(ids if len(set(ids)) == len(ids) else map(marshal.dumps, range(len(ids)))),
            masks=None if self.masks is None else Packed([*self.masks, *(other.masks or ())]),
            **arrays,
        )

    def take(self, images: np.ndarray) -> Self:
        counts = np.diff(self.starts)[images]
        starts = np.concatenate([[0], np.cumsum(counts)])
        rows = np.repeat(self.starts[images] - starts[:-1], counts) + np.arange(starts[-1])
        files, ids = self.files.take(images), self.image_ids.take(images)
        return replace(self.with_objects(rows), files=files, image_ids=ids, sizes=self.sizes[images], starts=starts)

    def with_objects(self, rows: np.ndarray) -> Self:
        """Returns the same images with only these objects, which must be in order."""
        return replace(
            self,
            starts=np.searchsorted(rows, self.starts),
            labels=self.labels[rows],
            boxes=self.boxes[rows],
            areas=self.areas[rows],
            crowd=self.crowd[rows],
            masks=None if self.masks is None else self.masks.take(rows),
            keypoints=None if self.keypoints is None else self.keypoints[rows],
        )


@dataclass(frozen=True)
class Detections:
    """Holds the predicted objects of any number of images, in the pixels of the upright originals."""

    images: np.ndarray  # indices into the annotations
    labels: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray | None  # x, y, width, height
    masks: list[dict[str, Any]] | None = None  # They are RLE, since a hundred bitmaps an image would fill the memory.
    keypoints: np.ndarray | None = None

    @classmethod
    def joined(cls, parts: list["Detections"]) -> "Detections":
        def column(name: str) -> Any:
            return None if getattr(parts[0], name) is None else np.concatenate([getattr(part, name) for part in parts])

        masks = None if parts[0].masks is None else [mask for part in parts for mask in part.masks or []]
        return cls(column("images"), column("labels"), column("scores"), column("boxes"), masks, column("keypoints"))

    def records(self, classes: list[str], category_ids: list[Any]) -> list[dict[str, Any]]:
        """Returns a plain dict for each object, with the data's own category ids."""
        records = []
        for index, (label, score) in enumerate(zip(self.labels.tolist(), self.scores.tolist(), strict=True)):
            record = {"label": classes[label], "category_id": category_ids[label], "score": score}
            if self.boxes is not None:
                record["bbox"] = self.boxes[index].tolist()
            if self.masks is not None:
                record["segmentation"] = self.masks[index]
            if self.keypoints is not None:
                record["keypoints"] = self.keypoints[index].reshape(-1).tolist()
            records.append(record)
        return records
