"""Decides whether settings may start or continue the run in a directory."""

from collections.abc import Callable
from dataclasses import dataclass, field

from runner.clock import ceil_div
from runner.config.changes import DATA_PATHS, Change, chosen_before, differences, fixed_keys
from runner.config.schema import Config
from runner.config.trainer_keys import even_splits
from runner.config.tree import Settings, under
from runner.errors import UserError
from runner.status import SCORED, Status
from runner.storage.directory import RunDirectory
from runner.storage.ingredients import Ingredients
from runner.storage.weight_files import same_weights

# A run may move to other hardware. The data's fingerprint, not its path, says whether it is the same.
_FREE = ("trainer.device", "trainer.processes", *DATA_PATHS)
NO_REDO = (
    "A fork's first steps are its parent's, so redo_stale cannot train it again. Redo the parent, and repeat the "
    "fork's command with restart=true."
)


@dataclass(frozen=True)
class Start:
    config: Config
    resuming: bool = False
    over: bool = False  # whether it has finished or diverged, and nothing has changed
    changes: list[Change] = field(default_factory=list)
    guarded: bool = False  # whether some of the changes needed allow_changes
    inherits: bool = False  # whether it starts for the first time, from steps that were taken in another run
    forking: bool = False  # whether it does so as a fork


def decide_start(requested: Config, run: RunDirectory, ranks: int) -> Start:
    if not run.holds_run():
        return Start(requested)
    meta, status = run.meta(), run.summary().status
    if status == Status.FAILED and not run.has_progress() and not meta.origin:
        return Start(requested)  # It never got going, so the mended command takes its place.

    config, changes, guarded = compared(run.settings(), meta.ranks, requested, ranks, run.ingredients)
    if fixed := [change for change in guarded if under(change.key, *fixed_keys(config.settings))]:
        raise refusal(
            run,
            fixed,
            "A run cannot continue with these changed, even with allow_changes. Use another name, with "
            f"init_from={run.path} to keep the weights; or restart=true to set the run aside and start over.",
        )
    if guarded and not config.allow_changes:
        raise refusal(run, guarded)
    if meta.ranks not in (None, ranks):
        changes.append(Change("ranks", meta.ranks, ranks))
    inherits = bool(meta.origin or meta.shared_steps) and not meta.resumes
    over = status in SCORED and not guarded
    return Start(config, True, over, changes, bool(guarded), inherits, inherits and meta.origin is not None)


def compared(
    saved: Settings, ranks_before: int | None, requested: Config, ranks: int, ingredients: Callable[[], Ingredients]
) -> tuple[Config, list[Change], list[Change]]:
    """Returns the config with what the run chose for its open keys, the changes, and those that alter the result."""
    chosen = chosen_before(requested.settings, saved)
    following = []  # These keys change with the number of ranks.
    if ranks_before and ranks_before != ranks:
        chosen.pop("trainer.threads", None)
        following.append("trainer.threads")
        if isinstance(count := chosen.get("trainer.accumulate"), int):  # A micro-batch keeps its size, if it can.
            images = max(1, requested.data.batch_size // ranks)
            chosen["trainer.accumulate"] = even_splits(images, at_least=ceil_div(count * ranks_before, ranks))[0]
            following.append("trainer.accumulate")
    config = requested.with_values(chosen)
    changes = differences(saved, config.settings)
    free = (*_FREE, *following, *same_weights(ingredients(), config.settings)) if changes else ()
    guarded = [change for change in changes if change.key not in free]
    return config, changes, guarded


def refusal(run: RunDirectory, changes: list[Change], advice: str = "") -> UserError:
    advice = advice or (
        "Add allow_changes=true to continue with the change and record it, restart=true to set the run aside "
        "and start over, or choose another name."
    )
    return UserError(
        "\n".join([f"{run.path} holds a run with other settings:", *(f"  {change}" for change in changes), advice])
    )
