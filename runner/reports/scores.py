"""Chooses the number that scores a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from runner.errors import UserError, nearest, some
from runner.metrics import is_finite, natural_mode
from runner.reports.question import Question
from runner.reports.runs import RunResult
from runner.status import Status

MORE_CHANCES = 1.2  # The best of this many times as many evaluations is notably higher by chance.


@dataclass(frozen=True)
class Measure:
    metric: str
    mode: str
    at: str | None = None  # This is last or best. None means last, or best for a run that may stop early.
    is_fraction: bool = False  # whether the score runs from 0 to 1 and higher is better, as an accuracy or an AP does
    worst: float = 0.0  # the score of a diverged run
    spec: str = ".4g"  # how a table formats a score that is no fraction

    @property
    def sign(self) -> int:
        return 1 if self.mode == "max" else -1

    @property
    def direction(self) -> str:
        return "higher is better" if self.mode == "max" else "lower is better"

    @property
    def split(self) -> str:
        return self.metric.partition("/")[0].removesuffix("_ema")

    @property
    def name(self) -> str:
        """The metric's name without its split."""
        return self.metric.partition("/")[2]

    def words(self, amount: float, unit: bool = True) -> str:
        """Formats a difference for a sentence. If the score is a fraction, it is given in percentage points."""
        if not self.is_fraction:
            return f"{amount:.3g}"
        number = f"{100 * amount:.{2 if 0 < abs(amount) < 0.001 else 1}f}"
        return f"{number} points" if unit else number

    def step_of(self, run: RunResult) -> str:
        """Returns the step at which the run is scored: "last" or "best".

        The default is the last, because the best of many evaluations is too high by chance, and more so for a noisy
        arm.
        """
        if self.metric == "val/best" or self.split == "test":
            return "best"
        if self.split != "val":
            return "last"
        return self.at or ("best" if run.settings.get("monitor.patience") else "last")

    def steps_of(self, runs: Sequence[RunResult]) -> str:
        """Returns the steps at which the runs are scored, such as "last or best"."""
        return " or ".join(sorted(set(map(self.step_of, runs)), reverse=True))

    def name_in(self, run: RunResult, averaged: bool = False) -> str:
        """Returns the metric's name for the live weights, or for the EMA weights if `averaged`.

        At the best step `averaged` is ignored, and the weights that the run itself chose are scored.
        """
        best = run.summary.best
        name = best.metric if best and self.metric == "val/best" else self.metric
        if self.step_of(run) == "best":
            averaged = best is not None and best.selected == "ema"
        return name.replace("val/", "val_ema/", 1) if averaged else name

    def of(self, run: RunResult, averaged: bool = False) -> float | None:
        """Returns the run's score, or None if it has not finished or has no finite value of the metric."""
        at_best = self.step_of(run) == "best" and self.split == "val"
        source = run.summary.best if at_best else run.summary
        value = source.metrics.get(self.name_in(run, averaged)) if source else None
        return value if run.status == Status.FINISHED and is_finite(value) else None

    def has_diverged(self, run: RunResult) -> bool:
        """Returns whether the run diverged, or finished with a loss that is not finite. Both get the worst score."""
        is_logged = run.status == Status.FINISHED and self.name_in(run) in run.summary.metrics
        return run.status == Status.DIVERGED or (is_logged and self.mode == "min" and self.of(run) is None)

    @property
    def is_chosen_best(self) -> bool:
        """Whether the user asked for the best step's score."""
        return self.at == "best" or self.metric == "val/best"

    def chances(self, runs: Sequence[RunResult]) -> float:
        """Estimates of how many evaluations each of these finished runs' scores is the best, on average."""

        def evaluations(run: RunResult) -> float:
            if steps := run.settings.get("trainer.eval_every_steps"):
                return run.summary.step / steps
            epochs, every = run.summary.metrics.get("epoch", 1), run.settings.get("trainer.eval_every_epochs", 1)
            if every != "auto":
                return epochs / every
            has_auto_length = run.settings["trainer.epochs"] == "auto" and not run.settings["trainer.max_steps"]
            return run.settings["trainer.auto_length.epochs"] if has_auto_length else epochs

        counts = [max(1, math.ceil(evaluations(run))) if self.step_of(run) == "best" else 1 for run in runs]
        return sum(counts) / len(counts)

    def prefers_average(self, runs: Sequence[RunResult]) -> bool:
        """Returns whether the arm does better with its EMA weights. Choosing run by run would bias its score."""
        pairs = [(self.of(run), self.of(run, averaged=True)) for run in runs]
        return self.sign * sum(ema - live for live, ema in pairs if live is not None and ema is not None) > 0

    def image_count(self, runs: Sequence[RunResult]) -> int | None:
        """Returns how many images are scored, if that is known. The folds' validation sets are added up."""
        by_fold: dict[int | None, list[int]] = {}
        for run in runs:
            if count := run.images.get(self.split):
                by_fold.setdefault(run.fold if self.split == "val" else None, []).append(count)
        return sum(map(min, by_fold.values())) or None


def choose_measure(runs: Sequence[RunResult], question: Question) -> Measure:
    """Returns the measure that the question asks for. What it leaves unset follows from what the runs monitor."""
    metric, mode = question.metric, question.mode
    monitored = {
        (run.settings["monitor.metric"], run.settings.get("monitor.mode"))
        for run in runs
        if run.settings.get("monitor.metric") and not run.failed_to_start
    }
    if metric is None and len(names := {name for name, _ in monitored}) > 1:
        raise UserError(f"The runs monitor different metrics ({some(sorted(names))}). Choose one with --metric.")
    metric = metric or next((name for name, _ in monitored), "val/best")
    modes = {own for name, own in monitored if metric in (name, "val/best") and own}
    if mode is None and len(modes) > 1:
        raise UserError(f"The runs disagree on whether {metric} is better high or low. Choose with --mode.")
    measure = Measure(metric, mode or (modes.pop() if modes else natural_mode(metric)), question.at)
    finished = [run for run in runs if run.status == Status.FINISHED]
    if finished and all(measure.of(run) is None for run in finished):
        known = sorted({name for run in finished for name in run.summary.metrics})
        raise UserError(f"No run has the metric {metric}.{nearest(metric, known)} They have: {some(known, 20)}.")

    seen = [score for run in finished if not run.is_trial and (score := measure.of(run)) is not None] or [0.0]
    if measure.mode == "max" and all(0 <= score <= 1 for score in seen):
        return replace(measure, is_fraction=True, worst=0.0)
    gap = max(max(seen) - min(seen), *map(abs, seen)) or 1.0  # A diverged run is this much worse than any other.
    worst = min(seen) - gap if measure.mode == "max" else max(seen) + gap
    smallest = min(map(abs, seen))
    if not 1e-3 <= smallest < 1e3:
        return replace(measure, worst=worst)
    return replace(measure, worst=worst, spec=f".{5 if smallest < 0.01 else 4 if smallest < 10 else 2}f")


def score_of(run: RunResult, at: str | None = None) -> tuple[Measure, float | None]:
    """Returns the measure that a run on its own is scored by, and its score."""
    measure = choose_measure([run], Question(at=at))
    return measure, measure.of(run, measure.prefers_average([run]))
