"""The commands that work on run and sweep directories: `resume`, `dashboard` and `sync`."""

import argparse
import logging
from typing import Any

from runner.errors import RunError, UserError, describe
from runner.storage.directory import SWEEP_FILE, RunDirectory, claimed, find_runs
from runner.terminal import say, shell_path

log = logging.getLogger(__name__)


def resume(args: argparse.Namespace) -> tuple[int, Any]:
    config_dirs = [args.config_dir] if args.config_dir else []
    if (args.directory / SWEEP_FILE).is_file():
        from runner.sweeping.sweep import resume_sweep

        return resume_sweep(args.directory, args.overrides, args.trust, config_dirs).exit_code, None
    from runner.jobs.saved_job import job_to_resume
    from runner.jobs.single import show_outcome
    from runner.jobs.start import run_job

    return show_outcome(run_job(job_to_resume(args.directory, args.overrides, args.trust, config_dirs))).exit_code, None


def dashboard(args: argparse.Namespace) -> tuple[int, Any]:
    from runner.analysis.dashboard import save_dashboard

    say(f"Saved the workspace: {save_dashboard(args.directory)}")
    return 0, None


def sync(args: argparse.Namespace) -> tuple[int, Any]:
    from runner.loggers import wandb_logger

    paths = find_runs([args.directory])
    wandb_logger.require_server()
    failures = 0
    for path in paths:
        try:
            with claimed(path, restart=False):
                say(f"{shell_path(path)}: {wandb_logger.sync(RunDirectory(path))}")
        except (UserError, RunError) as error:
            if len(paths) == 1:
                raise
            log.error(describe(error))
            failures += 1
            wandb_logger.require_server()
    return int(failures > 0), None
