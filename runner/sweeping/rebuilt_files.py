"""Composes a sweep whose folder has no copies of its config files, so that it agrees with the jobs that it holds."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hydra.types import RunMode

from runner.config import builtin
from runner.config.changes import DATA_PATHS, HARDWARE, chosen_before, differences
from runner.config.compose import Composer
from runner.config.overrides import key_of, quoted
from runner.config.saved import choosing, overrides_for, stand_ins
from runner.config.schema import Config
from runner.config.source import SAVED, ConfigFile, ConfigFiles
from runner.config.tree import Settings, merged, under
from runner.config.trust import foreign_code, foreign_overrides, require_trust
from runner.errors import UserError, some
from runner.storage.directory import RunDirectory
from runner.storage.records import Meta, Sweep
from runner.sweeping.plan import Plan
from runner.sweeping.strategies import choose_strategy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Arm:
    """The job with the arm's lowest seed."""

    name: str
    settings: Settings  # as composed, before tuning and before a fold was chosen
    meta: Meta
    overrides: list[str]


def without_copies(
    folder: Path, sweep: Sweep, lines: list[str], new_composer: Callable[[ConfigFiles], Composer], trust: bool
) -> tuple[Composer, list[str]]:
    """Takes today's files if they give the jobs' settings, and otherwise rebuilds the files from those settings."""
    arms, lacks = _arms_in(folder, sweep), f"{folder} holds no copies of its config files"
    caveat = "Nothing shows what they said about jobs that never started."
    with suppress(UserError):
        _require_agreement(folder, sweep, arms, composer := new_composer(ConfigFiles()), lines)
        log.warning(
            f"{lacks}, so today's are used, which give the settings of its {len(arms)} started arm(s). {caveat}"
        )
        return composer, lines

    for arm in arms:
        require_trust([*foreign_code(arm.settings), *foreign_overrides(choosing(arm.meta.choices))], folder, trust)
    composer = new_composer(ConfigFiles(builtin={"config"}))
    try:
        if arms:
            composer.config_name = "config"
            lines = _rebuild(sweep, arms, composer, lines)
        rebuilt = set(composer.files.own)
        _require_agreement(folder, sweep, arms, composer, lines)
    except UserError as error:
        raise UserError(
            f"{lacks}, and its jobs' settings cannot stand in for them. {error}\nGive a folder with the files as they "
            "were as --config-dir. `resume` and `rerun` of a single job need no files."
        ) from error
    todays = [f"{name}.yaml" for name in composer.files.own if name not in rebuilt or name.startswith("sweeps/")]
    as_today = f" {some(todays)} had to be read as they are today." if todays else ""
    log.warning(f"{lacks}, so they are rebuilt from the settings of its {len(arms)} started arm(s).{as_today} {caveat}")
    return composer, lines


def _arms_in(folder: Path, sweep: Sweep) -> list[_Arm]:
    arms: dict[str, _Arm] = {}
    for name, job in sorted(sweep.jobs.items(), key=lambda item: item[1].seed):
        run = RunDirectory(folder / name)
        with suppress(UserError):  # A damaged job says so when it is run.
            if job.arm not in arms and run.holds_run() and (place := (meta := run.meta()).sweep):
                unset = place.untuned | ({"data.fold": None} if "data.fold=" in name else {})
                settings = Config.of(run.settings()).with_values(unset).settings
                arms[job.arm] = _Arm(job.arm, settings, meta, job.overrides)
    return list(arms.values())


def _rebuild(sweep: Sweep, arms: list[_Arm], composer: Composer, lines: list[str]) -> list[str]:
    """Gives the composer a file for each option that the command chooses, and returns the command for those files."""
    builtins = Composer()
    # The saved settings already have what the command added, and lack what it deleted.
    lines = [re.sub(r"^\+(?=\w+\.)", "++", line) for line in lines if line[0] != "~" and key_of(line) != SAVED]
    if sweep.strategy == "grid":  # Its jobs list all its axes, so it needs no sweep file.
        lines = [*(line for line in lines if key_of(line) != "sweeps"), *_other_axes(sweep, lines)]
    for arm in reversed(arms):
        for name, content in stand_ins(arm.settings, arm.meta.choices).items():
            original = builtins.file(name)
            if original and name.startswith(("experiment/", "trainer/", *builtin.LIST_GROUPS)):
                composer.files.builtin.add(name)
            else:
                # A built-in option may choose the options of other groups, and set their keys.
                beyond = original.content if original and original.package == "_global_" else {}
                composer.files.own[name] = ConfigFile.of(merged(beyond, content))
    first = arms[0]
    return overrides_for(first.settings, first.meta.choices, lines, composer, [*HARDWARE, *first.meta.resolved])


def _other_axes(sweep: Sweep, lines: Sequence[str]) -> list[str]:
    """Returns the overrides that the jobs have and the command has not, which came from a file."""
    typed, axes = set(map(key_of, lines)), dict[str, dict[str, None]]()
    for line in (line for job in sweep.jobs.values() for line in job.overrides):
        left, equals, value = line.partition("=")
        if equals and key_of(line) not in (*typed, SAVED):
            axes.setdefault(left, {})[value] = None
    return [f"{left}={','.join(values)}" for left, values in axes.items()]


def _require_agreement(folder: Path, sweep: Sweep, arms: list[_Arm], composer: Composer, lines: list[str]) -> None:
    plan = Plan(composer, composer.compose([*lines, f"hydra.sweep.dir={quoted(str(folder))}"], RunMode.MULTIRUN))
    choose_strategy(plan)
    points = plan.arms
    if sweep.strategy == "search":  # Its plan holds no trials.
        points = {arm.name: plan.point([*plan.samples[0].overrides, *arm.overrides]) for arm in arms}
    if arms and not any(arm.name in points for arm in arms):  # Some may be those of another command.
        raise UserError(f"The files do not give its arms, such as {arms[0].name}.")
    free = (*HARDWARE, *DATA_PATHS, "seed", "data.fold")
    for arm in filter(lambda arm: arm.name in points, arms):
        config = points[arm.name].config
        today = config.with_values(chosen_before(config.settings, arm.settings)).settings
        if changes := [change for change in differences(arm.settings, today) if not under(change.key, *free)]:
            raise UserError(f"For {arm.name}, the files give {some(changes)}.")
