"""Pastes a Mask R-CNN's masks into the image with two matrix products, for an export.

torchvision traces its own pasting to a loop over the objects with a growing result, which OpenVINO cannot read.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F


def pasted_masks(masks: torch.Tensor, boxes: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """Returns what torchvision's `paste_masks_in_image` does, which pads each mask by a pixel and widens its box."""
    side = int(masks.shape[-1]) + 2
    centres, halves = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5 * (side / (side - 2))
    first, last = (centres - halves).long().float(), (centres + halves).long().float()
    down = _weights(first[:, 1:], last[:, 1:], shape[0], side)
    across = _weights(first[:, :1], last[:, :1], shape[1], side)
    return (down @ F.pad(masks[:, 0], (1, 1, 1, 1)) @ across.transpose(1, 2))[:, None]


def _weights(first: torch.Tensor, last: torch.Tensor, length: Any, side: int) -> torch.Tensor:
    """Returns, for each object, the bilinear weight of each of the mask's pixels in each of the image's on one axis."""
    pixels = torch.arange(length).float()
    sources = ((pixels - first + 0.5) * side / (last - first + 1) - 0.5).clamp(0, side - 1)
    is_inside = (pixels >= first) & (pixels <= last)
    return (1 - (sources[..., None] - torch.arange(side).float()).abs()).relu() * is_inside[..., None].float()
