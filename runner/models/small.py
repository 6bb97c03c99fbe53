"""Small models for small images."""

import math
from collections.abc import Sequence

from torch import nn

from runner.errors import UserError
from runner.models.weights import file_weights, with_weights


def small_cnn(
    num_classes: int,
    in_channels: int,
    widths: Sequence[int],
    depth: int | Sequence[int],
    dropout: float,
    pretrained: bool | str,
) -> nn.Module:
    layers: list[nn.Module] = []
    for stage, width in enumerate(widths):
        if stage:  # Pooling before the last ReLU gives the same values from a quarter of the work.
            layers.insert(-1, nn.MaxPool2d(2, ceil_mode=True))
        for _ in range(depth if isinstance(depth, int) else depth[stage]):
            layers += [
                nn.Conv2d(in_channels, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            ]
            in_channels = width
    model = nn.Sequential()
    model.add_module("features", nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout)))
    model.add_module("head", nn.Linear(in_channels, num_classes))
    return _from_file(model, "small_cnn", pretrained)


def mlp(
    num_classes: int,
    input_shape: Sequence[int],
    widths: Sequence[int],
    dropout: float,
    pretrained: bool | str,
) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    features = math.prod(input_shape)
    for width in widths:
        layers += [nn.Linear(features, width), nn.ReLU(inplace=True), nn.Dropout(dropout)]
        features = width
    model = nn.Sequential()
    model.add_module("features", nn.Sequential(*layers))
    model.add_module("head", nn.Linear(features, num_classes))
    return _from_file(model, "mlp", pretrained)


def _from_file(model: nn.Module, name: str, pretrained: bool | str) -> nn.Module:
    weights = file_weights(pretrained, normalised=False)
    if pretrained and weights is None:
        raise UserError(f"{name} has no published weights. Set model.pretrained=false, or choose model=resnet18.")
    return with_weights(model, weights)
