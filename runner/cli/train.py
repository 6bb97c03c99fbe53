"""Everything that is Hydra's: training, sweeps, and its flags."""

import argparse
import copy
from collections.abc import Callable, Sequence
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from runner.config.compose import Composer, name_output
from runner.config.hydra_internals import argument_parser, lenient_argparse
from runner.config.overrides import key_of, prepare, quoted, without_dashes
from runner.errors import UserError
from runner.jobs import slurm
from runner.jobs.single import train_composed, with_data_chosen
from runner.version import VERSION


def parse(arguments: Sequence[str]) -> tuple[argparse.ArgumentParser, argparse.Namespace, Composer]:
    parser = argument_parser()
    parser.prog = "runner"
    args = parser.parse_intermixed_args([line for argument in arguments for line in without_dashes(argument)])
    if args.experimental_rerun:
        raise UserError("--experimental-rerun is not supported. `resume DIR` continues a run from its saved config.")
    composer = Composer(list(filter(None, [args.config_path, args.config_dir])), args.config_name or "config")
    return parser, args, composer


def compose(args: argparse.Namespace, composer: Composer) -> tuple[DictConfig, bool]:
    """The config, and whether it is a sweep's."""
    sweeping = args.multirun or any(
        key_of(o) in ("sweeps", "hydra.mode") and not o.endswith("=null") for o in args.overrides
    )
    overrides = prepare(args.overrides, sweeping)
    mode = RunMode.MULTIRUN if sweeping else RunMode.RUN
    config = with_data_chosen(composer, composer.compose(overrides, mode), mode)
    return config, args.multirun or config.hydra.mode == RunMode.MULTIRUN


def run_hydra(arguments: Sequence[str]) -> int:
    if "--version" in arguments:
        print(f"vision-runner {VERSION}")
        return 0
    parser, args, composer = parse(arguments)
    if args.help or args.hydra_help or args.cfg or args.info or args.shell_completion:
        _inform(parser, args, composer)
        return 0
    config, is_sweep = compose(args, composer)
    if slurm.is_requeued() and (again := _continuing(config, "sweep" if is_sweep else "run", arguments)):
        args.overrides = [*(line for line in args.overrides if key_of(line) != "restart"), *again]
        config, is_sweep = compose(args, composer)
    return launcher(is_sweep)(composer, config, arguments).exit_code


def _continuing(config: DictConfig, kind: str, arguments: Sequence[str]) -> list[str]:
    """The overrides that lead a requeued job back to its folder, also if it has no name or restart=true."""
    folder = name_output(copy.deepcopy(config), kind)
    beside = sorted(folder.parent.glob("*"), key=lambda path: (".old-" not in path.name, path.name), reverse=True)
    found = next((path for path in [folder, *beside] if slurm.started_by(arguments, path)), None)
    name = [f"name={quoted(found.name)}"] if found and found != folder else []
    return [*name, f"hydra.{kind}.dir={quoted(str(found))}", "restart=false"] if found else []


def launcher(is_sweep: bool) -> Callable[[Composer, DictConfig, Sequence[str]], Any]:
    """What trains a composed config, and returns something with an `exit_code`."""
    if not is_sweep:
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
