"""Writes a comparison as plain data: the JSON document, and the rows of the CSV file."""

from dataclasses import asdict
from typing import Any

from runner.reports.ablation import ablation_of
from runner.reports.arms import Arm
from runner.reports.cautions import cautions_of
from runner.reports.comparison import Comparison
from runner.reports.rows import Score, row_of
from runner.reports.verdict import verdict_of
from runner.status import ENDED, Status
from runner.storage.files import csv_bytes

_COLUMNS = "label n mean low high p lr seconds memory_mb skipped_steps diverged failed sd difference difference_low "
_COLUMNS += "difference_high test test_difference test_low test_high train_seconds reach_runs reach_seconds"


def as_document(comparison: Comparison) -> dict[str, Any]:
    ablation, broken = ablation_of(comparison), (Status.FAILED, Status.DIVERGED)
    effects, interactions = (ablation.effects, ablation.interactions) if ablation else ([], [])
    return {
        "metric": comparison.measure.metric,
        "mode": comparison.measure.mode,
        "arms": [_arm_document(comparison, arm) for arm in comparison.arms],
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


def _arm_document(comparison: Comparison, arm: Arm) -> dict[str, Any]:
    runs = [str(run.path) for run in arm.runs]
    # The label comes first, as a DataFrame of the arms should show it.
    return {"label": arm.label} | asdict(row_of(comparison, arm)) | {"scores": dict(arm.sample.scores), "runs": runs}


def as_csv(comparison: Comparison) -> bytes:
    lines = []
    for arm in comparison.arms:
        row = row_of(comparison, arm)
        test = row.test or Score()
        line = vars(row) | {"test": test.mean, "test_difference": test.difference}
        intervals = {"": row.interval, "difference_": row.difference_interval, "test_": test.difference_interval}
        for prefix, interval in intervals.items():
            line[f"{prefix}low"], line[f"{prefix}high"] = interval or (None, None)
        if row.reach:
            line |= {"reach_runs": row.reach.runs, "reach_seconds": row.reach.seconds}
        lines.append(line)
    return csv_bytes(_COLUMNS.split(), lines)
