"""An exponential moving average of a model's weights and buffers."""

import copy
from typing import Any

import torch
from torch import nn


def frozen_copy(model: nn.Module) -> nn.Module:
    return copy_of(model).requires_grad_(False)


def copy_of(model: nn.Module) -> nn.Module:
    # nn.utils.weight_norm and spectral_norm keep a computed weight on the layer, which deepcopy refuses.
    computed = (v for m in model.modules() for v in vars(m).values() if isinstance(v, torch.Tensor) and v.grad_fn)
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


class Ema:
    """Stands in for torch's AveragedModel, which reads from the device at each step and cannot copy every model."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._updates: int | torch.Tensor = 0
        self._decay = decay
        self.model = frozen_copy(model)

    @property
    def updates(self) -> int:
        return int(self._updates)

    @torch.no_grad()
    def update(self, model: nn.Module, skipped: torch.Tensor | bool = False) -> None:
        """A step that fp16 skipped changes nothing. If `skipped` is on a GPU, it is applied there and never read."""
        on_gpu = isinstance(skipped, torch.Tensor) and skipped.is_cuda
        if not on_gpu and skipped:
            return
        by_type: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for average, value in zip(_tensors(self.model), _tensors(model), strict=True):
            averages, values = by_type.setdefault(average.dtype, ([], []))
            averages.append(average)
            values.append(value)
        weight = self._new_weight_on_device(skipped) if on_gpu else self._new_weight()  # type: ignore[arg-type]
        for dtype, (averages, values) in by_type.items():
            if not dtype.is_floating_point or (not on_gpu and not self._updates):  # A batch counter has no average.
                torch._foreach_copy_(averages, values)
            elif isinstance(weight, torch.Tensor):  # lerp takes one weight for all only as a Python number.
                gaps = torch._foreach_sub(values, averages)
                torch._foreach_mul_(gaps, weight)
                torch._foreach_add_(averages, gaps)
            else:
                torch._foreach_lerp_(averages, values, weight)
        self._updates = self._updates + (~skipped if on_gpu else 1)

    def _new_weight(self) -> float:
        """Returns the weight of the new values. It starts high, or a short run would never leave its initial ones."""
        return 1 - min(self._decay, (1 + self.updates) / (10 + self.updates))

    def _new_weight_on_device(self, skipped: torch.Tensor) -> torch.Tensor:
        updates = torch.zeros_like(skipped, dtype=torch.float32) + self._updates
        return (9 / (10 + updates)).clamp(min=1 - self._decay).masked_fill(updates == 0, 1) * ~skipped

    def restore(self, weights: dict[str, Any], updates: int) -> None:
        self.model.load_state_dict(weights)
        self._updates = updates


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]
