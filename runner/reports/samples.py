"""Turns an arm's runs into a sample: a score for each seed, and what each group of images adds to it."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from runner.reports.runs import RunResult
from runner.reports.scores import Measure
from runner.stats.class_means import class_means
from runner.stats.statistics import Sample, group_effects, pooled_effects
from runner.tasks.traits import traits_of

Folds = list[list[RunResult]]  # one seed's runs, with the repeats of each fold together


def sample_of(runs: Sequence[RunResult], measure: Measure, folds: Collection[int | None] = ()) -> Sample:
    """Returns one arm's runs as a sample. A diverged run gets the measure's worst score.

    A seed's folds are pooled, and the seed counts only if it has all of `folds`. Repeats of one run are averaged. The
    sample has jackknife groups only if every finished run saved them.
    """
    averaged = measure.prefers_average(runs)

    def score(run: RunResult) -> Any:
        return measure.worst if measure.has_diverged(run) else measure.of(run, averaged)

    def left_out(run: RunResult) -> Any:
        return _saved(run, measure, measure.name_in(run, averaged))

    by_seed = _by_seed([run for run in runs if score(run) is not None], folds)
    finished = [run for own in by_seed.values() for fold in own for run in fold if not measure.has_diverged(run)]
    images = {(run.fold or 0, run.scored_images(measure.split)) for run in finished}
    image_sets = sorted({fingerprint for _, fingerprint in images})
    has_groups = all(map(left_out, finished)) and len(images) == len(dict(images))

    means, groups = {}, {}
    for seed, own in by_seed.items():
        sizes = [measure.image_count(fold) or 1 for fold in own]
        values = [np.mean(list(map(score, fold))) for fold in own]
        means[seed] = float(np.average(values, weights=sizes) if len(own) > 1 else values[0])
        saved = [[left_out(run) for run in fold if not measure.has_diverged(run)] for fold in own]
        if has_groups and all(saved):
            effects = [group_effects(np.mean(fold, axis=0)) for fold in saved]
            groups[seed] = pooled_effects(effects, sizes) if len(image_sets) > 1 else np.mean(effects, axis=0)
        if exact := _from_answers(own, measure, averaged):
            means[seed] = exact[0]
            if seed in groups:
                groups[seed] = exact[1]
    count = measure.image_count(runs)
    moves_by_one_image = traits_of(measure.name).moves_by_one_image
    return Sample(
        means,
        groups,
        images="".join(image_sets),
        resolution=1 / count if count and moves_by_one_image else 0.0,
        diverged=frozenset(run.seed for run in runs if measure.has_diverged(run) and run.seed in by_seed),
        is_fixed=len(means) == len(groups) == 1 and all(run.rescoring for run in runs),
    )


def _by_seed(runs: Sequence[RunResult], folds: Collection[int | None]) -> dict[int, Folds]:
    """Returns the runs of each seed that has all of `folds`, in order of seed and of fold."""
    found: dict[int, dict[int | None, list[RunResult]]] = {}
    for run in sorted(runs, key=lambda run: (run.seed, run.fold or 0)):
        found.setdefault(run.seed, {}).setdefault(run.fold, []).append(run)
    return {seed: list(own.values()) for seed, own in found.items() if own.keys() >= set(folds)}


def _saved(run: RunResult, measure: Measure, name: str) -> Any:
    """Returns what the run's jackknife holds under this name at the step that is scored, or None."""
    return run.jackknife.get(measure.step_of(run), {}).get(name)


def _from_answers(folds: Folds, measure: Measure, averaged: bool) -> tuple[float, np.ndarray] | None:
    """Returns a mean over classes, and its group effects, from the pooled predictions of one seed's folds.

    Averaging the folds' own scores would be biased, because a fold may lack a class. The result is None unless there
    are several folds, each with one run whose saved predictions reproduce its score.
    """
    if len(folds) < 2 or any(len(repeats) > 1 for repeats in folds):
        return None
    parts, start = [], 0
    for (run,) in folds:
        prefix, _, name = measure.name_in(run, averaged).partition("/")
        saved, own = _saved(run, measure, f"{prefix}/answers"), measure.of(run, averaged)
        if not saved or own is None:
            return None
        labels, predicted, numbers = np.array(saved)
        if not math.isclose(class_means(labels, predicted).get(name, math.nan), own):
            return None  # The metric is not a class mean, or a subclass computes it in its own way.
        parts.append([labels, predicted, start + numbers])
        start += numbers.max() + 1
    labels, predicted, numbers = np.concatenate(parts, axis=1)
    whole, *left_out = (class_means(labels[numbers != n], predicted[numbers != n])[name] for n in range(-1, start))
    return whole, group_effects(left_out)
