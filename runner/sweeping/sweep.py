"""Runs or resumes a sweep, and ends it with a verdict."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig

from runner.config.changes import ONE_TIME
from runner.config.compose import Composer
from runner.config.overrides import key_of, quoted
from runner.config.trust import foreign_overrides, refuse_links
from runner.errors import Interrupted, UserError, some
from runner.launch import slurm
from runner.launch.ranks import is_rank
from runner.loggers.wandb_logger import UNREACHABLE_MARK
from runner.reports import tables
from runner.reports.alike import Unlike
from runner.reports.comparison import Comparison, compare_runs
from runner.reports.runs import Record, load_records
from runner.status import ENDED, SCORED
from runner.storage.directory import RunDirectory, claimed
from runner.storage.occupancy import require_room
from runner.sweeping.launching import Dispatcher, Trial
from runner.sweeping.manifest import Manifest
from runner.sweeping.plan import Plan, plan_sweep
from runner.sweeping.saved_command import command_of, compose_saved, foreign_parts
from runner.sweeping.stale_jobs import settle_stale_jobs
from runner.sweeping.stop_mark import STOP_MARK
from runner.sweeping.strategies import choose_strategy
from runner.sweeping.strategies.grid import Grid
from runner.terminal import command, say, shell_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepResult:
    directory: Path
    comparison: Comparison | None  # None if the runs have no metric in common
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
    saved, plan = command_of(composer, config, arguments), plan_sweep(composer, config)
    strategy, directory, restart = choose_strategy(plan), plan.directory, plan.samples[0].config.restart
    require_room(directory, "sweep", restart)
    for warning in dict.fromkeys(plan.warnings):
        log.warning(warning)
    log.info(
        f"The sweep has {'at most ' * strategy.is_adaptive}{strategy.most_runs} job(s), in {shell_path(directory)}"
    )
    again = command("resume", directory, *(["--trust"] if foreign_parts(saved) else []))

    with claimed(directory, restart):
        for mark in (UNREACHABLE_MARK, STOP_MARK):
            (directory / mark).unlink(missing_ok=True)
        invocation = uuid.uuid4().hex
        redone = settle_stale_jobs(plan, invocation, trust)
        finishing = isinstance(strategy, Grid) and (resuming or bool(redone))
        manifest = Manifest(
            directory, saved, composer.revision, type(strategy).__name__.lower(), keep_planned=finishing
        )
        dispatcher = Dispatcher(plan, manifest, arguments, strategy.most_runs, invocation)
        dispatcher.context.callbacks.on_multirun_start(config=config, config_name=composer.config_name)
        try:
            strategy.run(dispatcher)
            if finishing:
                _finish_earlier_jobs(plan, dispatcher, None if resuming else redone)
        except (Interrupted, KeyboardInterrupt):
            say(f"The sweep was interrupted. To continue: {again}")
            raise
        finally:
            dispatcher.close()
        dispatcher.context.callbacks.on_multirun_end(config=config, config_name=composer.config_name)
        records = load_records([directory])
        comparison = _conclude(plan, records, list(manifest.others()))
    unfinished = [record.path for record in records if record.status not in ENDED]
    strays = [
        path for path in unfinished if path.name in manifest.others() and (resuming or not isinstance(strategy, Grid))
    ]
    if len(strays) < len(unfinished):
        say(f"To finish the sweep: {again}")
    for path in strays[:5]:
        say(f"This command does not cover the unfinished {path.name}. To finish it: {command('resume', path)}")
    return SweepResult(directory, comparison, int(dispatcher.failures > 0))


def _finish_earlier_jobs(plan: Plan, dispatcher: Dispatcher, only: list[Path] | None) -> None:
    """`resume DIR seed=2,3` adds to a sweep, so the jobs that were asked for before are still wanted.

    A typed command finishes `only` the jobs that it has set aside. It has no --trust, so they may name no other code.
    """
    present, manifest, trials = plan.samples[0].overrides, dispatcher.manifest, []
    one_time = [line for line in present if key_of(line) in ONE_TIME]
    typed = {line for point in plan.samples for line in point.overrides}
    for name, job in manifest.others().items():
        if job["role"] != "run" or RunDirectory(plan.directory / name).summary()["status"] in ENDED:
            continue
        own = job.overrides
        if only is not None and (plan.directory / name not in only or foreign_overrides(set(own) - typed)):
            continue
        # First with today's overrides, which may say where the data has moved.
        for lines in (
            [*present, *(line for line in own if key_of(line) in ("seed", *_keys_in(job["arm"])))],
            own + one_time,
        ):
            with suppress(UserError):
                if manifest.holds(name, point := plan.point(lines)):
                    trials.append(Trial(replace(point, arm=job["arm"])))
                    break
    if trials:
        dispatcher.run(trials)


def _keys_in(arm: str) -> list[str]:
    return [key_of(word) for word in arm.split()]


def _conclude(plan: Plan, records: list[Record], earlier: list[str]) -> Comparison | None:
    """Prints the verdict and writes the report."""
    from runner.reports.report import write_report  # matplotlib takes a while to import

    try:
        comparison = compare_runs(records)
    except Unlike:
        raise
    except UserError as error:
        log.warning(f"{error} As in: {command('compare', plan.directory, '--metric', 'val/loss')}")
        return None
    if pooled := [r.path.name for r in records if r.path.name in earlier and r.role != "trial" and r.status in SCORED]:
        comparison.notes.append(
            f"The verdict also counts {len(pooled)} job(s) of an earlier command in this folder: {some(pooled, 3)}. "
            "Another name would keep them apart."
        )
    if plan.searching:
        comparison.notes.append(
            "A search's best score is flattered by being chosen. Confirm its settings with sweeps=decide."
        )
    tables.show(comparison)
    if write_report(comparison, plan.directory / "report.html", plan.directory.name):
        say(f"Report: {shell_path(plan.directory / 'report.html')}")
    return comparison


def resume_sweep(directory: Path, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str]) -> SweepResult:
    composer, lines = compose_saved(directory, overrides, trust, config_dirs)
    for folder in () if trust else [directory, *filter(Path.is_dir, directory.iterdir())]:
        refuse_links(folder)
    place = [
        f"++name={quoted(directory.name)}",
        f"++output_root={quoted(str(directory.parent))}",
        f"hydra.sweep.dir={quoted(str(directory))}",
    ]
    config = composer.compose([*lines, *place], RunMode.MULTIRUN)
    return run_sweep(composer, config, ["resume", str(directory), *overrides], resuming=True, trust=trust)
