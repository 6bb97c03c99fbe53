"""Draws predictions on images."""

import colorsys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

from runner.coco import masks
from runner.seeds import derive
from runner.text import printable

_SIDES = (384, 1600)  # the longer side of a picture: room for a caption, and a small file
_MIN_SCORE = 0.4  # for a run that has no threshold of its own
_MOST_CAPTIONS = 80
_WHITE = (255, 255, 255)
Colour = tuple[int, int, int]


def thumbnail(image: torch.Tensor, side: int = 256) -> Image.Image:
    """With that longer side. The pixels of a tiny image stay sharp."""
    picture, _ = _canvas(image, (side, side))
    return picture


def draw_boxes(image: torch.Tensor, boxes: Sequence[tuple[Any, str, str]], width: int) -> Image.Image:
    """Each is x, y, width and height in an image of that `width`, with its caption and colour."""
    picture, _ = _canvas(image, (640, 640))
    pen, scale = ImageDraw.Draw(picture), picture.width / width
    for box, text, colour in boxes:
        x, y, across, down = (float(value) * scale for value in box)
        fill = ImageColor.getrgb(colour)[:3]
        pen.rectangle([x, y, x + max(across, 0), y + max(down, 0)], outline=fill, width=1 if fill == _WHITE else 2)
        if text and len(boxes) <= _MOST_CAPTIONS:
            _caption(picture, (x, y), text, fill)
    return picture


def draw_label(image: torch.Tensor, label: str, score: float) -> Image.Image:
    picture, _ = _canvas(image)
    _caption(picture, (0, 0), f"{label} {score:.2f}", _colour(label))
    return picture


def draw_labels(image: torch.Tensor, scores: Mapping[str, float]) -> Image.Image:
    picture, _ = _canvas(image)
    line = 1.4 * max(12, max(picture.size) // 50)
    for place, (label, score) in enumerate(scores.items(), 1):
        _caption(picture, (0, place * line), f"{label} {score:.2f}", _colour(label))
    return picture


def draw_objects(
    image: torch.Tensor,
    objects: Sequence[dict[str, Any]],
    skeleton: Sequence[Sequence[int]] = (),
    min_score: float | None = None,
) -> Image.Image:
    picture, scale = _canvas(image)
    min_score = _MIN_SCORE if min_score is None else min_score
    shown = sorted((found for found in objects if found["score"] >= min_score), key=lambda found: found["score"])
    line = max(2, max(picture.size) // 400)
    for found in shown:
        if "segmentation" in found:
            opacity = Image.fromarray(np.ascontiguousarray(masks.decode(found["segmentation"])) * 110)
            picture.paste(_colour(found["label"]), mask=opacity.resize(picture.size))
    pen = ImageDraw.Draw(picture)
    for found in shown:
        colour = _colour(found["label"])
        x, y, width, height = (value * scale for value in found["bbox"])
        pen.rectangle([x, y, x + max(width, 0), y + max(height, 0)], outline=colour, width=line)
        points = (np.reshape(found.get("keypoints", []), (-1, 3))[:, :2] * scale).tolist()
        for start, end in skeleton if points else ():
            pen.line([*points[start], *points[end]], fill=colour, width=line)
        for point in points:
            pen.circle(point, 1.5 * line, fill="white", outline="black")
        _caption(picture, (x, y), found.get("caption") or f"{found['label']} {found['score']:.2f}", colour)
    return picture


def contact_sheet(title: str, tiles: Sequence[tuple[Image.Image, str]], columns: int) -> Image.Image:
    """Pictures in a grid, each above up to two lines of text."""
    width, top, gap, font = 1600 // columns, 44, 6, _font(12)
    height = round(min(width, max(width * picture.height / picture.width for picture, _ in tiles)))
    sheet = Image.new("RGB", (1600 + gap, top + -(-len(tiles) // columns) * (height + 34)), "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((gap, 10), printable(title).replace("\n", " ")[:130], fill="black", font=_font(20))
    for place, (picture, caption) in enumerate(tiles):
        x, y = gap + place % columns * width, top + place // columns * (height + 34)
        sheet.paste(ImageOps.pad(picture, (width - gap, height), color="#f1f3f5"), (x, y))
        for row, line in enumerate(printable(caption).splitlines()[:2]):
            line = line[-200:]
            while pen.textlength(line, font) > width - gap:
                line = f"…{line[2:]}"
            pen.text((x, y + height + 1 + 14 * row), line, fill="#1f2328", font=font)
    return sheet


def _canvas(image: torch.Tensor, sides: tuple[int, int] = _SIDES) -> tuple[Image.Image, float]:
    picture = Image.fromarray(image.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
    scale = min(max(max(picture.size), sides[0]), sides[1]) / max(picture.size)
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    return picture.resize(size, Image.Resampling.NEAREST if scale >= 4 else None), scale


def _caption(picture: Image.Image, corner: tuple[float, float], text: str, colour: Colour) -> None:
    pen, font = ImageDraw.Draw(picture), _font(max(12, max(picture.size) // 50))
    text = printable(text).replace("\n", " ")[-80:]
    _, _, width, height = pen.textbbox((0, 0), text, font=font)
    x, y = max(0, min(corner[0], picture.width - width - 4)), max(0, corner[1] - height - 2)
    pen.rectangle([x, y, x + width + 4, y + height + 2], fill=colour)
    pen.text((x + 2, y), text, fill="black", font=font)


def _colour(label: str) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(derive("colour", label) % 360 / 360, 0.65, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


@cache
def _font(size: int) -> Any:
    """matplotlib's font has accents, Greek and Cyrillic, which Pillow's own lacks."""
    spec = find_spec("matplotlib")
    file = Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf" if spec and spec.origin else None
    return ImageFont.truetype(file, size) if file and file.is_file() else ImageFont.load_default(size)
