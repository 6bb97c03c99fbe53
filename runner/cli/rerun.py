"""The command `rerun`."""

import argparse
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode

from runner.cli.train import launcher
from runner.config.overrides import key_of, prepare, quoted
from runner.storage.directory import SWEEP_FILE
from runner.sweeping.saved_command import compose_saved


def rerun(args: argparse.Namespace) -> tuple[int, Any]:
    folder, typed = args.directory, prepare(args.overrides, sweeping=True)
    composer, lines = compose_saved(folder, args.overrides, args.trust, [args.config_dir] if args.config_dir else [])
    # A name or notes in a config file belong to the stored run or sweep too.
    lines = ["++name=null", "++notes=null", *(line for line in lines if key_of(line) != "notes" or line in typed)]
    with composer.explaining(typed):
        parsed = OverridesParser.create(composer.hydra.config_loader).parse_overrides(typed)
    varies = any(one.is_sweep_override() or one.key_or_group == "sweeps" for one in parsed)
    mode = RunMode.MULTIRUN if varies or (folder / SWEEP_FILE).is_file() else RunMode.RUN
    beside = folder.parent.parent if (folder.parent / SWEEP_FILE).is_file() else folder.parent
    place = [] if "output_root" in map(key_of, lines) else [f"++output_root={quoted(str(beside))}"]
    config = composer.compose([*place, *lines], mode)
    config.hydra.mode = mode
    return launcher(config)(composer, config, ["rerun", str(folder), *args.overrides]).exit_code, None
