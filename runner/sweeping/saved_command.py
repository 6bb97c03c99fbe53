"""The command that a sweep saves, and whether it is safe to run again."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig

from runner.config import builtin
from runner.config.compose import Composer, overrides_in
from runner.config.overrides import key_of, prepare
from runner.config.saved import foreign_code, refuse_hidden, require_trust
from runner.config.secrets import HIDDEN
from runner.config.targets import allow_saved_imports
from runner.errors import UserError
from runner.storage.directory import read_sweep
from runner.sweeping.manifest import lasting

# The only Hydra settings that a stranger's sweep may carry: the others can name code or shell commands.
_PLAIN_HYDRA = re.compile(
    r"hydra/launcher=(basic|joblib|submitit_local)|hydra/sweeper=(basic|optuna)|hydra\.mode=MULTIRUN"
    r"|hydra/sweeper/sampler=(tpe|random)"
    r"|hydra\.(launcher\.(n_jobs|timeout_min)|sweeper\.(n_trials|n_jobs|sampler\.(seed|n_startup_trials)))=-?\d+"
)


def command_of(composer: Composer, config: DictConfig) -> dict[str, Any]:
    return {
        "overrides": lasting([*overrides_in(config, "hydra"), *overrides_in(config)]),
        "config_dirs": list(map(str, composer.config_dirs)),
        "config_name": composer.config_name,
        "cwd": os.getcwd(),
    }


def compose_saved(
    directory: Path, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str]
) -> tuple[Composer, list[str]]:
    """The saved sweep's composer, and its overrides with these on top."""
    sweep = read_sweep(directory)
    if not (saved := sweep.get("command")):
        raise UserError(f"The command of {directory} is lost. Repeat it: each job's meta.json has it, under `command`.")
    if not trust:
        of_jobs = [line for job in sweep["jobs"].values() for line in overrides_of(job)]
        require_trust(
            list(dict.fromkeys(foreign_parts(saved | {"overrides": saved["overrides"] + of_jobs}))), directory
        )
    else:
        allow_saved_imports(saved["cwd"])
    lines = {key_of(line): line for line in [*saved["overrides"], *prepare(overrides, sweeping=True)]}
    refuse_hidden([key for key, line in lines.items() if HIDDEN in line])
    return Composer([*config_dirs, *saved["config_dirs"]], saved["config_name"]), list(lines.values())


def overrides_of(job: dict[str, Any]) -> list[str]:
    """Of a job in sweep.json. Version 0.1.0 saved only its arm and seed, which go on top of the sweep's overrides."""
    if "overrides" in job or job["role"] != "run":
        return job.get("overrides", [])
    try:
        return prepare([*(word for word in job["arm"].split() if "=" in word), f"seed={job['seed']}"], sweeping=False)
    except UserError:  # a value that holds spaces
        return []


def is_plain_option(value: str) -> bool:
    """A path could name a file that came with a stranger's folder."""
    return bool(re.fullmatch(r"[\w,+\[\]()* -]*", value))


def _values_of(line: str) -> list[Any]:
    try:
        (override,) = OverridesParser.create().parse_overrides([line])
    except HydraException as error:
        raise UserError(f"The saved override {line!r} cannot be read.") from error
    return list(override.sweep_iterator()) if override.is_choice_sweep() else [override.value()]


def foreign_parts(saved: dict[str, Any]) -> list[str]:
    """What in a saved command could run code from outside the runner."""
    found = [f"--config-dir {folder}" for folder in saved["config_dirs"]]
    found += [f"--config-name {saved['config_name']}"] if saved["config_name"] != "config" else []
    return found + foreign_overrides(saved["overrides"])


def foreign_overrides(overrides: Iterable[str]) -> list[str]:
    found: list[str] = []
    for line in overrides:
        key, value = key_of(line), line.partition("=")[2]
        if key.startswith("hydra"):
            plain = bool(_PLAIN_HYDRA.fullmatch(line))
        elif key in (*builtin.GROUPS, "experiment", "sweeps"):
            plain = is_plain_option(value)
        elif key == "data.transforms":
            plain = not any(foreign_code(_values_of(line), key))
        else:
            known = key in builtin.known_keys() or key.startswith(
                ("tune.", "decide.", "param_groups.", "model.options.", "task.class_weights.")
            )
            plain = known and not re.search(r"\{|_target_|_args_", line) and not any(foreign_code(value, key))
            plain = plain or (key == "task.class_weights" and not re.search(r"\$|_target_|_args_", line))
            plain = plain or (key == "notes" and "${" not in re.sub(r"\\.", "", value))
        found += [] if plain else [line]
    return found
