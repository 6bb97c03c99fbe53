"""Being one rank of a job."""

import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from runner.errors import RunError, UserError, explained
from runner.jobs.job import Job
from runner.jobs.resume_rules import decide_start
from runner.jobs.session import Session
from runner.machine import exit_with_parent
from runner.storage.directory import RunDirectory, claimed
from runner.terminal import logging_to_terminal
from runner.training import hardware
from runner.training.world import join_world, leave_world


@contextmanager
def joined(job: Job) -> Iterator[Session]:
    """This rank's session, once the ranks agree on the run and rank 0 holds its lock."""
    exit_with_parent()
    local_rank, local_size = (
        int(os.environ.get(name, default)) for name, default in [("LOCAL_RANK", 0), ("LOCAL_WORLD_SIZE", 1)]
    )
    place = (job.sweep.slot if job.sweep else 0) * local_size + local_rank
    trainer = job.config.trainer
    device = hardware.choose_device(trainer.device, place)
    world = join_world(device.type == "cuda", timedelta(minutes=trainer.timeout_minutes))
    hardware.require_a_gpu_each(world, device)

    # Each rank has made up its own timestamped name, and after a restart makes up another.
    note = _launcher_note()
    earlier = next(filter(None, world.gather(note.read_text() if note and note.exists() else None)), None)
    directory = Path(earlier or world.share(str(job.directory)))
    name = world.share(job.config.name if directory == job.directory else directory.name)
    job = replace(job, directory=directory, config=job.config.with_values({"name": name}))

    with ExitStack() as stack:
        world.lead(lambda: stack.enter_context(claimed(directory, job.config.restart and not earlier)))
        if note and world.local_rank == 0:
            note.write_text(str(directory))
        start = world.lead(lambda: decide_start(job.config, RunDirectory(directory), world.size))
        yield Session(job, start, world)
    leave_world()


def _launcher_note() -> Path | None:
    """A file that lives as long as this node's launcher: its log folder outlasts every attempt."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    in_attempt = len(error_file.parents) > 2 and error_file.parents[1].name.startswith("attempt_")
    return error_file.parents[2] / "runner-directory" if in_attempt else None


def serve(folder_name: str) -> None:
    """The program of a rank that `launch_ranks` started."""
    folder = Path(folder_name)
    (folder / f"pid-{os.getpid()}").touch()
    if (folder / "signal").exists():
        sys.exit(1)
    try:
        with logging_to_terminal(), joined(pickle.loads((folder / "job").read_bytes())) as session:
            outcome = session.run()
    except KeyboardInterrupt:
        sys.exit(1)
    except Exception as raised:
        error = explained(raised)
        if not isinstance(error, UserError | RunError):
            error = RunError(f"Rank {os.environ['RANK']} failed:\n{traceback.format_exc()}")
        (folder / f"error-{os.environ['RANK']}").write_bytes(pickle.dumps(error))
        sys.exit(1)
    if os.environ["RANK"] == "0":
        (folder / "outcome").write_bytes(pickle.dumps(outcome))
