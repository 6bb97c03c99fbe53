"""Finds the layers of a folded ONNX model: the convolutions and matrix products that hold its weights."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.inference.onnx_editing import attributes_of

_FLOAT = 1


@dataclass(frozen=True)
class Layer:
    node: Any
    weight: np.ndarray
    bias: np.ndarray | None  # This is None unless it is a constant with one value for each output channel.
    axis: int  # the weight's axis of output channels
    result: str  # the layer's output, after the ReLU or Clip that a runtime merges with it

    @property
    def source(self) -> str:
        return self.node.input[0]

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type.startswith("Conv")


def layers_of(model: Any) -> dict[str, Layer]:
    """Returns the layers by the names of their nodes' outputs."""
    from onnx.numpy_helper import to_array

    constants = {tensor.name: tensor for tensor in model.graph.initializer if tensor.data_type == _FLOAT}
    readers: dict[str, list[Any]] = {}
    for node in model.graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)

    layers = {}
    for node in model.graph.node:
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or node.input[1] not in constants:
            continue
        weight, options, result = to_array(constants[node.input[1]]), attributes_of(node), node.output[0]
        is_plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get("transA")
        if not is_plain or (node.op_type == "MatMul" and weight.ndim != 2):
            continue
        axis = 0 if node.op_type == "Conv" or options.get("transB") else 1
        bias = next((to_array(constants[name]) for name in node.input[2:] if name in constants), None)
        if bias is not None and bias.shape != (weight.shape[axis],):
            bias = None
        if [reader.op_type for reader in readers.get(result, [])] in (["Relu"], ["Clip"]):
            result = readers[result][0].output[0]
        layers[node.output[0]] = Layer(node, weight, bias, axis, result)
    return layers


def heads_of(model: Any, layers: Collection[str]) -> list[str]:
    """Returns the layers whose values reach an output through no other layer: those that give logits and boxes."""
    reached, heads = {output.name for output in model.graph.output}, []
    for node in reversed(model.graph.node):
        if node.op_type == "Shape" or reached.isdisjoint(node.output):
            continue
        if node.output[0] in layers:
            heads.append(node.output[0])
        else:
            reached.update(node.input)
    return heads


def first_heads(model: Any, heads: Collection[str]) -> list[str]:
    """Returns the heads that depend on no other. A later one's rows follow the boxes that an earlier one chose."""
    later: set[str] = set()
    for node in model.graph.node:
        if any(name in later or name in heads for name in node.input):
            later.update(filter(None, node.output))
    return [name for name in heads if name not in later]
