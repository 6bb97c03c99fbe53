"""The watchers of the gradient, weight and update norms of each part of the model, and of fp16's underflow."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from runner.models.blocks import block_of_each
from runner.training.watching import Tensors, WatchedStep, Watcher

_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal


class BlockNorms(Watcher):
    prefix = ""

    def __init__(self) -> None:
        self._parts: dict[str, list[str]] = {}  # the names of each part's trained parameters

    def part_of_each(self, model: nn.Module) -> dict[str, str]:
        return block_of_each(model)

    def measure(self, step: WatchedStep) -> dict[str, float | None]:
        if not self._parts:
            for name, part in self.part_of_each(step.live.model).items():
                if name in step.weights_before:
                    self._parts.setdefault(part, []).append(name)
        weights = {name: weight.detach() for name, weight in step.live.optimizer.parameters.items()}
        gradient, before, after, update = map(self._norms, (step.gradients, step.weights_before, weights, step.updates))
        metrics: dict[str, float | None] = {}
        metrics |= {f"grad_norm/{part}": norm for part, norm in gradient.items()}
        metrics |= {f"weight_norm/{part}": norm for part, norm in after.items()}
        metrics |= {f"update_ratio/{part}": update[part] / norm if norm else None for part, norm in before.items()}
        if step.loss_scale is not None:
            is_finite = math.isfinite(sum(gradient.values()))
            metrics["train/underflow"] = underflow(step.gradients.values(), step.loss_scale) if is_finite else None
        return metrics

    def _norms(self, tensors: Tensors) -> dict[str, float]:
        norms = dict(zip(tensors, torch.stack(torch._foreach_norm(list(tensors.values()))).tolist(), strict=True))
        return {part: math.hypot(*(norms.get(name, 0.0) for name in names)) for part, names in self._parts.items()}


class LayerNorms(BlockNorms):
    def part_of_each(self, model: nn.Module) -> dict[str, str]:
        return {name: name.rpartition(".")[0] or name for name, _ in model.named_parameters()}


def underflow(gradients: Iterable[torch.Tensor], scale: float) -> float:
    """Returns the fraction of the gradient's entries that were below fp16's normal range at this loss scale.

    An exact zero may have underflowed, or may belong to an inactive unit. So zeros count at the rate of their tensor's
    other entries, and in full if it has no others.
    """
    sizes, counts = [], []
    for gradient in gradients:
        sizes.append(gradient.numel())
        counts += [gradient.count_nonzero(), (gradient.abs() >= _SMALLEST_NORMAL / scale).sum()]
    numbers = torch.stack(counts).tolist()
    tensors = zip(sizes, numbers[::2], numbers[1::2], strict=True)
    return 1 - sum(size * normal / nonzero for size, nonzero, normal in tensors if nonzero) / sum(sizes)
