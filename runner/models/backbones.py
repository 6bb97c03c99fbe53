"""A classifier's feature maps at chosen strides, with a feature pyramid on top."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torchvision import models
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

from runner.errors import UserError
from runner.models.classifiers import as_timm_loads, require_timm, timm_weights, torchvision_weights
from runner.models.weights import Description, State, Weights, file_weights, fits

_RESNETS = ("resnet18", "resnet50")
# Transformers accept other image sizes only when asked, each family in its own words.
_FREE_SIZE_OPTIONS: list[dict[str, bool]] = [
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
    {},
]


class Body(nn.Module):
    """`net` gives a list of feature maps. A stride that it lacks is resampled from its nearest."""

    def __init__(self, net: nn.Module, own_strides: list[int], own_channels: list[int], strides: list[int]) -> None:
        super().__init__()
        self.net = net
        nearest = [min(range(len(own_strides)), key=lambda i: (abs(own_strides[i] - stride), -i)) for stride in strides]
        self.channels = [own_channels[index] for index in nearest]
        self._picks = [
            (index, None if own_strides[index] == stride else stride)
            for index, stride in zip(nearest, strides, strict=True)
        ]
        self._channels_come_last = str(getattr(net, "output_fmt", "")).endswith("NHWC")

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        maps = self.net(images)
        picked = []
        for index, stride in self._picks:
            feature = maps[index].permute(0, 3, 1, 2) if self._channels_come_last else maps[index]
            size = stride and [side // stride for side in images.shape[2:]]
            picked.append(F.interpolate(feature, size, mode="bilinear") if size else feature)
        return picked


class Pyramid(nn.Module):
    def __init__(self, body: Body, channels: int, two_stage: bool) -> None:
        super().__init__()
        self.body = body
        self.fpn = FeaturePyramidNetwork(
            body.channels, channels, LastLevelMaxPool() if two_stage else LastLevelP6P7(channels, channels)
        )
        self.out_channels = channels

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.fpn(OrderedDict((str(level), feature) for level, feature in enumerate(self.body(images))))


class _ResNetStages(nn.Module):
    """torchvision's ResNet under timm's parameter names, so that the light detectors need no extra."""

    def __init__(self, name: str) -> None:
        super().__init__()
        for part, module in models.get_model(name).named_children():
            if part not in ("avgpool", "fc"):
                self.add_module(part, module)

    def forward(self, features: torch.Tensor) -> list[torch.Tensor]:
        stages = []
        for name, module in self.named_children():
            features = module(features)
            if name.startswith("layer"):
                stages.append(features)
        return stages


def describe_backbone(backbone: str, pretrained: bool | str) -> Description:
    return Description.of((torchvision_weights if backbone in _RESNETS else timm_weights)(backbone, pretrained))


def make_body(name: str, pretrained: bool | str, strides: list[int]) -> tuple[Body, Weights | None]:
    if name in _RESNETS:
        widths = [width * (4 if name == "resnet50" else 1) for width in (64, 128, 256, 512)]
        return Body(_ResNetStages(name), [4, 8, 16, 32], widths, strides), torchvision_weights(name, pretrained)

    timm = require_timm(name)
    failure: Any = None
    for options in _FREE_SIZE_OPTIONS:
        try:
            net = timm.create_model(name, features_only=True, **options)
        except (TypeError, RuntimeError, AssertionError) as error:
            failure = error
            continue
        if options and any(getattr(part, "strict_img_size", False) for part in net.modules()):
            continue  # It took the option and ignored it.
        weights = timm_weights(name, pretrained, features_only=True, **options)
        if weights and file_weights(pretrained):
            weights = replace(weights, fetch=partial(_as_features, net, name, options, weights.fetch))
        return Body(net, net.feature_info.reduction(), net.feature_info.channels(), strides), weights
    raise UserError(f"timm cannot give the feature maps of {name}: {failure}")


def _as_features(net: nn.Module, name: str, options: dict[str, bool], fetch: Callable[[], State]) -> State:
    """Returns a classifier's file under the names of its feature extractor. A whole detector's stays as it is."""
    state = fetch()
    if fits(net, state) or any(key.startswith("backbone.body.") for key in state):
        return state
    return state | as_timm_loads(name, {"features_only": True, **options}, state)
