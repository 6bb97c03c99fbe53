"""Rebuilds a run's small files, which a power cut, a full disk or a broken copy can leave empty or short."""

from pathlib import Path
from typing import Any

from runner.metrics import Metrics
from runner.status import Status
from runner.storage.format import FORMAT_VERSION
from runner.storage.summary import summary_of


def settings(run: Path) -> dict[str, Any] | None:
    return (checkpoint := _checkpoint(run)) and checkpoint["config"]


def meta(run: Path) -> dict[str, Any]:
    """The command, the versions and the W&B id are lost."""
    rebuilt: dict[str, Any] = {"format_version": FORMAT_VERSION, "rebuilt": True}
    if checkpoint := _checkpoint(run):
        rebuilt |= {"data": checkpoint["data"]}
    return rebuilt


def summary(run: Path, settings: dict[str, Any], rows: list[Metrics]) -> dict[str, Any]:
    """`running` unless the files show that the run had ended. Resuming it then loses nothing."""
    checkpoint = _checkpoint(run)
    if not checkpoint or "progress" not in checkpoint:
        return {"status": Status.RUNNING, "step": checkpoint["step"] if checkpoint else 0}
    progress, trainer = checkpoint["progress"], settings["trainer"]
    tested = {name: value for row in rows[-1:] for name, value in row.items() if name.startswith("test/")}
    done = (
        progress["closed_step"] >= trainer["max_steps"]
        if trainer["max_steps"]
        else progress["latest"].get("epoch", 0) >= trainer["epochs"]
    )
    patience = settings["monitor"]["patience"]
    done = done or (patience is not None and progress["evaluations_since_best"] >= patience)
    finished = done and progress["best"] and (tested or "test" not in checkpoint["data"]["images"])
    return summary_of(
        progress | {"latest": progress["latest"] | tested}, Status.FINISHED if finished else Status.RUNNING
    )


def lost_rows(rows: list[Metrics], summary: dict[str, Any]) -> list[Metrics]:
    """What the summary knows of the steps past the history's end. A summary is never written ahead of the history."""
    end, latest, best = rows[-1]["step"] if rows else 0, summary["metrics"], summary["best"]
    if latest.get("step", 0) <= end or summary["status"] == Status.FAILED:  # which may be the failure to write that row
        return []
    # The summary holds each metric's last value, and only a finished run's last row is sure to have had them all.
    occasional = () if summary["status"] == Status.FINISHED else ("val", "train/epoch_loss")
    lost = {latest["step"]: {name: value for name, value in latest.items() if not name.startswith(occasional)}}
    if best and end < best["step"] <= latest["step"]:
        lost[best["step"]] = {"step": best["step"]} | lost.get(best["step"], {}) | best["metrics"]
    return [lost[step] for step in sorted(lost)]


def _checkpoint(run: Path) -> dict[str, Any] | None:
    from runner.storage.checkpoints import Checkpoints  # so that only a damaged run costs the import of torch

    return Checkpoints(run).any_good()
