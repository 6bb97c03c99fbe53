"""Reads every image, for training, evaluation and prediction.

An image is turned upright by its EXIF orientation, laid on white if it has transparency, scaled to 8
bits if it has more, and converted to RGB or grey. The format comes from the content, not the extension.
"""

import math
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile as ImageOnDisk
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from runner.data.stores import ImageFile
from runner.errors import UserError

MAX_PIXELS = 250_000_000

Levels = tuple[float, float]  # the values of a deep image, of 16 or 32 bits, that are black and white

# The formats are named, because some of Pillow's other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRAYS, _FAR = 8, 4  # Up to so many values at each end are strays, if they lie so many times the others' span away.
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class UnreadableImage(UserError):
    pass


def read_image(
    file: ImageFile, channels: int = 3, at_least: int | None = None, levels: Levels | None = None
) -> torch.Tensor:
    """Returns the pixels as uint8 of shape (channels, height, width).

    With `at_least`, a JPEG may be decoded at 1/2, 1/4 or 1/8 size, as long as its shorter side keeps
    that many pixels. A deep image is clipped to the `levels`, which become 0 and 255.
    """
    with opened_image(file) as image:
        if at_least and min(image.size) >= 2 * at_least:
            scale = at_least / min(image.size)
            image.draft(None, (math.floor(image.width * scale), math.floor(image.height * scale)))
        pixels = np.array(upright_picture(image, file, levels, "L" if channels == 1 else "RGB"))
    return torch.from_numpy(pixels.reshape(*pixels.shape[:2], channels)).permute(2, 0, 1)


def upright_picture(
    image: ImageOnDisk, file: ImageFile, levels: Levels | None = None, mode: str | None = "RGB"
) -> Image.Image:
    """Decodes the current frame of an opened image. With no `mode` it is RGB, but a deep grey one keeps its values."""
    _refuse_too_large(image, file)
    _make_room(image)
    turn = _TURNS.get(_orientation(image))
    if mode is None and _is_deep_grey(image):
        picture, mode = image.copy(), image.mode
    elif levels and (values := _deep_values(image, file)) is not None:
        black, white = map(float, levels)
        picture = _scaled(np.fmax(values, black).clip(max=white) - black, white - black)  # NaN becomes black.
    else:
        image.load()
        picture = _eight_bit_opaque(image)
    picture = picture if picture.mode == (mode or "RGB") else picture.convert(mode or "RGB")
    return picture if turn is None else picture.transpose(turn)


def deep_values(file: ImageFile) -> np.ndarray | None:
    """Returns the finite values of a deep image, or None if it has 8 bits or no such value."""
    with opened_image(file) as image:
        _make_room(image)
        values = _deep_values(image, file)
    if values is not None and values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    return values if values is not None and values.size else None


def range_of(values: np.ndarray) -> Levels:
    return values.min().item(), values.max().item()


def core_range_of(values: np.ndarray) -> Levels:
    """Returns the range without a few values that lie far from all others, as hot pixels and marks for no data do."""
    distinct = np.unique(values)
    spare = min(_STRAYS, len(distinct) // _STRAYS)
    low, high = float(distinct[spare]), float(distinct[-1 - spare])
    reach = _FAR * (high - low)
    return range_of(distinct[(distinct >= low - reach) & (distinct <= high + reach)])


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _deep_values(image: ImageOnDisk, file: ImageFile) -> np.ndarray | None:
    if _is_deep_grey(image):
        return np.asarray(image)
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    arguments: Any = image.tile[0].args
    rawmode, *rest = [arguments] if isinstance(arguments, str) else arguments
    if not (colour := re.fullmatch("(RGBX?;16)([BLN])", rawmode)):
        return None
    # Pillow keeps only the high byte of a 16-bit colour. Told of the other byte order, it keeps the low one.
    order = sys.byteorder[0].upper() if colour[2] == "N" else colour[2]
    swapped = colour[1] + ("L" if order == "B" else "B")
    with opened_image(file) as low:
        low.seek(image.tell())
        _make_room(low)
        low.tile = [tile._replace(args=(swapped, *rest)) for tile in low.tile]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low)


def upright_size(file: ImageFile) -> tuple[int, int]:
    """Returns the width and height from the image's header."""
    with opened_image(file) as image:
        return _turned_size(image)


def verify(file: ImageFile, thorough: bool, levels: Levels | None = None) -> tuple[int, int]:
    """Returns the upright size of a readable image. Unless `thorough`, a file that ends properly is not decoded."""
    with opened_image(file) as image:
        ending = _ENDINGS.get(image.format or "")
        size = _turned_size(image)
        complete = ending is not None and _last_bytes(file).endswith(ending)
    if thorough or not complete:
        read_image(file, at_least=8, levels=levels)
    return size


def size_mismatch(file: ImageFile, size: tuple[int, int], stated: tuple[int, int]) -> str | None:
    if size == stated:
        return None
    hint = " The labels may ignore its EXIF rotation; images are always turned upright." if size == stated[::-1] else ""
    return f"{file} is {size[0]}x{size[1]} pixels, but its annotations say {stated[0]}x{stated[1]}.{hint}"


@contextmanager
def opened_image(file: ImageFile) -> Iterator[ImageOnDisk]:
    """Gives the image before it is decoded. Any damage that shows within the block raises UnreadableImage."""
    try:
        with file.open("rb") as stream, _identified(stream) as image:
            _refuse_too_large(image, file)
            yield image
    except Image.DecompressionBombError as error:  # The plugins for GIF and WebP apply Pillow's limit themselves.
        raise UnreadableImage(f"{file} is too large for its format: {error} Shrink or tile it.") from None
    except FileNotFoundError:
        raise UnreadableImage(f"{file} is missing.") from None
    except UnidentifiedImageError:
        why = "is empty" if not _last_bytes(file) else "is not an image in a supported format"
        hint = " Convert HEIC photographs to JPEG." if str(file).lower().endswith((".heic", ".heif")) else ""
        raise UnreadableImage(f"{file} {why}.{hint}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImage(f"{file} cannot be read: {error}.") from error


def _refuse_too_large(image: Image.Image, file: ImageFile) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(f"{file} has more than {MAX_PIXELS:,} pixels, the limit. Shrink or tile it.")


def _identified(stream: IO[bytes]) -> ImageOnDisk:
    """Does what `Image.open` does, but for its pixel limit.

    That limit refuses a 200-megapixel photograph, and it belongs to the whole process, so it is not ours to change.
    """
    Image.init()
    prefix = stream.read(16)
    plugins = [Image.OPEN[name] for name in _FORMATS if name in Image.OPEN]
    for factory, accepts in plugins:
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # So a plugin declines a file.
            if accepts is None or ((answer := accepts(prefix)) and not isinstance(answer, str)):
                stream.seek(0)
                return factory(stream, "")
    raise UnidentifiedImageError


def _make_room(image: Image.Image) -> None:
    """Allocates a TIFF's pixels. Left to do that itself, its plugin would apply Pillow's limit."""
    if isinstance(image, TiffImageFile):
        image.im = Image.new(image.mode, (image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]), None).im


def _last_bytes(file: ImageFile) -> bytes:
    with file.open("rb") as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - 16))
        return stream.read()


def _turned_size(image: Image.Image) -> tuple[int, int]:
    """Returns the width and height of the upright image. EXIF's orientations from 5 on swap them."""
    return (image.height, image.width) if _orientation(image) >= 5 else image.size


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF by itself. Asking a PNG without an early EXIF chunk would decode it.
    if image.format == "TIFF" or not any(key in image.info for key in ("exif", "xmp", "Raw profile type exif")):
        return 1
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError):  # Damaged metadata is no reason to lose the picture.
        return 1
    return value if value in _TURNS else 1


def _scaled(values: np.ndarray, white: float) -> Image.Image:
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _eight_bit_opaque(image: Image.Image) -> Image.Image:
    if _is_deep_grey(image):  # Pillow's own conversion would clip these to white.
        values = np.asarray(image)
        top = 65535 if image.mode != "F" else 1
        if image.mode == "I" and image.format == "TIFF" and values.max() <= 255:  # NumPy saves 8-bit values so.
            top = 255
        if not (values.min() >= 0 and values.max() <= top):
            raise ValueError(f"its values lie outside 0 to {top}, and data.pixel_min and data.pixel_max give no range")
        return _scaled(values, top)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
