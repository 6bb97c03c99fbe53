"""Turns a composed config, or a run's directory, into a job, and trains it."""

import copy
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from hydra.core.utils import run_job as hydra_run_job
from hydra.types import HydraContext
from omegaconf import DictConfig

from runner.config.builtin import GROUPS
from runner.config.changes import data_place, identity
from runner.config.compose import Composer, chosen_options, name_output, overrides_in, resolve
from runner.config.hydra_internals import result_of
from runner.config.overrides import key_of
from runner.config.saved import reopen, require_secrets
from runner.config.tree import merged
from runner.config.trust import foreign_code, refuse_links, require_trust, trust_option
from runner.config.validate import validate
from runner.errors import UserError
from runner.jobs.callbacks import JobCallbacks
from runner.jobs.fork import Fork
from runner.jobs.job import Job, Membership, Outcome
from runner.jobs.past import Past
from runner.jobs.start import run_job
from runner.launch import slurm
from runner.launch.ranks import is_first_rank, is_rank
from runner.status import Status
from runner.storage.directory import SWEEP_FILE, RunDirectory, claimed
from runner.storage.occupancy import require_room
from runner.storage.own_code import forget_edited_modules
from runner.terminal import command, say, shell_path
from runner.training.display import show_result


def make_job(composer: Composer, config: DictConfig, arguments: Sequence[str]) -> Job:
    directory = name_output(config, "run")
    settings = composer.job_settings(config, resolve(config, directory))
    checked, warnings = validate(settings, {key_of(line) for line in overrides_in(config)})
    require_room(directory, "run", checked.restart)
    return Job(
        checked,
        directory,
        chosen_options(config),
        list(arguments),
        warnings,
        config_dirs=list(map(str, composer.config_dirs)),
        defaults_revision=composer.revision,
    )


def resume_run(path: Path, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str]) -> Outcome:
    with slurm.tasks_as_ranks(lambda: [path, overrides]):
        job = saved_job(run := RunDirectory(path), overrides, trust, config_dirs)
        if run.meta().origin and (job.config.restart or job.config.redo_stale):  # A fork starts over as a fork.
            fork = Fork.again(Past.of(path, trust))
            return _show_outcome(_plant_and_run(fork, replace(job, config=fork.continued(job.config))))
        return _show_outcome(run_job(job))


def fork_run(fork: Fork, job: Job) -> Outcome:
    with slurm.tasks_as_ranks(lambda: job.arguments):
        return _show_outcome(_plant_and_run(fork, job))


def _plant_and_run(fork: Fork, job: Job) -> Outcome:
    """A fork that is refused before its first step leaves no folder behind."""
    run, before = RunDirectory(job.directory), None
    if is_first_rank():
        require_room(run.path, "run", job.config.restart)
        forget_edited_modules()
        fork.check(job)
        with claimed(run.path, job.config.restart):
            before = None if run.holds_run() else set(run.path.iterdir())
            fork.plant(job)
    try:
        return run_job(replace(job, config=job.config.with_values({"restart": False})))
    except UserError:
        if before and not is_rank() and not run.meta().resumes:
            with claimed(run.path, restart=False):
                for entry in set(run.path.iterdir()) - before:
                    if entry.is_dir():
                        shutil.rmtree(entry)
                    else:
                        entry.unlink()
        raise


def saved_job(run: RunDirectory, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str]) -> Job:
    if not run.holds_run():
        raise UserError(f"{run.path} holds no run or sweep to resume.")
    meta, saved = run.meta(), run.settings()
    if not trust:
        refuse_links(run.path)
    require_trust(foreign_code(saved), run.path, trust, meta.cwd)
    # The saved thread count is taken again unless the ranks change.
    config, warnings = reopen(merged(saved, {"trainer": {"threads": None}}), overrides, config_dirs=config_dirs)
    require_secrets(config.settings, *GROUPS)
    if any(key_of(line) in ("name", "output_root") for line in overrides):
        raise UserError(
            "resume continues the run where it is, so name and output_root cannot be set. Move the folder instead."
        )
    sweep = None
    if (place := meta.sweep) and (run.path.parent / SWEEP_FILE).is_file():
        how = {name: getattr(place, name) for name in place.__struct_fields__ if name != "name"}
        sweep = Membership(run.path.parent, invocation=os.urandom(8).hex(), **how)
    choices = choices_with(meta.choices, overrides)
    arguments = ["resume", str(run.path), *overrides]
    return Job(
        config, run.path, choices, arguments, warnings, sweep, defaults_revision=meta.defaults_revision, trust=trust
    )


def choices_with(choices: dict[str, str], overrides: Sequence[str]) -> dict[str, str]:
    """Returns a stored run's option of each config group, once the overrides have chosen theirs."""
    return choices | {key_of(line): line.partition("=")[2] for line in overrides if key_of(line) in GROUPS}


def train_composed(composer: Composer, config: DictConfig, arguments: Sequence[str]) -> Outcome:
    with slurm.tasks_as_ranks(lambda: _work(config, arguments)):
        job = make_job(composer, config, arguments)
        if is_rank():  # Hydra would make a folder for each rank's own timestamp.
            return _show_outcome(run_job(job))
    # The job runs through Hydra, so that its callbacks, env_set and chdir work as in any Hydra program.
    callbacks = JobCallbacks(config)
    callbacks.on_run_start(config=config, config_name=composer.config_name)
    context = HydraContext(composer.hydra.config_loader, callbacks)
    try:
        with suppress(FileExistsError, NotADirectoryError):
            job.directory.mkdir(parents=True, exist_ok=True)
        if not job.directory.is_dir():
            return run_job(job)  # It refuses, and says why.
        result = hydra_run_job(partial(run_job, job), config, "hydra.run.dir", None, context, configure_logging=False)
    finally:
        with suppress(OSError):
            job.directory.rmdir()  # This succeeds only if set-up failed and left it empty.
    callbacks.on_run_end(config=config, config_name=composer.config_name, job_return=result)
    if isinstance(outcome := result_of(result), BaseException):
        raise outcome
    return _show_outcome(outcome)


def _work(config: DictConfig, arguments: Sequence[str]) -> object:
    """Returns a value that is equal in the tasks that train one run, although each makes up its own name."""
    named = copy.deepcopy(config)
    named.name = "run"
    settings = resolve(named, Path("run"))
    return [list(arguments), identity(settings), data_place(settings)]


def _resume_command(run: RunDirectory) -> str:
    settings, ranks = run.settings(), run.meta().ranks
    replayed = [former.values for former in run.meta().past] if run.awaits_its_past() else []
    under_torchrun = [f"trainer.processes={ranks}"] if ranks != settings["trainer"]["processes"] else []
    return command("resume", run.path, *under_torchrun, *trust_option(settings, *replayed))


def _show_outcome(outcome: Outcome) -> Outcome:
    if not is_first_rank():
        return outcome
    summary, place = outcome.summary, shell_path(outcome.directory)
    if not outcome.trained:
        say(
            f"This run has {outcome.status} already, so nothing was trained. restart=true sets it aside and starts "
            "over."
        )
        if summary.error:
            say(summary.error)
    show_result(summary)
    say(f"{outcome.status.capitalize()} at step {summary.step}: {place}")
    if outcome.status in (Status.PAUSED, Status.INTERRUPTED):
        say(f"To continue: {_resume_command(RunDirectory(outcome.directory))}")
    return outcome
