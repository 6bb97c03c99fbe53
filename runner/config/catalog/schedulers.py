"""The built-in schedulers, which their `name` chooses. A schedule of the user's own has a `_target_` instead."""

from typing import TYPE_CHECKING

from runner.config.keys import IneffectiveKeys, Section
from runner.config.values import ListOf, Number, Positive, Whole, ZeroToOne

if TYPE_CHECKING:
    from runner.config.schema import Config


class SchedulerKeys(Section):
    name: str
    warmup_fraction: ZeroToOne
    warmup_epochs: Number | None
    warmup_steps: Whole | None
    warmup_start: ZeroToOne

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        others = "scheduler.warmup_epochs scheduler.warmup_fraction"
        return [
            (self.warmup_steps is not None, others, "while scheduler.warmup_steps is set"),
            (self.warmup_epochs is not None, "scheduler.warmup_fraction", "while scheduler.warmup_epochs is set"),
        ]


class DecayKeys(SchedulerKeys):
    final_factor: ZeroToOne


class WsdKeys(DecayKeys):
    warmup_fraction: ZeroToOne | None  # type: ignore[assignment]
    decay_fraction: ZeroToOne


class MultistepKeys(SchedulerKeys):
    milestones: ListOf[Positive] | None
    gamma: Positive


SCHEDULERS: dict[str, type[SchedulerKeys]] = {
    "constant": SchedulerKeys,
    "cosine": DecayKeys,
    "linear": DecayKeys,
    "multistep": MultistepKeys,
    "wsd": WsdKeys,
}
