"""Takes antialiased resizes, which TensorRT refuses and OpenVINO can get wrong, out of a model of one input shape.

Between two given lengths a resize is a constant matrix. Each of its rows has only a few neighbouring weights, so the
graph gathers those pixels and weighs them. The whole matrix would cost more than the network on a large frame.
"""

from typing import Any

import numpy as np
import torch

from runner.inference.onnx_editing import Rewrite, attributes_of, folded
from runner.inference.onnx_session import Session, watching


def without_antialiasing(model: Any, example: torch.Tensor) -> Any:
    """Returns a folded model that gives the same values, for inputs of the example's shape."""
    import onnx

    model = folded(model)
    resizes = [node for node in model.graph.node if _is_antialiased(node)]
    if not resizes:
        return model
    values = watching(model, (name for node in resizes for name in (node.input[0], node.output[0]))).run(example)
    rewrite = Rewrite(model)
    for node in model.graph.node:
        if not _is_antialiased(node):
            rewrite.keep(node)
            continue
        tensor, shape = node.input[0], list(values[node.input[0]].shape)
        for axis, length in enumerate(values[node.output[0]].shape):
            if length != shape[axis]:
                tensor = _weighed(rewrite, tensor, shape, axis, _matrix(model, node, shape[axis], length))
                shape[axis] = length
        rewrite.keep(onnx.helper.make_node("Identity", [tensor], node.output))
    return rewrite.finished()


def _is_antialiased(node: Any) -> bool:
    return node.op_type == "Resize" and bool(attributes_of(node).get("antialias"))


def _matrix(model: Any, resize: Any, before: int, after: int) -> np.ndarray:
    """Returns the weight of each old pixel in each new one, which is what the node makes of an identity matrix."""
    from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

    options = {name: value for name, value in attributes_of(resize).items() if name != "axes"}
    graph = helper.make_graph(
        [helper.make_node("Resize", ["identity", "", "", "size"], ["matrix"], **options)],
        "matrix",
        [helper.make_tensor_value_info("identity", TensorProto.FLOAT, [1, 1, before, before])],
        [ValueInfoProto(name="matrix")],
        [numpy_helper.from_array(np.array([1, 1, after, before]), "size")],
    )
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return Session(alone.SerializeToString()).run(torch.eye(before)[None, None])["matrix"][0, 0]


def _weighed(rewrite: Rewrite, tensor: str, shape: list[int], axis: int, matrix: np.ndarray) -> str:
    """Adds the nodes that multiply one axis of the tensor by the matrix, and returns their result."""
    after, before = matrix.shape
    first, last = (matrix != 0).argmax(axis=1), before - 1 - (matrix[:, ::-1] != 0).argmax(axis=1)
    taps = int((last - first).max()) + 1
    sources = np.minimum(first, before - taps)[:, None] + np.arange(taps)
    weights = np.take_along_axis(matrix, sources, axis=1)

    order = [axis, *(other for other in range(len(shape)) if other != axis)]
    lines = rewrite.add("Reshape", rewrite.add("Transpose", tensor, perm=order), np.array([before, -1]))
    summed = rewrite.add("MatMul", weights[:, None], rewrite.add("Gather", lines, sources.astype(np.int32)))
    turned = rewrite.add("Reshape", summed, np.array([after, *(shape[other] for other in order[1:])]))
    return rewrite.add("Transpose", turned, perm=np.argsort(order).tolist())
