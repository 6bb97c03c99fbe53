"""Keeps a torchvision detector's geometry in fp32 while its convolutions run in 16 bits.

Under autocast torchvision makes anchors, and decodes boxes, in the dtype of the network's outputs. bf16
has 8 bits of precision, so at 800 px it moves a box by pixels: even a perfect detector loses a fifth
of its AP. Hooks, unlike wrappers, leave the state dict as torchvision names it.
"""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

_ANCHOR_MAKERS = ("anchor_generator", "rpn.anchor_generator")
_POOLS = ("roi_heads.box_roi_pool", "roi_heads.mask_roi_pool", "roi_heads.keypoint_roi_pool")
_HEADS = ("head", "rpn.head", "roi_heads.box_predictor", "roi_heads.mask_predictor", "roi_heads.keypoint_predictor")


def keep_geometry_in_fp32(model: nn.Module) -> None:
    """Makes all that follows the heads run in fp32: decoding, NMS and the losses."""
    modules = dict(model.named_modules())
    if not any(name in modules for name in _ANCHOR_MAKERS):
        return
    for name, module in modules.items():
        if name in _ANCHOR_MAKERS:
            module.register_forward_pre_hook(_fp32_shapes)
        elif name in _POOLS:
            module.register_forward_pre_hook(_fp32_inputs)
        elif name in _HEADS:
            module.register_forward_hook(_fp32_outputs)


def _fp32_shapes(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    # The generator reads only the features' shape, dtype and device, so nothing needs copying.
    images, features = inputs
    return images, [feature.new_empty((), dtype=torch.float32).expand(feature.shape) for feature in features]


def _fp32_inputs(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (in_fp32(inputs[0]), *inputs[1:])


def _fp32_outputs(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    outputs = in_fp32(outputs)
    # The keypoint loss calls .view() on its logits, which a channels-last tensor refuses.
    return outputs.contiguous() if isinstance(outputs, torch.Tensor) else outputs


def in_fp32(value: Any) -> Any:
    """Returns any nesting of lists and dicts with its floating-point tensors in fp32."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, value)
