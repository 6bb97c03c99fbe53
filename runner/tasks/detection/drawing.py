"""Draws boxes, masks and keypoints on images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw
from torchvision.ops import box_convert

from runner.coco import masks
from runner.tasks.drawing import canvas, colour_of, draw_caption

_MIN_SCORE = 0.4  # This serves a run that has no threshold of its own.
_MOST_CAPTIONS = 80
_WHITE = (255, 255, 255)


def draw_target(image: torch.Tensor, target: Mapping[str, torch.Tensor], classes: Sequence[str]) -> Image.Image:
    """Draws a training image's labels."""
    boxes = box_convert(target["boxes"], "xyxy", "xywh").tolist()
    objects = []
    for row, label in enumerate(target["labels"].tolist()):
        found = {"label": classes[label - 1], "caption": classes[label - 1], "score": 1, "bbox": boxes[row]}
        if "masks" in target:
            found["segmentation"] = masks.encode(target["masks"][row].bool().cpu().numpy())
        if "keypoints" in target:
            found["keypoints"] = [point for point in target["keypoints"][row].tolist() if point[2] > 0]
        objects.append(found)
    return draw_objects(image, objects)


def draw_boxes(image: torch.Tensor, boxes: Sequence[tuple[Any, str, str]], width: int) -> Image.Image:
    """Draws boxes with their captions and colours. A box is x, y, width and height in an image of that `width`."""
    picture, _ = canvas(image, (640, 640))
    pen, scale = ImageDraw.Draw(picture), picture.width / width
    for box, text, colour in boxes:
        x, y, across, down = (float(value) * scale for value in box)
        fill = ImageColor.getrgb(colour)[:3]
        pen.rectangle([x, y, x + max(across, 0), y + max(down, 0)], outline=fill, width=1 if fill == _WHITE else 2)
        if text and len(boxes) <= _MOST_CAPTIONS:
            draw_caption(picture, (x, y), text, fill)
    return picture


def draw_objects(
    image: torch.Tensor,
    objects: Sequence[dict[str, Any]],
    skeleton: Sequence[Sequence[int]] = (),
    min_score: float | None = None,
) -> Image.Image:
    picture, scale = canvas(image)
    min_score = _MIN_SCORE if min_score is None else min_score
    shown = sorted((found for found in objects if found["score"] >= min_score), key=lambda found: found["score"])
    line = max(2, max(picture.size) // 400)
    for found in shown:
        if "segmentation" in found:
            opacity = Image.fromarray(np.ascontiguousarray(masks.decode(found["segmentation"])) * 110)
            picture.paste(colour_of(found["label"]), mask=opacity.resize(picture.size))
    pen = ImageDraw.Draw(picture)
    for found in shown:
        colour = colour_of(found["label"])
        x, y, width, height = (value * scale for value in found["bbox"])
        pen.rectangle([x, y, x + max(width, 0), y + max(height, 0)], outline=colour, width=line)
        points = (np.reshape(found.get("keypoints", []), (-1, 3))[:, :2] * scale).tolist()
        for start, end in skeleton if points else ():
            pen.line([*points[start], *points[end]], fill=colour, width=line)
        for point in points:
            pen.circle(point, 1.5 * line, fill="white", outline="black")
        draw_caption(picture, (x, y), found.get("caption") or f"{found['label']} {found['score']:.2f}", colour)
    return picture
