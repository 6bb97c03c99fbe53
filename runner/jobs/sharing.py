"""Lets jobs that differ only in their length train their common steps once.

The longest job trains as it would alone. Where another job's lr would part from its own, it leaves that job a
checkpoint and the history so far. The other job then resumes, as if it had been paused there.
"""

import hashlib
import logging
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from types import FunctionType, SimpleNamespace

from msgspec import structs
from torch import nn
from torch.optim import Optimizer

from runner.config.schema import Config
from runner.config.secrets import redact
from runner.config.tree import get
from runner.config.trust import foreign_code
from runner.errors import UserError
from runner.jobs.followers import OWN_KEYS
from runner.jobs.invocation import record_invocation
from runner.jobs.job import Job
from runner.jobs.staleness import has_result
from runner.setup.batches import build_clock
from runner.setup.experiment import Experiment
from runner.setup.state import build_schedule
from runner.status import Status
from runner.storage.checkpoints import Checkpoints
from runner.storage.directory import RunDirectory, claimed
from runner.storage.records import Checkpoint

log = logging.getLogger(__name__)


class Sharing:
    """Make it before the session's first step. Only rank 0 hands over."""

    def __init__(self, job: Job, experiment: Experiment) -> None:
        self._run, self._experiment = RunDirectory(job.directory), experiment
        self._followers: dict[int, list[Job]] = {}
        state = experiment.state
        # A run that was changed on its way is not what its settings would give from the start.
        if job.followers and not state.world.lead(lambda: self._run.meta().changes):
            for follower in job.followers:
                config = experiment.config.with_values({key: get(follower.config.settings, key) for key in OWN_KEYS})
                if (step := self._common_steps(config)) >= max(2, state.progress.step):
                    self._followers.setdefault(step, []).append(replace(follower, config=config))
                elif step < 2 < build_clock(config, state.clock.pass_length).total_steps:
                    _point_out_the_warmup(job.invocation)
        self._unsaved = _unsaved_state(experiment) if self._followers else None

    @property
    def steps(self) -> list[int]:
        """The steps at which to call `hand_over`, once they are saved."""
        return sorted(self._followers)

    def hand_over(self, step: int) -> None:
        if self._unsaved is None or self._unsaved != _unsaved_state(self._experiment):
            log.info("Your components keep state that no checkpoint holds, so the shorter jobs train all their steps.")
        elif checkpoints := Checkpoints(self._run.path).at_or_before(step):
            for follower in self._followers[step]:
                with suppress(UserError), claimed(follower.directory, restart=False):  # Else someone is running it.
                    if not has_result(RunDirectory(follower.directory)):
                        self._plant(follower, checkpoints)

    def _common_steps(self, config: Config) -> int:
        """Returns how many first steps have the same lr. A run's last step is never common, since it is evaluated."""
        state = self._experiment.state
        clock = build_clock(config, state.clock.pass_length)
        schedule, most = build_schedule(config, clock), min(clock.total_steps, state.clock.total_steps) - 1
        return next((step for step in range(most) if schedule(step) != state.schedule(step)), most)

    def _plant(self, follower: Job, checkpoints: Sequence[Checkpoint]) -> None:
        ours, theirs, progress = self._run, RunDirectory(follower.directory), self._experiment.state.progress
        meta, settings = ours.meta(), redact(follower.config.settings)
        theirs.write_trained_images(ours.trained_images() or b"", ours.trained_signatures() or b"")
        theirs.write_ingredients(ours.ingredients())
        facts = {"data": meta.data, "ranks": meta.ranks, "shared_steps": progress.step}
        record_invocation(follower, follower.config, meta.resolved, **facts)
        theirs.history.rewrite(ours.history.rows())
        Checkpoints(theirs.path).start_from(*(structs.replace(one, config=settings) for one in checkpoints))
        theirs.write_summary(progress.summary(Status.PAUSED))


@cache
def _point_out_the_warmup(invocation: str | None) -> None:
    """Says it once for each invocation of a sweep, and not for each of its jobs."""
    log.info("Budgets that warm up differently share no steps. Set scheduler.warmup_steps to give them one warm-up.")


def _unsaved_state(experiment: Experiment) -> bytes | None:
    """Returns a digest of what the user's own components hold outside any checkpoint, or None if it cannot be read.

    A component whose digest changes as it trains, such as by a counter or a generator of its own, would not resume
    exactly.
    """
    state, entries, train = experiment.state, experiment.config.entries, experiment.data.splits["train"]
    parts: list[object] = [train] if train.is_custom else []
    if not entries.task.is_builtin:
        parts.append(state.task)
    if not entries.sampler.is_builtin:
        parts.append(experiment.train_batches.order.sampler)
    if not entries.optimizer.is_builtin:
        parts.append(state.optimizer.state.unsaved())
    if any(foreign_code({"watch": experiment.config.node("watch")})):
        parts.append(state.watchers)
    if not entries.model.is_builtin:
        saved, plain = state.model.state_dict(), vars(nn.Module())
        parts += [{k: v for k, v in vars(module).items() if k not in plain} for module in state.model.modules()]
        parts += [buffer for name, buffer in state.model.named_buffers() if name not in saved]
    digest, modules = hashlib.sha256(), set(map(id, state.model.modules()))

    class Pickler(pickle.Pickler):
        def persistent_id(self, one: object) -> int | None:
            is_elsewhere = id(one) in modules or isinstance(one, type | FunctionType | nn.Parameter | Optimizer)
            return id(one) if is_elsewhere else None

    try:
        Pickler(SimpleNamespace(write=digest.update)).dump(parts)
    except Exception:  # An object that cannot be pickled raises whatever it likes.
        return None
    return digest.digest()
