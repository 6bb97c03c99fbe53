"""Writes a comparison as plain data: the JSON document, and the rows of the CSV file."""

import math
from typing import Any

from runner.reports.ablation import ablation_of
from runner.reports.block import Block, Standing
from runner.reports.cautions import cautions_of
from runner.reports.claim import claim_of, verdict_of
from runner.reports.comparison import Comparison
from runner.reports.rows import ArmRow
from runner.reports.speedups import ArmSpeedup, budgeted, speedups_of
from runner.reports.verdict import block_verdict
from runner.stats.speedup import Speedup
from runner.status import ENDED, Status
from runner.storage.files import csv_bytes

Fields = dict[str, Any]

_COLUMNS = "label n mean low high p lr seconds memory_mb skipped_steps diverged failed sd difference difference_low "
_COLUMNS += "difference_high test test_difference test_low test_high train_seconds reach_runs reach_seconds steps "
_COLUMNS += "step_seconds"
_BLOCK_COLUMNS = "block workload metric standing"
_SPEEDUP_COLUMNS = "speedup speedup_low speedup_high mean_speedup mean_speedup_low mean_speedup_high"


def as_document(comparison: Comparison) -> Fields:
    blocks, broken = list(map(_block, comparison.blocks)), (Status.FAILED, Status.DIVERGED)
    interactions = [note for block in blocks for note in block.pop("interactions")]

    def shared(key: str) -> Any:
        return blocks[0][key] if all(block[key] == blocks[0][key] for block in blocks) else None

    return {
        "metric": shared("metric"),
        "mode": shared("mode"),
        "arms": _arms(comparison, blocks),
        "winner": comparison.winner,
        "outcome": str(comparison.finding),
        "verdict": verdict_of(comparison),
        "claim": claim_of(comparison) or None,
        "baseline": comparison.baseline,
        "margin": shared("margin"),
        "bound": blocks[0]["bound"] if len(blocks) == 1 else None,
        "counts_images": all(block["counts_images"] for block in blocks),
        "effects": blocks[0]["effects"] if len(blocks) == 1 else [],
        "blocks": blocks,
        "on": _fields(comparison.blocks[0].shared_set),
        "failed": [str(run.path) for run in comparison.runs if run.status in broken],
        "unfinished": [str(run.path) for run in comparison.runs if run.status not in (*ENDED, *broken)],
        "troubled": [str(run.path) for run in comparison.runs if run.summary.trouble and not run.is_trial],
        "warnings": [*cautions_of(comparison), *interactions],
    }


def _block(block: Block) -> Fields:
    ablation = ablation_of(block)
    effects, interactions = (ablation.effects, ablation.interactions) if ablation else ([], [])
    rows = [ArmRow(block, arm) for arm in block.arms]
    return {
        "label": block.label,
        "outcome": str(block.decision.finding),
        "winner": block.winner,
        "verdict": block_verdict(block),
        "arms": [vars(row) | {"test": _fields(row.test), "reach": _fields(row.reach)} for row in rows],
        "workload": block.workload or None,
        "metric": block.measure.metric,
        "mode": block.measure.mode,
        "margin": block.rule.margin,
        "bound": block.bound,
        "counts_images": block.counts_images,
        "effects": [
            {"key": e.key, "value": e.value, "reference": e.reference}
            | {"difference": e.estimate.value, "difference_interval": block.gap_interval(e.estimate)}
            for e in effects
        ],
        "interactions": interactions,
    }


def _arms(comparison: Comparison, blocks: list[Fields]) -> list[Fields]:
    """Returns each arm over all the blocks. If arms meet in several, no score stands for them all, so it has none."""
    rows: dict[str, list[Fields]] = {label: [] for label in comparison.arms}
    for row in (row for block in blocks for row in block["arms"]):
        rows[row["label"]].append(row)
    if len(blocks) == 1 or (not comparison.has_rivals and all(len(own) == 1 for own in rows.values())):
        return [own[0] for own in rows.values()]
    speedups, arms = {one.label: one for one in speedups_of(comparison)}, []
    for label, own in rows.items():
        arm = dict.fromkeys(own[0]) | {"label": label, "n": min(row["n"] for row in own)}
        arm |= {key: sum(row[key] for row in own) for key in ("diverged", "failed")}
        arm |= {"emulated": any(row["emulated"] for row in own), "runs": [path for row in own for path in row["runs"]]}
        arm |= {str(standing): [block.label for block in comparison.where(label, standing)] for standing in Standing}
        if speedups:
            arm["speedup"] = _speedup(speedups.get(label) or _unit(comparison))
        arms.append(arm)
    return arms


def _unit(comparison: Comparison) -> ArmSpeedup:
    """Returns the baseline's speed-up over itself."""
    names = list(budgeted(comparison))
    return ArmSpeedup("", dict.fromkeys(names, Speedup(1.0, (1.0, 1.0))), dict.fromkeys(names, 1.0))


def _speedup(found: ArmSpeedup) -> Fields:
    workloads = [
        {"label": name or None, **_ratio(one), "step_cost": found.step_costs.get(name)}
        for name, one in found.workloads.items()
    ]
    return _ratio(found.overall) | {"workloads": workloads}


def _ratio(found: Speedup) -> Fields:
    """An end of the interval is None where it is open."""
    return {"ratio": found.ratio, "interval": [end if 0 < end < math.inf else None for end in found.interval]}


def _fields(part: object) -> Fields | None:
    """Returns the attributes of a part of a row, or None if it has no figure at all."""
    return vars(part) if part and any(value is not None for value in vars(part).values()) else None


def as_csv(comparison: Comparison) -> bytes:
    """Returns a row for each arm in each block. A workload's speed-up is repeated at each of its budgets."""
    speedups, lines = {one.label: one for one in speedups_of(comparison)}, []
    for block in comparison.blocks:
        for arm in block.arms:
            row = ArmRow(block, arm)
            line = vars(row) | {"test": row.test.mean, "test_difference": row.test.difference}
            line |= {"block": block.label, "workload": block.workload, "metric": block.measure.metric}
            line["standing"] = str(block.standing(arm.label))
            ends: Fields = {
                "": row.interval,
                "difference_": row.difference_interval,
                "test_": row.test.difference_interval,
            }
            if speedups and block.workload in (found := speedups.get(arm.label) or _unit(comparison)).workloads:
                for name, one in {"speedup": found.workloads[block.workload], "mean_speedup": found.overall}.items():
                    line[name], ends[f"{name}_"] = _ratio(one).values()
            for prefix, interval in ends.items():
                line[f"{prefix}low"], line[f"{prefix}high"] = interval or (None, None)
            if row.reach:
                line |= {"reach_runs": row.reach.runs, "reach_seconds": row.reach.seconds}
            lines.append(line)
    extra = [_BLOCK_COLUMNS if len(comparison.blocks) > 1 else "", _SPEEDUP_COLUMNS if speedups else ""]
    return csv_bytes(" ".join([_COLUMNS, *extra]).split(), lines)
