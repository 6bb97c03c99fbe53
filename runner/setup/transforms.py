"""Builds the transforms that `data.transforms` lists."""

from typing import Any

import torch
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode

from runner.config import targets
from runner.errors import UserError

_ELSEWHERE = {
    "Normalize": "the runner normalises afterwards, as the model's weights expect",
    "MixUp": "it works on batches: set task.mixup_alpha",
    "CutMix": "it works on batches: set task.cutmix_alpha",
}


def build_transforms(value: Any, argument: str = "") -> Any:
    """Returns the value with each `_target_` node in it built. `argument` is the name that the value is passed by."""
    if isinstance(value, list):
        return [build_transforms(inner) for inner in value]
    if not (isinstance(value, dict) and "_target_" in value):
        # YAML cannot hold enums or dtypes, so they are written as strings.
        if argument == "interpolation" and isinstance(value, str):
            return InterpolationMode(value.lower().replace("_", "-"))
        if argument == "policy" and value in [policy.value for policy in AutoAugmentPolicy]:
            return AutoAugmentPolicy(value)
        return getattr(torch, value.removeprefix("torch.")) if argument == "dtype" and isinstance(value, str) else value
    kind, name = targets.locate(value, "data.transforms"), value["_target_"].rpartition(".")[2]
    if name in _ELSEWHERE and value["_target_"].startswith("torchvision."):
        raise UserError(f"data.transforms cannot have {name}, because {_ELSEWHERE[name]}.")
    try:
        return kind(**{key: build_transforms(inner, key) for key, inner in value.items() if key != "_target_"})
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"data.transforms: {name} refuses its settings: {error}") from error
