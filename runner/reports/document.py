"""A comparison as plain data: the JSON document, and the rows of the CSV file."""

from dataclasses import replace
from typing import Any

from runner.reports.ablation import ablation_of
from runner.reports.cautions import cautions_of
from runner.reports.comparison import Arm, Comparison
from runner.reports.timing import in_tf32, is_emulated, time_to_reach, typical_seconds
from runner.reports.verdict import verdict_of
from runner.stats.statistics import level
from runner.status import ENDED, Status
from runner.storage.files import csv_bytes

_COLUMNS = "label n mean low high p lr seconds memory_mb skipped_steps diverged failed sd difference difference_low "
_COLUMNS += "difference_high test test_difference test_low test_high train_seconds reach_runs reach_seconds"


def arm_row(c: Comparison, arm: Arm) -> dict[str, Any]:
    """Returns the arm's figures, which the JSON document, the CSV file and the tables share."""
    scores, gap, tested = arm.sample.scores, c.gap(arm, c.reference), c.gap(arm, c.reference, test=True)
    against_leader, reach = c.gap(arm, c.arms[0]), time_to_reach(c, arm)
    p = against_leader.p() if against_leader else None
    without_gap = 0.0 if arm is c.reference and scores else None  # The reference arm differs from itself by 0.
    test = None
    if arm.test:
        test = {
            "mean": arm.test.mean,
            "difference": tested.value if tested else without_gap,
            "difference_interval": c.gap_interval(tested),
        }
    return {
        "label": arm.label,
        "n": len(scores),
        "mean": arm.sample.mean if scores else None,
        "sd": (level(replace(arm.sample, resolution=0)).seed_variance * len(scores)) ** 0.5
        if len(scores) > 1
        else None,
        "interval": c.interval(arm),
        "difference": gap.value if gap else without_gap,
        "difference_interval": c.gap_interval(gap),
        "p": None if p is None else min(1.0, p * max(1, len(c.rule.looks))),
        "test": test,
        "lr": arm.lr,
        "seconds": arm.typical("perf.seconds"),
        "train_seconds": typical_seconds(arm),
        "reach": {"runs": reach.runs, "seconds": reach.seconds} if reach else None,
        "emulated": is_emulated(arm),
        "tf32": in_tf32(arm),
        "memory_mb": arm.typical("perf.peak_memory_mb"),
        "skipped_steps": arm.typical("metrics.train/skipped_steps"),
        "diverged": arm.count(Status.DIVERGED),
        "failed": arm.count(Status.FAILED),
    }


def as_document(c: Comparison) -> dict[str, Any]:
    ablation, broken = ablation_of(c), (Status.FAILED, Status.DIVERGED)
    effects, interactions = (ablation.effects, ablation.interactions) if ablation else ([], [])
    return {
        "metric": c.measure.metric,
        "mode": c.measure.mode,
        "arms": [
            arm_row(c, arm) | {"scores": dict(arm.sample.scores), "runs": [str(r.path) for r in arm.records]}
            for arm in c.arms
        ],
        "winner": c.winner,
        "outcome": str(c.decision.finding),
        "verdict": verdict_of(c),
        "margin": c.rule.margin,
        "bound": c.bound,
        "counts_images": c.counts_images,
        "effects": [
            {"key": e.key, "value": e.value, "reference": e.reference}
            | {"difference": e.estimate.value, "difference_interval": c.gap_interval(e.estimate)}
            for e in effects
        ],
        "failed": [str(record.path) for record in c.records if record.status in broken],
        "unfinished": [str(record.path) for record in c.records if record.status not in (*ENDED, *broken)],
        "warnings": [*cautions_of(c), *interactions],
    }


def as_csv(c: Comparison) -> bytes:
    rows = []
    for row in (arm_row(c, arm) for arm in c.arms):
        test = row["test"] or {}
        ends = {
            "": row["interval"],
            "difference_": row["difference_interval"],
            "test_": test.get("difference_interval"),
        }
        for prefix, interval in ends.items():
            row |= dict(zip([f"{prefix}low", f"{prefix}high"], interval or (), strict=False))
        reach = {f"reach_{key}": value for key, value in (row["reach"] or {}).items()}
        rows.append(row | reach | {"test": test.get("mean"), "test_difference": test.get("difference")})
    return csv_bytes(_COLUMNS.split(), rows)
