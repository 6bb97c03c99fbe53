"""Freezing BatchNorm, and synchronising it across ranks."""

import sys
from functools import partial
from typing import Any

from torch import nn

from runner.errors import UserError


def synchronise_batchnorm(model: nn.Module) -> None:
    """Refuses a subclass with a forward of its own, because the converter would replace that too."""
    timm = sys.modules.get("timm.layers")  # It is loaded if the model has any of its layers.
    known: list[Any] = [nn.BatchNorm2d, nn.SyncBatchNorm, *([timm.BatchNormAct2d] if timm else [])]
    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and all(
            type(layer).forward is not kind.forward for kind in known
        ):
            raise UserError(
                f"trainer.sync_bn would drop the own forward of {name}, a {type(layer).__name__}. "
                "Set trainer.sync_bn=false, or build the model with synchronised layers."
            )
    (timm or nn.SyncBatchNorm).convert_sync_batchnorm(model)  # torch's would drop the activations inside timm's layers.


def freeze_batchnorm(model: nn.Module, mode: str) -> int:
    """`stats` keeps the running statistics and `all` the affine weights too. Returns how many layers it froze."""
    layers = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for layer in layers:
        _keep_statistics(layer)
        if mode == "all":
            layer.requires_grad_(False)
    return len(layers)


def freeze_statistics_with_weights(model: nn.Module) -> None:
    """Keeps the statistics of each layer whose weights do not train. One without any goes by the block around it."""
    for name, layer in tracking_batchnorm(model).items():
        while not (weights := list(model.get_submodule(name).parameters())) and name:
            name = name.rpartition(".")[0]
        if not any(weight.requires_grad for weight in weights):
            _keep_statistics(layer)


def _keep_statistics(layer: nn.Module) -> None:
    layer.eval()
    layer.train = partial(_stay_frozen, layer)  # type: ignore[assignment, method-assign]


def _stay_frozen(layer: nn.Module, mode: bool = True) -> nn.Module:
    """Stands in for `train`, so that no later model.train() can thaw the layer."""
    return layer


def tracking_batchnorm(model: nn.Module) -> dict[str, Any]:
    """Puts the model in training mode, and returns by name the layers whose statistics then move."""
    model.train()
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training and layer.track_running_stats
    }
