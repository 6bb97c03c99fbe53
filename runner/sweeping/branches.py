"""Turns the command `fork` into one run, or into a sweep with a branch for each parent and each listed value."""

import logging
import os
import re
import shutil
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from msgspec import structs

from runner.config.changes import data_place, identity
from runner.config.compose import Composer
from runner.config.overrides import key_of, prepare, quoted
from runner.config.schema import Config
from runner.config.sweep_sections import SWEEP_KEYS
from runner.config.tree import under
from runner.config.trust import refuse_links, require_trust
from runner.errors import UserError, some
from runner.jobs.fork import Fork
from runner.jobs.job import Job, Outcome
from runner.jobs.past import Past
from runner.jobs.single import choices_with, fork_run, saved_job
from runner.status import Status
from runner.storage.directory import SWEEP_FILE, find_runs, jobs_in, load_sweep
from runner.storage.occupancy import REPLAYS, occupant
from runner.storage.records import SweepCommand
from runner.sweeping.axes import MAX_JOBS, Axes
from runner.sweeping.dispatcher import Dispatcher, Trial
from runner.sweeping.manifest import lasting
from runner.sweeping.plan import Plan, Point
from runner.sweeping.saved_command import command_of, foreign_parts
from runner.sweeping.strategies.base import Strategy
from runner.sweeping.sweep import SweepResult, run_strategy
from runner.text import file_stem

log = logging.getLogger(__name__)

_LAUNCHER = ("hydra/launcher", "hydra.launcher")


class Branches(Strategy):
    name = "grid"

    def __init__(self, plan: Plan, trials: list[Trial]) -> None:
        self._trials, self.most_runs = trials, len(trials)
        super().__init__(plan)

    def expand(self) -> None:
        self.plan.samples = [trial.point for trial in self._trials]
        self.plan.warnings += [text for point in self.plan.samples for text in point.warnings]

    def run(self, dispatcher: Dispatcher) -> None:
        outcomes, jobs = dispatcher.run(self._trials), jobs_in(self.plan.directory)
        waiting = [job for job in jobs if job.awaits_its_past()]
        if waiting == jobs and all(outcome.status == Status.FAILED for outcome in outcomes):
            raise UserError(f"No branch could start. {outcomes[0].summary.error}")
        if not waiting:
            shutil.rmtree(self.plan.directory / REPLAYS, ignore_errors=True)


def start_fork(
    path: Path, step: int, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str | Path]
) -> Outcome | SweepResult:
    """Forks the run, or each job of the sweep, at `path`. A command that is repeated continues what it began."""
    composer, arguments = Composer(config_dirs), ["fork", str(path), "--at", str(step), *overrides]
    launcher, changes = _launcher_and_changes(overrides)
    dirs = list(map(str, composer.config_dirs))
    lines = prepare(changes, sweeping=True)
    with composer.explaining(lines):
        parsed = OverridesParser.create(composer.hydra.config_loader).parse_overrides(lines)
    axes = Axes(dict(zip(map(key_of, lines), parsed, strict=True)))
    if fixed := [key for key in axes.varied if key in ("restart", "redo_stale")]:
        raise UserError(f"{some(fixed)} cannot vary within a sweep.")
    of_a_sweep = occupant(path) == "sweep"
    forks = [Fork.at(past, step) for past in (_jobs_of(path, trust) if of_a_sweep else [Past.of(path, trust)])]
    _point_out_later_changes(forks)

    if not (of_a_sweep or axes.varied or launcher):
        config, warnings = forks[0].config(changes, dirs)
        folder = _folder(path, step, changes, config)
        config = config.with_values({"name": folder.name, "output_root": str(folder.parent)})
        choices = choices_with(forks[0].past.meta.choices, changes)
        return fork_run(forks[0], Job(config, folder, choices, arguments, warnings, config_dirs=dirs, trust=trust))

    trials = _trials(forks, axes, of_a_sweep, dirs)
    folder = _folder(path, step, changes, trials[0].point.config)
    if occupant(folder) == "sweep" and not is_forked(folder) and not trials[0].point.config.restart:
        raise UserError(f"{folder} holds a sweep whose jobs are no forks. Choose another name.")
    return _run(composer, launcher, folder, trials, arguments, trust)


def is_forked(folder: Path) -> bool:
    """Returns whether the folder holds a sweep of branches."""
    sweep = load_sweep(folder)
    return bool(sweep and sweep.command and sweep.command.forked)


def resume_branches(folder: Path, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str]) -> SweepResult:
    """Continues each branch from its own record, so the parents may be gone."""
    sweep = load_sweep(folder)
    assert sweep and sweep.command
    saved: SweepCommand = sweep.command
    require_trust(foreign_parts(saved), folder, trust, saved.cwd)
    if not trust:
        refuse_links(folder)
    launcher, changes = _launcher_and_changes(overrides)
    trials = []
    for run in jobs_in(folder):
        job = saved_job(run, changes, trust, config_dirs)
        assert job.sweep is not None
        fork = Fork.again(Past.of(run.path, trust))
        config = fork.continued(job.config) if job.config.restart or job.config.redo_stale else job.config
        trials.append(
            Trial(Point((), _named_for(run.path), config, job.choices, job.warnings, job.sweep.arm), fork=fork)
        )
    if len(trials) < max(1, len(sweep.jobs)):
        raise UserError(f"Some branches of {folder} were never made, or are gone. Repeat its `fork` command.")
    launcher = list({key_of(line): line for line in [*saved.overrides, *launcher]}.values())
    return _run(Composer(config_dirs), launcher, folder, trials, ["resume", str(folder), *overrides], trust)


def _launcher_and_changes(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    prepare(overrides, sweeping=True)  # It refuses what is no override.
    launcher = [line for line in overrides if under(key_of(line), *_LAUNCHER)]
    changes = [line for line in overrides if line not in launcher]
    for key in map(key_of, changes):
        if key.startswith("hydra") or under(key, "sweeps", "experiment", *SWEEP_KEYS):
            raise UserError(
                f"A fork takes its settings from its parent, so it cannot take {key}. Give the changes as key=value, "
                "or as lists such as lr_scale=0.3,1."
            )
    return launcher, changes


def _jobs_of(sweep: Path, trust: bool) -> list[Past]:
    """Returns the jobs that the sweep's verdict counts."""
    jobs = [Past.of(path, trust) for path in find_runs([sweep])]
    if not (counted := [job for job in jobs if job.meta.sweep and job.meta.sweep.role in ("run", "final")]):
        raise UserError(f"{sweep} holds only tuning trials. Give the folder of the one to fork.")
    return counted


def _point_out_later_changes(forks: Sequence[Fork]) -> None:
    for fork in forks:
        step, name = fork.origin.step, fork.past.path.name
        if later := [f"{one.key}={one.new} at step {one.step}" for one in fork.past.meta.changes if one.step > step]:
            log.info(f"The fork goes on with what {name} had at step {step}, without its later changes: {some(later)}.")


def _trials(forks: Sequence[Fork], axes: Axes, of_a_sweep: bool, config_dirs: Sequence[str]) -> list[Trial]:
    grid = list(islice(axes.grid(), MAX_JOBS + 1))
    if len(grid) * len(forks) > MAX_JOBS:
        raise UserError(f"This sweep has more than {MAX_JOBS:,} branches. List fewer values.")
    trials: dict[str, Trial] = {}
    for fork in forks:
        meta = fork.past.meta
        for lines in grid:
            config, warnings = fork.config(lines, config_dirs)
            varied = {
                key_of(line): line.partition("=")[2].strip("'\"") for line in lines if key_of(line) in axes.varied
            }
            arm = [f"{key}={value}" for key, value in sorted(varied.items()) if key != "seed"]
            if of_a_sweep and meta.sweep:
                varied = _named_for(fork.past.path) | varied
                arm = [*(word for word in meta.sweep.arm.split() if "=" in word), *arm]
            choices, label = choices_with(meta.choices, lines), " ".join(arm) or "all runs"
            trial = Trial(Point((), dict(sorted(varied.items())), config, choices, warnings, label), fork=fork)
            twin = trials.setdefault(identity(config.settings) + data_place(config.settings), trial)
            if twin.fork and twin.fork is not fork:
                raise UserError(
                    f"{twin.fork.past.path} and {fork.past.path} differ only in what the fork sets, so their branches "
                    "could not be told apart. Fork them one at a time."
                )
    return list(trials.values())


def _named_for(job: Path) -> dict[str, str]:
    """Returns the values that a job's folder is named for."""
    return dict(re.findall(r"([^,=]+)=([^,]*)", job.name))


def _folder(parent: Path, step: int, changes: Sequence[str], config: Config) -> Path:
    """Unless the changes say otherwise, a fork lies beside its parent and is named for it, the step and the changes."""
    home = parent.parent if (parent.parent / SWEEP_FILE).is_file() else parent
    told = [line.lstrip("+") for line in lasting(changes) if key_of(line) != "notes"]
    stem = "-".join([*dict.fromkeys([home.name, parent.name]), f"at{step}"])
    typed = set(map(key_of, changes))
    name = config.name if "name" in typed and config.name else file_stem(",".join([stem, *told]), limit=200)
    folder = Path(os.path.abspath(Path(config.output_root if "output_root" in typed else home.parent, name)))
    if folder.resolve().is_relative_to(home.resolve()) or home.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"A fork leaves {home} untouched, so it cannot lie at {folder}. Choose another name.")
    return folder


def _run(
    composer: Composer, launcher: list[str], folder: Path, trials: list[Trial], arguments: list[str], trust: bool
) -> SweepResult:
    place = [f"++name={quoted(folder.name)}", f"++output_root={quoted(str(folder.parent))}"]
    config = composer.compose([*launcher, *place], RunMode.MULTIRUN)
    saved = structs.replace(command_of(composer, config, arguments), forked=True)
    return run_strategy(Branches(Plan(composer, config), trials), saved, arguments, trust=trust)
