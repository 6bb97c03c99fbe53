"""Decides whether settings may start or continue the run in a directory."""

import copy
from dataclasses import dataclass, field

from runner.config.changes import DATA_PATHS, FIXED, RESOLVED, Change, differences
from runner.config.tree import Settings, get, put, under
from runner.config.validate import completed
from runner.errors import UserError
from runner.storage.directory import SWEEP_FILE, RunDirectory

# A run may move to other hardware. The data's fingerprint, not its path, says whether it is the same.
_FREE = ("trainer.device", "trainer.processes", *DATA_PATHS)


@dataclass(frozen=True)
class Admission:
    settings: Settings
    resuming: bool = False
    over: bool = False  # finished or diverged, with nothing changed: there is nothing to train
    changes: list[Change] = field(default_factory=list)
    guarded: bool = False  # some of the changes needed allow_changes


def admit(requested: Settings, run: RunDirectory, ranks: int) -> Admission:
    if (run.path / SWEEP_FILE).exists():
        raise UserError(f"{run.path} holds a sweep, not a run. Repeat the sweep's command, or choose another name.")
    meta = run.meta()
    if not run.holds_run():
        clashes = [
            name
            for name in ("config.yaml", "metrics.jsonl", "summary.json", "checkpoints")
            if (run.path / name).exists()
        ]
        if clashes:
            raise UserError(
                f"{run.path} holds no complete run, but has {', '.join(clashes)}, which would be overwritten. Choose "
                "another name."
            )
        return Admission(requested)
    status = run.summary()["status"]
    if status == "failed" and not run.has_progress():
        return Admission(requested)  # it never got going, so the mended command takes its place

    saved, settings = completed(run.settings()), copy.deepcopy(requested)
    moved = meta.get("ranks", ranks) != ranks
    for key, open_value in RESOLVED.items():
        stale = (key == "trainer.threads" and moved) or (
            key == "monitor.mode" and get(settings, "monitor.metric") != get(saved, "monitor.metric")
        )
        if get(settings, key, "") is open_value and get(saved, key) and not stale:
            put(settings, key, get(saved, key))
    changes = differences(saved, settings)
    guarded = [c for c in changes if c.key not in _FREE and not (c.key == "trainer.threads" and moved)]
    if fixed := [change for change in guarded if under(change.key, *FIXED)]:
        raise refusal(
            run,
            fixed,
            "A run cannot continue with these changed, even with allow_changes. Use another name, with "
            f"init_from={run.path} to keep the weights; or restart=true to set the run aside and start over.",
        )
    if guarded and not settings["allow_changes"]:
        raise refusal(run, guarded)
    if moved:
        changes.append(Change("ranks", meta["ranks"], ranks))
    return Admission(settings, True, status in ("finished", "diverged") and not guarded, changes, bool(guarded))


def refusal(run: RunDirectory, changes: list[Change], advice: str = "") -> UserError:
    advice = advice or (
        "Add allow_changes=true to continue with the change and record it, restart=true to set the run aside "
        "and start over, or choose another name."
    )
    return UserError(
        "\n".join([f"{run.path} holds a run with other settings:", *(f"  {change}" for change in changes), advice])
    )
