"""Components that go wrong in one stage of one step."""

from pathlib import Path

import torch
from torch import nn

from runner import components


class Valve(nn.Module):
    """Does nothing, until in step `at` it alters its output or the gradient that it hands back."""

    def __init__(self, fault, at):
        super().__init__()
        self.fault, self.at, self.calls = fault, at, 0
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, features):
        if not self.training:
            return features
        self.steps += 1
        self.calls += 1  # No checkpoint holds this count.
        if (self.fault, self.at) in (("forward", self.steps), ("stateful", self.calls)) or Path("edited").exists():
            return features * 1.5
        if (self.fault, self.at) == ("gradient", self.steps):
            features = features.clone()
            features.register_hook(lambda gradient: gradient * 1.5)
        return features


class Planted(nn.Module):
    def __init__(self, num_classes, fault=None, at=0):
        super().__init__()
        self.first, self.valve = nn.Linear(16, 6), Valve(fault, at)
        self.second, self.head = nn.Linear(6, 6), nn.Linear(6, num_classes)
        self.unused = nn.ParameterList([torch.ones(1)])
        self.second.weight.register_hook(
            lambda gradient: gradient * 2 if (fault, at) == ("weight gradient", self.valve.steps) else gradient
        )
        with torch.no_grad():
            self.second.bias += fault == "weights"

    def forward(self, images):
        features = self.first(images.flatten(1)).relu()
        return self.head(self.second(self.valve(features)).tanh() + features)


class Shifting(components.Classification):
    def __init__(self, num_classes, at=0):
        super().__init__(num_classes, 0, 0, 0, None)
        self.at = at

    def augment(self, batch, epoch):
        images, labels = batch
        return (images.flip(-1) if round(4 * epoch) + 1 == self.at else images), labels


class Nudging(torch.optim.SGD):
    """In step `at`, it moves one parameter further."""

    def __init__(self, params, lr, at=0, shape=(6, 6)):
        super().__init__(params, lr, momentum=0.9)
        self.at, self.shape = at, tuple(shape)

    def step(self):
        super().step()
        state = self.state[self.param_groups[0]["params"][0]]
        state["count"] = state.get("count", 0) + 1
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            if state["count"] == self.at and parameter.shape == self.shape:
                parameter.data += 0.01


class Faulty(torch.optim.Optimizer):
    """Multiplies its updates by `factor`, from step `at` on."""

    def __init__(self, params, lr, factor, at=1):
        super().__init__(params, {"lr": lr})
        self.factor, self.at, self.count = float(factor), at, 0

    def step(self):
        self.count += 1
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data -= group["lr"] * parameter.grad * (self.factor if self.count >= self.at else 1)
