"""Any torchvision or timm classifier, by name."""

import math
import re
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torchvision import models
from torchvision.models.vision_transformer import interpolate_embeddings

from runner import extras
from runner.errors import UserError, nearest
from runner.models.hub import asking_the_hub, asking_torchvision
from runner.models.weights import Description, Normalisation, State, Weights, file_weights, with_weights

# This is what pretrained=true means for these two. timm's ResNets have torchvision's names and layout.
_HUB_DEFAULTS = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}


def torchvision_classifier(
    name: str,
    pretrained: bool | str,
    options: dict[str, Any],
    num_classes: int,
    in_channels: int,
    image_size: int,
) -> nn.Module:
    weights = torchvision_weights(name, pretrained)
    needed: dict[str, Any] = {}
    if name.startswith("vit_"):
        needed = {"image_size": image_size}
    elif name in ("googlenet", "inception_v3"):
        # The loss needs a single output. Their published weights expect the builder's own input transform.
        needed = {
            "aux_logits": False,
            "init_weights": True,
            "transform_input": bool(weights) and in_channels == 3,
        }
    try:
        model = models.get_model(name, num_classes=num_classes, **(needed | options))
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"torchvision cannot build {name} with model.options={options} at {image_size} px: {error}"
        ) from error
    stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    if stem.in_channels != in_channels:
        stem.in_channels = in_channels
        stem.weight = nn.Parameter(stem.weight.detach()[:, :1].repeat(1, in_channels, 1, 1))
    return with_weights(model, weights, convert=partial(_as_torchvision_loads, model))


def _as_torchvision_loads(model: Any, state: State) -> State:
    if isinstance(model, models.VisionTransformer):
        return interpolate_embeddings(model.image_size, model.patch_size, OrderedDict(state))
    # The published DenseNets say norm.1 for norm1.
    return {re.sub(r"(denselayer\d+\.[a-z]+)\.(\d\.)", r"\1\2", name): value for name, value in state.items()}


def torchvision_state(name: str, **arguments: Any) -> State:
    with asking_torchvision():
        return models.get_model(name, **arguments).state_dict()


def describe_torchvision(name: str, pretrained: bool | str) -> Description:
    return Description.of(torchvision_weights(name, pretrained))


def torchvision_weights(name: str, pretrained: bool | str) -> Weights | None:
    known = models.list_models(models)
    if name not in known:
        raise UserError(
            f"torchvision has no classifier {name!r}.{nearest(name, known)} For a timm model, use model=timm."
        )
    if not pretrained:
        return None
    if from_file := file_weights(pretrained):
        return from_file
    wanted = _HUB_DEFAULTS.get(name, "DEFAULT") if pretrained is True else str(pretrained)
    if wanted == _HUB_DEFAULTS.get(name):  # These are described without timm, so that a trained run opens without it.
        return Weights(
            wanted,
            lambda: _timm_state(wanted.removeprefix("timm/")),
            Normalisation(interpolation="bicubic", image_size=224, eval_crop=0.95),
        )
    if wanted.startswith("timm/"):
        return timm_weights(wanted.removeprefix("timm/").partition(".")[0], wanted)
    found = weights_member(models.get_model_weights(name), wanted, name)
    transforms = found.transforms()
    side = transforms.crop_size[0]
    normalisation = Normalisation(
        tuple(transforms.mean),
        tuple(transforms.std),
        transforms.interpolation.value,
        side,
        side / transforms.resize_size[0],
    )
    return Weights(str(found), partial(torchvision_state, name, weights=found), normalisation)


def weights_member(kind: Any, wanted: str, model: str) -> Any:
    owner, _, member = wanted.rpartition(".")
    if owner not in ("", kind.__name__) or member.upper() not in kind.__members__:
        raise UserError(
            f"{model} has no weights {wanted!r}. model.pretrained takes true, a file, or one of "
            f"{', '.join(kind.__members__)}."
        )
    return kind[member.upper()]


def timm_classifier(
    name: str,
    pretrained: bool | str,
    options: dict[str, Any],
    num_classes: int,
    in_channels: int,
    image_size: int,
) -> nn.Module:
    timm = require_timm(name)
    config = timm.get_pretrained_cfg(name.partition(".")[0]) if ":" not in name else None
    sized = {"img_size": image_size} if config and config.fixed_input_size else {}
    arguments = {"num_classes": num_classes, "in_chans": in_channels} | sized | options
    model = _random_timm(name, arguments)
    if _describes_itself(name, pretrained):
        weights = file_weights(pretrained) or Weights(name, partial(_timm_state, name, **arguments), None)
        return with_weights(model, weights, normalisation=_normalisation(model.pretrained_cfg))
    return with_weights(
        model, timm_weights(name, pretrained, **arguments), convert=partial(as_timm_loads, name, arguments)
    )


def describe_timm(name: str, pretrained: bool | str) -> Description:
    if _describes_itself(name, pretrained):
        expected = _normalisation(_random_timm(name, {}).pretrained_cfg)
        return Description(expected, {"pretrained": name if pretrained is True else pretrained})
    return Description.of(timm_weights(name, pretrained))


def _describes_itself(name: str, pretrained: bool | str) -> bool:
    """Returns whether the model is a repository, such as hf-hub:ID, whose own config says what its weights expect."""
    return ":" in name and bool(pretrained in (True, name) or file_weights(pretrained))


def _random_timm(name: str, arguments: dict[str, Any]) -> Any:
    try:
        return require_timm(name).create_model(name, **arguments)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise UserError(f"timm cannot build {name} with {arguments}: {error}") from error


def require_timm(name: str) -> Any:
    timm = extras.require("timm", "timm", f"The timm model {name}")
    if ":" not in name and not timm.is_model(name):
        raise UserError(f"timm has no model {name!r}.{nearest(name, timm.list_models())}")
    return timm


def timm_weights(name: str, pretrained: bool | str, **arguments: Any) -> Weights | None:
    if not pretrained:
        return None
    timm = require_timm(name)
    if from_file := file_weights(pretrained):  # A file does not say what input it expects, but the architecture does.
        config = timm.get_pretrained_cfg(name) if ":" not in name else None
        if from_file.id.endswith(".npz"):  # These are Google's ViT and BiT files.
            overlay = {"file": from_file.id, "custom_load": True}
            from_file = replace(from_file, fetch=partial(_timm_created, name, overlay, arguments))
        return replace(from_file, normalisation=_normalisation(config.to_dict())) if config else from_file
    architecture = name.partition(".")[0]
    tagged = (
        name
        if pretrained is True
        else f"{architecture}.{str(pretrained).removeprefix('timm/').removeprefix(f'{architecture}.')}"
    )
    published = timm.list_pretrained(f"{architecture}.*")
    if not published or (tagged != architecture and tagged not in published):
        raise UserError(f"timm has no weights {tagged!r}. It has: {', '.join(published) or 'none for this model'}.")
    config = timm.get_pretrained_cfg(tagged)
    tagged = f"{architecture}.{config.tag}" if config.tag else architecture
    return Weights(
        f"timm/{tagged}",
        partial(_timm_state, tagged, **arguments),
        _normalisation(config.to_dict()),
    )


def _timm_state(name: str, **arguments: Any) -> State:
    require_timm(name)
    with asking_the_hub():
        return _timm_created(name, None, arguments)


def _timm_created(name: str, overlay: dict[str, Any] | None, arguments: dict[str, Any]) -> State:
    return (
        require_timm(name).create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **arguments).state_dict()
    )


def as_timm_loads(name: str, arguments: dict[str, Any], state: State) -> State:
    """Returns the entries that timm fills from the state, by renaming them and resizing position embeddings."""
    load = nn.Module.load_state_dict

    def marking_the_rest(model: nn.Module, given: State, **options: Any) -> Any:
        own = model.state_dict()
        given = {key: value for key, value in given.items() if key in own and own[key].shape == value.shape}
        for key in own.keys() - given.keys():
            own[key].fill_(math.nan if own[key].is_floating_point() else 0)
        return load(model, given, strict=False)

    with patch.object(nn.Module, "load_state_dict", marking_the_rest), torch.random.fork_rng([]):
        loaded = _timm_created(name, {"state_dict": dict(state), "custom_load": False}, arguments)
    return {key: value for key, value in loaded.items() if not value.isnan().any()}


def _normalisation(config: dict[str, Any]) -> Normalisation:
    interpolation = config["interpolation"] if config["interpolation"] == "bilinear" else "bicubic"
    return Normalisation(
        tuple(config["mean"]),
        tuple(config["std"]),
        interpolation,
        config["input_size"][-1],
        min(1.0, config["crop_pct"]),
        "squash" if config.get("crop_mode") == "squash" else None,
    )
