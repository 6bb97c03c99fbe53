"""Gives a planted fork the checkpoint of its first step, by replaying what lies between that and the nearest one."""

import logging
import math
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from runner.errors import UserError
from runner.jobs.job import Job, Outcome
from runner.jobs.past import Past
from runner.jobs.replay import Differs, Reached, Replay
from runner.status import Status
from runner.storage.checkpoints import Checkpoints
from runner.storage.directory import RunDirectory
from runner.storage.occupancy import LOCK_FILE, REPLAYS
from runner.storage.records import Checkpoint, Origin, Summary
from runner.terminal import command
from runner.training.world import World

log = logging.getLogger(__name__)


def catch_up(job: Job, world: World | None = None) -> Outcome | None:
    """Returns an outcome only if the replay was stopped. It then goes on from there when the job is next started.

    The caller holds the run's lock. A rank gives its `world`.
    """
    run, team = RunDirectory(job.directory), world or World()
    origin = team.lead(lambda: run.meta().origin)
    assert origin is not None
    folder, step = job.replay_folder(origin), origin.step
    history, files = RunDirectory(folder).history, Checkpoints(folder)
    if not team.lead(history.path.exists):
        raise UserError(
            f"{run.path} is a fork that never started, and {folder} with its parent's history is gone. Repeat its "
            f"command: {command(*run.meta().command)}"
        )
    # The branches of a sweep share the folder. The first one replays, and the others wait for it.
    with FileLock(folder / LOCK_FILE) if team.leads else nullcontext():
        start = team.lead(lambda: next(iter(files.at_or_before(step)), None))
        if start is None or start.step < step:
            team.lead(lambda: files.reconcile(start))  # A kill may have come between its last.pt and its best.pt.
            reached = _replay(job, origin, folder, start, world)
            last = reached.checkpoint
            if reached.status != Status.FINISHED:
                return Outcome(run.path, Summary(reached.status, last.step), reached.signal)
            team.lead(lambda: files.save(last, is_best=last.best is not None and last.best.step == step))

    def take_over() -> None:
        run.history.rewrite(row for row in history.rows() if row["step"] <= step)
        Checkpoints(run.path).start_from(*files.at_or_before(step))
        shutil.rmtree(run.path / REPLAYS, ignore_errors=True)

    team.lead(take_over)
    return None


def _replay(job: Job, origin: Origin, folder: Path, start: Checkpoint | None, world: World | None) -> Reached:
    step, first = origin.step, start.step if start else 0
    past = (world or World()).lead(lambda: _parents_past(job, step, folder))
    past.require_trust(job.trust)
    if step:
        log.info(f"There is no checkpoint of step {step}, so {step - first} step(s) are replayed.")
    minutes = job.config.trainer.stop_after_minutes
    replay = Replay(past, None, folder, minutes and job.started + 60 * minutes, job.slot, job.invocation)
    try:
        reached = replay.to(step, start, world)
    except Differs as error:
        raise UserError(
            f"The replay differs from the history of {origin.run} at step {error.step}: {error.how}. So nothing was "
            "forked. A replay needs the same hardware, library versions and code, and on a GPU a run with "
            "trainer.deterministic=true. A fork at the step of the run's last.pt needs no replay."
        ) from None
    if reached.status == Status.DIVERGED:
        raise UserError(f"The replay of {origin.run} did not reach step {step}. {reached.error} Fork it earlier.")
    return reached


def _parents_past(job: Job, step: int, folder: Path) -> Past:
    """Returns the fork's own record up to the step, from where it goes on as its parent did."""
    past = Past.read(job.directory).found_as_in(job.config.settings)
    last = next(leg for leg in past.legs if leg.until >= step)
    legs = [*(leg for leg in past.legs if leg.until < step), replace(last, until=math.inf)]
    return replace(past, legs=legs, rows=RunDirectory(folder).history.rows())
