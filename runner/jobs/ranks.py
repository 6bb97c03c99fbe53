"""Trains a job in several ranks."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from runner.errors import RunError, UserError
from runner.jobs.catching_up import catch_up
from runner.jobs.job import Job, Outcome
from runner.jobs.joining import joined_world
from runner.jobs.resume_rules import decide_start
from runner.jobs.session import Session
from runner.launch.ranks import call_in_ranks, launcher_folder
from runner.status import Status
from runner.storage.directory import RunDirectory, claimed
from runner.training.world import leave_world


def run_in_local_ranks(job: Job) -> Outcome:
    count, run = job.config.trainer.processes, RunDirectory(job.directory)
    if job.config.trainer.device != "cpu" and 0 < torch.cuda.device_count() < count:
        raise UserError(f"trainer.processes={count}, but there are only {torch.cuda.device_count()} GPU(s).")
    job = replace(job, config=job.config.with_values({"restart": False}))  # The old run is set aside already.
    try:
        return call_in_ranks(partial(run_as_rank, job), count)
    except RunError as error:
        if run.holds_run() and run.summary().status in (Status.RUNNING, Status.FAILED):
            with suppress(OSError):
                run.record_failure(str(error))
        raise


def run_as_rank(job: Job) -> Outcome:
    """Trains once the ranks agree on the run, and rank 0 holds its lock."""
    world = joined_world(job.config, job.slot)

    # Each rank has made up its own timestamped name, and makes up another when the launcher restarts it.
    folder = launcher_folder()
    note = folder / "runner-directory" if folder else None
    noted = next(filter(None, world.gather(note.read_text() if note and note.exists() else None)), None)
    directory = Path(noted or world.share(str(job.directory)))
    name = world.share(job.config.name if directory == job.directory else directory.name)
    job = replace(job, directory=directory, config=job.config.with_values({"name": name}))

    with ExitStack() as stack:
        world.lead(lambda: stack.enter_context(claimed(directory, job.config.restart and not noted)))
        if note and world.local_rank == 0:
            note.write_text(str(directory))
        start = world.lead(lambda: decide_start(job.config, RunDirectory(directory), world.size))
        stopped = catch_up(job, world) if world.lead(RunDirectory(directory).awaits_its_past) else None
        outcome = stopped or Session(job, start, world).run()
    leave_world()
    return outcome
