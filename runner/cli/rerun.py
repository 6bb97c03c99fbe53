"""`rerun`."""

import argparse
from itertools import pairwise
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode

from runner.cli.train import launcher
from runner.config.compose import Composer
from runner.config.overrides import key_of, prepare, quoted
from runner.config.recreate import overrides_for
from runner.config.saved import foreign_code, refuse_hidden, require_trust
from runner.config.secrets import HIDDEN
from runner.config.targets import allow_saved_imports
from runner.errors import UserError
from runner.storage.directory import SWEEP_FILE, RunDirectory
from runner.sweeping.saved_command import compose_saved, is_plain_option


def rerun(args: argparse.Namespace) -> tuple[int, Any]:
    folder, config_dirs = args.directory, [args.config_dir] if args.config_dir else []
    typed = prepare(args.overrides, sweeping=True)
    if is_sweep := (folder / SWEEP_FILE).is_file():
        composer, lines = compose_saved(folder, args.overrides, args.trust, config_dirs)
        lines = [line for line in lines if key_of(line) != "notes" or line in typed]
    elif RunDirectory(folder).holds_run():
        composer, lines = _of_run(RunDirectory(folder), typed, args.trust, config_dirs)
    else:
        raise UserError(f"{folder} holds no run or sweep.")
    with composer.explaining(typed):
        parsed = OverridesParser.create(composer.hydra.config_loader).parse_overrides(typed)
    is_sweep |= any(one.is_sweep_override() or one.key_or_group == "sweeps" for one in parsed)
    beside = folder.parent.parent if (folder.parent / SWEEP_FILE).is_file() else folder.parent
    place = [] if "output_root" in map(key_of, lines) else [f"++output_root={quoted(str(beside))}"]
    config = composer.compose([*place, *lines], RunMode.MULTIRUN if is_sweep else RunMode.RUN)
    return launcher(is_sweep)(composer, config, ["rerun", str(folder), *args.overrides]).exit_code, None


def _of_run(run: RunDirectory, typed: list[str], trust: bool, config_dirs: list[str]) -> tuple[Composer, list[str]]:
    saved, meta = run.settings(), run.meta()
    choices, own_dirs = meta.get("choices", {}), _config_dirs(meta)
    if not trust:
        unplain = [f"{group}={option}" for group, option in choices.items() if not is_plain_option(option)]
        require_trust([*foreign_code(saved), *(f"--config-dir {one}" for one in own_dirs), *unplain], run.path)
    else:
        allow_saved_imports(meta.get("cwd"))
    if not choices:
        raise UserError(f"{run.path} has lost the list of its options, so it cannot be rerun. `resume` continues it.")
    composer = Composer([*config_dirs, *own_dirs])
    lines = overrides_for(saved, choices, typed, composer)
    refuse_hidden([key_of(line) for line in lines if HIDDEN in line])
    return composer, lines


def _config_dirs(meta: dict[str, Any]) -> list[str]:
    """Version 0.1.0 has them in its command only."""
    words = [part for word in meta.get("command", []) for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    named = [str(Path(meta["cwd"], value)) for flag, value in pairwise(words) if flag in ("--config-dir", "-cd")]
    return meta.get("config_dirs", named)
