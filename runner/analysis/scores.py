"""Which number stands for a run, and an arm's runs as a sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runner.analysis.runs import Record
from runner.analysis.statistics import Sample, group_effects
from runner.config.tree import get
from runner.errors import UserError, nearest, some
from runner.metrics import is_finite, natural_mode
from runner.status import Status


@dataclass(frozen=True)
class Measure:
    metric: str
    mode: str
    at: str | None = None  # last or best; None is last, or best for a run that may stop early

    @property
    def sign(self) -> int:
        return 1 if self.mode == "max" else -1

    @property
    def split(self) -> str:
        return self.metric.partition("/")[0].removesuffix("_ema")

    def step_of(self, record: Record) -> str:
        """last or best. The best of many evaluations is too high by chance, and more so for a noisy arm."""
        if self.metric == "val/best" or self.split == "test":
            return "best"
        if self.split != "val":
            return "last"
        return self.at or ("best" if record.settings.get("monitor.patience") else "last")

    def name_in(self, record: Record, averaged: bool = False) -> str:
        """The metric's name for the weights that are scored: at the best step, those that the run chose."""
        best = record.summary.get("best") or {}
        name = best.get("metric", self.metric) if self.metric == "val/best" else self.metric
        if self.step_of(record) == "best":
            averaged = best.get("selected") == "ema"
        return name.replace("val/", "val_ema/", 1) if averaged else name

    def of(self, record: Record, averaged: bool = False) -> float | None:
        if record.status != Status.FINISHED:
            return None
        at_best = self.step_of(record) == "best" and self.split == "val"
        metrics = (get(record.summary, "best.metrics") or {}) if at_best else record.summary["metrics"]
        value = metrics.get(self.name_in(record, averaged))
        return value if is_finite(value) else None

    def prefers_average(self, records: Sequence[Record]) -> bool:
        """Whether the arm does better with its EMA weights. Choosing run by run would flatter it."""
        pairs = [(self.of(record), self.of(record, averaged=True)) for record in records]
        return self.sign * sum(ema - live for live, ema in pairs if live is not None and ema is not None) > 0


def choose_measure(records: Sequence[Record], metric: str | None, mode: str | None, at: str | None) -> Measure:
    monitored = {
        (r.settings["monitor.metric"], r.settings.get("monitor.mode"))
        for r in records
        if r.settings.get("monitor.metric") and (r.status != Status.FAILED or "data" in r.meta)
    }
    if metric is None and len(names := {name for name, _ in monitored}) > 1:
        raise UserError(f"The runs monitor different metrics ({some(sorted(names))}). Choose one with --metric.")
    metric = metric or next((name for name, _ in monitored), "val/best")
    modes = {own for name, own in monitored if metric in (name, "val/best") and own}
    if mode is None and len(modes) > 1:
        raise UserError(f"The runs disagree on whether {metric} is better high or low. Choose with --mode.")
    measure = Measure(metric, mode or (modes.pop() if modes else natural_mode(metric)), at)
    finished = [record for record in records if record.status == Status.FINISHED]
    if finished and all(measure.of(record) is None for record in finished):
        known = sorted({name for record in finished for name in record.summary["metrics"]})
        raise UserError(f"No run has the metric {metric}.{nearest(metric, known)} They have: {some(known, 20)}.")
    return measure


def is_share(measure: Measure, records: Sequence[Record]) -> bool:
    """Whether the score runs from 0 to 1, as an accuracy or an AP does."""
    scores = [score for record in records if (score := measure.of(record)) is not None]
    return measure.mode == "max" and all(0 <= score <= 1 for score in scores)


def diverged_score(measure: Measure, records: Sequence[Record]) -> float:
    """As bad as can be: 0 for a share, and otherwise beyond the worst finished run."""
    if is_share(measure, records):
        return 0.0
    seen = [score for record in records if (score := measure.of(record)) is not None] or [0.0]
    gap = max(max(seen) - min(seen), *map(abs, seen)) or 1.0
    return min(seen) - gap if measure.mode == "max" else max(seen) + gap


def sample_of(records: Sequence[Record], measure: Measure, worst: float) -> Sample:
    """Runs with one seed are averaged. The sample has groups only if every finished run saved them."""
    averaged = measure.prefers_average(records)
    scores: dict[int, list[float]] = {}
    left_out: dict[int, list[list[float]]] = {}
    scored = [record for record in records if measure.of(record, averaged) is not None]
    for record in records:
        score = worst if record.status == Status.DIVERGED else measure.of(record, averaged)
        if score is not None:
            scores.setdefault(record.seed, []).append(score)
    saved = [
        record.jackknife.get(measure.step_of(record), {}).get(measure.name_in(record, averaged)) for record in scored
    ]
    images = {str(get(record.meta, f"data.fingerprint.{measure.split}")) for record in scored}
    if all(saved) and len(images) == 1:
        for record, values in zip(scored, saved, strict=True):
            left_out.setdefault(record.seed, []).append(values)
    count = image_count(records, measure)
    return Sample(
        {seed: float(np.mean(values)) for seed, values in sorted(scores.items())},
        {seed: group_effects(np.mean(values, axis=0)) for seed, values in left_out.items()},
        min(images, default=""),
        1 / count if count and measure.metric.endswith(("top1", "top5")) else 0.0,  # an accuracy moves by one image
        frozenset(record.seed for record in records if record.status == Status.DIVERGED),
    )


def image_count(records: Sequence[Record], measure: Measure) -> int | None:
    return min((n for record in records if (n := get(record.meta, f"data.images.{measure.split}"))), default=None)
