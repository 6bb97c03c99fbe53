"""How pixels become a model's input. A checkpoint carries this, so evaluation repeats it exactly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
LONGEST_STRIP = 20  # times its width. Enlarging all of a thinner one could take gigabytes, so its middle is taken
_FEW_VALUES = 2**18


@dataclass(frozen=True)
class Preprocessing:
    kind: str  # classification, detection, or none for a user's dataset
    channels: int | None
    size: int | None  # classification: the side of a training image; detection: the shorter side
    width: int | None = None  # of a user's images, which need not be square
    eval_size: int | None = None  # the side of the centre crop
    eval_resize: int | None = None  # the shorter side before that crop
    max_size: int | None = None  # detection: the limit of the longer side
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    interpolation: str = "bilinear"
    resize: str = "crop"  # how an image becomes square: crop, squash or pad

    def normalised_like(self, other: Any) -> "Preprocessing":
        """With the mean, std and interpolation of `other`, averaged over colours for grey images."""

        def fit(values: tuple[float, ...]) -> tuple[float, ...]:
            return (
                tuple(values) if len(values) == self.channels else (sum(values) / len(values),) * (self.channels or 1)
            )

        return replace(self, mean=fit(other.mean), std=fit(other.std), interpolation=other.interpolation)


@dataclass(frozen=True)
class Sizes:
    """The data keys from which a split makes its `Preprocessing`."""

    image_size: int | None = None
    eval_size: int | None = None
    eval_crop: float = 1.0
    max_size: int | None = None
    channels: int = 3
    resize: str = "crop"


@dataclass(frozen=True)
class View:
    """How to present a split: for evaluation, unless `training` says otherwise."""

    preprocessing: Preprocessing
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    channels_last: bool = False
    training: bool = False
    augment: str = "none"
    flip: bool = False
    crop_padding: int = 0
    min_crop_area: float = 1.0
    shrink: float | None = None
    scale_range: tuple[float, float] = (1.0, 1.0)
    transforms: Sequence[Callable[..., Any]] = ()
    cache_mb: float = 0


class Prepared:
    """A dataset of the runner's own, whose items stay uint8 until their batch is on the training device."""

    def collate(self, samples: list[Any]) -> Any:
        """Used unless the task has its own."""
        return default_collate(samples)

    def finish(self, batch: Any) -> Any:
        return batch


class InMemory(ABC):
    """A dataset that lies on the training device, and makes whole batches there."""

    @abstractmethod
    def batch(self, indices: np.ndarray, draws: torch.Tensor | None = None) -> Any:
        """`draws` holds uniform numbers for augmentation, a row for each sample."""

    def batches(self, indices: np.ndarray, draws: torch.Tensor, size: int) -> Iterator[Any]:
        """What `batch` gives for each `size` of them."""
        return (self.batch(indices[at : at + size], draws[at : at + size]) for at in range(0, len(indices), size))


class Normaliser:
    """Turns a batch of 0 to 255 pixels into the model's floats, on the training device."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._format = torch.channels_last if view.channels_last else torch.contiguous_format
        self._terms: list[torch.Tensor] | None = None

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if self._terms is None or self._terms[0].shape[1:] != images.shape[1:]:
            prep = self._view.preprocessing
            mean, std = (torch.tensor(values).view(1, -1, 1, 1) for values in (prep.mean, prep.std))
            # As large as an image: a CPU cannot vectorise a broadcast over three interleaved channels.
            self._terms = [
                term.expand(1, *images.shape[1:]).contiguous(memory_format=self._format).to(images.device)
                for term in (1 / (255 * std), -mean / std)
            ]
        if images.device.type == "cpu" and images.dtype == torch.uint8 and images.numel() < _FEW_VALUES:
            # The same bits in a fraction of the time: torch would wake its threads three times.
            result = torch.empty(images.shape, dtype=torch.float32, memory_format=self._format)
            values = np.multiply(images.numpy(), self._terms[0].numpy(), out=result.numpy())
            values += self._terms[1].numpy()
            return result
        return images.to(torch.float32, memory_format=self._format, copy=True).mul_(self._terms[0]).add_(self._terms[1])

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_terms": None}  # GPU tensors stay out of loader workers
