"""The commands that work on run and sweep directories: `resume`, `dashboard` and `sync`."""

import argparse
import logging
from typing import Any

from runner.errors import RunError, UserError, describe, nearest
from runner.storage.directory import SWEEP_FILE, RunDirectory, claimed, find_runs
from runner.terminal import say, shell_path

log = logging.getLogger(__name__)


def resume(args: argparse.Namespace) -> tuple[int, Any]:
    config_dirs = [args.config_dir] if args.config_dir else []
    if (args.directory / SWEEP_FILE).is_file():
        from runner.sweeping.branches import is_forked, resume_branches
        from runner.sweeping.sweep import resume_sweep

        go_on = resume_branches if is_forked(args.directory) else resume_sweep
        return go_on(args.directory, args.overrides, args.trust, config_dirs).exit_code, None
    from runner.jobs.single import resume_run

    return resume_run(args.directory, args.overrides, args.trust, config_dirs).exit_code, None


def dashboard(args: argparse.Namespace) -> tuple[int, Any]:
    from runner.reports.dashboard import save_dashboard

    say(f"Saved the workspace: {save_dashboard(args.directory)}")
    return 0, None


def sync(args: argparse.Namespace) -> tuple[int, Any]:
    from runner.loggers import wandb_client, wandb_sync
    from runner.reports.dashboard import save_synced_dashboards

    paths, changes = find_runs([args.directory]), _wandb_options(args.overrides)
    wandb_client.require_server()
    failures = 0
    for path in paths:
        try:
            with claimed(path, restart=False):
                say(f"{shell_path(path)}: {wandb_sync.sync(RunDirectory(path), changes, args.force)}")
        except (UserError, RunError) as error:
            if len(paths) == 1:
                raise
            log.error(describe(error))
            failures += 1
            wandb_client.require_server()
    save_synced_dashboards(paths)
    return int(failures > 0), None


def _wandb_options(overrides: list[str]) -> dict[str, Any]:
    from runner.config.compose import Composer, resolve
    from runner.config.overrides import key_of, prepare
    from runner.config.validate import validate

    names = ("entity", "project", "name", "group", "tags", "job_type", "log_model", "images")
    lines, allowed = prepare(overrides, sweeping=False), {f"logger.wandb.{name}": name for name in names}
    if others := [key_of(line) for line in lines if key_of(line) not in allowed]:
        raise UserError(f"sync cannot change {others[0]}.{nearest(others[0], allowed)} It takes {', '.join(allowed)}.")
    options = validate(resolve(Composer().compose(lines)))[0].node("logger")["wandb"]
    return {allowed[key_of(line)]: options[allowed[key_of(line)]] for line in lines}
