"""Tells whether a run that finished really trained, and advises a fork from before its trouble began."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from runner.config.schema import Config
from runner.config.trust import foreign_code, trust_option
from runner.data.splits import Split
from runner.metrics import Metrics, is_finite
from runner.storage.checkpoints import Checkpoints
from runner.storage.directory import RunDirectory
from runner.storage.records import Climb, ProgressRecord, Trouble
from runner.terminal import command
from runner.training.trend import is_learning, is_runaway, times

_LEAD_STEPS = 20  # Instability builds up before the loss shows it, so a fork starts this much earlier.
_DEAD_STEPS = 20  # A few batches in a row may have no gradient by chance.
_BLOW_UP = 100
_AT_CHANCE = "the run finished at chance"


@dataclass(frozen=True)
class Remedies:
    """Writes advice that ends in a command, which branches from the run at `path`."""

    path: Path
    config: Config
    has_finished: bool = True  # Its earlier checkpoints are then deleted.

    def fork(self, advice: str, step: int, *overrides: str) -> str:
        device = RunDirectory(self.path, read_only=True).meta().device or "cpu"
        if device != "cpu" and not self.config.trainer.deterministic:  # No replay would repeat its steps.
            stored = [] if self.has_finished else Checkpoints(self.path).at_or_before(step)
            step = stored[0].step if stored else 0
        return f"{advice} {command('fork', self.path, '--at', step, *overrides, *trust_option(self.config.settings))}"

    def resume(self, advice: str, override: str) -> str:
        trust = trust_option(self.config.settings)
        return f"{advice} {command('resume', self.path, override, 'allow_changes=true', *trust)}"

    def lower_lr(self, calm_step: int) -> str:
        """`calm_step` is the last step before the trouble."""
        step, scale = self._before(calm_step), self.config.lr_scale
        failed_at_once = calm_step - step < _LEAD_STEPS  # Such an lr may be far too high.
        lower = min(0.1 * scale, 1.0) if failed_at_once else 0.3 * scale
        is_own = any(foreign_code(self.config.settings.get("optimizer"), "optimizer"))
        hint = " With an optimizer of your own, also check the sign of its update." if is_own else ""
        advice = f"The lr is too high, or its warm-up too short.{hint} To go back with a lower lr:"
        return self.fork(advice, step, f"lr_scale={lower:.3g}")

    def wider_precision(self, calm_step: int) -> str:
        wider = "bf16" if self.config.trainer.amp == "fp16" else "fp32"
        return self.fork(f"To go back and use {wider}:", self._before(calm_step), f"trainer.amp={wider}")

    def other_loss_scale(self, scale: float, calm_step: int = 0) -> str:
        override = f"trainer.initial_loss_scale={scale:g}"
        return self.fork("To start with another loss scale:", self._before(calm_step), override)

    def after_overflows(self, last_scale: float) -> str:
        """Advises a run in which no step's gradient has fitted into fp16."""
        if last_scale > 16:
            return f"The loss scale is still too high. {self.other_loss_scale(min(last_scale / 16, 1024))}"
        return self.wider_precision(0)

    def repeat(self, step: int) -> str:
        """No setting mends the data or the code, but a fork reaches the step again."""
        return self.fork("To take this step again, as under a debugger:", max(0, step - 1))

    def _before(self, calm_step: int) -> int:
        """Returns the step to fork at. A fork from before a change of settings would lose that change."""
        changes = [former.until for former in RunDirectory(self.path, read_only=True).meta().past]
        return max(0, calm_step - _LEAD_STEPS, *(step for step in changes if step <= calm_step))


def describe_climb(climb: Climb) -> str:
    return f"the loss blew up at step {climb.step}, from {climb.calm_loss:.3g} to a peak of {climb.peak:.3g}"


def trouble_of(progress: ProgressRecord, val: Split, remedies: Remedies) -> Trouble | None:
    """Returns what kept a finished run from training, or None if nothing did."""
    if progress.skipped_steps == progress.step:
        what = f"fp16 skipped every step, from step 1 to {progress.step}, so the weights are untrained."
        return Trouble("all_skipped", 1, what, remedies.after_overflows(progress.recent[-1]["loss_scale"]))
    return _blow_up(progress, val, remedies) or _zero_gradients(progress, remedies) or _no_updates(progress, remedies)


def _blow_up(progress: ProgressRecord, val: Split, remedies: Remedies) -> Trouble | None:
    trend, climb = progress.trend, progress.trend.climb
    if climb and climb.lasted and (ending := _bad_ending(progress, val, not remedies.config.init_from)):
        what = f"{describe_climb(climb).capitalize()}, and {ending}."
        return Trouble("blew_up", climb.step, what, remedies.lower_lr(climb.calm_step))
    known, last = _score_and_chance(progress.latest, val), _last_loss(progress)
    if trend.first is None or last <= times(trend.first, 1.5) or not known or not _is_at_chance(*known):
        return None
    step = trend.calm_step + 1
    what = f"The loss rose from {trend.first:.3g} to {last:.3g}, clearly so from step {step} on, and {_AT_CHANCE}."
    return Trouble("blew_up", step, what, remedies.lower_lr(trend.calm_step))


def _no_updates(progress: ProgressRecord, remedies: Remedies) -> Trouble | None:
    """It takes the watched norms to see this, in two rows or more."""
    if any(value for name, value in progress.latest.items() if name.startswith("update_ratio/")):
        return None
    rows = RunDirectory(remedies.path, read_only=True).history.rows()
    rows = [row for row in rows if row.get("train/grad_norm") and any(name.startswith("update_ratio/") for name in row)]
    norms = {tuple(value for name, value in row.items() if name.startswith("weight_norm/")) for row in rows}
    moved = any(value for row in rows for name, value in row.items() if name.startswith("update_ratio/"))
    if len(rows) < 2 or len(norms) > 1 or moved:
        return None
    step = rows[0]["step"]
    what = f"No logged step changed a weight, from step {step} on, although there were gradients."
    advice = "The lr is too small to move a weight, or the optimizer's step does not write its parameters in place."
    return Trouble("no_updates", step, what, f"{advice} {remedies.repeat(step)}")


def _zero_gradients(progress: ProgressRecord, remedies: Remedies) -> Trouble | None:
    trend, config = progress.trend, remedies.config
    last_alive = trend.gradient_step
    if last_alive:  # A loss that has reached its floor has no gradient either.
        is_dead = progress.step - last_alive >= _DEAD_STEPS and not is_learning(trend)
    else:
        is_dead = trend.first is not None and trend.smoothed != 0
    if not is_dead:
        return None
    what = f"Every gradient was zero from step {last_alive + 1} on, so the model learned nothing after that."
    if config.trainer.amp == "fp16" and config.trainer.initial_loss_scale < 1:
        advice = f"The loss scale is so low that they underflow. {remedies.other_loss_scale(65536, last_alive)}"
    elif last_alive:
        advice = remedies.lower_lr(last_alive)
    elif config.trainer.amp == "fp16":
        advice = f"They may underflow in fp16. {remedies.wider_precision(0)}"
    else:
        advice = f"Look for saturated units, or a loss that ignores the model's output. {remedies.repeat(1)}"
    return Trouble("zero_gradients", last_alive + 1, what, advice)


def _bad_ending(progress: ProgressRecord, val: Split, starts_untrained: bool) -> str | None:
    """Says how a run whose loss had climbed has ended, unless it got over that."""
    first, climb = progress.trend.first, progress.trend.climb
    assert first is not None and climb is not None
    last = _last_loss(progress)
    was_extreme = climb.peak > times(first, _BLOW_UP)
    if last > times(first, _BLOW_UP):
        return f"it ended at {last:.3g}"
    if was_extreme and _finds_nothing(progress.latest):
        return _AT_CHANCE
    if known := _score_and_chance(progress.latest, val):
        score, chance = known
        if _is_at_chance(score, chance) and (was_extreme or not climb.recovered):
            return _AT_CHANCE
        is_ruined = score <= chance + 0.25 * (1 - chance) and is_runaway(progress.trend)
    else:  # The loss of the untrained model then stands for chance.
        is_ruined = was_extreme and starts_untrained and last > max(0, 0.9 * first)
    return f"it ended at {last:.3g}, where the first step had {first:.3g}" if is_ruined else None


def _last_loss(progress: ProgressRecord) -> float:
    return statistics.median(entry["loss"] for entry in progress.recent)


def _is_at_chance(score: float, chance: float) -> bool:
    return score <= chance + min(chance, 0.1 * (1 - chance))


def _score_and_chance(scores: Metrics, val: Split) -> tuple[float, float] | None:
    """Returns a score of the last validation, and what a constant answer gets, if that is known for any."""
    if is_finite(score := scores.get("val/balanced_accuracy")):
        return score, 1 / len(val.classes)
    if is_finite(score := scores.get("val/mAP")) and not val.is_custom:
        counts = val.class_counts()
        return score, float(counts[counts > 0].mean()) / len(val)
    return None


def _finds_nothing(scores: Metrics) -> bool:
    """A detector also scores this when it is merely young, so it is weaker evidence than a score at chance."""
    return is_finite(score := scores.get("val/bbox_AP")) and score < 0.001
