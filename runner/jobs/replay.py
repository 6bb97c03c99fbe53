"""Takes a stored run's steps again, in its own ranks and with the settings that each step had.

Every row is held against the run's history, and nothing is written into the run.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import asdict

from runner.config.schema import Config
from runner.data.assembly import Data
from runner.errors import UserError
from runner.jobs.job_data import read_data
from runner.jobs.joining import joined_world
from runner.jobs.past import Leg, Past
from runner.jobs.restore import assemble, load, scoring_changes
from runner.jobs.scoring import Scorer
from runner.launch.ranks import call_in_ranks
from runner.loggers.interface import Loggers
from runner.metrics import Metrics
from runner.setup.experiment import Experiment
from runner.setup.features import with_features
from runner.setup.resolve import resolve
from runner.setup.state import build_torch_flags
from runner.status import Status
from runner.storage.checkpoints import Checkpoints
from runner.storage.directory import RunDirectory
from runner.storage.files import strict_json
from runner.storage.records import Checkpoint
from runner.training import hardware
from runner.training.display import Display, progress_bar
from runner.training.hardware import Placement
from runner.training.loop import take_step, train
from runner.training.progress import Diverged, Progress
from runner.training.recorder import Recorder
from runner.training.state import TrainState
from runner.training.stopping import Stopper
from runner.training.world import World, leave_world

# Timings never repeat, and a user's task or watcher may report some. So only these, the lrs and the losses are checked.
_CHECKED = (
    "train/grad_norm",
    "train/loss_scale",
    "train/skipped_steps",
    "train/epoch_loss",
    "val/loss",
    "val_ema/loss",
)


class Differs(UserError):
    """A replay has parted from the recorded history, at `step` or since the row before it."""

    step: int
    how: str


class Observer(Protocol):
    """Looks at each step of a replay, in every rank. It travels to the ranks and back by pickle."""

    def step(self, state: TrainState) -> AbstractContextManager[Any]:
        """Returns a context in which the next step is taken."""


@dataclass(frozen=True)
class Reached:
    """Where a replay ended."""

    checkpoint: Checkpoint
    observer: Any  # as rank 0 left it
    status: Status = Status.FINISHED  # Otherwise it diverged, or a signal or the deadline stopped it short.
    signal: int = 0
    error: str | None = None  # of a divergence


@dataclass(frozen=True)
class Replay:
    past: Past
    observer: Observer | None = None
    folder: Path | None = None  # where the checkpoints before the last are saved, as those of a run are
    deadline: float | None = None  # in seconds since the epoch
    slot: int = 0  # decides which GPU it takes
    invocation: str | None = None  # The replays of one invocation share the data that they read.

    def to(self, step: int, start: Checkpoint | None = None, world: World | None = None) -> Reached:
        """Replays up to `step`, from a checkpoint of the run or else from its initial weights. Raises Differs.

        It starts any ranks itself, unless the caller is a rank of `world`.
        """
        observer = self.observer
        while True:
            leg = self.past.leg_after(start.step) if start else self.past.legs[0]
            work = partial(self._leg_to, leg, step, start, observer)
            if world and world.size != leg.ranks:
                raise UserError(
                    f"{self.past.path} took these steps in {leg.ranks} rank(s), so they cannot be replayed in "
                    f"{world.size}. Give the command to one process, which starts the ranks itself."
                )
            if world or leg.ranks == 1:
                reached = work(world or World())
                if hardware.default_device() != "cpu":
                    hardware.release_memory()  # The next leg, or the fork itself, needs as much again.
            else:
                reached = call_in_ranks(partial(_in_a_rank, work, leg.config, self.slot), leg.ranks)
            start, observer = reached.checkpoint, reached.observer
            if reached.status != Status.FINISHED or start.step >= step:
                return reached

    def _leg_to(
        self, leg: Leg, step: int, start: Checkpoint | None, observer: Observer | None, world: World
    ) -> Reached:
        end = int(min(step, leg.until))
        with self._experiment(leg.config, start, world) as e, ExitStack() as stack:
            progress, minutes = e.state.progress, e.config.trainer.checkpoint_every_minutes
            first, stopper = progress.step, Stopper(world, deadline=self.deadline, checkpoint_minutes=minutes)
            stack.enter_context(stopper.catching_signals())
            bar = stack.enter_context(progress_bar(step, first, world.leads))
            checker = _Checker(self, e, Display(e.state.clock, e.monitor.metric, bar), step)
            validate = Scorer(e, RunDirectory(self.past.path), checker, stopper).validate
            batches = stack.enter_context(closing(e.train_batches.from_step(first)))

            def train_to(last: int) -> str:
                stopper.last_step = last
                return train(e.state, batches, validate, e.monitor, e.cadence, checker, stopper)

            try:
                status = train_to(first if observer else end)
                while observer and progress.step < end and status == Status.PAUSED:
                    with observer.step(e.state):
                        take_step(e.state, next(batches))
                    status = train_to(progress.step)  # This logs and evaluates as due.
                checkpoint = checker.checkpoint()
                # No row tells of the steps since the last one, so the replay goes on until one does.
                next_row = next((row["step"] for row in self.past.rows if end <= row["step"] <= leg.until), end)
                if first < progress.step == end < next_row:
                    checkpoint, end = copy.deepcopy(checkpoint), next_row
                    status = train_to(end)
            except Diverged as error:
                return Reached(checker.checkpoint(), observer, Status.DIVERGED, error=str(error))
            if progress.step < end and status == Status.FINISHED:
                raise _differs(self.past, progress.step, "it ends there, and the run went on")
            if progress.step < end or status == Status.INTERRUPTED:
                return Reached(checkpoint, observer, Status(status), stopper.signal)
            return Reached(checkpoint, observer)

    @contextmanager
    def _experiment(self, config: Config, start: Checkpoint | None, world: World) -> Iterator[Experiment]:
        def read(config: Config) -> Data:
            data = read_data(config, self.invocation).as_fingerprinted(start.data if start else self.past.meta.data)
            data.raise_errors()
            return data

        config = config.with_values({"watch": {}})  # What the watchers measured is in the history.
        cores = hardware.cores_per_process(world, 1)
        threads = config.trainer.threads or hardware.choose_threads(cores)
        with build_torch_flags(config, threads).applied():
            device = hardware.choose_device(config.trainer.device, self.slot * world.local_size + world.local_rank)
            place = Placement(device, world, world.local_size, cores)
            experiment = assemble(resolve(config, read, threads, start), self.past.path, place)[0]
            with closing(experiment.workers):
                if start:
                    load(experiment, copy.deepcopy(start))  # An optimizer trains the very tensors that it is given.
                    if scoring_changes(experiment, start):
                        experiment.state.progress.best, experiment.state.progress.evaluations_since_best = None, 0
                yield with_features(experiment)


def _in_a_rank(work: Callable[[World], Reached], config: Config, slot: int) -> Reached:
    reached = work(joined_world(config, slot))
    leave_world()
    return reached


class _Checker(Recorder):
    """Holds each row against the history, in place of recording it."""

    def __init__(self, replay: Replay, experiment: Experiment, display: Display, end: int) -> None:
        past, state = replay.past, experiment.state
        header = experiment.checkpoint_header()
        super().__init__(RunDirectory(past.path), state.progress, header, Loggers({}), display, writes=False)
        self._past, self._state, self._end, self._metric = past, state, end, experiment.monitor.metric
        self._bar, self._own_header = display, header
        self._files = Checkpoints(replay.folder) if replay.folder and state.world.leads else None
        self._rows = {row["step"]: row for row in past.rows}
        self._row_before = {row["step"]: before["step"] for before, row in pairwise([{"step": 0}, *past.rows])}

    def log(self, row: Metrics) -> None:
        step, recorded = row["step"], self._rows.get(row["step"], {})
        # The losses of a row are means since the row before, and trainer.log_every_steps may have changed.
        same_span = self._row_before.get(step) == self._state.progress.latest.get("step", 0)
        for name, value in strict_json(row).items():
            is_checked = name in (self._metric, *_CHECKED) or name.startswith("lr/")
            if (is_checked or (same_span and name.startswith("train/loss"))) and recorded.get(name, value) != value:
                raise _differs(self._past, step, f"it gives {name} = {value}, and the run had {recorded[name]}")
        super().log(recorded | row)

    def advance(self, progress: Progress) -> None:
        self._bar.advance(progress)

    def save(self, state: Callable[[], dict[str, Any]], progress: Progress) -> None:
        if self._files and progress.step < self._end:
            self._files.save(self.checkpoint(), is_best=bool(progress.best and progress.best.step == progress.step))

    def checkpoint(self) -> Checkpoint:
        """Returns the present state. It shares its tensors with the model."""
        self._state.refresh_eval_weights()
        best, revision = self._state.progress.best, self._past.meta.defaults_revision
        selected = best.selected if best and self._state.ema else "model"
        fields = asdict(self._own_header) | self._state.state_dict()
        return Checkpoint(
            defaults_revision=revision, step=self._state.progress.step, best=best, selected=selected, **fields
        )


def _differs(past: Past, step: int, how: str) -> Differs:
    error = Differs(f"The replay of {past.path} differs from its history at step {step}: {how}.")
    error.step, error.how = step, how
    return error
