"""The named policies and the user's own transforms, for one uint8 image at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as TF

from runner.data.preprocessing import View
from runner.errors import UserError

POLICIES = {"randaugment": v2.RandAugment, "trivialaugment": v2.TrivialAugmentWide, "augmix": v2.AugMix}


def policy_steps(view: View) -> list[Callable[..., Any]]:
    return [POLICIES[view.augment](interpolation=InterpolationMode.BILINEAR)] if view.augment in POLICIES else []


def transformed(view: View, image: torch.Tensor) -> torch.Tensor:
    """After `view.transforms`, as uint8 with the channels that it had."""
    result = image
    for transform in view.transforms:
        result = _call(transform, result)
    return _as_pixels(result, len(image))


def transformed_objects(view: View, image: torch.Tensor, target: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
    """Boxes and masks follow the image. Keypoints could not swap sides in a mirror, so with them nothing may move."""
    boxes = target["boxes"]
    moving = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=tuple(image.shape[1:])),
        "labels": target["labels"],
    }
    moving |= {"masks": tv_tensors.Mask(target["masks"])} if "masks" in target else {}
    result = tv_tensors.Image(image)
    for transform in view.transforms:
        if type(transform).__module__ == "torchvision.transforms.transforms":
            raise UserError(
                f"data.transforms: only the {type(transform).__name__} of torchvision.transforms.v2 moves boxes."
            )
        result, moving = _call(transform, result, moving)
    moved = {name: value.as_subclass(torch.Tensor) for name, value in moving.items()}
    if "keypoints" in target and (result.shape != image.shape or not torch.equal(moved["boxes"], boxes)):
        raise UserError("data.transforms cannot move keypoints. Keep to those that change colours, or blur.")
    return _as_pixels(result, len(image)), target | moved


def _call(transform: Callable[..., Any], *inputs: Any) -> Any:
    try:
        return transform(*inputs)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"data.transforms: {type(transform).__name__} fails on these images: {error}") from error


def _as_pixels(result: Any, channels: int) -> torch.Tensor:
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
