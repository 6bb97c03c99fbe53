"""Keeps clear of the known faults of torch and torchvision on Apple's GPUs."""

from typing import Any

import torch
import torchvision
from torch import nn
from torch.torch_version import TorchVersion
from torchvision.ops import MultiScaleRoIAlign

from runner.loading.batches import move


def breaks_channels_last(device: torch.device) -> bool:
    """BatchNorm's backward pass is wrong in that layout."""
    return device.type == "mps" and TorchVersion(torch.__version__) < "2.14"


def breaks_roi_align(device: torch.device) -> bool:
    """RoIAlign's backward pass is wrong there."""
    return device.type == "mps" and TorchVersion(torchvision.__version__) < "0.29"


def breaks_fused_steps(device: torch.device, amp: str) -> bool:
    """Most releases' fused kernels take the step that the loss scaler tells them to skip."""
    return device.type == "mps" and amp == "fp16"


def pool_on_the_cpu(model: nn.Module, device: torch.device) -> None:
    def to_cpu(module: nn.Module, inputs: Any) -> Any:
        return move(inputs, torch.device("cpu"))

    def to_device(module: nn.Module, inputs: Any, pooled: torch.Tensor) -> torch.Tensor:
        return pooled.to(device)

    for module in model.modules():
        if isinstance(module, MultiScaleRoIAlign):
            module.register_forward_pre_hook(to_cpu)
            module.register_forward_hook(to_device)
