"""The way into a job. torch is imported only once the job may start."""

from contextlib import ExitStack

from runner.jobs.job import Job, Outcome, is_rank
from runner.jobs.resume_rules import decide_start
from runner.storage.directory import RunDirectory, claimed


def run_job(job: Job, composed: object = None) -> Outcome:
    """Trains a new run or continues an old one. Hydra, which calls this, also passes its `composed` config."""
    ranks = job.config.trainer.processes
    with ExitStack() as stack:
        if is_rank():
            from runner.jobs.ranks import joined

            return stack.enter_context(joined(job)).run()
        stack.enter_context(claimed(job.directory, job.config.restart))
        start = decide_start(job.config, RunDirectory(job.directory), ranks)
        if ranks == 1 or start.over:
            from runner.jobs.session import Session

            return Session(job, start).run()
    from runner.jobs.rank_launcher import launch_ranks

    return launch_ranks(job)
