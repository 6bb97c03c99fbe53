"""Composes a typed command. One that leads to a stored run or sweep gets the defaults that this was made with."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner.config import catalog
from runner.config.compose import Composer, chosen_options, name_output, overrides_in
from runner.config.entries import Reader
from runner.config.overrides import key_of, prepare
from runner.errors import UserError, nearest
from runner.storage.directory import RunDirectory, defaults_revision, jobs_in
from runner.storage.occupancy import occupant
from runner.storage.upgrade import REVISION
from runner.storage.upgrade.composer import composer_at


def compose_command(composer: Composer, overrides: Sequence[str], multirun: bool) -> tuple[Composer, DictConfig]:
    """Returns the config, and the composer that made it, which a sweep needs for its jobs."""
    keys = [key_of(line) for line in prepare(overrides, sweeping=True) if not line.endswith("=null")]
    sweeping = multirun or "sweeps" in keys or "hydra.mode" in keys
    lines = prepare(overrides, sweeping)

    def compose(by: Composer, *first: str) -> DictConfig:
        config = by.compose([*first, *lines], RunMode.MULTIRUN if sweeping else RunMode.RUN)
        # A sweep's file need not set the mode. A single run that was stored under this name still continues.
        if multirun or ("sweeps" in keys and not is_sweep(config) and not _stored_run_at(config)):
            config.hydra.mode = RunMode.MULTIRUN
        return config

    config = compose(composer)
    folder = _stored_at(config)
    if folder and (revision := defaults_revision(folder)) != REVISION:
        former = composer_at(revision, composer.config_dirs, composer.config_name)
        as_made = compose(former)
        if _stored_at(as_made) == folder:  # A name can interpolate a default.
            composer, config = former, as_made
    if option := _data_at_root(config, folder):
        config = compose(composer, f"data={option}")
    return composer, config


def is_sweep(config: DictConfig) -> bool:
    return config.hydra.mode == RunMode.MULTIRUN


def folder_of(config: DictConfig) -> Path:
    """Returns the folder of the run or sweep, without giving the config a name if it has none."""
    copied = pickle.loads(pickle.dumps(config))  # This is several times as fast as a deep copy.
    return name_output(copied, "sweep" if is_sweep(config) else "run")


def _stored_at(config: DictConfig) -> Path | None:
    """Returns the folder of the run or sweep that the config would continue, if there is one."""
    with suppress(UserError, OmegaConfBaseException):  # Validation names a bad value, with more to go on.
        restarts = str(config.get("restart")).lower() in ("true", "yes", "on", "1")
        if not restarts and occupant(folder := folder_of(config)):
            return folder
    return None


def _stored_run_at(config: DictConfig) -> bool:
    folder = _stored_at(config)
    return folder is not None and RunDirectory(folder).holds_run()


def _data_at_root(config: DictConfig, stored: Path | None) -> str | None:
    """Returns the option of `data` for what lies at data.root, if the default digits would otherwise stay in place."""
    typed = overrides_in(config)
    roots = [line for line in typed if key_of(line) == "data.root"]
    if not roots or chosen_options(config).get("data") != "digits" or "data" in map(key_of, typed):
        return None
    first = OverridesParser.create().parse_overrides(roots[-1:])[0]
    value = next(iter(first.sweep_iterator())) if first.is_choice_sweep() else first.value()
    if value is None or (stored and _reader_in(stored) == config.data._target_):
        return None  # A run that has trained on the digits continues on them.
    root = Path(str(value if first.is_choice_sweep() else config.data.root)).expanduser()
    if not root.exists():
        siblings = [str(one) for one in root.parent.iterdir()] if root.parent.is_dir() else []
        raise UserError(f"data.root={root} does not exist.{nearest(str(root), siblings)}")
    from runner.formats.recognition import formats_at, opened

    formats = {catalog.task_for(reader).file: reader for reader in formats_at(opened(root))}
    tasks = [catalog.task_for(reader) for reader in formats.values()]
    if len(tasks) > 1:
        advice = ", or ".join(f"experiment={task.recipe} to {task.purpose}" for task in tasks)
        raise UserError(f"{root} holds {' and '.join(str(one.format) for one in formats.values())}. Add {advice}.")
    # A general reader hands the data on to the one that recognises it, or says why none does.
    general = [reader for reader in catalog.entries(Reader) if reader.is_general]
    return next((reader for reader in general if catalog.task_for(reader) in tasks), general[0]).file


def _reader_in(folder: Path) -> str | None:
    runs = [RunDirectory(folder)] if RunDirectory(folder).holds_run() else jobs_in(folder)
    return runs[0].settings()["data"]["_target_"] if runs else None
