"""The way into a job. torch is imported only once the job may start."""

from contextlib import AbstractContextManager, ExitStack, chdir, nullcontext
from pathlib import Path

from runner.config.saved import foreign_code
from runner.config.targets import allow_imports_from
from runner.jobs.job import Job, Outcome, is_rank
from runner.jobs.resume_rules import decide_start
from runner.storage.directory import RunDirectory, claimed


def run_job(job: Job, composed: object = None) -> Outcome:
    """Trains a new run or continues an old one. Hydra, which calls this, also passes its `composed` config."""
    ranks = job.config.trainer.processes
    if any(place.partition(":")[0].endswith("_target_") for place in foreign_code(job.config.settings)):
        allow_imports_from(job.cwd)  # hydra.job.chdir may have left it
    with ExitStack() as stack:
        if is_rank():
            from runner.jobs.ranks import joined

            return stack.enter_context(joined(job)).run()
        with _outside(job.directory):
            stack.enter_context(claimed(job.directory, job.config.restart))
        start = decide_start(job.config, RunDirectory(job.directory), ranks)
        if ranks == 1 or start.over:
            from runner.jobs.session import Session

            return Session(job, start).run()
    from runner.jobs.rank_launcher import launch_ranks

    return launch_ranks(job)


def _outside(folder: Path) -> AbstractContextManager[None]:
    """With hydra.job.chdir the process works in the run's folder, which a restart replaces."""
    is_inside = folder.is_dir() and folder.samefile(Path.cwd())
    return chdir(folder.parent) if is_inside else nullcontext()
