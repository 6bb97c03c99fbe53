"""Reads the frames of a video, an animation or a stack of pages, one at a time and upright."""

import io
import itertools
import logging
import struct
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence
from PIL.ImageFile import ImageFile as ImageOnDisk
from PIL.TiffImagePlugin import TiffImageFile

from runner import extras
from runner.data.images import Levels, UnreadableImage, opened_image, upright_picture
from runner.data.stores import Blob, ImageFile

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".asf",
    ".flv", ".ogv", ".mxf",
)  # fmt: skip
# The containers are named, because some of FFmpeg's others are playlists, which open further files and addresses.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,ogg,mxf"
_THUMBNAIL_OR_MASK = 0b101  # the bits of a TIFF page's NewSubfileType


@dataclass(frozen=True)
class Frame:
    number: int  # It counts from 0.
    time: float | None  # the seconds since the first frame, which a TIFF's pages do not have
    image: Blob


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def video_library() -> ModuleType:
    return extras.require("av", "video", "Predicting on a video")


def has_frames(file: ImageFile) -> bool:
    """Returns whether the file is a video, or an image of several frames. Reading it will report any damage."""
    if is_video_name(str(file)):
        return True
    is_animated = False
    with suppress(UnreadableImage), opened_image(file) as image:
        # A camera's JPEG may hold a preview or a depth map as its second picture.
        is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
        return is_animated and len(list(itertools.islice(_pages(image), 2))) > 1
    return is_animated


def read_frames(file: ImageFile, every: int = 1, levels: Levels | None = None) -> Generator[Frame, None, None]:
    """Yields the frames 0, `every`, and so on. Raises UnreadableImage when it comes to damage."""
    pictures = _of_video(file, every) if is_video_name(str(file)) else _of_image(file, every, levels)
    with closing(pictures):
        for number, time, picture in pictures:
            # A page that is saved as it is would bring its tags, and be turned a second time.
            Image.fromarray(np.asarray(picture)).save(buffer := io.BytesIO(), "TIFF", compression="raw")
            image = Blob(f"frame {number} of {file}", buffer.getvalue())
            yield Frame(number, None if time is None else round(time, 6), image)


_Pictures = Generator[tuple[int, float | None, Image.Image], None, None]


def _pages(image: ImageOnDisk) -> Iterator[ImageOnDisk]:
    """Moves the image from frame to frame. A TIFF's smaller copies of a page, and its masks, are no frames."""
    try:
        for place, _ in enumerate(ImageSequence.Iterator(image)):
            kind = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) if isinstance(image, TiffImageFile) else 0
            if not (place and kind & _THUMBNAIL_OR_MASK):
                yield image
    except (TypeError, IndexError, KeyError, struct.error) as error:  # So Pillow meets a frame that is cut short.
        raise ValueError(f"a frame is damaged ({error})") from error


def _of_image(file: ImageFile, every: int, levels: Levels | None) -> _Pictures:
    with opened_image(file) as image:
        is_timed, milliseconds = image.format != "TIFF", 0.0
        for number, page in enumerate(_pages(image)):
            if number % every == 0:
                picture = upright_picture(page, file, levels, mode=None)
                yield number, milliseconds / 1000 if is_timed else None, picture
            if is_timed:
                page.load()  # A WebP frame has no duration before this.
                milliseconds += page.info.get("duration", 0)


def _of_video(file: ImageFile, every: int) -> _Pictures:
    av, count = video_library(), 0
    options = {"format_whitelist": _CONTAINERS}
    try:
        # FFmpeg would take the name 12:30.mp4 for an address, so it gets the open file.
        with file.open("rb") as content, av.open(content, container_options=options, metadata_errors="ignore") as video:
            streams = [one for one in video.streams.video if not one.disposition & av.stream.Disposition.attached_pic]
            if not streams:
                raise UnreadableImage(f"{file} has no video stream.")
            stream = max(streams, key=lambda one: one.width * one.height if one.codec_context else 0)
            stream.thread_type, listed = "AUTO", stream.frames
            for frame in video.decode(stream):
                if not count:
                    start, matrix = frame.time, frame.side_data.get("DISPLAYMATRIX")
                if count % every == 0:
                    time = None if None in (start, frame.time) else frame.time - start
                    yield count, time, Image.fromarray(_as_shown(_pixels(frame), matrix))
                count += 1
    except (av.FFmpegError, OSError, ValueError) as error:
        place = f"after frame {count - 1}" if count else "as a video"
        raise UnreadableImage(f"{file} cannot be read {place}: {getattr(error, 'strerror', error)}.") from error
    if not count:
        raise UnreadableImage(f"{file} has no frames.")
    if count < listed:
        log.warning(f"{file} lists {listed:,} frames, but has only {count:,}. It was trimmed, or is cut short.")


def _pixels(frame: Any) -> np.ndarray:
    """A thermal camera's or a microscope's grey values keep their depth, for a run on deep images."""
    is_deep_grey = frame.format.name.startswith(("gray10", "gray12", "gray16"))
    # PyAV keeps its converter, and a worker that is forked later would wait for ever on the converter's threads.
    return frame.to_ndarray(format=None if is_deep_grey else "rgb24", threads=1)


def _as_shown(pixels: np.ndarray, matrix: Any) -> np.ndarray:
    """Turns and mirrors a frame as a player does. FFmpeg's display matrix moves (x, y) to (ax + cy, bx + dy)."""
    if matrix is None:
        return pixels
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
