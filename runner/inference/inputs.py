"""What `predict` takes: images, videos, folders of them, and images in memory."""

import io
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from runner.data.frames import is_video_name, video_library
from runner.data.images import Levels
from runner.data.listing import composed, is_image_name, walk_files
from runner.data.stores import Blob, ListStore
from runner.errors import UserError, some
from runner.packed import Names

log = logging.getLogger(__name__)

_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class Inputs:
    store: ListStore
    folders: set[Path]  # those that were given

    def relative_name(self, index: int) -> Path:
        """Returns an input's path below the folder that it was found in, or else its bare name."""
        path = Path(self.store.names[index])
        folder = next((parent for parent in reversed(path.parents) if parent in self.folders), path.parent)
        return Path(f"image_{index}") if index in self.store.blobs else path.relative_to(folder)


def without_overrides(arguments: Sequence[Any]) -> tuple[list[Any], list[str]]:
    """Returns the inputs, and the settings such as data.image_size=320. A file of such a name is an input."""
    inputs, overrides = [], []
    for one in arguments:
        if isinstance(one, str) and re.match(r"\+*\w+(\.\w+)+=", one) and not os.path.exists(one):
            overrides.append(one)
        else:
            inputs.append(one)
    if overrides and not inputs:
        raise UserError("predict needs an image, a video or a folder, and was given only settings.")
    return inputs, overrides


def store_of(inputs: Iterable[Any], levels: Levels | None = None) -> ListStore:
    return find_inputs(inputs, levels).store


def find_inputs(inputs: Iterable[Any], levels: Levels | None = None) -> Inputs:
    """Returns the inputs in their order, repeats included. `levels` are those of a run on deep images."""
    blobs: dict[int, Blob] = {}
    folders: set[Path] = set()

    def names() -> Iterator[str]:
        for index, one in enumerate(_flat(inputs, folders)):
            if not isinstance(one, str):
                blobs[index] = Blob(f"image {index}", _encoded(one, f"Image {index}", levels))
            yield one if isinstance(one, str) else blobs[index].name

    return Inputs(ListStore(Names(names()), blobs), folders)


def _flat(inputs: Iterable[Any], folders: set[Path]) -> Iterator[Any]:
    """Yields each file's name or image in memory, and adds the folders that it goes through to `folders`."""
    for one in inputs:
        if isinstance(one, str | os.PathLike):
            if os.path.isdir(path := os.path.expanduser(os.fspath(one))):
                folders.add(Path(path))
            yield from _files_at(path)
        elif isinstance(one, np.ndarray | torch.Tensor):
            is_many = one.ndim == 4 or (isinstance(one, np.ndarray) and one.dtype.kind in "OU")
            if is_many:
                yield from _flat(one.tolist() if one.ndim == 1 else one, folders)
            else:
                yield one
        elif isinstance(one, bytes | bytearray | memoryview | Image.Image):
            yield one
        elif hasattr(one, "read"):
            yield one.read()
        elif isinstance(one, Iterable):
            yield from _flat(one, folders)
        else:
            raise UserError(f"predict takes paths, PIL images, arrays, tensors and bytes, not a {type(one).__name__}.")


def _files_at(path: str) -> Iterator[str]:
    if not os.path.exists(path):
        raise UserError(f"There is no file or folder {path}.")
    if not os.path.isdir(path):
        if is_video_name(path):
            video_library()
        yield path
        return
    names = sorted(walk_files(path), key=_natural_key)
    images, videos = list(filter(is_image_name, names)), list(filter(is_video_name, names))
    if not images and not videos:
        raise UserError(f"{path} holds no images or videos.")
    taken = {*images, *videos}
    if videos:
        try:
            video_library()
        except UserError as error:
            if not images:
                raise
            log.warning(f"{len(videos)} video(s) in {path} are left out: {some(videos)}. {error}")
            taken = set(images)
    yield from (os.path.join(path, name) for name in names if name in taken)
    if others := [name for name in names if not is_image_name(name) and not is_video_name(name)]:
        log.info(
            f"{len(others)} file(s) in {path} have no image or video extension, and are left out: {some(others)}. "
            "An image that you name is read whatever its extension."
        )


def _natural_key(name: str) -> list[list[Any]]:
    """Puts frame2 before frame10, in the names of folders too."""
    parts = (re.split(r"([0-9]+)", part) for part in composed(name).split("/"))
    return [[int(piece) if place % 2 else piece for place, piece in enumerate(pieces)] for pieces in parts]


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
