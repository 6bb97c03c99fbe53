"""The named policies and the user's own transforms, for one uint8 image at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as TF

from runner.data.datasets import View
from runner.errors import UserError

POLICIES = {"randaugment": v2.RandAugment, "trivialaugment": v2.TrivialAugmentWide, "augmix": v2.AugMix}


def policy_steps(view: View) -> list[Callable[..., Any]]:
    return [POLICIES[view.augment](interpolation=InterpolationMode.BILINEAR)] if view.augment in POLICIES else []


def transformed(view: View, image: torch.Tensor) -> torch.Tensor:
    """Returns the image after the user's transforms, as uint8 with the channels that it had."""
    result = image
    for transform in view.transforms:
        result = call_transform(transform, result)
    return as_pixels(result, len(image))


def call_transform(transform: Callable[..., Any], *inputs: Any) -> Any:
    try:
        return transform(*inputs)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"data.transforms: {type(transform).__name__} fails on these images: {error}") from error


def as_pixels(result: Any, channels: int) -> torch.Tensor:
    """Returns what the user's transforms gave as a uint8 image with that many channels."""
    if isinstance(result, tuple | list | dict):
        raise UserError(f"data.transforms must give one image for each, not a {type(result).__name__}.")
    image = TF.to_image(result).as_subclass(torch.Tensor)
    if image.is_floating_point():
        if image.max() > 4:
            raise UserError("data.transforms gave floats far above 1. Use ToDtype with scale: true.")
        image = image.clamp(0, 1).mul(255).round()
    if len(image) > channels:
        image = TF.rgb_to_grayscale(image)
    return image.to(torch.uint8).expand(channels, -1, -1)
