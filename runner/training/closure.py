"""The closure through which an optimizer, such as SAM or L-BFGS, has the step's loss and gradient computed again."""

import math
from collections.abc import Callable

import torch

from runner.training.state import TrainState

Losses = dict[str, torch.Tensor]


class Closure:
    """Make it after the step's first pass. `repeat` makes the passes again, with the gradients times a factor."""

    def __init__(self, t: TrainState, first: Losses, repeat: Callable[[float], Losses]) -> None:
        self._t, self._first, self._repeat = t, first, repeat
        self._after_first = [tensor.clone() for tensor in self._weights_and_gradients()]
        self._buffers = [buffer.clone() for buffer in t.model.buffers()]

    def __call__(self) -> torch.Tensor:
        """Leaves the unscaled and clipped gradient in the parameters, and returns the loss over all ranks."""
        # Most optimizers call their closure before they move a weight, and must not pay for a second pass.
        now = self._weights_and_gradients()
        if len(now) == len(self._after_first) and all(map(torch.equal, now, self._after_first)):
            return self._mean(self._first)

        t, factor = self._t, 1.0
        scale = float(t.precision.scale())
        while True:
            loss = self._pass(factor)
            if scale * factor != 1:
                torch._foreach_mul_(t.optimizer.gradients(), 1 / (scale * factor))
            norm = t.optimizer.gradient_norm()
            overflowed = scale * factor > 1 and math.isfinite(loss) and not math.isfinite(norm)
            if not overflowed:
                t.optimizer.clip(norm)
                return loss
            factor /= 2  # The optimizer is in mid-step, so fp16 cannot skip it. This pass takes a lower scale.

    def _pass(self, factor: float) -> torch.Tensor:
        self._t.optimizer.zero_grad()
        with torch.enable_grad():
            losses = self._repeat(factor)
        with torch.no_grad():  # Only the first pass moves BatchNorm's statistics.
            for buffer, kept in zip(self._t.model.buffers(), self._buffers, strict=True):
                buffer.copy_(kept)
        return self._mean(losses)

    def _mean(self, losses: Losses) -> torch.Tensor:
        """Every rank gets the same number, so that a line search takes the same path on each."""
        total = torch.stack(list(losses.values())).sum(0, keepdim=True)
        return total.new_tensor(self._t.world.mean(total)[0])

    def _weights_and_gradients(self) -> list[torch.Tensor]:
        optimizer = self._t.optimizer
        return [*(weight.detach() for weight in optimizer.parameters.values()), *optimizer.gradients()]
