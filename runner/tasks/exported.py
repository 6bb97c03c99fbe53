"""A model as it is exported: with the steps that turn its outputs into answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou

Outputs = Mapping[str, np.ndarray]
_SAME_BOX = 0.9  # as IoU


@dataclass(frozen=True)
class Exported:
    """`module` takes a batch of one prepared image. With `takes_image` it also gets the original, for its size."""

    module: nn.Module
    outputs: Mapping[str, Mapping[int, str]]  # each one's axes that vary
    agreement: Callable[[Mapping[str, Any], Outputs], tuple[int, int]]  # with predict's record: how many, of how many
    unit: str  # what `agreement` counts
    metadata: Mapping[str, Any] = field(default_factory=dict)
    takes_image: bool = False


class Scores(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        logits_of: Callable[[nn.Module, Any], torch.Tensor],
        finish: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> None:
        """Without `finish` it gives the batch's logits."""
        super().__init__()
        self.model, self._logits_of, self._finish = model, logits_of, finish

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        logits = self._logits_of(self.model, pixels)
        return self._finish(logits[0]) if self._finish else logits


class Objects(nn.Module):
    """The most confident first, in the pixels of `image`, or else of the prepared image."""

    def __init__(self, model: nn.Module, more: str | None) -> None:
        super().__init__()
        self.model, self._more = model, more

    def forward(self, pixels: torch.Tensor, image: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        (found,) = self.model([pixels[0]])
        # While they are traced the sides are tensors, and any Python arithmetic would fix them for good.
        size = pixels.shape[2:] if image is None else image.shape[:2]
        y, x = (torch.as_tensor(new).float() / old for new, old in zip(size, pixels.shape[2:], strict=True))
        rows = (found["labels"] > 0).nonzero()[:, 0]
        rows = rows[found["scores"][rows].argsort(descending=True)]
        corners = found["boxes"][rows] * torch.stack([x, y, x, y])
        boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], dim=1)
        results = [boxes, found["scores"][rows], found["labels"][rows] - 1]
        if self._more == "masks":
            results.append(F.interpolate(found["masks"][rows], [size[0], size[1]], mode="bilinear")[:, 0] > 0.5)
        if self._more == "keypoints":
            results.append(found["keypoints"][rows] * torch.stack([x, y, torch.ones(())]))
        return tuple(results)


def same_objects(classes: list[str], threshold: float, record: Mapping[str, Any], outputs: Outputs) -> tuple[int, int]:
    """Of either side's boxes from the threshold on, those that the other side has too, at any score."""
    ours = record["detections"]
    boxes = (torch.tensor(side).reshape(-1, 4).double() for side in ([one["bbox"] for one in ours], outputs["boxes"]))
    labels = np.array([classes.index(one["label"]) for one in ours], dtype=np.int64)
    same = box_iou(*(box_convert(side, "xywh", "xyxy") for side in boxes)).numpy() >= _SAME_BOX
    same &= labels[:, None] == outputs["labels"]
    confident = np.array([one["score"] >= threshold for one in ours], dtype=bool)
    shared = np.append(same.any(axis=1)[confident], same.any(axis=0)[outputs["scores"] >= threshold])
    return int(shared.sum()), len(shared)
