"""Opens exported files with onnxruntime alone."""

import inspect
import json

import onnxruntime
import torch


def opened(file="model.onnx"):
    """Returns a function from the file's inputs to its outputs, both by name, and its metadata."""
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True)), metadata


def only_trace(monkeypatch):
    """Makes torch's default exporter fail, so that the export falls back on tracing, which is much quicker."""
    export = inspect.unwrap(torch.onnx.export)  # The wrapper in caches.py would take this one out again.

    def traced(*arguments, dynamo, **options):
        assert not dynamo
        return export(*arguments, dynamo=False, **options)

    monkeypatch.setattr(torch.onnx, "export", traced)
