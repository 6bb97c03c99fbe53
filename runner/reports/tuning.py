"""Summarises a sweep's tuning trials."""

import math

import numpy as np

from runner.reports.arms import arms_of, label_of
from runner.reports.comparison import Arm, Comparison
from runner.status import SCORED, Status

EDGE = 0.15  # the fraction of a range, on a log scale, that counts as its end


def lr_curves(comparison: Comparison) -> dict[str, dict[float, float | None]]:
    """Returns each arm's mean score at each lr, with None where a run diverged or has no score.

    Without tuning trials, the arms that differ only in lr form a curve. A curve needs at least two lrs.
    """
    labelled = [(arm.label, trial) for arm in comparison.arms for trial in arm.trials]
    if not labelled:
        records = [record for arm in comparison.arms for record in arm.records]
        labelled = list(zip(map(label_of, arms_of(records, ignore=["lr_scale", "optimizer.lr"])), records, strict=True))
    scores: dict[str, dict[float, list[float | None]]] = {}
    for label, record in labelled:
        if record.status in SCORED and record.lr:
            scores.setdefault(label, {}).setdefault(record.lr, []).append(comparison.measure.of(record))
    return {
        label: {lr: None if None in own else float(np.mean(np.array(own))) for lr, own in sorted(curve.items())}
        for label, curve in scores.items()
        if len(curve) > 1
    }


def is_at_edge(arm: Arm) -> bool:
    """Returns whether the arm's lr lies at an end of the range that its trials covered."""
    tried = [math.log(trial.lr) for trial in arm.trials if trial.lr]
    if not arm.lr or len(set(tried)) < 2:
        return False
    place = (math.log(arm.lr) - min(tried)) / (max(tried) - min(tried))
    # A sweep without rounds, such as fair_optimizers, tries a list of factors. Only its first and last are edges.
    on_a_list = not any(record.sweep.get("rounds") for record in arm.records)
    return min(place, 1 - place) < (1e-9 if on_a_list else EDGE)


def tuned_values(arm: Arm) -> dict[str, float]:
    """Returns the values that tuning chose for the arm, with the lr itself in place of lr_scale."""
    if not arm.trials or not arm.records:
        return {}
    record = arm.records[0]
    keys = [key for key in record.sweep.get("untuned", ()) if key not in ("lr_scale", "optimizer.lr")]
    return ({"lr": arm.lr} if arm.lr else {}) | {key.rpartition(".")[2]: record.settings[key] for key in keys}


def trial_counts(comparison: Comparison) -> str:
    trials = [record for record in comparison.records if record.role == "trial"]
    counts = (f"{count} {status}" for status in Status if (count := sum(t.status == status for t in trials)))
    return f"{len(trials)} tuning trials: {', '.join(counts)}." if trials else ""
