"""Merges and drops the classes of a detector's output."""

import torch
from torchvision.ops import batched_nms

from runner.data.splits import Members, new_indices

_SAME_OBJECT = 0.5  # This is the IoU at which torchvision's detectors suppress a box of the same class.


def merged_detections(output: dict[str, torch.Tensor], members: Members, count: int) -> dict[str, torch.Tensor]:
    """Returns one image's objects in the new classes. One that was found as two of the merged classes counts once."""
    labels = output["labels"]
    labels = labels.new_tensor([0, *new_indices(members, count) + 1])[labels]  # Label 0 is the background.
    is_merged = labels.new_tensor([0, *map(len, members.values())])[labels] > 1
    merged = is_merged.nonzero()[:, 0]
    survivors = batched_nms(
        output["boxes"][merged].float(), output["scores"][merged].float(), labels[merged], _SAME_OBJECT
    )
    kept = ((labels > 0) & ~is_merged).long().index_fill(0, merged[survivors], 1) > 0
    return {name: values[kept] for name, values in (output | {"labels": labels}).items()}
