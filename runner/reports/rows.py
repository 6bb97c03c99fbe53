"""Gathers each arm's figures, which the tables, the JSON document and the CSV file share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from runner.metrics import is_finite
from runner.reports.arms import Arm
from runner.reports.comparison import Comparison
from runner.reports.timing import Reach, in_tf32, time_to_reach, typical_seconds
from runner.stats.statistics import Sample, level
from runner.status import Status

Interval = tuple[float, float] | None


@dataclass(frozen=True)
class Score:
    """An arm's mean on one split, and its difference from the reference arm's."""

    mean: float | None = None
    difference: float | None = None
    difference_interval: Interval = None


@dataclass(frozen=True, kw_only=True)
class ArmRow(Score):
    """The fields are those of an arm in the JSON document, which docs/verdict.md explains."""

    label: str
    n: int
    sd: float | None
    interval: Interval
    p: float | None
    test: Score | None
    lr: float | None
    seconds: float | None
    train_seconds: float | None
    reach: Reach | None
    emulated: bool
    tf32: list[str]
    memory_mb: float | None
    skipped_steps: float | None
    diverged: int
    failed: int


def row_of(comparison: Comparison, arm: Arm) -> ArmRow:
    count, against_leader = len(arm.sample.scores), comparison.gap(arm, comparison.arms[0])
    p = against_leader.p() if against_leader else None
    perfs = [run.summary.perf for run in arm.finished if run.summary.perf]
    return ArmRow(
        **vars(_score(comparison, arm, arm.sample)),
        label=arm.label,
        n=count,
        sd=(level(replace(arm.sample, resolution=0)).seed_variance * count) ** 0.5 if count > 1 else None,
        interval=comparison.interval(arm),
        p=None if p is None else min(1.0, p * max(1, len(comparison.rule.seed_counts))),
        test=_score(comparison, arm, arm.test) if arm.test else None,
        lr=arm.lr,
        seconds=_mean(perf.seconds for perf in perfs),
        train_seconds=typical_seconds(arm),
        reach=time_to_reach(comparison, arm),
        emulated=any(run.meta.emulated for run in arm.finished),
        tf32=in_tf32(arm),
        memory_mb=_mean(perf.peak_memory_mb for perf in perfs),
        skipped_steps=_mean(run.summary.metrics.get("train/skipped_steps") for run in arm.finished),
        diverged=arm.count(Status.DIVERGED),
        failed=arm.count(Status.FAILED),
    )


def _score(comparison: Comparison, arm: Arm, sample: Sample) -> Score:
    """`sample` is the arm's own, or that of its test scores."""
    if not sample.scores:
        return Score()
    if gap := comparison.gap(arm, comparison.reference, test=sample is arm.test):
        return Score(sample.mean, gap.value, comparison.gap_interval(gap))
    return Score(sample.mean, 0.0 if arm is comparison.reference else None)


def _mean(values: Iterable[float | None]) -> float | None:
    finite = [value for value in values if is_finite(value)]
    return float(np.mean(finite)) if finite else None
