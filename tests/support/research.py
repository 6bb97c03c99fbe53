"""Optimizers, schedules and watchers as researchers write them. Only the watchers use the runner."""

import random

import numpy as np
import torch
from torch import nn

import runner


class Sam(torch.optim.Optimizer):
    """Like most implementations, it moves weights through `.data`, and its state_dict lacks its base's momentum."""

    def __init__(self, params, lr, rho=0.5):
        super().__init__(params, {"lr": lr})
        self.rho = rho
        self.base = torch.optim.SGD(self.param_groups, lr, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        weights = [p for group in self.param_groups for p in group["params"]]
        if closure is not None:
            norm = torch.stack([p.grad.norm() for p in weights]).norm()
            kept = [p.data.clone() for p in weights]
            for p in weights:
                p.data.add_(p.grad * (self.rho / norm))
            self.zero_grad()
            closure()
            for p, old in zip(weights, kept, strict=True):
                p.data.copy_(old)
        self.base.step()


class Ordinary(torch.optim.Optimizer):
    """It calls its closure first, as the optimizers of torch do, and keeps its state in attributes."""

    def __init__(self, params, lr, halving=False):
        super().__init__(params, {"lr": lr})
        self.weights = [p.data for group in self.param_groups for p in group["params"]]
        self.sums = [torch.zeros_like(weight) for weight in self.weights]
        self.count, self.halving = np.int64(0), halving

    def step(self, closure=None):
        if closure is not None:
            closure()
        self.count += 1
        (group,) = self.param_groups
        for p, weight, total in zip(group["params"], self.weights, self.sums, strict=True):
            weight.sub_(total.add_(p.grad), alpha=group["lr"] / self.count)
        if self.halving and self.count % 3 == 0:
            group["lr"] /= 2


def by_shape(groups, lr):
    """Splits each group into its matrices and the rest, which take a tenth of the lr."""
    halves = [
        {"params": chosen, "lr": lr if matrices else lr / 10}
        for matrices in (False, True)
        for group in groups
        if (chosen := [p for p in group["params"] if (p.ndim > 1) == matrices])
    ]
    return torch.optim.SGD(halves, momentum=0.9)


def merged(groups, lr):
    return torch.optim.SGD([p for group in groups for p in group["params"]], lr)


class TwoCalls(torch.optim.SGD):
    first_step = second_step = torch.optim.SGD.step


class NeedsTheLoss(torch.optim.SGD):
    def step(self, loss):
        super().step()


class CallsBackward(torch.optim.SGD):
    def step(self, closure):
        closure().backward()


def sawtooth(step, total_steps, teeth=2):
    return 1 - (step * teeth / total_steps) % 1


def negative_at_last(step, total_steps):
    return total_steps - 2 - step


def tanh_net(num_classes, dropout=0.0):
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, num_classes))


class Counted(nn.Linear):
    passes = 0

    def __init__(self, num_classes):
        super().__init__(16, num_classes)

    def forward(self, images):
        Counted.passes += self.training
        return super().forward(images.mul_(0.5).flatten(1))


class Steep(nn.Linear):
    """Once its first weight has left its start, its gradient is a thousand times as large."""

    def __init__(self, num_classes):
        super().__init__(16, num_classes)
        self.start = self.weight[0, 0].item()

    def forward(self, images):
        scores = super().forward(images.flatten(1))
        return (
            scores if self.weight[0, 0].item() == self.start else 1000 * scores.float() - 999 * scores.detach().float()
        )


class Vandal(runner.Watcher):
    """It changes all that it is given."""

    def measure(self, step):
        random.random(), np.random.rand(), torch.rand(3)
        sum(step.losses()).backward()
        moments = [one for state in step.optimizer_state.values() for one in state.values() if torch.is_tensor(one)]
        tensors = [*step.gradients.values(), *step.weights_before.values(), *step.updates.values(), *moments]
        for tensor in [*tensors, *step.model.eval().state_dict().values()]:
            tensor.zero_()
        return {"moments": len(moments), "watch/step": torch.tensor(step.number), "nothing": float("nan")}


class Fragile(runner.Watcher):
    def __init__(self, until):
        self.until = until

    def measure(self, step):
        return {"left": torch.ones(1 + (step.number >= self.until))}
