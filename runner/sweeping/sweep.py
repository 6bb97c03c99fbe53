"""Runs or resumes a sweep, and ends it with a verdict."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from runner.config import shipped
from runner.config.changes import ONE_TIME
from runner.config.compose import Composer
from runner.config.overrides import OUTPUT_PATHS, key_of, prepare, quoted
from runner.config.saved import foreign_code, refuse_hidden, require_trust
from runner.config.secrets import HIDDEN, redact_argument
from runner.config.targets import allow_saved_imports
from runner.errors import Interrupted, UserError
from runner.jobs.job import is_rank
from runner.jobs.saved_job import refuse_links
from runner.loggers.wandb_logger import UNREACHABLE_MARK
from runner.storage.directory import RunDirectory, claimed, read_sweep
from runner.sweeping.launching import STOP_MARK, Dispatcher
from runner.sweeping.manifest import Manifest
from runner.sweeping.plan import Plan, plan_sweep
from runner.terminal import command, say, shell_path

log = logging.getLogger(__name__)

# The only Hydra settings that a stranger's sweep may carry: the others can name code or shell commands.
_PLAIN_HYDRA = re.compile(
    r"hydra/launcher=(basic|joblib|submitit_local)|hydra/sweeper=(basic|optuna)|hydra\.mode=MULTIRUN"
    r"|hydra\.(launcher\.n_jobs|launcher\.timeout_min|sweeper\.(n_trials|n_jobs|sampler\.seed))=-?\d+"
)


def run_sweep(composer: Composer, config: DictConfig, arguments: Sequence[str]) -> int:
    if is_rank():
        raise UserError(
            "Under torchrun every rank would run every job. Start the sweep without it, and set trainer.processes=N."
        )
    typed = [*config.hydra.overrides.hydra, *config.hydra.overrides.task]
    saved = {
        "overrides": [redact_argument(o) for o in typed if key_of(o) not in (*ONE_TIME, *OUTPUT_PATHS)],
        "config_dirs": list(map(str, composer.config_dirs)),
        "config_name": composer.config_name,
        "cwd": os.getcwd(),
    }
    plan = plan_sweep(composer, config)
    directory = plan.directory
    if RunDirectory(directory).holds_run() and not plan.samples[0].config.restart:
        raise UserError(f"{directory} holds a single run, not a sweep. Choose another name.")
    for warning in plan.warnings:
        log.warning(warning)
    log.info(f"The sweep has {plan.count} job(s), in {shell_path(directory)}")
    again = command("resume", directory, *(["--trust"] if _foreign(saved) else []))

    with claimed(directory, plan.samples[0].config.restart):
        from runner.sweeping.strategies import run_plan

        for mark in (UNREACHABLE_MARK, STOP_MARK):
            (directory / mark).unlink(missing_ok=True)
        manifest = Manifest(directory, saved, plan.new_defaults)
        dispatcher = Dispatcher(plan, manifest, arguments)
        dispatcher.context.callbacks.on_multirun_start(config=config, config_name=composer.config_name)
        try:
            run_plan(plan, dispatcher)
        except (Interrupted, KeyboardInterrupt):
            say(f"The sweep was interrupted. To continue: {again}")
            raise
        finally:
            dispatcher.close()
        dispatcher.context.callbacks.on_multirun_end(config=config, config_name=composer.config_name)
        unfinished = _conclude(plan)
    if unfinished:
        say(f"To finish the sweep: {again}")
    return int(dispatcher.failures > 0)


def _conclude(plan: Plan) -> bool:
    """Prints the verdict and writes the report. Returns whether any job has yet to end."""
    from runner.analysis import tables
    from runner.analysis.comparison import compare_runs
    from runner.analysis.report import write_report
    from runner.analysis.runs import load_records

    records = load_records([plan.directory])
    unfinished = any(record.status not in ("finished", "diverged") for record in records)
    try:
        comparison = compare_runs(records)
    except UserError as error:
        log.warning(f"{error} As in: {command('compare', plan.directory, '--metric', 'val/loss')}")
        return unfinished
    if plan.searching:
        comparison.warnings.append(
            "A search's best score is flattered by being chosen. Confirm its settings with sweeps=seeds."
        )
    tables.show(comparison)
    write_report(comparison, plan.directory / "report.html", plan.directory.name)
    say(f"Report: {shell_path(plan.directory / 'report.html')}")
    return unfinished


def resume_sweep(directory: Path, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str]) -> int:
    saved = read_sweep(directory)["command"]
    if not trust:
        require_trust(_foreign(saved), directory)
        for folder in [directory, *filter(Path.is_dir, directory.iterdir())]:
            refuse_links(folder)
    lines = {key_of(line): line for line in [*saved["overrides"], *prepare(overrides, sweeping=True)]}
    refuse_hidden([key for key, line in lines.items() if HIDDEN in line])
    place = [
        f"++name={quoted(directory.name)}",
        f"++output_root={quoted(str(directory.parent))}",
        f"hydra.sweep.dir={quoted(str(directory))}",
    ]
    composer = Composer([*config_dirs, *saved["config_dirs"]], saved["config_name"])
    if trust:
        allow_saved_imports(saved["cwd"])
    config = composer.compose([*lines.values(), *place], RunMode.MULTIRUN)
    return run_sweep(composer, config, ["resume", str(directory), *overrides])


def _foreign(saved: dict[str, Any]) -> list[str]:
    """What in a saved command could run code from outside the runner."""
    found = [f"--config-dir {folder}" for folder in saved["config_dirs"]]
    found += [f"--config-name {saved['config_name']}"] if saved["config_name"] != "config" else []
    for line in saved["overrides"]:
        key, value = key_of(line), line.partition("=")[2]
        if key.startswith("hydra"):
            plain = bool(_PLAIN_HYDRA.fullmatch(line))
        elif key in (*shipped.GROUPS, "experiment", "sweeps"):
            plain = bool(re.fullmatch(r"[\w,+\[\]()* -]*", value))  # a path could name a file in the sweep's folder
        else:
            known = key in shipped.known_keys() or key.startswith(("tune.", "param_groups.", "model.options."))
            plain = known and not re.search(r"\{|_target_|_args_", line) and not any(foreign_code(value, key))
        found += [] if plain else [line]
    return found
