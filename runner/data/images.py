"""Reads every image, for training, evaluation and prediction.

An image is turned upright by its EXIF orientation, laid on white if it has transparency, scaled to 8
bits if it has more, and converted to RGB or grey. The format comes from the content, not the extension.
"""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from runner.data.stores import ImageFile
from runner.errors import UserError

MAX_PIXELS = 250_000_000

Levels = tuple[int, int]  # the values of a 16-bit image that are black and white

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
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class UnreadableImage(UserError):
    pass


def read_image(
    file: ImageFile, channels: int = 3, at_least: int | None = None, levels: Levels | None = None
) -> torch.Tensor:
    """Returns the pixels as uint8 of shape (channels, height, width).

    With `at_least`, a JPEG may be decoded at 1/2, 1/4 or 1/8 size, as long as its shorter side keeps
    that many pixels. A 16-bit image is clipped to the `levels`, which become 0 and 255.
    """
    mode = "L" if channels == 1 else "RGB"
    with _opened(file) as image:
        _make_room(image)
        if at_least and min(image.size) >= 2 * at_least:
            scale = at_least / min(image.size)
            image.draft(None, (math.floor(image.width * scale), math.floor(image.height * scale)))
        turn = _TURNS.get(_orientation(image))
        if levels and (values := _sixteen_bits(image, file)) is not None:
            picture = _scaled(values.clip(*levels) - levels[0], levels[1] - levels[0])
        else:
            image.load()
            picture = _eight_bit_opaque(image)
        picture = picture if picture.mode == mode else picture.convert(mode)
        pixels = np.array(picture if turn is None else picture.transpose(turn))
    return torch.from_numpy(pixels.reshape(*pixels.shape[:2], channels)).permute(2, 0, 1)


def sixteen_bit_range(file: ImageFile) -> Levels | None:
    """Returns the lowest and the highest value of a 16-bit image, or None for an image of another depth."""
    with _opened(file) as image:
        _make_room(image)
        values = _sixteen_bits(image, file)
    return None if values is None else (int(values.min()), int(values.max()))


def _sixteen_bits(image: Image.Image, file: ImageFile) -> np.ndarray | None:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        return np.asarray(image)
    if isinstance(image, PngImageFile) and image.tile and image.tile[0].args == "RGB;16B":  # Pillow keeps 8 bits.
        from torchvision.io import decode_image

        with file.open("rb") as stream:
            return decode_image(torch.frombuffer(bytearray(stream.read()), dtype=torch.uint8)).permute(1, 2, 0).numpy()
    return None


def upright_size(file: ImageFile) -> tuple[int, int]:
    """Returns the width and height from the image's header."""
    with _opened(file) as image:
        return (image.height, image.width) if _orientation(image) >= 5 else image.size


def verify(file: ImageFile, thorough: bool) -> tuple[int, int]:
    """Returns the upright size of a readable image. Unless `thorough`, a file that ends properly is not decoded."""
    with _opened(file) as image:
        ending = _ENDINGS.get(image.format or "")
        size = (image.height, image.width) if _orientation(image) >= 5 else image.size
        complete = ending is not None and _last_bytes(file).endswith(ending)
    if thorough or not complete:
        read_image(file, at_least=8)
    return size


def size_mismatch(file: ImageFile, size: tuple[int, int], stated: tuple[int, int]) -> str | None:
    if size == stated:
        return None
    hint = " The labels may ignore its EXIF rotation; images are always turned upright." if size == stated[::-1] else ""
    return f"{file} is {size[0]}x{size[1]} pixels, but its annotations say {stated[0]}x{stated[1]}.{hint}"


@contextmanager
def _opened(file: ImageFile) -> Iterator[Image.Image]:
    try:
        with file.open("rb") as stream, _identified(stream) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(f"{file} has more than {MAX_PIXELS:,} pixels, the limit. Shrink or tile it.")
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


def _identified(stream: IO[bytes]) -> Image.Image:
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


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF by itself. Asking a PNG without an early EXIF chunk would decode it.
    if image.format == "TIFF" or not any(key in image.info for key in ("exif", "xmp", "Raw profile type exif")):
        return 1
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError):  # Damaged metadata is no reason to lose the picture.
        return 1
    return value if value in _TURNS else 1


def _scaled(values: np.ndarray, white: int) -> Image.Image:
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _eight_bit_opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these to white.
        values = np.asarray(image)
        top = 65535 if image.mode != "F" else 1
        if image.mode == "I" and image.format == "TIFF" and values.max() <= 255:  # NumPy saves 8-bit values so.
            top = 255
        if not (values.min() >= 0 and values.max() <= top):
            raise ValueError(f"its values lie outside 0 to {top}, so their scale is unknown; save it with 8 or 16 bits")
        return _scaled(values, top)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
