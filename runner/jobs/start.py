"""Starts a job. torch is imported only once the job may start."""

from contextlib import AbstractContextManager, ExitStack, chdir, nullcontext
from dataclasses import replace
from pathlib import Path

from runner.config.targets import allow_imports_from
from runner.config.trust import foreign_code
from runner.errors import UserError
from runner.jobs.job import Job, Outcome
from runner.jobs.resume_rules import NO_REDO, decide_start
from runner.jobs.staleness import has_result
from runner.launch.ranks import is_first_rank, is_rank
from runner.storage.directory import RunDirectory, claimed
from runner.storage.own_code import forget_edited_modules


def run_job(job: Job, composed: object = None) -> Outcome:
    """Trains a new run or continues an old one. Hydra, which calls this, also passes its `composed` config."""
    ranks = job.config.trainer.processes
    if any(place.partition(":")[0].endswith("_target_") for place in foreign_code(job.config.settings)):
        allow_imports_from(job.cwd)  # hydra.job.chdir may have left it.
    if job.sweep is None:  # A sweep's jobs all run the code that it began with.
        forget_edited_modules()
    if job.config.redo_stale and not job.config.restart and is_first_rank():
        job = _restarting_if_stale(job)
    if is_rank():
        from runner.jobs.ranks import run_as_rank

        return run_as_rank(job)
    with ExitStack() as stack:
        with _outside(job.directory):
            stack.enter_context(claimed(job.directory, job.config.restart))
        start = decide_start(job.config, RunDirectory(job.directory), ranks)
        if RunDirectory(job.directory).awaits_its_past():
            from runner.jobs.catching_up import catch_up

            if stopped := catch_up(job):
                return stopped
        if ranks == 1 or start.over:
            from runner.jobs.session import Session

            return Session(job, start).run()
    from runner.jobs.ranks import run_in_local_ranks

    return run_in_local_ranks(job)


def _restarting_if_stale(job: Job) -> Job:
    from runner.jobs.restore import review_of

    run = RunDirectory(job.directory)
    if not has_result(run):
        return job
    found = review_of(job, decide_start(job.config, run, job.config.trainer.ranks).config, run)
    if not found.changes and not found.recorded.earlier_data:
        return job
    if run.meta().origin:
        raise UserError(NO_REDO)
    return replace(job, config=job.config.with_values({"restart": True}))


def _outside(folder: Path) -> AbstractContextManager[None]:
    """With hydra.job.chdir the process works in the run's folder, which a restart replaces."""
    is_inside = folder.is_dir() and folder.samefile(Path.cwd())
    return chdir(folder.parent) if is_inside else nullcontext()
