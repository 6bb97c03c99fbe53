"""The `ls` command."""

import argparse
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runner.config.overrides import key_of
from runner.errors import UserError
from runner.reports.comparison import Comparison, compare_runs
from runner.reports.runs import RunResult, load_runs
from runner.reports.scores import score_of
from runner.status import Status
from runner.storage.directory import SWEEP_FILE, RunDirectory, find_runs, load_sweep
from runner.terminal import figure, say, shell_path

_NOT_SHOWN = ("name", "output_root", "notes", "restart")
# A sweep has the first of these statuses that any of its jobs has.
_UNFINISHED = (Status.RUNNING, Status.FAILED, Status.INTERRUPTED, Status.PAUSED, Status.PENDING)


@dataclass
class Listed:
    """One run or sweep, as `ls --json` gives it."""

    folder: str
    kind: str
    status: str
    runs: int
    overrides: list[str]
    notes: str | None
    time: float
    metric: str | None = None
    score: float | None = None  # a run's latest score, or the mean of a sweep's leading arm
    leader: str | None = None


def ls(args: argparse.Namespace) -> tuple[int, Any]:
    folder = args.directory or Path("outputs").absolute()
    paths = find_runs([folder], allow_none=True) if folder.is_dir() or args.directory else []
    # A sweep stands for its jobs, unless it or one of them is what was asked for.
    homes = [p.parent if (p.parent / SWEEP_FILE).is_file() and folder not in (p, p.parent) else p for p in paths]
    entries = sorted(map(_listed, dict.fromkeys(homes)), key=lambda entry: entry.time, reverse=True)
    for entry in entries:
        score = f"{entry.metric} {figure(entry.score)}" if entry.score is not None else ""
        count = f"sweep of {entry.runs}" if entry.kind == "sweep" else ""
        say("  ".join(filter(None, [shell_path(Path(entry.folder)), count, entry.status, score, entry.leader])))
        for line in filter(None, [shlex.join(entry.overrides), entry.notes]):
            say(f"    {line}", wrap=True)
    if not entries:
        say(f"There are no runs in {shell_path(folder)}.")
    return 0, list(map(asdict, entries))


def _listed(home: Path) -> Listed:
    runs, is_sweep = load_runs([home]), not RunDirectory(home).holds_run()
    status = next((status for status in _UNFINISHED if any(run.status == status for run in runs)), Status.FINISHED)
    summaries = [run.path / "summary.json" for run in runs]
    entry = Listed(
        str(home),
        "sweep" if is_sweep else "run",
        runs[0].status if runs and not is_sweep else status,
        len(runs),
        [word for word in _command(home, runs, is_sweep) if key_of(word) not in _NOT_SHOWN],
        next((run.notes for run in runs if run.notes), None),
        max((file.stat().st_mtime for file in summaries if file.exists()), default=0),
    )
    with suppress(UserError):  # The runs have no metric in common.
        if is_sweep:
            _add_verdict(entry, compare_runs(runs))
        elif runs and runs[0].settings:
            measure, entry.score = score_of(runs[0])
            entry.metric = measure.metric
            if entry.score is None and entry.status != Status.DIVERGED:
                entry.score = runs[0].summary.metrics.get(measure.metric)
    return entry


def _add_verdict(entry: Listed, comparison: Comparison) -> None:
    """No one score stands for several blocks, so such a sweep shows only its outcome."""
    block, *others = comparison.blocks
    if others:
        entry.leader = f"{comparison.winner or 'no winner'} in {len(comparison.blocks)} blocks ({comparison.finding})"
    elif block.scored:
        entry.metric, entry.score = block.measure.metric, block.arms[0].sample.mean
        if len(block.scored) > 1:
            entry.leader = f"{block.arms[0].label} ({block.decision.finding})"


def _command(home: Path, runs: list[RunResult], is_sweep: bool) -> list[str]:
    """Returns what was typed to make the run or sweep. For a sweep's job, it returns what varies."""
    command = next((run.meta.command for run in reversed(runs) if run.meta.command), [])
    if is_sweep and command[:1] in ([], ["resume"]):
        saved = (sweep := load_sweep(home)) and sweep.command
        return [line.removeprefix("++") for line in saved.overrides] if saved else []
    if not is_sweep and runs and runs[0].meta.sweep:
        return [*runs[0].sweep.arm.removeprefix("all runs").split(), f"seed={runs[0].seed}"]
    return command
