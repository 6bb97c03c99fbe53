"""Lazy layers, such as LazyLinear, which learn their shapes from their first input."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from runner.errors import UserError, some


def unshaped(model: nn.Module) -> list[str]:
    return [name for name, value in [*model.named_parameters(), *model.named_buffers()] if is_lazy(value)]


def shape_lazy_layers(model: nn.Module, forward: Callable[[], object]) -> None:
    """Runs `forward` in eval mode, so that the pass leaves no trace in BatchNorm's statistics."""
    model.eval()
    with torch.no_grad(), suppress(UserError):  # A task that refuses the output does so again at the first step.
        forward()
    model.train()
    if names := unshaped(model):
        raise UserError(f"An evaluation batch never reaches the lazy {some(names)}. Give those layers their sizes.")
