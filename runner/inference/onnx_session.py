"""Runs an ONNX model in onnxruntime."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.errors import RunError

# onnxruntime reports its use to Microsoft, unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class Session:
    def __init__(self, content: bytes, save_folded: Path | None = None) -> None:
        """`save_folded` gets the model after those optimisations that leave it standard ONNX."""
        import onnxruntime

        self.content = content
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning would slow PyTorch's turn.
        if save_folded:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath = str(save_folded)
        with _refusal_explained():
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(self, given: torch.Tensor) -> dict[str, np.ndarray]:
        with _refusal_explained():
            values = self._session.run(None, {self._session.get_inputs()[0].name: given.numpy()})
        return {output.name: value for output, value in zip(self._session.get_outputs(), values, strict=True)}


def watching(model: Any, names: Iterable[str]) -> Session:
    """Returns a session whose outputs are these inner tensors of the model."""
    import onnx

    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    del watched.graph.output[:]
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    return Session(watched.SerializeToString())


@contextmanager
def _refusal_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no base class.
        raise RunError(f"This model cannot be exported. onnxruntime says: {str(error)[:300]}") from error
