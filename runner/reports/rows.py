"""Gathers each arm's figures, which the tables, the JSON document and the CSV file share."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from runner.metrics import is_finite
from runner.reports.arms import Arm
from runner.reports.comparison import Comparison
from runner.reports.timing import in_tf32, time_to_reach, typical_seconds
from runner.stats.statistics import level
from runner.status import Status


class Score:
    """An arm's mean on the compared split or on the test split, and its difference from the reference arm's."""

    def __init__(self, comparison: Comparison, arm: Arm, test: bool) -> None:
        sample, gap = arm.test if test else arm.sample, comparison.gap(arm, comparison.reference, test)
        self.mean = sample.mean if sample and sample.scores else None
        self.difference = 0.0 if arm is comparison.reference and self.mean is not None else None
        if gap:
            self.difference = gap.value
        self.difference_interval = comparison.gap_interval(gap)


class ArmRow(Score):
    """The attributes are those of an arm in the JSON document, which docs/verdict.md explains."""

    def __init__(self, comparison: Comparison, arm: Arm) -> None:
        self.label, self.n = arm.label, len(arm.sample.scores)
        super().__init__(comparison, arm, test=False)
        self.sd = (level(replace(arm.sample, resolution=0)).seed_variance * self.n) ** 0.5 if self.n > 1 else None
        self.interval = comparison.interval(arm)
        p = gap.p() if (gap := comparison.gap(arm, comparison.arms[0])) else None
        self.p = None if p is None else min(1.0, p * max(1, len(comparison.rule.seed_counts)))
        self.test = Score(comparison, arm, test=True)
        self.lr = arm.lr
        perfs = [run.summary.perf for run in arm.finished if run.summary.perf]
        self.seconds = _mean(perf.seconds for perf in perfs)
        self.train_seconds = typical_seconds(arm)
        self.reach = time_to_reach(comparison, arm)
        self.emulated = any(run.meta.emulated for run in arm.finished)
        self.tf32 = in_tf32(arm)
        self.memory_mb = _mean(perf.peak_memory_mb for perf in perfs)
        self.skipped_steps = _mean(run.summary.metrics.get("train/skipped_steps") for run in arm.finished)
        self.diverged, self.failed = arm.count(Status.DIVERGED), arm.count(Status.FAILED)
        self.scores, self.runs = dict(arm.sample.scores), [str(run.path) for run in arm.runs]


def _mean(values: Iterable[float | None]) -> float | None:
    finite = [value for value in values if is_finite(value)]
    return float(np.mean(finite)) if finite else None
