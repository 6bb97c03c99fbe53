"""The watcher of sharpness: the largest eigenvalue of the Hessian of a step's loss."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.seeds import derive
from runner.training.watching import WatchedStep, Watcher


class Sharpness(Watcher):
    def __init__(self, tolerance: float, max_products: int) -> None:
        self._tolerance, self._max_products = tolerance, max_products

    def measure(self, step: WatchedStep) -> dict[str, float | None]:
        weights = [weight for weight in step.model.parameters() if weight.requires_grad]
        generator = torch.Generator().manual_seed(derive("sharpness", step.number))
        start = torch.randn(sum(weight.numel() for weight in weights), generator=generator).to(weights[0].device)
        with sdpa_kernel(SDPBackend.MATH):  # The fused attention kernels have no second derivative.
            product = partial(_hessian_product, step, weights)
            return {"sharpness": top_eigenvalue(product, start, self._tolerance, self._max_products)}


def _hessian_product(step: WatchedStep, weights: list[torch.nn.Parameter], vector: torch.Tensor) -> torch.Tensor:
    """One micro-batch's graph is held at a time, so that accumulation saves memory here too."""
    total = torch.zeros_like(vector)
    for loss in step.losses():
        slope = _flat_gradient(loss, weights, create_graph=True) @ vector
        if slope.requires_grad:
            total += _flat_gradient(slope, weights, create_graph=False)
    return step.live.world.average(total)


def _flat_gradient(value: torch.Tensor, weights: list[torch.nn.Parameter], create_graph: bool) -> torch.Tensor:
    parts = torch.autograd.grad(value, weights, create_graph=create_graph, materialize_grads=True)
    return torch.cat([part.reshape(-1) for part in parts])


def top_eigenvalue(
    product: Callable[[torch.Tensor], torch.Tensor], start: torch.Tensor, tolerance: float, max_products: int
) -> float | None:
    """Returns the largest eigenvalue of a symmetric matrix by Lanczos' method, or None if it does not converge.

    Power iteration would find the one of the largest magnitude, which early in training can be negative.
    """
    vector, previous, beta = start / start.norm(), torch.zeros_like(start), 0.0
    tridiagonal = torch.zeros(max_products + 1, max_products + 1, dtype=torch.float64)
    for size in range(1, max_products + 1):
        following = product(vector) - beta * previous
        alpha = float(following @ vector)
        following -= alpha * vector
        beta = float(following.norm())
        if not math.isfinite(beta):
            return None
        tridiagonal[size - 1, size - 1], tridiagonal[size, size - 1] = alpha, beta
        values, vectors = torch.linalg.eigh(tridiagonal[:size, :size])  # It reads only the lower triangle.
        if beta * abs(vectors[-1, -1]) <= tolerance * abs(values[-1]):  # An eigenvalue lies within this residual.
            return float(values[-1])
        vector, previous = following / beta, vector
    return None
