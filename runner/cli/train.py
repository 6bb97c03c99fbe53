"""Handles the command lines that are Hydra's: training, sweeps, and its flags."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import DictConfig

from runner.config.compose import Composer
from runner.config.hydra_internals import argument_parser, lenient_argparse
from runner.config.overrides import key_of, prepare, quoted, without_dashes
from runner.errors import UserError
from runner.jobs.composing import compose_command, folder_of, is_sweep
from runner.jobs.single import train_composed
from runner.launch import slurm
from runner.version import VERSION


def _parse(arguments: Sequence[str]) -> tuple[argparse.ArgumentParser, argparse.Namespace, Composer]:
    parser = argument_parser()
    parser.prog = "runner"
    args = parser.parse_intermixed_args([line for argument in arguments for line in without_dashes(argument)])
    if args.experimental_rerun:
        raise UserError("--experimental-rerun is not supported. `resume DIR` continues a run from its saved config.")
    composer = Composer(list(filter(None, [args.config_path, args.config_dir])), args.config_name or "config")
    return parser, args, composer


def run_hydra(arguments: Sequence[str]) -> int:
    if "--version" in arguments:
        print(f"vision-runner {VERSION}")
        return 0
    parser, args, composer = _parse(arguments)
    if args.help or args.hydra_help or args.cfg or args.info or args.shell_completion:
        _inform(parser, args, composer)
        return 0
    used, config = compose_command(composer, args.overrides, args.multirun)
    if slurm.is_requeued() and (again := _continuing(config, arguments)):
        args.overrides = [*(line for line in args.overrides if key_of(line) != "restart"), *again]
        used, config = compose_command(composer, args.overrides, args.multirun)
    return launcher(config)(used, config, arguments).exit_code


def _continuing(config: DictConfig, arguments: Sequence[str]) -> list[str]:
    """Returns the overrides that lead a requeued job back to its folder, also if it has no name or restart=true."""
    folder, kind = folder_of(config), "sweep" if is_sweep(config) else "run"
    beside = sorted(folder.parent.glob("*"), key=lambda path: (".old-" not in path.name, path.name), reverse=True)
    found = next((path for path in [folder, *beside] if slurm.started_by(arguments, path)), None)
    name = [f"name={quoted(found.name)}"] if found and found != folder else []
    return [*name, f"hydra.{kind}.dir={quoted(str(found))}", "restart=false"] if found else []


def launcher(config: DictConfig) -> Callable[[Composer, DictConfig, Sequence[str]], Any]:
    """Returns the function that trains the run or the sweep. Its result has an `exit_code`."""
    if not is_sweep(config):
        return train_composed
    from runner.sweeping.sweep import run_sweep

    return run_sweep


def _inform(parser: argparse.ArgumentParser, args: argparse.Namespace, composer: Composer) -> None:
    hydra, name = composer.hydra, composer.config_name
    if not args.shell_completion:
        args.overrides = prepare(args.overrides, args.multirun)
    with composer.explaining(args.overrides), lenient_argparse():
        if args.help:
            hydra.app_help(name, parser, args)
        elif args.hydra_help:
            hydra.hydra_help(name, parser, args)
        elif args.cfg:
            hydra.show_cfg(name, args.overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, name, args.overrides)
        else:
            hydra.shell_completion(name, args.overrides)
