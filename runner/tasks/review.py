"""What a task says about each image of a split, for a page, a table and W&B."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from runner.tasks.drawing import thumbnail

Line = tuple[Sequence[float], Sequence[float]]


@dataclass(frozen=True)
class Plot:
    caption: str
    axes: tuple[str, str]
    lines: Mapping[str, Line]
    mark: tuple[float, float] | None = None


@dataclass(frozen=True)
class Review:
    row: Callable[[int], dict[str, Any]]  # an image's cells in predictions.csv
    wrong: np.ndarray
    severity: np.ndarray  # The higher this is, the surer the model is against the labels.
    caption: Callable[[int], Sequence[str]]
    draw: Callable[[int, torch.Tensor], Image] = lambda _, image: thumbnail(image)
    legend: Mapping[str, str] = field(default_factory=dict)  # the colours of a drawing, by what they mean
    pairs: Sequence[tuple[str, str, int]] = ()  # the commonest confusions: true, predicted and count
    plots: Sequence[Plot] = ()

    def worst(self, count: int, only_wrong: bool = True) -> list[int]:
        """Returns the indices of that many images, with the most confident mistakes first."""
        order = np.lexsort((-self.severity, ~self.wrong))
        return order[: min(count, int(self.wrong.sum())) if only_wrong else count].tolist()


def commonest_pairs(true: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> list[tuple[str, str, int]]:
    pairs, counts = np.unique(np.column_stack([true, predicted])[true != predicted], axis=0, return_counts=True)
    return [(names[pairs[i, 0]], names[pairs[i, 1]], int(counts[i])) for i in np.argsort(-counts, kind="stable")[:10]]
