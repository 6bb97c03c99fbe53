"""The lr factor as a pure function of the step."""

import math
from collections.abc import Callable
from typing import SupportsFloat

from runner.clock import Clock
from runner.errors import UserError

Schedule = Callable[[int], float]

_WSD_WARMUP_STEPS = 20


def make_schedule(
    clock: Clock,
    name: str,
    warmup_fraction: float | None,
    warmup_epochs: float | None,
    warmup_steps: int | None,
    warmup_start: float,
    final_factor: float = 0.0,
    milestones: list[float] | None = None,
    gamma: float = 1.0,
    decay_fraction: float = 1.0,
) -> Schedule:
    def step_at(epoch: float) -> int:
        return math.ceil(epoch * clock.pass_length / clock.batch_size)

    if warmup_steps is None:
        if warmup_epochs is not None:
            warmup_steps = step_at(warmup_epochs)
        elif warmup_fraction is not None:
            warmup_steps = int(warmup_fraction * clock.total_steps)
        else:
            warmup_steps = min(_WSD_WARMUP_STEPS, clock.total_steps // 5)
    decay_start = max(warmup_steps, clock.total_steps - round(decay_fraction * clock.total_steps))
    drops = [step_at(epoch) for epoch in milestones or []]
    if name == "multistep" and milestones is None:
        drops = [math.ceil(fraction * clock.total_steps) for fraction in (0.5, 0.75)]

    def factor_at(step: int) -> float:
        """Returns the factor of the step that is taken after `step` steps are done."""
        factor = gamma ** sum(step >= drop for drop in drops)
        if step < warmup_steps:
            return factor * (warmup_start + (1 - warmup_start) * step / warmup_steps)
        if step < decay_start:
            return factor
        done = (step - decay_start) / max(1, clock.total_steps - decay_start)
        if name == "cosine":
            return final_factor + (1 - final_factor) * (1 + math.cos(math.pi * done)) / 2
        if name in ("linear", "wsd"):
            return final_factor + (1 - final_factor) * (1 - done)
        return factor

    return factor_at


def checked_schedule(own: Callable[[int], object], name: str) -> Schedule:
    """Wraps a user's function of the step, so that anything but an lr factor is refused."""

    def factor_at(step: int) -> float:
        value = own(step)
        if not (isinstance(value, SupportsFloat) and 0 <= float(value) < math.inf):
            raise UserError(
                f"The schedule {name} returned {value!r} for step {step}. It must return the factor of the lr, a "
                "finite number that is not negative."
            )
        return float(value)

    return factor_at
