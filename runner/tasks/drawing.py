"""Draws captions, contact sheets and confusion matrices."""

import colorsys
import io
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from runner.seeds import derive
from runner.text import printable

SIDES = (384, 1600)  # A picture's longer side stays in this range, which leaves room for a caption in a small file.
_SHEET_WIDTH = 1600

Colour = tuple[int, int, int]
Captioned = tuple[Image.Image, str]  # a picture and its caption
_MOST_CLASSES = 40


def as_jpeg(picture: Image.Image, quality: int = 82) -> bytes:
    picture.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()


def thumbnail(image: torch.Tensor) -> Image.Image:
    """Returns the image with a longer side of 256. The pixels of a tiny image stay sharp."""
    return canvas(image, (256, 256))[0]


def draw_labels(image: torch.Tensor, scores: Mapping[str, float]) -> Image.Image:
    picture, _ = canvas(image)
    line = 1.4 * max(12, max(picture.size) // 50)
    for place, (label, score) in enumerate(scores.items(), 1):
        draw_caption(picture, (0, place * line), f"{label} {score:.2f}", colour_of(label))
    return picture


def contact_sheet(title: str, pictures: Sequence[Captioned], columns: int) -> Image.Image:
    """Returns the pictures in a grid, each above up to two lines of text."""
    width, top, gap, font = _SHEET_WIDTH // columns, 44, 6, _font(12)
    height = round(min(width, max(width * picture.height / picture.width for picture, _ in pictures)))
    sheet = Image.new("RGB", (_SHEET_WIDTH + gap, top + math.ceil(len(pictures) / columns) * (height + 34)), "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((gap, 10), printable(title).replace("\n", " ")[:130], fill="black", font=_font(20))
    for place, (picture, caption) in enumerate(pictures):
        x, y = gap + place % columns * width, top + place // columns * (height + 34)
        sheet.paste(ImageOps.pad(picture, (width - gap, height), color="#f1f3f5"), (x, y))
        for row, line in enumerate(printable(caption).splitlines()[:2]):
            line = line[-200:]
            while pen.textlength(line, font) > width - gap:
                line = f"…{line[2:]}"
            pen.text((x, y + height + 1 + 14 * row), line, fill="#1f2328", font=font)
    return sheet


def confusion_picture(true: np.ndarray, predicted: np.ndarray, labels: list[str]) -> bytes:
    """Returns a PNG, given each case's two indices into `labels`. It shows the classes with the most mistakes."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    def tally(indices: np.ndarray) -> np.ndarray:
        return np.bincount(indices, minlength=len(labels))

    involved = tally(true) + tally(predicted)
    mistakes = involved - 2 * tally(true[true == predicted])
    shown = np.sort([i for i in np.argsort(-mistakes, kind="stable") if involved[i]][:_MOST_CLASSES]).astype(int)
    # Only the shown cells are counted: all of them would take memory by the square of the classes.
    inside = np.isin(true, shown) & np.isin(predicted, shown)
    counts = np.zeros((len(shown), len(shown)), dtype=np.int64)
    np.add.at(counts, (np.searchsorted(shown, true[inside]), np.searchsorted(shown, predicted[inside])), 1)
    fractions = counts / np.maximum(tally(true)[shown, None], 1)
    names = [printable(labels[index])[:30] for index in shown]
    buffer = io.BytesIO()
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        side = 3.5 + 0.35 * len(shown)
        figure = Figure((side + 1, side), layout="constrained")
        axes = figure.subplots()
        cells = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(shown)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(shown)), names)
        axes.set(xlabel="predicted", ylabel="true")
        if len(shown) < np.count_nonzero(involved):
            axes.set_title(f"The {len(shown)} classes with the most mistakes")
        for row, column in np.argwhere(counts):
            colour = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", size=8, color=colour)
        figure.colorbar(cells, shrink=0.7, label="fraction of the true class")
        figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


def canvas(image: torch.Tensor, sides: tuple[int, int] = SIDES) -> tuple[Image.Image, float]:
    """Returns a picture to draw on, whose longer side is in that range, and its scale."""
    picture = Image.fromarray(image.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
    scale = min(max(max(picture.size), sides[0]), sides[1]) / max(picture.size)
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    return picture.resize(size, Image.Resampling.NEAREST if scale >= 4 else None), scale


def draw_caption(
    picture: Image.Image, corner: tuple[float, float], text: str, colour: Colour, largest: float = math.inf
) -> None:
    """Writes the text above the corner, in letters that suit the picture, and that need not exceed `largest`."""
    pen, font = ImageDraw.Draw(picture), _font(max(12, int(min(max(picture.size) // 50, largest))))
    text = printable(text).replace("\n", " ")[-80:]
    _, _, width, height = pen.textbbox((0, 0), text, font=font)
    x, y = max(0, min(corner[0], picture.width - width - 4)), max(0, corner[1] - height - 2)
    pen.rectangle([x, y, x + width + 4, y + height + 2], fill=colour)
    pen.text((x + 2, y), text, fill="black", font=font)


def colour_of(label: str) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(derive("colour", label) % 360 / 360, 0.65, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


@cache
def _font(size: int) -> Any:
    """Returns matplotlib's font, which has accents, Greek and Cyrillic. Pillow's own lacks them."""
    package: Any = find_spec("matplotlib")  # Importing it would slow every run that draws.
    return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)
