"""Says after which steps a run logs a row, evaluates and saves."""

from dataclasses import dataclass

from runner.clock import Clock


@dataclass(frozen=True)
class Cadence:
    log_steps: int
    eval_epochs: int
    eval_steps: int | None  # This wins over `eval_epochs`.
    checkpoint_steps: int | None

    def evaluates(self, clock: Clock, step: int) -> bool:
        is_due = step % self.eval_steps == 0 if self.eval_steps else clock.completes_epochs(step, self.eval_epochs)
        return is_due or step >= clock.total_steps

    def evaluations_until(self, clock: Clock, step: int) -> int:
        """Returns how many of the steps up to this one are evaluated."""
        if step >= clock.total_steps:
            return self.evaluations_until(clock, clock.total_steps - 1) + 1
        return step // self.eval_steps if self.eval_steps else min(step, clock.epoch(step) // self.eval_epochs)

    def logs(self, clock: Clock, step: int) -> bool:
        return step % self.log_steps == 0 or clock.completes_epochs(step) or self.evaluates(clock, step)

    def saves(self, clock: Clock, step: int) -> bool:
        return bool(self.checkpoint_steps and step % self.checkpoint_steps == 0) or self.evaluates(clock, step)
