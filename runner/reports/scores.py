"""Chooses the number that scores a run, and turns an arm's runs into a sample."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.config.tree import get
from runner.errors import UserError, nearest, some
from runner.metrics import is_finite, natural_mode
from runner.reports.runs import Record
from runner.stats.class_means import class_means
from runner.stats.statistics import Sample, group_effects, pooled_effects
from runner.status import Status


@dataclass(frozen=True)
class Measure:
    metric: str
    mode: str
    at: str | None = None  # This is last or best. None means last, or best for a run that may stop early.

    @property
    def sign(self) -> int:
        return 1 if self.mode == "max" else -1

    @property
    def split(self) -> str:
        return self.metric.partition("/")[0].removesuffix("_ema")

    def step_of(self, record: Record) -> str:
        """Returns the step at which the run is scored: "last" or "best".

        The default is the last, because the best of many evaluations is too high by chance, and more so for a noisy
        arm.
        """
        if self.metric == "val/best" or self.split == "test":
            return "best"
        if self.split != "val":
            return "last"
        return self.at or ("best" if record.settings.get("monitor.patience") else "last")

    def name_in(self, record: Record, averaged: bool = False) -> str:
        """Returns the metric's name for the live weights, or for the EMA weights if `averaged`.

        At the best step `averaged` is ignored, and the weights that the run itself chose are scored.
        """
        best = record.summary.get("best") or {}
        name = best.get("metric", self.metric) if self.metric == "val/best" else self.metric
        if self.step_of(record) == "best":
            averaged = best.get("selected") == "ema"
        return name.replace("val/", "val_ema/", 1) if averaged else name

    def of(self, record: Record, averaged: bool = False) -> float | None:
        """Returns the run's score, or None if it has not finished or has no finite value of the metric."""
        if record.status != Status.FINISHED:
            return None
        at_best = self.step_of(record) == "best" and self.split == "val"
        metrics = (get(record.summary, "best.metrics") or {}) if at_best else record.summary["metrics"]
        value = metrics.get(self.name_in(record, averaged))
        return value if is_finite(value) else None

    def prefers_average(self, records: Sequence[Record]) -> bool:
        """Returns whether the arm does better with its EMA weights. Choosing run by run would bias its score."""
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
    """Returns whether the score is a fraction from 0 to 1 where higher is better, as an accuracy or an AP is."""
    scores = [score for record in records if (score := measure.of(record)) is not None]
    return measure.mode == "max" and all(0 <= score <= 1 for score in scores)


def diverged_score(measure: Measure, records: Sequence[Record]) -> float:
    """Returns the score of a diverged run: 0 for a fraction, and otherwise worse than any finished run's."""
    if is_share(measure, records):
        return 0.0
    seen = [score for record in records if (score := measure.of(record)) is not None] or [0.0]
    gap = max(max(seen) - min(seen), *map(abs, seen)) or 1.0
    return min(seen) - gap if measure.mode == "max" else max(seen) + gap


def sample_of(records: Sequence[Record], measure: Measure, worst: float, folds: Collection[int | None] = ()) -> Sample:
    """Returns one arm's runs as a sample, with a score for each seed. A diverged run scores `worst`.

    A seed's folds are pooled, and the seed counts only if it has all of `folds`. Repeats of one run are averaged. The
    sample has jackknife groups only if every finished run saved them.
    """
    averaged = measure.prefers_average(records)
    by_seed: dict[int, dict[int | None, list[Record]]] = {}
    for record in records:
        if record.status == Status.DIVERGED or measure.of(record, averaged) is not None:
            by_seed.setdefault(record.seed, {}).setdefault(record.fold, []).append(record)
    by_seed = {
        seed: dict(sorted(own.items(), key=lambda item: item[0] or 0))
        for seed, own in sorted(by_seed.items())
        if own.keys() >= set(folds)
    }
    scored = [
        record
        for own in by_seed.values()
        for runs in own.values()
        for record in runs
        if record.status != Status.DIVERGED
    ]
    images = {(record.fold or 0, _images_of(record, measure)) for record in scored}

    def left_out(record: Record) -> list[float] | None:
        return record.jackknife.get(measure.step_of(record), {}).get(measure.name_in(record, averaged))

    has_groups = all(map(left_out, scored)) and len(images) == len(dict(images))
    scores, groups = {}, {}
    for seed, own in by_seed.items():
        sizes = [image_count(runs, measure) or 1 for runs in own.values()]
        values: list[Any] = [
            np.mean([worst if run.status == Status.DIVERGED else measure.of(run, averaged) for run in runs])
            for runs in own.values()
        ]
        scores[seed] = float(np.average(values, weights=sizes) if len(own) > 1 else values[0])
        saved = [[left_out(run) for run in runs if run.status != Status.DIVERGED] for runs in own.values()]
        if has_groups and all(saved):
            effects = [group_effects(np.mean(one, axis=0)) for one in saved]  # type: ignore[arg-type]
            groups[seed] = (
                pooled_effects(effects, sizes) if len({key for _, key in images}) > 1 else np.mean(effects, axis=0)
            )
        if exact := _from_answers([run for runs in own.values() for run in runs], measure, averaged):
            scores[seed] = exact[0]
            if seed in groups:
                groups[seed] = exact[1]
    count = image_count(records, measure)
    return Sample(
        scores,
        groups,
        "".join(sorted({key for _, key in images})),
        1 / count if count and measure.metric.endswith(("top1", "top5")) else 0.0,  # Accuracy moves by one image.
        frozenset(r.seed for r in records if r.status == Status.DIVERGED and r.seed in by_seed),
    )


def _from_answers(runs: list[Record], measure: Measure, averaged: bool) -> tuple[float, np.ndarray] | None:
    """Returns a mean over classes, and its group effects, from the pooled predictions of one seed's folds.

    Averaging the folds' own scores would be biased, because a fold may lack a class. The result is None unless there
    are several folds, each with one run whose saved predictions reproduce its score.
    """
    if len(runs) < 2 or len({run.fold for run in runs}) < len(runs):
        return None
    folds, start = [], 0
    for run in runs:
        prefix, _, name = measure.name_in(run, averaged).partition("/")
        saved, own = run.jackknife.get(measure.step_of(run), {}).get(f"{prefix}/answers"), measure.of(run, averaged)
        if not saved or own is None:
            return None
        labels, predicted, numbers = np.array(saved)
        if not math.isclose(class_means(labels, predicted).get(name, math.nan), own):
            return None  # The metric is not a class mean, or a subclass computes it in its own way.
        folds.append([labels, predicted, start + numbers])
        start += numbers.max() + 1
    labels, predicted, numbers = np.concatenate(folds, axis=1)
    whole, *left_out = (class_means(labels[numbers != n], predicted[numbers != n])[name] for n in range(-1, start))
    return whole, group_effects(left_out)


def image_count(records: Sequence[Record], measure: Measure) -> int | None:
    """Returns how many images the measure scores, if that is known. The folds' validation sets are added up."""
    by_fold: dict[int | None, list[int]] = {}
    for record in records:
        if count := get(record.meta, f"data.images.{measure.split}"):
            by_fold.setdefault(record.fold if measure.split == "val" else None, []).append(count)
    return sum(map(min, by_fold.values())) or None


def _images_of(record: Record, measure: Measure) -> str:
    """Returns the fingerprint of the split that the measure scores."""
    return str(get(record.meta, f"data.fingerprint.{measure.split}"))
