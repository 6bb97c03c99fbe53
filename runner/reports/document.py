"""Writes a comparison as plain data: the JSON document, and the rows of the CSV file."""

from typing import Any

from runner.reports.ablation import ablation_of
from runner.reports.cautions import cautions_of
from runner.reports.comparison import Comparison
from runner.reports.rows import ArmRow
from runner.reports.verdict import verdict_of
from runner.status import ENDED, Status
from runner.storage.files import csv_bytes

_COLUMNS = "label n mean low high p lr seconds memory_mb skipped_steps diverged failed sd difference difference_low "
_COLUMNS += "difference_high test test_difference test_low test_high train_seconds reach_runs reach_seconds"


def as_document(comparison: Comparison) -> dict[str, Any]:
    ablation, broken = ablation_of(comparison), (Status.FAILED, Status.DIVERGED)
    effects, interactions = (ablation.effects, ablation.interactions) if ablation else ([], [])
    rows = [ArmRow(comparison, arm) for arm in comparison.arms]
    return {
        "metric": comparison.measure.metric,
        "mode": comparison.measure.mode,
        "arms": [vars(row) | {"test": _fields(row.test), "reach": _fields(row.reach)} for row in rows],
        "winner": comparison.winner,
        "outcome": str(comparison.decision.finding),
        "verdict": verdict_of(comparison),
        "margin": comparison.rule.margin,
        "bound": comparison.bound,
        "counts_images": comparison.counts_images,
        "effects": [
            {"key": e.key, "value": e.value, "reference": e.reference}
            | {"difference": e.estimate.value, "difference_interval": comparison.gap_interval(e.estimate)}
            for e in effects
        ],
        "failed": [str(run.path) for run in comparison.runs if run.status in broken],
        "unfinished": [str(run.path) for run in comparison.runs if run.status not in (*ENDED, *broken)],
        "warnings": [*cautions_of(comparison), *interactions],
    }


def _fields(part: object) -> dict[str, Any] | None:
    """Returns the attributes of a part of a row, or None if it has no figure at all."""
    return vars(part) if part and any(value is not None for value in vars(part).values()) else None


def as_csv(comparison: Comparison) -> bytes:
    lines = []
    for arm in comparison.arms:
        row = ArmRow(comparison, arm)
        line = vars(row) | {"test": row.test.mean, "test_difference": row.test.difference}
        intervals = {"": row.interval, "difference_": row.difference_interval, "test_": row.test.difference_interval}
        for prefix, interval in intervals.items():
            line[f"{prefix}low"], line[f"{prefix}high"] = interval or (None, None)
        if row.reach:
            line |= {"reach_runs": row.reach.runs, "reach_seconds": row.reach.seconds}
        lines.append(line)
    return csv_bytes(_COLUMNS.split(), lines)
