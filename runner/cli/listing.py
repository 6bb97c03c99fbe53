"""`ls`."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from runner.config.overrides import key_of
from runner.errors import UserError
from runner.reports.comparison import compare_runs
from runner.reports.runs import Record, load_records
from runner.reports.scores import choose_measure
from runner.status import ENDED, Status
from runner.storage.directory import SWEEP_FILE, RunDirectory, find_runs, read_sweep
from runner.terminal import figure, say, shell_path

_PLACES = ("name", "output_root", "notes", "restart")


def ls(args: argparse.Namespace) -> tuple[int, Any]:
    folder = args.directory or Path("outputs").absolute()
    by_home: dict[Path, list[Path]] = {}
    runs = find_runs([folder], allow_none=True) if folder.is_dir() or args.directory else []
    for path in runs:
        in_a_sweep = (path.parent / SWEEP_FILE).is_file() and path.parent != folder and path != folder
        by_home.setdefault(path.parent if in_a_sweep else path, []).append(path)
    entries = sorted(map(_entry, by_home), key=lambda entry: entry["time"], reverse=True)
    for entry in entries:
        score = f"{entry['metric']} {figure(entry['score'])}" if entry["score"] is not None else ""
        count = f"sweep of {entry['runs']}" if entry["kind"] == "sweep" else ""
        say(
            "  ".join(filter(None, [shell_path(Path(entry["folder"])), count, entry["status"], score, entry["leader"]]))
        )
        for line in filter(None, [shlex.join(entry["overrides"]), entry["notes"]]):
            say(f"    {line}", wrap=True)
    if not entries:
        say(f"There are no runs in {shell_path(folder)}.")
    return 0, entries


def _entry(home: Path) -> dict[str, Any]:
    records, is_sweep = load_records([home]), not RunDirectory(home).holds_run()
    started = [record for record in records if record.settings]
    command: list[str] = next((record.meta["command"] for record in reversed(started) if "command" in record.meta), [])
    if is_sweep and (command[:1] == ["resume"] or not command):
        command = [line.removeprefix("++") for line in read_sweep(home).get("command", {}).get("overrides", [])]
    elif not is_sweep and started and started[0].sweep:
        command = [*started[0].sweep["arm"].removeprefix("all runs").split(), f"seed={started[0].seed}"]
    files = [record.path / "summary.json" for record in records]
    return {
        "folder": str(home),
        "kind": "sweep" if is_sweep else "run",
        "status": _status(records) if is_sweep or not records else records[0].status,
        **_score(records, is_sweep),
        "runs": len(records),
        "overrides": [word for word in command if key_of(word) not in _PLACES],
        "notes": next((record.notes for record in records if record.notes), None),
        "time": max((os.path.getmtime(file) for file in files if file.exists()), default=0),
    }


def _status(records: list[Record]) -> str:
    waiting = {record.status for record in records if record.status not in ENDED}
    order = (Status.RUNNING, Status.FAILED, Status.INTERRUPTED, Status.PAUSED, Status.PENDING)
    return next((status for status in order if status in waiting), Status.FINISHED)


def _score(records: list[Record], is_sweep: bool) -> dict[str, Any]:
    """A run's latest score, or the mean of a sweep's leading arm."""
    try:
        if is_sweep and (comparison := compare_runs(records)).scored:
            leader = comparison.arms[0]
            label = f"{leader.label} ({comparison.decision.finding})" if len(comparison.scored) > 1 else None
            return {"metric": comparison.measure.metric, "score": leader.sample.mean, "leader": label}
        if not is_sweep and records and records[0].settings:
            measure, record = choose_measure(records, None, None, None), records[0]
            score = measure.of(record, measure.prefers_average(records))
            latest = record.summary["metrics"].get(measure.metric) if record.status != Status.DIVERGED else None
            return {"metric": measure.metric, "score": latest if score is None else score, "leader": None}
    except UserError:  # the runs have no metric in common
        pass
    return {"metric": None, "score": None, "leader": None}
