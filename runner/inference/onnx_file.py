"""Turns a task's exported module into one ONNX model, with or without the steps that prepare its image."""

import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch

from runner.errors import RunError
from runner.inference.onnx_steps import OPSET
from runner.tasks.builtin import Exported

_IR_VERSION = 10
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


def onnx_model(
    exported: Exported,
    pixels: torch.Tensor,
    image: torch.Tensor,
    keeps_shape: bool,
    is_fixed: bool,
    steps: Any,
    metadata: dict[str, Any],
) -> Any:
    """Returns the model, given an example `image` and its prepared `pixels`. If `is_fixed`, no shape may vary."""
    import onnx

    sides_vary, batch_varies = keeps_shape and not is_fixed, not (steps or keeps_shape or is_fixed)
    model = _network(exported, pixels, image, sides_vary, batch_varies)
    model = _joined(steps, model) if steps else model
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        # The exporter's notes hold paths of this machine.
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    model.ir_version = min(model.ir_version, _IR_VERSION)
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    return model


def _network(
    exported: Exported, pixels: torch.Tensor, image: torch.Tensor, sides_vary: bool, batch_varies: bool
) -> Any:
    """Returns the module as an ONNX model, or raises RunError with the exporter's reason."""
    import onnx

    if sum(value.nbytes for value in exported.module.state_dict().values()) > _MAX_BYTES:
        raise RunError("This model cannot be exported: its weights are larger than the 2 GB that one ONNX file holds.")
    inputs = {"pixels": pixels} | ({"image": image} if exported.takes_image else {})
    names: Any = {"input_names": list(inputs), "output_names": list(exported.outputs), "opset_version": OPSET}
    sides = {"pixels": {2: "rows", 3: "columns"}, "image": {0: "height", 1: "width"}}
    axes = {name: sides[name] if sides_vary else {} for name in inputs}
    axes |= {name: dict(own) for name, own in exported.outputs.items()}
    axes = {name: own | ({0: "batch"} if batch_varies else {}) for name, own in axes.items()}

    def by_tracing() -> Any:
        buffer: Any = io.BytesIO()
        for mode in ("linear", "cubic"):
            torch.onnx.register_custom_op_symbolic(f"aten::_upsample_bi{mode}2d_aa", _antialiased(mode), OPSET)
        torch.onnx.export(exported.module, tuple(inputs.values()), buffer, dynamo=False, dynamic_axes=axes, **names)
        return onnx.load_from_string(buffer.getvalue())

    def by_capturing() -> Any:
        example, shapes = (torch.cat([pixels, pixels]), [{0: "batch"}]) if batch_varies else (pixels, None)
        program: Any = torch.onnx.export(
            exported.module, (example,), dynamo=True, dynamic_shapes=shapes, verbose=False, **names
        )
        return program.model_proto

    reason = ""
    # torch's default exporter cannot follow a detector, whose number of boxes depends on the data.
    attempts = [by_tracing] if any(exported.outputs.values()) else [by_capturing, by_tracing]
    for attempt in attempts:
        try:
            with _silenced(), torch.no_grad():
                return attempt()
        except Exception as error:
            cause = error.__cause__ or error
            reason = f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"
    raise RunError(f"This model cannot be exported. torch's exporter says: {reason}")


def _antialiased(mode: str) -> Callable[..., Any]:
    """Returns what adds an antialiased resize, which the tracing exporter lacks.

    RT-DETR's images are made square with a linear one, and RF-DETR's position table is resized with a cubic one.
    """
    options = {"mode_s": mode, "antialias_i": 1, "exclude_outside_i": 1, "cubic_coeff_a_f": -0.5}

    def add(graph: Any, pixels: Any, size: Any, *_: Any) -> Any:
        leading, nothing = graph.op("Shape", pixels, end_i=2), graph.op("Constant", value_t=torch.zeros(0))
        return graph.op("Resize", pixels, nothing, nothing, graph.op("Concat", leading, size, axis_i=0), **options)

    return add


def _joined(steps: Any, net: Any) -> Any:
    """Returns one model, whose only input is `image`."""
    import onnx

    steps = onnx.compose.add_prefix(steps, "preparing/", rename_inputs=False, rename_outputs=False)
    whole = onnx.ModelProto()
    whole.CopyFrom(net)
    del whole.graph.node[:], whole.graph.input[:]
    whole.graph.node.extend([*steps.graph.node, *net.graph.node])
    whole.graph.initializer.extend(steps.graph.initializer)
    whole.graph.input.extend(steps.graph.input)
    return whole


@contextmanager
def _silenced() -> Iterator[None]:
    """The exporters print pages of warnings. Running the file afterwards shows whether any mattered."""
    before, stdout = logging.root.manager.disable, os.dup(1)
    with open(os.devnull, "w") as nowhere:  # On a failure, compiled code prints the whole graph.
        os.dup2(nowhere.fileno(), 1)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
        os.dup2(stdout, 1)
        os.close(stdout)
