"""One of each component, for a problem that the runner knows nothing about.

Each sample is a dict: an image of a bright disc, and a noisy second reading of its radius. The model
estimates the radius from both.
"""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import runner

Batch = dict[str, torch.Tensor]


class Discs(torch.utils.data.Dataset[Batch]):
    classes = ("disc",)

    def __init__(self, size: int, seed: int) -> None:
        self.radii = 2 + 5 * torch.rand(size, generator=torch.Generator().manual_seed(seed))

    def __len__(self) -> int:
        return len(self.radii)

    def __getitem__(self, index: int) -> Batch:
        # The runner seeds the global generators for each sample, so plain random calls resume exactly.
        offsets = torch.arange(16) - 7.5
        disc = (offsets[:, None] ** 2 + offsets**2).sqrt() < self.radii[index]
        return {
            "image": disc[None] + 0.2 * torch.randn(1, 16, 16),
            "reading": self.radii[index, None] + torch.randn(1),
            "radius": self.radii[index],
        }


class TwoViewNet(nn.Module):
    def __init__(self, in_channels: int, width: int = 8) -> None:
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(in_channels, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(width + 1, 1)

    def forward(self, image: torch.Tensor, reading: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([self.vision(image), reading / 5], dim=1))[:, 0].float()


class Radius(runner.Task):
    monitor = "val/mae"

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        return {"huber": nn.functional.huber_loss(model(batch["image"], batch["reading"]), batch["radius"])}

    def predict(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return (model(batch["image"], batch["reading"]) - batch["radius"]).cpu()

    def score(self, predictions: Sequence[torch.Tensor], dataset: Discs) -> dict[str, float]:
        return {"mae": float(torch.cat(list(predictions)).abs().mean())}


class WithReplacement:
    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed = size, seed

    def __len__(self) -> int:
        return self.size

    def order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch, 1]).integers(self.size, size=self.size)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Any], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter -= group["lr"] * parameter.grad.sign()


class CsvLogger:
    def __init__(self, run_dir: Path) -> None:
        self.file = (run_dir / "metrics.csv").open("a", newline="")

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        csv.writer(self.file).writerows((step, name, value) for name, value in metrics.items())

    def close(self, status: str) -> None:
        self.file.close()
