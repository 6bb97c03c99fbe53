"""Gathers each arm's figures, which the tables, the JSON document and the CSV file share."""

from collections.abc import Iterable

import numpy as np

from runner.metrics import is_finite
from runner.reports.arms import Arm
from runner.reports.block import Block
from runner.reports.timing import in_tf32, step_seconds, time_to_reach, typical_seconds, typical_steps
from runner.stats.rounds import ALPHA
from runner.status import Status


class Score:
    """An arm's mean on the compared split or on the test split, and its difference from the reference arm's."""

    def __init__(self, block: Block, arm: Arm, test: bool) -> None:
        sample, gap = arm.test if test else arm.sample, block.gap(arm, block.reference, test)
        self.mean = sample.mean if sample and sample.scores else None
        self.difference = 0.0 if arm is block.reference and self.mean is not None else None
        if gap:
            self.difference = gap.value
        self.difference_interval = block.gap_interval(gap)


class ArmRow(Score):
    """The attributes are those of an arm in the JSON document, which docs/verdict.md explains."""

    def __init__(self, block: Block, arm: Arm) -> None:
        self.label, self.n = arm.label, len(arm.sample.scores)
        super().__init__(block, arm, test=False)
        self.sd = spread(arm)
        self.interval = block.interval(arm)
        p = gap.p() if (gap := block.gap(arm, block.arms[0])) else None
        self.p = None if p is None else min(1.0, p * ALPHA / block.rule.alpha)
        self.test = Score(block, arm, test=True)
        self.lr = arm.lr
        perfs = [run.summary.perf for run in arm.finished if run.summary.perf]
        self.seconds = _mean(perf.seconds for perf in perfs)
        self.train_seconds = typical_seconds(arm)
        self.steps, self.step_seconds = typical_steps(arm), step_seconds(arm)
        self.reach = time_to_reach(block, arm)
        self.emulated = any(run.meta.emulated for run in arm.finished)
        self.tf32 = in_tf32(arm)
        self.memory_mb = _mean(perf.peak_memory_mb for perf in perfs)
        self.skipped_steps = _mean(run.summary.metrics.get("train/skipped_steps") for run in arm.finished)
        self.diverged, self.failed = arm.count(Status.DIVERGED), arm.count(Status.FAILED)
        self.scores, self.runs = dict(arm.sample.scores), [str(run.path) for run in arm.runs]


def spread(arm: Arm) -> float | None:
    """Returns the standard deviation of the seeds' scores, or None with fewer than two."""
    scores = list(arm.sample.scores.values())
    return float(np.std(scores, ddof=1)) if len(scores) > 1 else None


def _mean(values: Iterable[float | None]) -> float | None:
    finite = [value for value in values if is_finite(value)]
    return float(np.mean(finite)) if finite else None
