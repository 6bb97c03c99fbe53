"""Saves a sweep's command, and turns a stored run or sweep back into a command."""

import os
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from runner.config.compose import Composer, overrides_in
from runner.config.overrides import key_of, prepare
from runner.config.recreate import choosing, overrides_for
from runner.config.saved import refuse_hidden
from runner.config.secrets import HIDDEN
from runner.config.trust import foreign_code, foreign_overrides, require_trust
from runner.errors import UserError
from runner.launch.slurm import command_token
from runner.storage.directory import SWEEP_FILE, RunDirectory, load_sweep
from runner.storage.records import SweepCommand
from runner.storage.upgrade.composer import composer_at
from runner.sweeping.manifest import lasting


def command_of(composer: Composer, config: DictConfig, arguments: Sequence[str]) -> SweepCommand:
    overrides = lasting([*overrides_in(config, "hydra"), *overrides_in(config)])
    config_dirs = list(map(str, composer.config_dirs))
    return SweepCommand(overrides, config_dirs, composer.config_name, os.getcwd(), command_token(arguments))


def foreign_parts(command: SweepCommand) -> list[str]:
    """Returns what in a saved command could run code from outside the runner."""
    found = [f"--config-dir {folder}" for folder in command.config_dirs]
    if command.config_name != "config":
        found.append(f"--config-name {command.config_name}")
    return found + foreign_overrides(command.overrides)


def compose_saved(
    folder: Path, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str]
) -> tuple[Composer, list[str]]:
    """Returns a composer and the overrides that make the folder's run or sweep again, with these overrides on top."""
    reopen = _sweep_command if (folder / SWEEP_FILE).is_file() else _run_command
    composer, lines = reopen(folder, prepare(overrides, sweeping=True), trust, config_dirs)
    refuse_hidden([key_of(line) for line in lines if HIDDEN in line])
    return composer, lines


def _sweep_command(
    folder: Path, typed: list[str], trust: bool, config_dirs: Sequence[str]
) -> tuple[Composer, list[str]]:
    sweep = load_sweep(folder)
    if not (sweep and (command := sweep.command)):
        raise UserError(f"The command of {folder} is lost. Repeat it: each job's meta.json has it, under `command`.")
    of_jobs = dict.fromkeys(line for job in sweep.jobs.values() for line in job.overrides)
    require_trust([*foreign_parts(command), *foreign_overrides(of_jobs)], folder, trust, command.cwd)
    composer = composer_at(sweep.defaults_revision, [*config_dirs, *command.config_dirs], command.config_name)
    return composer, list({key_of(line): line for line in [*command.overrides, *typed]}.values())


def _run_command(folder: Path, typed: list[str], trust: bool, config_dirs: Sequence[str]) -> tuple[Composer, list[str]]:
    run = RunDirectory(folder)
    if not run.holds_run():
        raise UserError(f"{folder} holds no run or sweep.")
    saved, meta = run.settings(), run.meta()
    command = SweepCommand(choosing(meta.choices), meta.config_dirs, "config", meta.cwd or "")
    require_trust([*foreign_code(saved), *foreign_parts(command)], folder, trust, meta.cwd)
    if not meta.choices:
        raise UserError(f"{folder} has lost the list of its options, so it cannot be rerun. `resume` continues it.")
    composer = Composer([*config_dirs, *meta.config_dirs])
    return composer, overrides_for(saved, meta.choices, meta.resolved, typed, composer)
