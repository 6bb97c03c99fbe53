"""The lr factor as a pure function of the step."""

import math
from dataclasses import dataclass

from runner.clock import Clock


@dataclass(frozen=True)
class Schedule:
    name: str
    total_steps: int
    warmup_steps: int
    warmup_start: float
    final_factor: float
    drop_steps: tuple[int, ...]
    gamma: float

    def __call__(self, step: int) -> float:
        """Returns the factor of the step that is taken after `step` steps are done."""
        factor = self.gamma ** sum(step >= drop for drop in self.drop_steps)
        if step < self.warmup_steps:
            return factor * (self.warmup_start + (1 - self.warmup_start) * step / self.warmup_steps)
        done = (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        if self.name == "cosine":
            return self.final_factor + (1 - self.final_factor) * (1 + math.cos(math.pi * done)) / 2
        if self.name == "linear":
            return self.final_factor + (1 - self.final_factor) * (1 - done)
        return factor


def make_schedule(
    clock: Clock,
    name: str,
    warmup_fraction: float,
    warmup_epochs: float | None,
    warmup_steps: int | None,
    warmup_start: float,
    final_factor: float = 0.0,
    milestones: list[float] | None = None,
    gamma: float = 1.0,
) -> Schedule:
    def step_at(epoch: float) -> int:
        return math.ceil(epoch * clock.pass_length / clock.batch_size)

    if warmup_steps is None:
        warmup_steps = int(warmup_fraction * clock.total_steps) if warmup_epochs is None else step_at(warmup_epochs)
    drops: list[int] = []
    if name == "multistep" and milestones is None:
        drops = [math.ceil(fraction * clock.total_steps) for fraction in (0.5, 0.75)]
    elif milestones:
        drops = [step_at(epoch) for epoch in milestones]
    return Schedule(name, clock.total_steps, warmup_steps, warmup_start, final_factor, tuple(drops), gamma)
