"""Finds out whether a model leaves some of its trained parameters out of the loss."""

from typing import Any

import torch
from torch import nn

from runner.tasks.task import Task
from runner.training.precision import Precision


def has_unused_parameters(model: nn.Module, task: Task, precision: Precision, batch: Any) -> bool:
    """The answer holds only if the model's graph is the same at every step. The model is left as it was."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.train()
    with precision.kernels(), precision.autocast():
        waiting = [loss.grad_fn for loss in task.losses(model, batch).values()]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            buffer.copy_(buffers[name])
    used = {getattr(node, "variable", None) for node in seen}
    return any(parameter.requires_grad and parameter not in used for parameter in model.parameters())
