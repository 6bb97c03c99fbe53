"""An exponential moving average of a model's weights and buffers."""

import copy
from typing import Any

import torch
from torch import nn


def frozen_copy(model: nn.Module) -> nn.Module:
    # The older weight_norm and spectral_norm keep a computed weight on the layer, which deepcopy refuses.
    computed = (v for m in model.modules() for v in vars(m).values() if isinstance(v, torch.Tensor) and v.grad_fn)
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed}).requires_grad_(False)


class Ema:
    """torch's AveragedModel reads its counter back from the device at each step, and cannot copy every model."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.updates = 0
        self._decay = decay
        self.model = frozen_copy(model)

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        by_type: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for average, value in zip(_tensors(self.model), _tensors(model), strict=True):
            averages, values = by_type.setdefault(average.dtype, ([], []))
            averages.append(average)
            values.append(value)
        # The decay starts low, or a short run would never leave its initial weights.
        decay = min(self._decay, (1 + self.updates) / (10 + self.updates))
        for dtype, (averages, values) in by_type.items():
            if self.updates and dtype.is_floating_point:  # BatchNorm's batch counter has no average
                torch._foreach_lerp_(averages, values, 1 - decay)
            else:
                torch._foreach_copy_(averages, values)
        self.updates += 1

    def restore(self, weights: dict[str, Any], updates: int) -> None:
        self.model.load_state_dict(weights)
        self.updates = updates


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]
