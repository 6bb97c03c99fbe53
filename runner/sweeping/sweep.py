"""Runs or resumes a sweep, and ends it with a verdict."""

import logging
import uuid
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig

from runner.config.compose import Composer
from runner.config.overrides import quoted
from runner.config.trust import refuse_links
from runner.errors import Interrupted, UserError, some
from runner.launch import slurm
from runner.launch.ranks import is_rank
from runner.loggers.wandb_sweep import UNREACHABLE_MARK
from runner.reports.alike import Unlike
from runner.reports.comparison import Comparison, compare_runs
from runner.reports.printout import print_comparison
from runner.reports.runs import RunResult, load_runs
from runner.status import ENDED, SCORED
from runner.storage.directory import claimed
from runner.storage.occupancy import require_room
from runner.storage.records import SweepCommand
from runner.sweeping import side_by_side
from runner.sweeping.dispatcher import Dispatcher
from runner.sweeping.equal_steps import give_equal_steps
from runner.sweeping.launching import Launcher
from runner.sweeping.manifest import Manifest
from runner.sweeping.plan import Plan
from runner.sweeping.saved_command import command_of, compose_saved, foreign_parts
from runner.sweeping.stale_jobs import settle_stale_jobs
from runner.sweeping.stop_mark import STOP_MARK
from runner.sweeping.strategies import choose_strategy
from runner.sweeping.strategies.base import Strategy, Waiting
from runner.sweeping.strategies.grid import Grid
from runner.terminal import command, say, shell_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepResult:
    directory: Path
    comparison: Comparison | None  # This is None if the runs have no metric in common.
    exit_code: int


def run_sweep(
    composer: Composer, config: DictConfig, arguments: Sequence[str], resuming: bool = False, trust: bool = False
) -> SweepResult:
    with slurm.tasks_as_ranks(lambda: arguments):
        if is_rank():
            raise UserError(
                "Under torchrun, or as several tasks of srun, every rank would run every job. Start the sweep as one "
                "process, and set trainer.processes=N or hydra.launcher.tasks_per_node=N."
            )
    saved = command_of(composer, config, arguments)
    return run_strategy(choose_strategy(Plan(composer, config)), saved, arguments, resuming, trust)


def run_strategy(
    strategy: Strategy, saved: SweepCommand, arguments: Sequence[str], resuming: bool = False, trust: bool = False
) -> SweepResult:
    """Runs the strategy's jobs in its plan's folder, which records `saved` as the command that repeats them."""
    plan = strategy.plan
    composer, config, directory = plan.composer, plan.config, plan.directory
    restart = plan.samples[0].config.restart
    require_room(directory, "sweep", restart)
    for warning in dict.fromkeys(plan.warnings):
        log.warning(warning)
    count = f"at most {strategy.most_runs}" if strategy.may_stop_early else strategy.most_runs
    log.info(f"The sweep has {count} job(s), in {shell_path(directory)}")
    again = command("resume", directory, *(["--trust"] if foreign_parts(saved, composer.files) else []))

    with claimed(directory, restart):
        for mark in (UNREACHABLE_MARK, STOP_MARK):
            (directory / mark).unlink(missing_ok=True)
        invocation = uuid.uuid4().hex
        redone = settle_stale_jobs(plan, invocation, trust)
        if plan.sections.equal_steps:
            give_equal_steps(plan, invocation)
        finishing = isinstance(strategy, Grid) and (resuming or bool(redone))
        manifest = Manifest(plan, saved, strategy.name, keep_planned=finishing)
        launcher = Launcher(plan, strategy.most_runs, manifest.sweep.side_by_side and side_by_side.suits(plan))
        dispatcher = Dispatcher(plan, manifest, launcher, arguments, invocation)
        launcher.context.callbacks.on_multirun_start(config=config, config_name=composer.config_name)
        try:
            with closing(launcher):
                strategy.run(dispatcher)
                if finishing and isinstance(strategy, Grid):
                    strategy.finish_other_jobs(dispatcher, only=None if resuming else redone)
        except Waiting as waiting:
            log.info(waiting)
        except (Interrupted, KeyboardInterrupt):
            say(f"The sweep was interrupted. To continue: {again}")
            raise
        launcher.context.callbacks.on_multirun_end(config=config, config_name=composer.config_name)
        runs = load_runs([directory])
        comparison = _conclude(strategy, runs, () if resuming else manifest.others())
        dispatcher.dashboard.conclude()

    unfinished = [run.path for run in runs if run.status not in ENDED]
    resume_covers_all = isinstance(strategy, Grid) and not resuming
    strays = [] if resume_covers_all else [path for path in unfinished if path.name in manifest.others()]
    if len(strays) < len(unfinished):
        say(f"To finish the sweep: {again}")
    for path in strays[:5]:
        say(f"This command does not cover the unfinished {path.name}. To finish it: {command('resume', path)}")
    return SweepResult(directory, comparison, int(dispatcher.failures > 0))


def _conclude(strategy: Strategy, runs: list[RunResult], others: Collection[str]) -> Comparison | None:
    """Prints the verdict and writes the report. `others` names the jobs that this command did not ask for."""
    from runner.reports.report import write_report  # matplotlib takes a while to import.

    directory = strategy.plan.directory
    try:
        comparison = compare_runs(runs)
    except Unlike:
        raise
    except UserError as error:
        log.warning(f"{error} As in: {command('compare', directory, '--metric', 'val/loss')}")
        return None
    if pooled := [
        run.path.name for run in runs if run.path.name in others and not run.is_trial and run.status in SCORED
    ]:
        log.info(
            f"The verdict also counts {len(pooled)} job(s) of an earlier command in this folder: {some(pooled, 3)}. "
            "Another name would keep them apart."
        )
    print_comparison(comparison)
    if strategy.next_step:
        say(strategy.next_step, wrap=True)
    if write_report(comparison, directory / "report.html", directory.name):
        say(f"Report: {shell_path(directory / 'report.html')}")
    return comparison


def resume_sweep(directory: Path, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str]) -> SweepResult:
    composer, lines = compose_saved(directory, overrides, trust, config_dirs)
    if not trust:
        for folder in (directory, *filter(Path.is_dir, directory.iterdir())):
            refuse_links(folder)
    place = [
        f"++name={quoted(directory.name)}",
        f"++output_root={quoted(str(directory.parent))}",
        f"hydra.sweep.dir={quoted(str(directory))}",
    ]
    config = composer.compose([*lines, *place], RunMode.MULTIRUN)
    return run_sweep(composer, config, ["resume", str(directory), *overrides], resuming=True, trust=trust)
