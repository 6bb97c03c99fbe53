"""Turns a run's images into what its exported file takes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from runner.data.datasets import View
from runner.data.preprocessing import Preprocessing
from runner.data.splits import Split
from runner.data.subsets import spaced_indices
from runner.errors import UserError
from runner.inference.inputs import store_of
from runner.inference.load import Trained
from runner.tasks.kinds import unlabelled_split

Shape = tuple[int, int]  # height and width

_LONGEST_SIDE = 8192
_DECODED_SIDE = 1000  # A larger photograph may be decoded at about this shorter side, which saves time and memory.


def parsed_shape(shape: Any) -> Shape | None:
    """Takes None, text such as 480x640, or a pair of numbers."""
    if shape is None:
        return None
    text = "x".join(map(str, shape)) if isinstance(shape, tuple | list) else str(shape)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX\u00d7]\s*([0-9]{1,9})\s*", text)
    if not match or not all(1 <= int(side) <= _LONGEST_SIDE for side in match.groups()):
        raise UserError(
            f"--shape is a height and a width from 1 to {_LONGEST_SIDE}, such as 480x640, not {text[:40]!r}."
        )
    return int(match[1]), int(match[2])


def evenly_spaced(split: Split, count: int) -> Split:
    """Returns at most that many of the split's images."""
    return split if len(split) <= count else split.take(spaced_indices(len(split), count))


@dataclass(frozen=True)
class Sample:
    image: torch.Tensor  # height x width x 3
    batch: Any  # the image as the runner prepares it
    is_real: bool = True

    @property
    def pixels(self) -> torch.Tensor:
        return self.batch[0][0][None].contiguous()

    def given(self, raw: bool) -> torch.Tensor:
        return self.pixels if raw else self.image


def samples_of(trained: Trained, split: Split, shape: Shape | None, tiles: int) -> Iterator[Sample]:
    """Yields the split's images, in the file's shape if it has one, and then a few that are made from them.

    The file of a tiled run takes one tile, so up to that many `tiles` stand for the images.
    """
    prep = trained.preprocessing
    if not prep.is_known:
        with trained.running(split, prep) as batches:
            for batch in batches.shard():
                if not isinstance(batch, list | tuple) or not isinstance(batch[0], torch.Tensor):
                    raise UserError("This model cannot be exported: its input is not one tensor.")
                yield Sample(batch[0], batch)
        return
    if prep.tile:
        dataset, prep = split.dataset(View(prep, training=True)), replace(prep, tile=None)
        pictures = (dataset[index][0] for index in spaced_indices(len(dataset), tiles))
    else:
        pictures = (picture_of(split, index, prep, shape) for index in range(len(split)))
    images = [fitted(picture, shape, prep)[0] for picture in pictures]
    # A set may have one size throughout, and objects everywhere. The file must not depend on either.
    first, real = images[0], len(images)
    if not shape:
        images += [first[:, : 1 + first.shape[1] * 2 // 3], first[:, :, : 1 + first.shape[2] // 2]]
    images.append(first * 0)
    with trained.running(unlabelled_split(store_of(images), prep, trained.classes), prep) as batches:
        for index, (image, batch) in enumerate(zip(images, batches.shard(), strict=True)):
            yield Sample(image.permute(1, 2, 0).contiguous(), batch, is_real=index < real)


def picture_of(split: Split, index: int, prep: Preprocessing, shape: Shape | None) -> Any:
    return split.picture(index, max(_DECODED_SIDE, prep.eval_resize or prep.size or 0, *(shape or ())))


def fitted(image: torch.Tensor, shape: Shape | None, prep: Preprocessing) -> tuple[torch.Tensor, Shape]:
    """Returns the image in a file's fixed shape, and the size that it has there without any padding.

    A classifier's image is stretched, cropped or padded, as in training. A detector's is padded at the right and below.
    """
    height, width = image.shape[-2:]
    if shape in (None, (height, width)):
        return image, (height, width)
    how, scales = "pad" if prep.keeps_shape else prep.resize, (shape[0] / height, shape[1] / width)
    down, across = {"squash": scales, "crop": [max(scales)] * 2, "pad": [min(scales)] * 2}[how]
    if how == "crop":  # Cropping comes first, since all of a thin strip could take gigabytes when it is enlarged.
        image = TF.center_crop(image, [max(1, round(shape[0] / down)), max(1, round(shape[1] / across))])
    rows, columns = (max(1, round(height * down)), max(1, round(width * across))) if how == "pad" else shape
    resized = TF.resize(image, [rows, columns], InterpolationMode(prep.before_model().interpolation))
    top, left = (0, 0) if prep.keeps_shape else ((shape[0] - rows) // 2, (shape[1] - columns) // 2)
    fill = torch.tensor(prep.mean).view(-1, 1, 1)
    canvas = (fill if image.is_floating_point() else (255 * fill).round()).to(image.dtype).expand(3, *shape).clone()
    canvas[:, top : top + rows, left : left + columns] = resized
    return canvas, (rows, columns)
