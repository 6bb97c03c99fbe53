"""Works out what a linear head would say of each training image, had it not been trained on that image.

A probe's head has enough weights to learn wrong labels by heart, so its own answers cannot show them.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from runner.tasks.task import Task

_ROWS = 4096  # Taking this many at a time keeps memory from growing with images times classes.


def held_out_predictions(task: Task, features: torch.Tensor, labels: torch.Tensor, classes: int) -> list[Any]:
    """Returns the task's predictions from a ridge regression, whose leave-one-out answers have a closed form."""
    features, labels = features.cpu(), labels.cpu()
    parts = [slice(start, start + _ROWS) for start in range(0, len(labels), _ROWS)]
    mean, std = features.mean(0), features.std(0, correction=0).clamp(min=1e-6)

    def pair(rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        # The last column is a bias, which is large so that it is hardly shrunk.
        inputs = F.pad((features[rows] - mean) / std, (0, 1), value=features.shape[1] ** 0.5)
        return inputs.double(), (labels[rows] if labels.ndim > 1 else F.one_hot(labels[rows], classes)).double()

    gram, moments = torch.zeros((), dtype=torch.double), torch.zeros((), dtype=torch.double)
    for inputs, targets in map(pair, parts):
        gram, moments = gram + inputs.T @ inputs, moments + inputs.T @ targets
    values, vectors = torch.linalg.eigh(gram)
    moments = vectors.T @ moments

    def answers(rows: slice, strength: float) -> torch.Tensor:
        inputs, targets = pair(rows)
        rotated = inputs @ vectors
        shrunk = rotated / (values + strength * len(labels))
        leverage = (shrunk * rotated).sum(1, keepdim=True)
        return ((shrunk @ moments - leverage * targets) / (1 - leverage) - 0.5).float()

    def loss(logits: torch.Tensor) -> float:
        return float(sum(task.losses(nn.Identity(), (logits, labels[sample])).values()))

    sample = slice(None, None, len(parts))
    tried = {strength: answers(sample, strength) for strength in (0.01, 0.1, 1, 10)}
    options = [(strength, scale) for strength in tried for scale in (2, 3, 4, 6, 8, 12, 16)]
    strength, scale = min(options, key=lambda option: loss(tried[option[0]] * option[1]))
    return [task.predict(nn.Identity(), (answers(rows, strength) * scale, labels[rows])) for rows in parts]
