"""Cuts large images into tiles: shifted ones with their labels for training, and overlapping ones for evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torchvision.ops import masks_to_boxes
from torchvision.transforms.v2 import functional as TF

from runner.coco import masks
from runner.coco.annotations import Annotations
from runner.data.cache import interleaved
from runner.data.datasets import View
from runner.seeds import numpy_stream
from runner.tasks.detection.dataset import ObjectDataset, Target
from runner.tasks.detection.tiling import objects_in, windows_of

if TYPE_CHECKING:
    from runner.tasks.detection.split import ObjectSplit

_SHIFT = 0.25  # Augmentation moves a window by up to this fraction of its side.
_EMPTY_PER_FILLED = 2  # An epoch has at most this many empty tiles for each one with an object.
_LEAST_VISIBLE = 0.25  # An object of which a tile shows less is not labelled there.
_LEAST_SIDE = 8  # Nor is one with fewer of the model's pixels, in a window that is there for the large objects.
_MOST_SENT = 2**25  # Workers make many batches ahead, so an image of more bytes is decoded only when its turn comes.


@dataclass(frozen=True)
class Tile:
    """A window at the model's size. What lies past the image is black."""

    pixels: torch.Tensor
    corners: np.ndarray  # x1, y1, x2, y2 of what it shows, in the image's pixels
    scale: np.ndarray  # the tile's pixels for one of the image's, across and down


def cut(pixels: torch.Tensor, image_size: tuple[int, int], window: np.ndarray, size: int) -> Tile:
    """Returns the window as a square of `size`. The `pixels` may be a shrunk copy of the image."""
    own, held, side = np.array(image_size), np.array(pixels.shape[:0:-1]), window[2]
    span = np.clip(np.rint(side * held / own), 1, held)
    # Rounding in proportion to the spare room keeps a window at the image's edge on that edge.
    start = np.rint(np.clip(window[:2] / np.maximum(own - side, 1), 0, 1) * (held - span))
    shown = np.clip(np.rint(np.minimum(own, side) * size / side), 1, size)
    (left, top), (right, bottom), (width, height) = np.array([start, start + span, shown], dtype=int).tolist()
    square = torch.zeros(size, size, 3, dtype=torch.uint8).permute(2, 0, 1)
    square[:, :height, :width] = TF.resize(interleaved(pixels[:, top:bottom, left:right]), [height, width])
    corners = np.concatenate([start * own / held, (start + span) * own / held])
    return Tile(square, corners, shown / (corners[2:] - corners[:2]))


@dataclass(frozen=True)
class TiledImage:
    """Stands for an image in an evaluation batch. It stays uint8, and its tiles are cut as they are needed."""

    pixels: torch.Tensor
    size: tuple[int, int]
    view: View

    @property
    def windows(self) -> np.ndarray:
        return windows_of(*self.size, self.view.preprocessing.tile)

    def tiles(self) -> Iterator[Tile]:
        assert self.view.preprocessing.size
        return (cut(self.pixels, self.size, window, self.view.preprocessing.size) for window in self.windows)


class TiledImages(ObjectDataset):
    """An item is a whole image, with its index and original size."""

    def __getitem__(self, index: int) -> tuple[Any, Target]:
        is_sent = 3 * self._cached_sizes[index].prod() <= _MOST_SENT
        pixels = self._cache.get(index, self._decode).numpy() if is_sent else None  # An array stays on the CPU.
        return pixels, {"index": index, "size": self.split.stated_size(index)}

    def finish(self, batch: Any) -> Any:
        images = []
        for sent, target in zip(*batch, strict=True):
            pixels = self._cache.view(target["index"], self._decode) if sent is None else torch.from_numpy(sent)
            images.append(TiledImage(pixels, target["size"], self._view))
        return images, batch[1]


def training_windows(truth: Annotations, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the image and the window of each sample of an epoch.

    The windows cover every image. If most of them are empty, further ones lie on the objects.
    """
    grids = [windows_of(width, height, tile, 0) for width, height in truth.sizes.tolist()]
    filled = sum(
        len(rows) > 0
        for image, grid in enumerate(grids)
        for rows in objects_in(grid[grid[:, 2] == tile], truth.boxes[truth.single_objects(image)])
    )
    images, windows = np.repeat(np.arange(len(truth)), list(map(len, grids))), np.concatenate(grids)
    lacking = (np.count_nonzero(windows[:, 2] == tile) - filled) // _EMPTY_PER_FILLED - filled
    if lacking <= 0 or not filled:
        return images, windows
    random = numpy_stream("tiles on objects")
    rows = np.resize(random.permutation(np.flatnonzero(~truth.crowd)), lacking)
    owners, centres = truth.image_of_objects()[rows], truth.boxes[rows, :2] + truth.boxes[rows, 2:] / 2
    corners = centres - tile * random.uniform(0.3, 0.7, (lacking, 2))  # An object must not always be in the middle.
    corners = np.clip(corners, 0, np.maximum(truth.sizes[owners] - tile, 0)).astype(int)
    return np.append(images, owners), np.vstack([windows, np.column_stack([corners, np.full(lacking, tile)])])


def window_labels(truth: Annotations, images: np.ndarray, windows: np.ndarray) -> list[list[int]]:
    """Returns the classes of each window's objects."""
    labels = []
    for image, window in zip(images.tolist(), windows, strict=True):
        rows = truth.single_objects(image)
        (inside,) = objects_in(window[None], truth.boxes[rows])
        labels.append(truth.labels[rows[inside]].tolist())
    return labels


class TrainingTiles(ObjectDataset):
    """An item is one of the `training_windows`, which augmentation shifts and zooms, with its target."""

    def __init__(self, split: "ObjectSplit", view: View) -> None:
        super().__init__(split, view)
        assert view.preprocessing.size and view.preprocessing.tile
        self._size, self._tile = view.preprocessing.size, view.preprocessing.tile
        self._images, self._windows = training_windows(split.annotations, self._tile)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Target]:
        image, (left, top, side) = int(self._images[index]), self._windows[index].tolist()
        draw_scale, draw_flip, draw_x, draw_y = torch.rand(4).tolist()
        zoomed = side / (self._scales[0] + draw_scale * (self._scales[1] - self._scales[0]))
        corner = np.array([left, top]) + (side - zoomed) / 2
        if self._view.augment != "none":
            corner += _SHIFT * side * (2 * np.array([draw_x, draw_y]) - 1)
        pixels = self._cache.view(image, self._decode)
        tile = cut(pixels, self.split.stated_size(image), np.append(corner, zoomed), self._size)
        truth = self.split.annotations
        rows = truth.single_objects(image)
        if side > self._tile:
            rows = rows[(truth.boxes[rows, 2:] * tile.scale).max(axis=1) >= _LEAST_SIDE]
        return self._augmented(tile.pixels, target_of(truth, image, rows, tile), draw_flip)


def target_of(truth: Annotations, image: int, rows: np.ndarray, tile: Tile) -> Target:
    """Returns the visible parts of those of the objects that the tile shows enough of, in the tile's pixels."""
    origin, size = tile.corners[:2], tile.pixels.shape[1]
    limits = np.tile(truth.sizes[image], 2)
    whole = np.clip(np.hstack([truth.boxes[rows, :2], truth.boxes[rows, :2] + truth.boxes[rows, 2:]]), 0, limits)
    boxes = (whole.clip(np.tile(origin, 2), np.tile(tile.corners[2:], 2)) - np.tile(origin, 2)) * np.tile(tile.scale, 2)
    extents = (whole[:, 2:] - whole[:, :2]) * tile.scale
    # No tile could show more of a long object than its own side.
    visible = ((boxes[:, 2:] - boxes[:, :2]) / np.clip(extents, 1e-6, size)).prod(axis=1)
    kept = visible >= _LEAST_VISIBLE
    is_cut = ((whole[:, :2] < origin) | (whole[:, 2:] > tile.corners[2:])).any(axis=1)[kept]
    rows = rows[kept]
    target = {
        "boxes": torch.tensor(boxes[kept], dtype=torch.float32),
        "labels": torch.tensor(truth.labels[rows] + 1),  # Label 0 is the background.
    }
    if truth.masks is not None:
        xs, ys = np.floor(origin + (np.arange(size)[:, None] + 0.5) / tile.scale).astype(int).T
        target["masks"] = torch.zeros((len(rows), size, size), dtype=torch.uint8)
        for place, row in enumerate(rows.tolist()):
            rle = masks.to_rle(truth.segmentation(row), *truth.sizes[image].tolist())
            bitmap = target["masks"][place] = torch.from_numpy(masks.sampled(rle, xs, ys))
            if is_cut[place] and masks.area(rle):  # The part of a slanted object may fill little of its box, or none.
                around = masks_to_boxes(bitmap[None])[0] + torch.tensor([0, 0, 1, 1]) if bitmap.any() else 0
                target["boxes"][place] = around
    if truth.keypoints is not None:
        points = truth.keypoints[rows]
        moved = np.concatenate([(points[..., :2] - origin) * tile.scale, points[..., 2:] > 0], axis=2)
        target["keypoints"] = torch.tensor(moved, dtype=torch.float32)
    return target
