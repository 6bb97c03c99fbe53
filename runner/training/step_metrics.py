"""Carries each step's losses, gradient norm and loss scale from the device to the run's record."""

import torch

from runner.training.progress import Progress, StepResult
from runner.training.world import World


class StepMetrics:
    """Keeps the steps' numbers on the device until `flush`, so that reading them does not stall a GPU at each step.

    With `each_step` they are read at once. Either way they are recorded one step at a time, so the record does not
    depend on when they are read.
    """

    def __init__(self, progress: Progress, world: World, each_step: bool) -> None:
        self.each_step = each_step
        self._progress = progress
        self._world = world
        self._waiting: list[tuple[int, list[str], torch.Tensor]] = []

    def add(
        self, losses: dict[str, torch.Tensor], norm: torch.Tensor, scale: torch.Tensor, skipped: torch.Tensor | bool
    ) -> None:
        if self.each_step and self._world.size == 1:  # A small model's step would notice the tensors below.
            numbers = {name: loss.item() for name, loss in losses.items()}
            self._progress.record(StepResult(self._progress.step, numbers, norm.item(), scale.item(), bool(skipped)))
            return
        flag = skipped.float() if isinstance(skipped, torch.Tensor) else norm.new_zeros(())
        values = torch.stack([norm, scale, flag, *losses.values()])
        self._waiting.append((self._progress.step, list(losses), values))
        if self.each_step:
            self.flush()

    def flush(self) -> None:
        """Records the waiting steps, averaged over the ranks.

        It raises Diverged, on every rank, at the first step that was not finite.
        """
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        numbers = iter(self._world.mean(torch.cat([values for _, _, values in waiting])))
        for step, names, _ in waiting:
            norm, scale, skipped = next(numbers), next(numbers), next(numbers)
            self._progress.record(StepResult(step, {name: next(numbers) for name in names}, norm, scale, skipped > 0))
