"""Summarises a sweep's tuning trials."""

import math

import numpy as np

from runner.reports.arms import Arm, label_of, parts_of
from runner.reports.comparison import Comparison
from runner.reports.runs import LR_KEYS
from runner.status import SCORED, Status


def lr_curves(comparison: Comparison) -> dict[str, dict[float, float | None]]:
    """Returns each arm's mean score at each lr, with None where a run diverged or has no score.

    Without tuning trials, the arms that differ only in lr form a curve. A curve needs at least two lrs.
    """
    labelled = [(arm.label, trial) for arm in comparison.arms for trial in arm.trials]
    if not labelled:
        runs = [run for arm in comparison.arms for run in arm.runs]
        labelled = list(zip(map(label_of, parts_of(runs, ignore=LR_KEYS)), runs, strict=True))
    scores: dict[str, dict[float, list[float | None]]] = {}
    for label, run in labelled:
        if run.status in SCORED and run.lr:
            scores.setdefault(label, {}).setdefault(run.lr, []).append(comparison.measure.of(run))
    return {
        label: {lr: None if None in own else float(np.mean(np.array(own))) for lr, own in sorted(curve.items())}
        for label, curve in scores.items()
        if len(curve) > 1
    }


def range_to_widen(arm: Arm) -> str | None:
    """Returns the key that gave the trials' range if the arm's lr lies at an end of that range, and otherwise None."""
    tried = [math.log(trial.lr) for trial in arm.trials if trial.lr]
    if not arm.lr or len(set(tried)) < 2 or not (tuning := arm.runs[0].sweep.tuning):
        return None
    place = (math.log(arm.lr) - min(tried)) / (max(tried) - min(tried))
    return tuning.range_key if min(place, 1 - place) <= tuning.edge else None


def tuned_values(arm: Arm) -> dict[str, float]:
    """Returns the values that tuning chose for the arm, with the lr itself in place of lr_scale."""
    if not arm.trials or not arm.runs:
        return {}
    run = arm.runs[0]
    keys = [key for key in run.sweep.untuned if key not in LR_KEYS]
    return ({"lr": arm.lr} if arm.lr else {}) | {key.rpartition(".")[2]: run.settings[key] for key in keys}


def trial_counts(comparison: Comparison) -> str:
    trials = [run for run in comparison.runs if run.is_trial]
    counts = (f"{count} {status}" for status in Status if (count := sum(t.status == status for t in trials)))
    return f"{len(trials)} tuning trials: {', '.join(counts)}." if trials else ""
