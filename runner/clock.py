"""Steps and epochs, in integers."""

from collections.abc import Mapping
from dataclasses import dataclass


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pass_length_of(row: Mapping[str, float], batch_size: int) -> int:
    """Returns the length of an epoch, in samples, of the run that logged the row."""
    return round(row["step"] * batch_size / row["epoch"])


@dataclass(frozen=True)
class Clock:
    """Training reads one endless sequence of passes, `batch_size` samples a step.

    `step` always means the number of optimizer steps done, which is also the index of the next one.
    """

    pass_length: int
    batch_size: int
    total_steps: int

    @classmethod
    def plan(
        cls,
        sampler_length: int,
        batch_size: int,
        *,
        epochs: int,
        max_steps: int | None,
        steps_per_epoch: int | None,
    ) -> "Clock":
        length = min(sampler_length, steps_per_epoch * batch_size) if steps_per_epoch else sampler_length
        return cls(length, batch_size, max_steps or ceil_div(epochs * length, batch_size))

    @property
    def steps_per_epoch(self) -> float:
        return self.pass_length / self.batch_size

    def epoch(self, step: int) -> int:
        return step * self.batch_size // self.pass_length

    def fractional_epoch(self, step: int) -> float:
        return step * self.batch_size / self.pass_length

    def completes_epochs(self, step: int, every: int = 1) -> bool:
        """Returns whether the step just done completed a multiple of `every` epochs."""
        return self.epoch(step) // every > self.epoch(step - 1) // every
