"""Small image sets that live in memory and are augmented a batch at a time."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from runner.data.augmentation import POLICIES, policy_steps, transformed
from runner.data.datasets import DRAWS_PER_SAMPLE, InMemory, Normaliser, Prepared, View, to_device
from runner.data.preprocessing import Preprocessing, Sizes
from runner.data.splits import digest
from runner.data.stores import content_key
from runner.tasks.classification.split import OneClassEach

# These are the columns of a batch's random draws, which have a row for each sample.
_SHIFT_Y, _SHIFT_X, _FLIP, _BRIGHTNESS, _CONTRAST, _ERASE, _ERASE_Y, _ERASE_X = range(DRAWS_PER_SAMPLE)


@dataclass
class TensorSplit(OneClassEach):
    images: torch.Tensor  # uint8, (n, channels, side, side)
    targets: np.ndarray
    classes: list[str]
    rows: np.ndarray | None = None  # each sample's place in the published set

    @classmethod
    def of(cls, images: np.ndarray, labels: np.ndarray, classes: list[str]) -> Self:
        return cls(torch.tensor(images), labels.astype(np.int64), list(classes))

    def __len__(self) -> int:
        return len(self.targets)

    def name(self, index: int) -> str:
        return f"#{index if self.rows is None else self.rows[index]}"

    def take(self, indices: np.ndarray) -> Self:
        rows = indices if self.rows is None else self.rows[indices]
        return replace(self, images=self.images[torch.from_numpy(indices)], targets=self.targets[indices], rows=rows)

    def picture(self, index: int, at_least: int | None = None) -> torch.Tensor:
        return self.images[index].expand(3, -1, -1)

    def content_keys(self) -> np.ndarray:
        return np.array([content_key(image.tobytes()) for image in self.images.numpy()], dtype=np.uint64)

    def content_hashes(self) -> list[bytes]:
        return [hashlib.sha256(repr(image.shape).encode() + image.tobytes()).digest() for image in self.images.numpy()]

    def fingerprint(self) -> str:
        return digest(self.images.numpy(), self.targets, self.classes)

    def preprocessing(self, sizes: Sizes) -> Preprocessing:
        # The statistics come from a histogram, because a float sum would depend on the number of threads.
        counts = np.array([torch.bincount(plane.flatten(), minlength=256).numpy() for plane in self.images.unbind(1)])
        fractions, levels = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
        mean = fractions @ levels
        std = np.sqrt(np.maximum(fractions @ levels**2 - mean**2, 1e-4))
        side = sizes.image_size or self.images.shape[-1]
        return Preprocessing(
            self.label_kind,
            len(mean),
            side,
            eval_size=side,
            eval_resize=side,
            mean=tuple(mean.round(4).tolist()),
            std=tuple(std.round(4).tolist()),
        )

    def dataset(self, view: View) -> "TensorImages | TensorSamples":
        by_sample = view.augment in POLICIES or view.transforms
        return TensorSamples(self, view) if by_sample else TensorImages(self, view)


class TensorImages(InMemory):
    def __init__(self, split: TensorSplit, view: View) -> None:
        self.classes = split.classes
        self._view = view
        self._images = split.images.to(view.device)
        self._labels = torch.from_numpy(split.targets).to(view.device)
        self._normalise = Normaliser(view)

    def __len__(self) -> int:
        return len(self._labels)

    def batch(self, indices: np.ndarray, draws: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        return next(self.batches(indices, draws, len(indices)))

    def batches(self, indices: np.ndarray, draws: torch.Tensor | None, size: int) -> Iterator[Any]:
        """Augments all the batches together, because on so few bytes a call costs more than its work."""
        view = self._view
        rows = to_device(indices, view.device)
        images = self._images.index_select(0, rows)
        images = images if draws is None else _augmented(images, draws, view)
        for part, labels in zip(images.split(size), self._labels.index_select(0, rows).split(size), strict=True):
            yield self._normalise(_sized(part, view)), labels


class TensorSamples(Prepared):
    """Gives one image at a time, because torchvision's transforms draw once for all that they are given."""

    def __init__(self, split: TensorSplit, view: View) -> None:
        self.classes = split.classes
        self._split, self._view, self._steps = split, view, policy_steps(view)
        self._normalise = Normaliser(view)

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        original = self._split.images[index]
        (image,) = _augmented(original[None].clone(), torch.rand(1, DRAWS_PER_SAMPLE), self._view).to(torch.uint8)
        for step in self._steps:
            image = step(image)
        image = transformed(self._view, image)
        return TF.resize(image, list(original.shape[1:])), int(self._split.targets[index])

    def finish(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self._normalise(_sized(batch[0], self._view)), batch[1]


def _augmented(images: torch.Tensor, draws: torch.Tensor, view: View) -> torch.Tensor:
    if view.augment != "none":
        images = _shift_and_flip(images, draws.numpy(), view.crop_padding, view.flip)
    return _jitter_and_erase(images, to_device(draws.numpy(), images.device)) if view.augment == "strong" else images


def _sized(images: torch.Tensor, view: View) -> torch.Tensor:
    if images.shape[1] != view.preprocessing.channels:  # The checkpoint was trained on other data.
        images = images.float().mean(1, keepdim=True).expand(-1, view.preprocessing.channels or 1, -1, -1)
    side = view.preprocessing.size if view.training else view.preprocessing.eval_size
    if side != images.shape[-1]:
        images = F.interpolate(images.float(), size=side, mode=view.preprocessing.interpolation, antialias=True)
        images = images.round_().clamp_(0, 255)
    return images


def _shift_and_flip(images: torch.Tensor, draws: np.ndarray, padding: int, flip: bool) -> torch.Tensor:
    """Each row of the result is a run of pixels in the padded batch, or in that batch read backwards.

    Copying whole rows is faster than indexing pixels.
    """
    count, channels, height, width = images.shape
    pixels, pitch = F.pad(images, [padding] * 4).reshape(-1), width + 2 * padding
    top, left = (draws[:, _SHIFT_Y : _SHIFT_X + 1] * (2 * padding + 1)).astype(np.int64).T
    rows = np.arange(0, len(pixels), pitch).reshape(count, channels, -1)[..., :height]
    starts = rows + (top * pitch + left)[:, None, None]
    if flip:
        starts = np.where(draws[:, _FLIP, None, None] < 0.5, 2 * len(pixels) - width - starts, starts)
        pixels = torch.cat([pixels, pixels.flip(0)])
    return pixels.unfold(0, width, 1).index_select(0, to_device(starts.reshape(-1), images.device)).view(images.shape)


def _jitter_and_erase(images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Changes brightness and contrast by up to 30%, and in half of the images erases a square of 0.4 sides."""
    _, _, height, width = images.shape
    draw = draws.T[:, :, None, None, None]
    mean = images.sum(dim=(1, 2, 3), keepdim=True) / images[0].numel()
    pixels = ((images - mean) * (0.7 + 0.6 * draw[_CONTRAST]) + mean) * (0.7 + 0.6 * draw[_BRIGHTNESS])
    y = (torch.arange(height, device=images.device).view(1, 1, -1, 1) + 0.5) / height
    x = (torch.arange(width, device=images.device).view(1, 1, 1, -1) + 0.5) / width
    erased = ((y - draw[_ERASE_Y]).abs() < 0.2) & ((x - draw[_ERASE_X]).abs() < 0.2) & (draw[_ERASE] < 0.5)
    return torch.where(erased, mean, pixels.clamp_(0, 255))
