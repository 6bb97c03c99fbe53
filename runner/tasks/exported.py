"""A model as it is exported: with the steps that turn its outputs into answers."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.data.preprocessing import Preprocessing

Outputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Exported:
    module: nn.Module  # It takes a batch of one prepared image.
    outputs: Mapping[str, Mapping[int, str]]  # the names of each output's axes that vary
    # Given `predict`'s record and the file's outputs, this returns how many answers agree, and how many there are.
    agreement: Callable[[Mapping[str, Any], Outputs], tuple[int, int]]
    unit: str  # what `agreement` counts
    metadata: Mapping[str, Any] = field(default_factory=dict)
    takes_image: bool = False  # The module also takes the original image, for its size.
    has_ties: bool = False  # Rounding may reorder or drop some of an image's answers.
    # This changes an evaluation batch so that `predict` answers in the module's terms.
    comparable: Callable[[Any], Any] = lambda batch: batch


class Scores(nn.Module):
    """Gives `finish` of one image's logits, or without it the whole batch's logits."""

    def __init__(
        self,
        model: nn.Module,
        logits_of: Callable[[nn.Module, Any], torch.Tensor],
        finish: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> None:
        super().__init__()
        self.model, self._logits_of, self._finish = model, logits_of, finish

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        logits = self._logits_of(self.model, pixels)
        return self._finish(logits[0]) if self._finish else logits


def preprocessing_metadata(prep: Preprocessing) -> dict[str, Any]:
    """Returns the file's `preprocessing`, which tells its users how to prepare an image."""
    family = "detection" if prep.keeps_shape else "classification"
    described = asdict(prep.before_model())
    del described["label_kind"], described["model_normalises"]
    return {"kind": family if prep.is_known else "none"} | described
