"""What `predict` takes: files, folders, and images in memory. All go through the one image reader."""

import io
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from runner.data.images import Levels
from runner.data.listing import is_image_name, walk_files
from runner.data.stores import Blob, ListStore
from runner.errors import UserError, some
from runner.packed import Names

log = logging.getLogger(__name__)

_CHANNELS = (1, 3, 4)


def store_of(inputs: Iterable[Any], levels: Levels | None = None) -> ListStore:
    """Returns the images in their order, repeats included. `levels` are those of a run on deep images."""
    blobs: dict[int, Blob] = {}

    def names() -> Iterator[str]:
        for index, one in enumerate(_flat(inputs)):
            if not isinstance(one, str):
                blobs[index] = Blob(f"image {index}", _encoded(one, f"Image {index}", levels))
            yield one if isinstance(one, str) else blobs[index].name

    return ListStore(Names(names()), blobs)


def _flat(inputs: Iterable[Any]) -> Iterator[Any]:
    for one in inputs:
        if isinstance(one, str | os.PathLike):
            yield from _files_at(os.path.expanduser(os.fspath(one)))
        elif isinstance(one, np.ndarray | torch.Tensor):
            is_many = one.ndim == 4 or (isinstance(one, np.ndarray) and one.dtype.kind in "OU")
            if is_many:
                yield from _flat(one.tolist() if one.ndim == 1 else one)
            else:
                yield one
        elif isinstance(one, bytes | bytearray | memoryview | Image.Image):
            yield one
        elif hasattr(one, "read"):
            yield one.read()
        elif isinstance(one, Iterable):
            yield from _flat(one)
        else:
            raise UserError(f"predict takes paths, PIL images, arrays, tensors and bytes, not a {type(one).__name__}.")


def _files_at(path: str) -> Iterator[str]:
    if not os.path.exists(path):
        raise UserError(f"There is no file or folder {path}.")
    if not os.path.isdir(path):
        yield path
        return
    images, others = 0, []
    for name in walk_files(path):
        if is_image_name(name):
            images += 1
            yield os.path.join(path, name)
        else:
            others.append(name)
    if not images:
        raise UserError(f"{path} holds no images.")
    if others:
        log.info(
            f"{len(others)} file(s) in {path} have no image extension, and are left out: {some(others)}. "
            "A file that you name is read whatever its extension."
        )


def _encoded(image: Any, name: str, levels: Levels | None) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    picture = ImageOps.exif_transpose(image) if isinstance(image, Image.Image) else _from_array(image, name, levels)
    if picture.has_transparency_data or picture.mode in ("HSV", "YCbCr"):  # A plain TIFF would lose these.
        picture = picture.convert("RGBA")
    picture.save(buffer := io.BytesIO(), "TIFF", compression="raw")
    return buffer.getvalue()


def _from_array(image: np.ndarray | torch.Tensor, name: str, levels: Levels | None) -> Image.Image:
    """A tensor's channels come first and an array's last, unless only the other order fits."""
    is_tensor, shape = isinstance(image, torch.Tensor), tuple(image.shape)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if len(shape) == 3 and shape[0] in _CHANNELS and (is_tensor or shape[2] not in _CHANNELS):
        image = image.transpose(1, 2, 0)
    if not image.size or not (image.ndim == 2 or (image.ndim == 3 and image.shape[2] in _CHANNELS)):
        raise UserError(f"{name} has the shape {shape}. An image has a height, a width and 1, 3 or 4 channels.")
    image = image[..., 0] if image.ndim == 3 and image.shape[2] == 1 else image
    if image.dtype == np.uint16 and image.ndim == 2:
        return Image.fromarray(image)
    top = 1 if image.dtype.kind in "fb" else 255
    is_plain = image.min() >= 0 and image.max() <= top
    # A run on floats has its own scale for them, whereas one on whole numbers still takes floats from 0 to 1.
    if levels and image.ndim == 2 and image.itemsize > 1 and (isinstance(levels[1], float) or not is_plain):
        return Image.fromarray(image.astype(np.float32))
    if not is_plain:
        raise UserError(
            f"{name} has values from {image.min():g} to {image.max():g}. Give its pixels as uint8, or as floats from 0 "
            "to 1, and not normalised: the runner does that."
        )
    return Image.fromarray(image if image.dtype == np.uint8 else np.rint(image * (255 / top)).astype(np.uint8))
