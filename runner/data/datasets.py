"""The two forms that the runner's own datasets take, and what they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from runner.data.preprocessing import Preprocessing

DRAWS_PER_SAMPLE = 8
_FEW_VALUES = 2**18


@dataclass(frozen=True)
class View:
    """How to present a split. The defaults are those of evaluation."""

    preprocessing: Preprocessing
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    channels_last: bool = False
    training: bool = False
    augment: str = "none"
    flip: bool = False
    crop_padding: int = 0
    min_crop_area: float | None = 1.0
    shrink: float | None = None
    scale_range: tuple[float, float] = (1.0, 1.0)
    transforms: Sequence[Callable[..., Any]] = ()
    cache_mb: float = 0
    cache_disk: float = 0  # the fraction of the free temporary space that a cache may take, if it needs to


class Prepared(ABC):
    """A dataset whose items stay uint8 until their batch is on the training device."""

    def collate(self, samples: list[Any]) -> Any:
        """Makes a batch, unless the task has a `collate` of its own."""
        return default_collate(samples)

    @abstractmethod
    def finish(self, batch: Any) -> Any:
        """Turns a batch on the device into what the task takes."""


class InMemory(ABC):
    """A dataset that lies on the training device, and makes whole batches there."""

    @abstractmethod
    def batch(self, indices: np.ndarray, draws: torch.Tensor | None = None) -> Any:
        """Returns one batch. For augmentation, `draws` holds DRAWS_PER_SAMPLE uniform numbers for each sample."""

    def batches(self, indices: np.ndarray, draws: torch.Tensor, size: int) -> Iterator[Any]:
        """Yields a batch for every `size` indices."""
        return (self.batch(indices[at : at + size], draws[at : at + size]) for at in range(0, len(indices), size))


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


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
            # The terms are as large as an image, since a CPU cannot vectorise a broadcast over interleaved channels.
            self._terms = [
                term.expand(1, *images.shape[1:]).contiguous(memory_format=self._format).to(images.device)
                for term in (1 / (255 * std), -mean / std)
            ]
        if images.device.type == "cpu" and images.dtype == torch.uint8 and images.numel() < _FEW_VALUES:
            # NumPy gives the same bits in a fraction of the time, since torch would wake its threads three times.
            result = torch.empty(images.shape, dtype=torch.float32, memory_format=self._format)
            values = result.numpy()
            values[...] = images.numpy()
            scale, shift = (term.numpy() for term in self._terms)
            if images.shape[1] == 1:  # Scalars are faster still.
                scale, shift = scale.flat[0], shift.flat[0]
            values *= scale
            values += shift
            return result
        return images.to(torch.float32, memory_format=self._format, copy=True).mul_(self._terms[0]).add_(self._terms[1])

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_terms": None}  # GPU tensors must stay out of loader workers.
