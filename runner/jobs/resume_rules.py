"""Decides whether settings may start or continue the run in a directory."""

from dataclasses import dataclass, field

from runner.config.changes import DATA_PATHS, Change, chosen_before, differences, fixed_keys
from runner.config.schema import Config
from runner.config.tree import under
from runner.errors import UserError
from runner.status import SCORED, Status
from runner.storage.directory import RunDirectory
from runner.storage.weight_files import same_weights

# A run may move to other hardware. The data's fingerprint, not its path, says whether it is the same.
_FREE = ("trainer.device", "trainer.processes", *DATA_PATHS)


@dataclass(frozen=True)
class Start:
    config: Config
    resuming: bool = False
    over: bool = False  # whether it has finished or diverged, and nothing has changed
    changes: list[Change] = field(default_factory=list)
    guarded: bool = False  # whether some of the changes needed allow_changes


def decide_start(requested: Config, run: RunDirectory, ranks: int) -> Start:
    if not run.holds_run():
        return Start(requested)
    ranks_before, status = run.meta().ranks, run.summary().status
    if status == Status.FAILED and not run.has_progress():
        return Start(requested)  # It never got going, so the mended command takes its place.

    saved = run.settings()
    moved = ranks_before not in (None, ranks)
    chosen = chosen_before(requested.settings, saved)
    if moved:
        chosen.pop("trainer.threads", None)
    config = requested.with_values(chosen)
    changes = differences(saved, config.settings)
    free = (*_FREE, *same_weights(run.ingredients(), config.settings)) if changes else ()
    guarded = [c for c in changes if c.key not in free and not (c.key == "trainer.threads" and moved)]
    if fixed := [change for change in guarded if under(change.key, *fixed_keys(config.settings))]:
        raise refusal(
            run,
            fixed,
            "A run cannot continue with these changed, even with allow_changes. Use another name, with "
            f"init_from={run.path} to keep the weights; or restart=true to set the run aside and start over.",
        )
    if guarded and not config.allow_changes:
        raise refusal(run, guarded)
    if moved:
        changes.append(Change("ranks", ranks_before, ranks))
    return Start(config, True, status in SCORED and not guarded, changes, bool(guarded))


def refusal(run: RunDirectory, changes: list[Change], advice: str = "") -> UserError:
    advice = advice or (
        "Add allow_changes=true to continue with the change and record it, restart=true to set the run aside "
        "and start over, or choose another name."
    )
    return UserError(
        "\n".join([f"{run.path} holds a run with other settings:", *(f"  {change}" for change in changes), advice])
    )
