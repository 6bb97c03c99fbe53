"""Rewrites an ONNX model's graph."""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from runner.inference.onnx_session import Session


class Rewrite:
    """Collects the nodes of a new graph for a model, in the order in which they run. The model is left as it is."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._nodes: list[Any] = []
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._made: set[str] = set()

    def constant(self, value: np.ndarray) -> str:
        """Adds a constant and returns its name, which follows its content, so that equal ones are stored once."""
        import onnx

        name = _name("constant", value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest())
        self._constants[name] = onnx.numpy_helper.from_array(value, name)
        return name

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Adds a node unless an equal one is there, and returns its output's name. An array becomes a constant."""
        import onnx

        names = [one if isinstance(one, str) else self.constant(np.asarray(one)) for one in inputs]
        output = _name(operator, names, attributes)
        if output not in self._made:
            self._made.add(output)
            self._nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def keep(self, node: Any, inputs: list[str] | None = None) -> None:
        """Adds a copy of a node, with other inputs if they are given."""
        self._nodes.append(copied := type(node)())
        copied.CopyFrom(node)
        if inputs is not None:
            copied.input[:] = inputs

    def finished(self) -> Any:
        """Returns the new model, without the constants that nothing uses any more."""
        import onnx

        old, used = self._model.graph, set(_names_read(self._nodes))
        used |= {output.name for output in old.output}
        constants = [tensor for name, tensor in self._constants.items() if name in used]
        graph = onnx.helper.make_graph(self._nodes, old.name, old.input, old.output, constants)
        domains = {"", *(node.domain for node in self._nodes)}
        opsets = [opset for opset in self._model.opset_import if opset.domain in domains]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=self._model.ir_version)
        model.metadata_props.extend(self._model.metadata_props)
        return model


def folded(model: Any) -> Any:
    """Returns the model with all that is constant computed, and with BatchNorm merged into the convolutions."""
    import onnx

    with tempfile.TemporaryDirectory() as folder:
        Session(model.SerializeToString(), save_folded=(file := Path(folder, "folded.onnx")))
        model = onnx.load(file)
    rewrite = Rewrite(model)  # This drops the operator sets of onnxruntime's own, which it lists though none is used.
    for node in model.graph.node:
        rewrite.keep(node)
    return rewrite.finished()


def attributes_of(node: Any) -> dict[str, Any]:
    import onnx

    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _name(kind: str, *parts: Any) -> str:
    return f"{kind}_{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"


def _names_read(nodes: Any) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:  # The branches of an If read the outer graph's tensors.
            yield from _names_read(attribute.g.node)
