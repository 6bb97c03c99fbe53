"""An exponential moving average of a model's weights and buffers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        self._averaged = AveragedModel(model, multi_avg_fn=self._blend, use_buffers=True)  # type: ignore[arg-type]
        self.model = self._averaged.module.requires_grad_(False)

    @property
    def updates(self) -> int:
        return int(self._averaged.n_averaged)  # kept on the CPU, so reading it is free

    def update(self, model: nn.Module) -> None:
        self._averaged.update_parameters(model)

    def restore(self, weights: dict[str, Any], updates: int) -> None:
        self.model.load_state_dict(weights)
        self._averaged.n_averaged.fill_(updates)

    def _blend(self, averages: Sequence[torch.Tensor], values: Sequence[torch.Tensor], _: object) -> None:
        if not averages[0].is_floating_point():  # BatchNorm's batch counter has no average
            torch._foreach_copy_(list(averages), list(values))
            return
        # The decay starts low, or a short run would never leave its initial weights.
        decay = min(self._decay, (1 + self.updates) / (10 + self.updates))
        torch._foreach_lerp_(list(averages), list(values), 1 - decay)
