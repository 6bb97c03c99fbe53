"""Runs a detector on an image's tiles, and gives the objects of the whole image."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from runner.coco import masks
from runner.coco.annotations import Detections
from runner.tasks.detection.predictions import in_original
from runner.tasks.detection.stitching import stitch
from runner.tasks.detection.tiles import TiledImage

_TILES_AT_ONCE = 4


def predict_on_tiles(model: nn.Module, image: TiledImage, index: int, iou_type: str, limit: int) -> Detections:
    """Returns the `limit` most confident objects, and any further sure ones, in the whole image's pixels."""
    per_tile: list[Detections] = []
    corners, factors, cutter = [], [], image.tiles()
    while batch := list(itertools.islice(cutter, _TILES_AT_ONCE)):
        inputs = [tile.pixels.to(image.view.device).float().div_(255) for tile in batch]
        for tile, given, output in zip(batch, inputs, model(inputs), strict=True):
            per_tile.append(in_original(output, given, {"index": len(per_tile), "size": given.shape[1:]}, iou_type))
            corners.append(tile.corners)
            factors.append(tile.scale)
    found = Detections.joined(per_tile)
    assert found.boxes is not None
    views, scales = np.array(corners)[found.images], np.array(factors)[found.images]
    on_tiles = np.stack([found.boxes[:, :2], found.boxes[:, :2] + found.boxes[:, 2:]])
    boxes = np.hstack([*(views[:, :2] + on_tiles / scales).clip(views[:, :2], views[:, 2:])])
    shown = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))  # The others lie on the padding.

    scores, labels, tiles = found.scores[shown], found.labels[shown], found.images[shown]
    objects = stitch(boxes[shown], scores, labels, tiles, np.array(corners), image.windows[:, 2], limit)
    parts = [shown[own] for own in objects.parts]
    whole = Detections(
        images=np.full(len(parts), index),
        labels=found.labels[[own[0] for own in parts]],
        scores=objects.scores,
        boxes=np.hstack([objects.boxes[:, :2], objects.boxes[:, 2:] - objects.boxes[:, :2]]),
    )
    if found.masks is not None:
        placed = ([_placed(found.masks[row], views[row], scales[row], image.size) for row in own] for own in parts)
        whole = replace(whole, masks=list(map(masks.union, placed)))
    if found.keypoints is not None:
        points = found.keypoints.copy()
        points[..., :2] = views[:, None, :2] + points[..., :2] / scales[:, None]
        chosen = [_best_seen(points[own], views[own]) for own in parts]
        whole = replace(whole, keypoints=np.reshape(chosen, (len(parts), *points.shape[1:])))
    return whole


def _placed(rle: dict[str, Any], view: np.ndarray, scale: np.ndarray, size: tuple[int, int]) -> dict[str, Any]:
    """Returns a tile's mask as one of the whole image. Only the part around the object becomes a bitmap."""
    box, origin = np.reshape(masks.box(rle), (2, 2)), view[:2]
    first = np.ceil(origin + box[0] / scale - 0.5).astype(int)
    end = np.ceil(np.minimum(origin + box.sum(axis=0) / scale, view[2:]) - 0.5).astype(int)
    if (end <= first).any():
        return masks.encode_at(np.zeros((0, 0), dtype=bool), 0, 0, *size)
    # The border lets the region reach a fraction of a pixel past the tile.
    border = int(np.ceil(scale.max()))
    bitmap = Image.fromarray(np.pad(masks.decode(rle) * 255, border, mode="edge"))
    left, top, right, bottom = ((np.array([first, end]) - origin) * scale + border).reshape(-1).tolist()
    width, height = (end - first).tolist()
    resized = bitmap.resize((width, height), Image.Resampling.BILINEAR, (left, top, right, bottom))
    return masks.encode_at(np.asarray(resized) > 127, int(first[0]), int(first[1]), *size)


def _best_seen(points: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Returns each keypoint from the part that is surest of it, and then has it farthest from its tile's edges."""
    room = np.minimum(points[..., :2] - views[:, None, :2], views[:, None, 2:] - points[..., :2]).min(axis=2)
    points[..., 2] *= room >= 0  # The padding lies outside the picture.
    best = np.lexsort((room, points[..., 2]), axis=0)[-1]
    return points[best, np.arange(points.shape[1])]
