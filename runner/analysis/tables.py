"""A comparison as a terminal table, a CSV file and a JSON document."""

import logging
from pathlib import Path
from typing import Any

from runner.analysis.comparison import Arm, Comparison
from runner.analysis.runs import Record
from runner.storage.files import csv_bytes, write_atomically
from runner.terminal import figure, say, shell_path, show_table

log = logging.getLogger(__name__)

_SHOWN = 30


def arm_row(arm: Arm) -> dict[str, Any]:
    lrs = {
        r.settings["optimizer.lr"] * r.settings["lr_scale"]
        for r in arm.records
        if isinstance(r.settings.get("optimizer.lr"), int | float)
    }
    return {
        "label": arm.label,
        "n": len(arm.scores),
        "mean": arm.mean,
        "interval": arm.interval,
        "p": arm.p,
        "lr": lrs.pop() if len(lrs) == 1 else None,
        "seconds": arm.typical("perf.seconds"),
        "memory_mb": arm.typical("perf.peak_memory_mb"),
        "skipped_steps": arm.typical("metrics.train/skipped_steps"),
        "diverged": arm.count("diverged"),
        "failed": arm.count("failed"),
    }


def readable(comparison: Comparison) -> tuple[list[str], list[list[tuple[str, Any]]]]:
    """The header, and each cell as its text and the value that it sorts by."""
    header = [
        "arm",
        "n",
        comparison.metric,
        "95% interval",
        "p vs best",
        "lr",
        "time (s)",
        "memory (MB)",
        "skipped",
        "diverged",
    ]
    rows = []
    for row in map(arm_row, comparison.arms):
        low, high = row["interval"] or (None, None)
        cells = [(row["label"], row["label"]), (str(row["n"]), row["n"]), (figure(row["mean"]), row["mean"])]
        cells.append(("-" if low is None else f"{figure(low)} to {figure(high)}", low))
        formats = {
            "p": ".2g",
            "lr": ".3g",
            "seconds": ".1f",
            "memory_mb": ".0f",
            "skipped_steps": ".3g",
            "diverged": "d",
        }
        rows.append(
            cells + [("-" if row[key] is None else format(row[key], spec), row[key]) for key, spec in formats.items()]
        )
    return header, rows


def troubled(comparison: Comparison) -> list[Record]:
    return [record for record in comparison.records if record.status != "finished"]


def show(comparison: Comparison) -> None:
    header, rows = readable(comparison)
    if rows:
        show_table(header, ([text for text, _ in row] for row in rows[:_SHOWN]))
    if len(rows) > _SHOWN:
        say(f"... and {len(rows) - _SHOWN} more arms. --csv and --html hold them all.")
    for record in troubled(comparison)[:_SHOWN]:
        error = (record.summary.get("error") or "").strip()
        say(f"{record.status}: {shell_path(record.path)}{f': {error}' if error else ''}")
    for warning in comparison.warnings:
        log.warning(warning)
    say(
        f"Verdict ({comparison.metric}, {'higher' if comparison.mode == 'max' else 'lower'} is better): "
        f"{comparison.verdict}"
    )


def write_table(comparison: Comparison, path: Path) -> None:
    header = [
        "label",
        "n",
        "mean",
        "low",
        "high",
        "p",
        "lr",
        "seconds",
        "memory_mb",
        "skipped_steps",
        "diverged",
        "failed",
    ]
    rows = [
        row | dict(zip(["low", "high"], row["interval"] or (), strict=False)) for row in map(arm_row, comparison.arms)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, csv_bytes(header, rows))


def as_document(comparison: Comparison) -> dict[str, Any]:
    return {
        "metric": comparison.metric,
        "mode": comparison.mode,
        "arms": [
            arm_row(arm) | {"scores": arm.scores, "runs": [str(r.path) for r in arm.records]} for arm in comparison.arms
        ],
        "winner": comparison.winner,
        "verdict": comparison.verdict,
        "failed": [str(record.path) for record in troubled(comparison) if record.status in ("failed", "diverged")],
        "unfinished": [
            str(record.path) for record in troubled(comparison) if record.status not in ("failed", "diverged")
        ],
        "warnings": comparison.warnings,
    }
