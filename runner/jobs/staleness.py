"""Checks that a saved run still belongs to today's data, weight files and code. It imports no code of the user's."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from runner.config.builtin import LIST_GROUPS
from runner.config.changes import Change
from runner.config.tree import Settings
from runner.errors import UserError
from runner.status import ENDED
from runner.storage import provenance
from runner.storage.directory import RunDirectory
from runner.storage.ingredients import Fingerprints, Ingredients, Sources, differing
from runner.storage.own_code import OwnCode, own_code
from runner.storage.weight_files import weight_digests

OTHER_RUNNER = (
    "Another version of the runner read the data then. If you have not changed the data, that may be the cause: "
    "this version may read it differently."
)


@dataclass(frozen=True)
class Review:
    """A run's record, held against today's ingredients."""

    recorded: Ingredients
    today: Sources
    data: list[Change] = field(default_factory=list)
    edits: list[Change] = field(default_factory=list)  # of code and weight files
    by_another_runner: bool = False

    @property
    def changes(self) -> list[Change]:
        return self.data + self.edits


def ingredients_of(settings: Settings, cwd: str, folders: Sequence[str] = ()) -> Ingredients:
    """Returns today's ingredients, apart from the data. Modules are also looked for in `folders`."""
    code = code_of([settings], [cwd, *folders])
    homes = [os.path.relpath(home, cwd) if Path(home).anchor == Path(cwd).anchor else home for home in code.folders]
    return Ingredients(made_with=Sources(weight_digests(settings, cwd), code.digests), import_folders=homes)


def code_of(jobs: Sequence[Settings], folders: Sequence[str]) -> OwnCode:
    """Returns the user's modules that decide what these jobs learn."""
    learning = [node for settings in jobs for key, node in settings.items() if key not in LIST_GROUPS]
    return own_code(dict.fromkeys(_targets_in(learning)), folders)


def has_result(run: RunDirectory) -> bool:
    """A run that has neither ended nor saved starts from its first step again, so it cannot be stale."""
    return run.holds_run() and (run.summary().status in ENDED or any(run.checkpoints.glob("*.pt")))


def review(run: RunDirectory, settings: Settings, cwd: str, fingerprints: Fingerprints | None) -> Review:
    """`fingerprints` are those of today's data, or None if it is out of reach."""
    meta, recorded = run.meta(), run.ingredients()
    folders = [*(os.path.join(cwd, folder) for folder in recorded.import_folders), meta.cwd or cwd]
    today = ingredients_of(settings, cwd, folders).accepted[0]
    data = []
    if recorded.data.splits and fingerprints:
        names = recorded.data.differences(fingerprints)
        data = [Change(f"data fingerprint ({name})", recorded.data.of(name), fingerprints.of(name)) for name in names]
    since_each = [_edits(then, today, bool(recorded.import_folders)) for then in reversed(recorded.accepted)]
    edits = min(since_each, key=len, default=[])
    return Review(recorded, today, data, edits, meta.runner_code != provenance.runner_digest())


def accept(run: RunDirectory, found: Review) -> None:
    """Records that the edits do not matter. A run with no record of its code and weights takes today's for its own."""
    if found.edits:
        run.update_meta(changes=run.meta().changes_with(found.edits, run.summary().step))
    if found.edits or (found.recorded.made_with is None and found.today != Sources()):
        run.write_ingredients(found.recorded.accepting(found.today))


def continued(found: Review, fingerprints: Fingerprints, by_a_setting: bool) -> Ingredients:
    """Returns the record of a run that goes on. `by_a_setting` says that a changed key accounts for any other data."""
    record = found.recorded
    if found.edits or record.made_with is None:
        record = record.accepting(found.today)
    if not by_a_setting and (before := record.data.of("train")) and "train" in record.data.differences(fingerprints):
        record = replace(record, earlier_data=[*record.earlier_data, before])
    return replace(record, data=fingerprints)


def stale_error(heading: str, reviews: Sequence[Review], advice: str) -> UserError:
    lines = dict.fromkeys(f"  {change.key}: {_what_happened(change)}" for one in reviews for change in one.changes)
    hint = [OTHER_RUNNER] if any(one.data and one.by_another_runner for one in reviews) else []
    if lines and all(change.new is None and change in one.edits for one in reviews for change in one.changes):
        advice = "Run the command from the folder that holds your modules, or install them."
    return UserError("\n".join([heading, *lines, *hint, advice]))


def _what_happened(change: Change) -> str:
    if change.old is None:
        return "new"
    return "missing" if change.new is None else "changed"


def _edits(then: Sources, now: Sources, alters_path: bool) -> list[Change]:
    # Code that alters sys.path reaches more modules once it has run, which is no edit.
    modules = then.code.keys() if alters_path else {*then.code, *now.code}
    weights = differing(then.weights, now.weights)
    return [
        *(Change(f"weights ({key})", then.weights[key], now.weights[key]) for key in weights),
        *(Change(f"code ({m})", then.code.get(m), now.code.get(m)) for m in differing(then.code, now.code, modules)),
    ]


def _targets_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if "_target_" in value:
            yield str(value["_target_"])
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _targets_in(inner)
