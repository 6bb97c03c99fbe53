"""A detector as it is exported."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.detection import transform
from torchvision.ops import box_convert, box_iou

from runner.tasks.builtin import Exported, Outputs, RunFile
from runner.tasks.detection.keypoints import keypoints_with_confidence
from runner.tasks.detection.mask_pasting import pasted_masks
from runner.tasks.detection.predictions import EXTRA_OUTPUTS
from runner.tasks.task import Context

_SAME_BOX_IOU = 0.9


def exported_detector(
    model: nn.Module, extra: str | None, threshold: float | None, keypoint_threshold: float, context: Context, raw: bool
) -> Exported:
    """`extra` names what the model predicts besides boxes: masks or keypoints."""
    outputs = {name: {0: "objects"} for name in ("boxes", "scores", "labels", extra) if name}
    if extra == "masks":
        outputs["masks"] |= {1: "height", 2: "width"}
    details = {key: context[key] for key in ("category_ids", "keypoints") if key in context}
    return Exported(
        _RankedObjects(model, extra, keypoint_threshold),
        outputs,
        partial(_same_objects, context["classes"], threshold or 0),
        "confident boxes",
        next((f"{iou_type}_AP" for iou_type, name in EXTRA_OUTPUTS.items() if name == extra), "bbox_AP"),
        lambda run, images: [_found_by_file(run, image) for image in images],
        {"threshold": threshold} | details,
        takes_image=not raw,
        has_ties=True,  # Two boxes with all but equal scores can swap, or tip which one is suppressed.
        comparable=_in_prepared_pixels if raw else lambda batch: batch,
    )


def _in_prepared_pixels(batch: Any) -> Any:
    (image,), (target,) = batch
    return [image], [target | {"size": (image.shape[2], image.shape[1])}]


class _RankedObjects(nn.Module):
    """Gives the objects with the most confident first, in the pixels of `image`, or else of the prepared image."""

    def __init__(self, model: nn.Module, extra: str | None, keypoint_threshold: float) -> None:
        super().__init__()
        self.model, self._extra, self._keypoint_threshold = model, extra, keypoint_threshold

    def forward(self, pixels: torch.Tensor, image: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        # Untraced, the model pastes as ever, so that the export's check holds the file against torchvision.
        paste = pasted_masks if torch.jit.is_tracing() else transform.paste_masks_in_image
        with patch.object(transform, "paste_masks_in_image", paste):
            (found,) = self.model([pixels[0]])
        # While they are traced the sides are tensors, and any Python arithmetic would fix them for good.
        size = pixels.shape[2:] if image is None else image.shape[:2]
        y, x = (torch.as_tensor(new).float() / old for new, old in zip(size, pixels.shape[2:], strict=True))
        rows = (found["labels"] > 0).nonzero()[:, 0]
        rows = rows[found["scores"][rows].argsort(descending=True)]
        corners = found["boxes"][rows] * torch.stack([x, y, x, y])
        boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], dim=1)
        results = [boxes, found["scores"][rows], found["labels"][rows] - 1]
        if self._extra == "masks":
            results.append(F.interpolate(found["masks"][rows], [size[0], size[1]], mode="bilinear")[:, 0] > 0.5)
        if self._extra == "keypoints":
            points = keypoints_with_confidence(found, pixels.shape[3], pixels.shape[2])[rows]
            is_visible = points[..., 2:] > self._keypoint_threshold
            results.append(torch.cat([points[..., :2] * torch.stack([x, y]), is_visible.float()], dim=2))
        return tuple(results)


def _found_by_file(run: RunFile, image: torch.Tensor) -> dict[str, torch.Tensor]:
    """Undoes `_RankedObjects`: returns the file's objects as the model gives them, in the prepared image's pixels."""
    outputs, (height, width) = run(image)
    found = {name: torch.from_numpy(value) for name, value in outputs.items()}
    x, y = image.shape[2] / width, image.shape[1] / height
    found["boxes"] = box_convert(found["boxes"], "xywh", "xyxy") * torch.tensor([x, y, x, y])
    found["labels"] += 1
    if "masks" in found:
        found["masks"] = found["masks"][:, None, :height, :width]
    if "keypoints" in found:
        found["keypoints"] *= torch.tensor([x, y, 1])
    return found


def _same_objects(classes: list[str], threshold: float, record: Mapping[str, Any], outputs: Outputs) -> tuple[int, int]:
    """Counts either side's confident boxes that the other side has at any score, and all the confident boxes."""
    ours = record["detections"]
    boxes = (torch.tensor(side).reshape(-1, 4).double() for side in ([one["bbox"] for one in ours], outputs["boxes"]))
    labels = np.array([classes.index(one["label"]) for one in ours], dtype=np.int64)
    same = box_iou(*(box_convert(side, "xywh", "xyxy") for side in boxes)).numpy() >= _SAME_BOX_IOU
    same &= labels[:, None] == outputs["labels"]
    confident = np.array([one["score"] >= threshold for one in ours], dtype=bool)
    shared = np.append(same.any(axis=1)[confident], same.any(axis=0)[outputs["scores"] >= threshold])
    return int(shared.sum()), len(shared)
