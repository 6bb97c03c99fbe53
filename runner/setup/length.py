"""What follows when the bounds of `trainer.auto_length` change a run's length: its evaluations, and a word on it."""

import logging

from runner.clock import Clock, ceil_div
from runner.config.trainer_keys import TrainerKeys
from runner.training.cadence import Cadence

log = logging.getLogger(__name__)


def build_cadence(trainer: TrainerKeys, clock: Clock) -> Cadence:
    epochs, steps = trainer.eval_every_epochs, trainer.eval_every_steps
    if epochs == "auto":
        epochs = 1
        if not steps and clock.total_steps != _unbounded_steps(trainer, clock):
            steps = ceil_div(clock.total_steps, trainer.auto_length.epochs)
    return Cadence(trainer.log_every_steps, epochs, steps, trainer.checkpoint_every_steps)


def account_for_length(trainer: TrainerKeys, clock: Clock) -> dict[str, str]:
    """Returns the reason for an automatic length, by its key, and says it if a bound applies."""
    if not trainer.has_auto_length:
        return {}
    steps, unbounded = clock.total_steps, _unbounded_steps(trainer, clock)
    reason = f"{trainer.auto_length.epochs} epoch(s) of this data are {unbounded:,} step(s)"
    if steps == unbounded:
        return {"trainer.epochs": f"{reason}, which is within the bounds of trainer.auto_length."}
    bound = "min_steps" if steps > unbounded else "max_steps"
    reason += f", so the run takes trainer.auto_length.{bound}={steps}, or {clock.fractional_epoch(steps):.3g} epochs."
    log.info(f"{reason} Set trainer.epochs for another length.", extra={"wrap": True})
    return {"trainer.epochs": reason}


def _unbounded_steps(trainer: TrainerKeys, clock: Clock) -> int:
    return trainer.clock(clock.pass_length, clock.batch_size, bounded=False).total_steps
