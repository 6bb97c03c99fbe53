"""A linear head on the features of a frozen model."""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch
from torch import nn

from runner.errors import UserError, some

_GPU_BATCH = 32


class Probe(nn.Module):
    """Takes a batch of images, or of their `features`. The head sees those standardised, so one lr suits any model."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: nn.Module, head: Collection[str], num_classes: int) -> None:
        """`head` names the model's entries that depend on the classes. Their layers are taken out."""
        super().__init__()
        layers = {name: model.get_submodule(name) for name in sorted({entry.rpartition(".")[0] for entry in head})}
        widths = {layer.weight.shape[1] for layer in layers.values() if isinstance(layer, nn.Linear | nn.Conv2d)}
        if len(widths) != 1 or not all(isinstance(layer, nn.Linear | nn.Conv2d) for layer in layers.values()):
            raise UserError(
                "trainer.probe needs a model that ends in one linear layer over its classes, but what depends on them "
                f"here is {some(list(layers)) or 'nothing'}. param_groups.freeze trains any part of a model alone."
            )
        for name in layers:
            model.set_submodule(name, nn.Identity())
        self.backbone = model.requires_grad_(False).eval()
        self.head = nn.Linear(width := widths.pop(), num_classes)
        for parameter in self.head.parameters():  # The problem is convex, so a random start would only add noise.
            nn.init.zeros_(parameter)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # The backbone stays in eval mode.
        return self

    def standardise_for(self, features: torch.Tensor) -> None:
        """Takes the mean and std from the features, unless loaded weights have brought their own."""
        if not self.mean.any():
            values = features.numpy()  # NumPy's sums do not depend on the number of threads.
            std = torch.from_numpy(values.std(axis=0, dtype="float64"))
            self.mean.copy_(torch.from_numpy(values.mean(axis=0, dtype="float64")))
            self.std.copy_(std.clamp(min=max(1e-6, 0.1 * float(std.median()))))  # a feature may be dead in training

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.head(((batch if batch.ndim == 2 else self.features(batch)) - self.mean) / self.std)

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """Returns fp32 features, rounded alike whatever else is in the batch, so that a cached one equals a new one."""
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self._of(images)
        if images.device.type != "cpu":
            padded = torch.cat([images, images.new_zeros(-len(images) % _GPU_BATCH, *images.shape[1:])])
            return torch.cat([self._of(part) for part in padded.split(_GPU_BATCH)])[: len(images)]
        threads = torch.get_num_threads()
        try:  # Each image gets one thread, which is also faster than sharing out each operator.
            with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                return torch.cat(list(pool.map(self._of, images.split(1))))
        finally:
            torch.set_num_threads(threads)

    def _of(self, images: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            output: Any = self.backbone(images)
            return getattr(output, "logits", output).flatten(1).float()


def without_probe(
    state: Mapping[str, torch.Tensor], model: nn.Module, head: Collection[str]
) -> dict[str, torch.Tensor]:
    """Returns a probe's weights by the plain model's names, with its head if that is one linear layer with a bias."""
    plain = {name.removeprefix("backbone."): value for name, value in state.items() if name.startswith("backbone.")}
    layer = min(head).rpartition(".")[0]
    if set(head) == {f"{layer}.weight", f"{layer}.bias"} and isinstance(model.get_submodule(layer), nn.Linear):
        weight = state["head.weight"] / state["std"]
        plain |= {f"{layer}.weight": weight, f"{layer}.bias": state["head.bias"] - weight @ state["mean"]}
    return plain
