"""Saves a sweep's command, and turns a stored run or sweep back into a command."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from runner.config import builtin
from runner.config.compose import Composer, overrides_in
from runner.config.overrides import INPUT_PATHS, key_of, prepare
from runner.config.saved import choosing, overrides_for, refuse_hidden, require_secrets
from runner.config.secrets import HIDDEN, redact_argument
from runner.config.sections import GLOBAL_GROUPS
from runner.config.source import ConfigFiles
from runner.config.tree import Settings, flatten, get, put, under
from runner.config.trust import foreign_code, foreign_in_file, foreign_overrides, require_trust
from runner.errors import UserError, some
from runner.launch.slurm import command_token
from runner.storage.directory import SWEEP_FILE, RunDirectory, load_sweep
from runner.storage.own_code import forget_edited_modules, own_code
from runner.storage.records import SweepCommand
from runner.storage.upgrade.composer import composer_at
from runner.sweeping.config_copies import read_copies, with_originals
from runner.sweeping.manifest import lasting
from runner.sweeping.rebuilt_files import without_copies

log = logging.getLogger(__name__)


def command_of(composer: Composer, config: DictConfig, arguments: Sequence[str]) -> SweepCommand:
    overrides = lasting([*overrides_in(config, "hydra"), *overrides_in(config)])
    config_dirs = list(map(str, composer.config_dirs))
    return SweepCommand(overrides, config_dirs, composer.config_name, composer.home, command_token(arguments))


def foreign_parts(command: SweepCommand, files: ConfigFiles | None = None) -> list[str]:
    """Returns what in a saved command, and in its config files, could run code from outside the runner."""
    found = [] if command.config_name.isidentifier() else [f"--config-name {command.config_name}"]
    for name, file in (files or ConfigFiles()).own.items():
        found += [f"{place} in {name}.yaml" for place in foreign_in_file(name, file)]
    return found + foreign_overrides(command.overrides)


def compose_saved(
    folder: Path, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str]
) -> tuple[Composer, list[str]]:
    """Returns a composer and the overrides that make the folder's run or sweep again, with these overrides on top."""
    reopen = _sweep_command if (folder / SWEEP_FILE).is_file() else _run_command
    composer, lines = reopen(folder, prepare(overrides, sweeping=True), trust, config_dirs)
    # Each job's own settings are checked once they are composed, since a file may serve only some of the jobs.
    hidden = {key_of(line) for line in lines if HIDDEN in line}
    for file in composer.files.own.values():
        of_hydra = flatten({"hydra": file.content.get("hydra")})
        hidden |= {key for key, value in of_hydra.items() if HIDDEN in str(value) and ".params." not in key}
    refuse_hidden(sorted(hidden - {key_of(line) for line in lines if HIDDEN not in line}))
    return composer, lines


def _sweep_command(
    folder: Path, typed: list[str], trust: bool, config_dirs: Sequence[str]
) -> tuple[Composer, list[str]]:
    sweep = load_sweep(folder)
    if not (sweep and (command := sweep.command)):
        raise UserError(f"The command of {folder} is lost. Repeat it: each job's meta.json has it, under `command`.")
    if command.forked:
        raise UserError(
            f"{folder} is a sweep of forks, whose settings come from their parents. Repeat its `fork` command with "
            "another name, or rerun one of its jobs."
        )
    copies = read_copies(folder, sweep.config_files)
    of_jobs = dict.fromkeys(line for job in sweep.jobs.values() for line in job.overrides)
    found = [f"the module {name} (fingerprint {digest})" for name, digest in sweep.code.items()]
    found += [*foreign_parts(command, copies), *foreign_overrides(of_jobs)]
    require_trust(found, folder, trust, command.cwd)
    _point_out_other_code(sweep.code)
    needed = copies is None or _chooses_files(typed)
    folders = _config_folders(folder, config_dirs, command.config_dirs, needed, trust)

    def new_composer(files: ConfigFiles) -> Composer:
        composer = composer_at(sweep.defaults_revision, folders, command.config_name)
        composer.files.own |= files.own
        composer.files.builtin |= files.builtin
        # A file's place in the config depends on who includes it, so only a job's settings tell all that it does.
        return _for_stored(composer, command.cwd, None if trust or not files.own else folder)

    if copies:
        composer = new_composer(ConfigFiles(with_originals(copies.own, folder, folders), copies.builtin))
        lines = command.overrides
    elif command.config_dirs or config_dirs or sweep.config_files:
        secrets = [line for line in typed if redact_argument(line) != line]
        composer, lines = without_copies(folder, sweep, _last([*command.overrides, *secrets]), new_composer, trust)
    else:
        composer, lines = new_composer(ConfigFiles()), command.overrides
    return composer, _last([*lines, *typed])


def _run_command(folder: Path, typed: list[str], trust: bool, config_dirs: Sequence[str]) -> tuple[Composer, list[str]]:
    run = RunDirectory(folder)
    if not run.holds_run():
        raise UserError(f"{folder} holds no run or sweep.")
    saved, meta = run.settings(), run.meta()
    require_trust([*foreign_code(saved), *foreign_overrides(choosing(meta.choices))], folder, trust, meta.cwd)
    composer = Composer(_config_folders(folder, config_dirs, meta.config_dirs, _chooses_files(typed), trust))
    open_monitor = [key for key in meta.resolved if under(key, "monitor")]  # Another task has other metrics.
    return _for_stored(composer, meta.cwd, None), overrides_for(saved, meta.choices, typed, composer, open_monitor)


def _config_folders(
    stored: Path, given: Sequence[str], recorded: Sequence[str], needed: bool, trust: bool
) -> list[str]:
    """Returns the folders to search. A stranger may have recorded any, so those are read only with --trust."""
    present = list(filter(os.path.isdir, recorded))
    if needed and not given:
        require_trust([f"--config-dir {folder}" for folder in present], stored, trust)
    return [*given, *present] if trust else list(given)


def _for_stored(composer: Composer, cwd: str | None, distrusted: Path | None) -> Composer:
    if cwd and os.path.isdir(cwd):
        composer.home = cwd
    composer.vet = partial(_vetted, composer.home, distrusted)
    return composer


def _vetted(home: str, distrusted: Path | None, settings: Settings) -> Settings:
    """Checks a job's settings, and lets a relative path in a config file mean what it meant to the first command."""
    if distrusted:
        require_trust(foreign_code(settings), distrusted)
    require_secrets(settings, *settings)
    for key in INPUT_PATHS:
        if isinstance(path := get(settings, key), str) and path and os.path.exists(os.path.join(home, path)):
            put(settings, key, os.path.join(home, path))
    return settings


def _point_out_other_code(recorded: Mapping[str, str]) -> None:
    forget_edited_modules()
    today = own_code(recorded, [os.getcwd()]).digests
    other = [
        f"{name} ({digest} then, {today.get(name, 'not found')} now)"
        for name, digest in recorded.items()
        if today.get(name) != digest
    ]
    if other:
        log.warning(f"The sweep holds only the fingerprints of your modules, and these differ: {some(other)}.")


def _chooses_files(typed: Sequence[str]) -> bool:
    return any(key_of(line) in (*builtin.GROUPS, *GLOBAL_GROUPS) for line in typed)


def _last(lines: Sequence[str]) -> list[str]:
    """Returns the last override of each key."""
    return list({key_of(line): line for line in lines}.values())
