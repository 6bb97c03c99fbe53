"""Compares two stored runs: their settings, and by replaying as few steps as it can, where their weights part.

The histories only say where to look. Each finding comes from replays that were held against them.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.changes import Change, differences
from runner.errors import Interrupted, UserError
from runner.jobs.past import Leg, Past
from runner.jobs.replay import Differs, Reached, Replay
from runner.metrics import Metrics
from runner.status import Status
from runner.storage.checkpoints import Checkpoints
from runner.storage.directory import RunDirectory
from runner.storage.ingredients import differing
from runner.storage.records import Checkpoint
from runner.terminal import shell_path
from runner.training.parting import Parting, are_equal, parting_of
from runner.training.tracing import Checksums, Tracer, checksums

log = logging.getLogger(__name__)

# A row may not yet show its own step's update, so the tracing begins a little before the last equal row.
_MARGIN = 2
_LONGEST_WINDOW = 512  # in steps, whose traces are all held in memory


@dataclass(frozen=True)
class Difference:
    runs: tuple[Past, Past]
    settings: list[Change]
    inputs: list[str]  # the data, code and weight files whose content differs
    parting: Parting | None

    def as_document(self) -> dict[str, Any]:
        parting = self.parting
        return {
            "runs": [str(run.path) for run in self.runs],
            "steps": [run.steps for run in self.runs],
            "settings": {change.key: [change.old, change.new] for change in self.settings},
            "inputs": self.inputs,
            "first_step": parting and parting.step,
            "stage": parting and parting.stage,
            "module": parting and parting.module,
            "evidence": parting and parting.evidence,
        }


def diff_runs(first: Path, second: Path, trust: bool) -> Difference:
    """Raises UserError if a replay does not reproduce its run. It changes neither run."""
    a, b = runs = Past.of(first, trust), Past.of(second, trust)
    if idle := next((run for run in runs if not run.steps), None):
        raise UserError(f"{idle.path} has recorded no step, so there is nothing to compare yet.")
    settings, inputs, search = _changes(a.legs[-1], b.legs[-1]), _other_inputs(a, b), _Search(a, b)
    try:
        parting = search.parting()
    except Differs as error:
        lines = [
            str(error),
            "So the step at which the weights part cannot be verified. A replay needs the code, data and kind of "
            "machine that the run had, and on a GPU trainer.deterministic=true.",
            search.what_the_histories_show(),
            *(f"  {change}" for change in settings),
            *(f"  {name} differs" for name in inputs),
        ]
        raise UserError("\n".join(lines)) from error
    if parting:  # A run may have had other settings then than it has now.
        then = _changes(*(run.leg_after(max(0, parting.step - 1)) for run in runs))
        settings = list({change.key: change for change in (*settings, *then)}.values())
    return Difference(runs, settings, inputs, parting)


def _changes(a: Leg, b: Leg) -> list[Change]:
    changes = differences(a.settings, b.settings)
    if a.ranks != b.ranks and all(change.key != "trainer.processes" for change in changes):
        changes.append(Change("ranks", a.ranks, b.ranks))
    return changes


def _other_inputs(a: Past, b: Past) -> list[str]:
    one, other = (RunDirectory(run.path, read_only=True).ingredients() for run in (a, b))
    names = [f"data ({split})" for split in one.data.differences(other.data)]
    if one.made_with and other.made_with:
        names += [f"code ({module})" for module in differing(one.made_with.code, other.made_with.code)]
        names += [f"weights ({key})" for key in differing(one.made_with.weights, other.made_with.weights)]
    return names


class _Search:
    """Looks for the parting among the steps that both runs took."""

    def __init__(self, a: Past, b: Past) -> None:
        self._runs, self._end, self._invocation = (a, b), min(a.steps, b.steps), os.urandom(8).hex()
        self._may_resume = True
        theirs = {row["step"]: row for row in b.rows}
        agreement = {row["step"]: _agree(row, theirs[row["step"]]) for row in a.rows if row["step"] in theirs}
        self._common_rows = list(agreement)
        self._first_unequal = next((step for step, agrees in agreement.items() if not agrees), None)
        self._last_equal = max((step for step in agreement if step < (self._first_unequal or self._end + 1)), default=0)

    def what_the_histories_show(self) -> str:
        if self._first_unequal:
            return f"The runs' logged norms first differ at step {self._first_unequal}."
        if self._last_equal:
            return f"The runs' logged norms are the same, up to step {self._last_equal}."
        return "The runs logged no step in common."

    def parting(self) -> Parting | None:
        a, b = (RunDirectory(run.path, read_only=True).summary() for run in self._runs)
        if a.weights and (a.weights, a.step) == (b.weights, b.step):
            return None
        try:
            return self._parting()
        except _BrokenByResume:
            # A user's component may keep state that no checkpoint holds, so only an unbroken replay can refute a run.
            self._may_resume = False
            return self._parting()

    def _parting(self) -> Parting | None:
        if self._last_equal and not self._first_unequal and self._end_alike():
            return None
        begin = max(0, self._last_equal - _MARGIN)
        parting = self._in_windows(begin)
        # A difference that is too small to move a logged norm may have begun long before.
        return self._in_windows(0) if begin and parting and not parting.step else parting

    def _end_alike(self) -> bool:
        """Returns whether the weights are equal at the end. Only a run with no checkpoint there is replayed."""
        if any(run.diverged for run in self._runs):
            return False
        ends = []
        for run, start in zip(self._runs, self._starts(self._end), strict=True):
            ends.append(
                start if start and start.step == self._end else self._replayed(run, start, self._end).checkpoint
            )
        return are_equal(*map(_weights_of, ends))

    def _in_windows(self, begin: int) -> Parting | None:
        """Traces both runs from `begin` on, a stretch at a time. The parting's step is 0 if they differ at `begin`."""
        starts, length = self._starts(begin), _MARGIN + 1
        while True:
            stop = next((step for step in self._common_rows if step >= begin + length), self._end)
            a, b = (self._traced(run, start, begin, stop) for run, start in zip(self._runs, starts, strict=True))
            if (parting := parting_of(a.observer, b.observer)) or stop == self._end:
                return parting
            begin, length = stop, min(8 * length, _LONGEST_WINDOW)
            if self._may_resume:
                starts = [a.checkpoint, b.checkpoint]

    def _starts(self, step: int) -> list[Checkpoint | None]:
        """Returns the checkpoint from which each run reaches the step soonest. Shared steps are replayed only once."""
        if not self._may_resume:
            return [None, None]
        starts = [_stored(run, step) for run in self._runs]
        shared = min(step, self._shared_steps(), self._last_equal - _MARGIN)  # Later steps must be seen to be equal.
        if all(_step_of(start) >= shared for start in starts):
            return starts
        # Up to there, a checkpoint of either run is one of both.
        run, common = max(((run, _stored(run, shared)) for run in self._runs), key=lambda pair: _step_of(pair[1]))
        if all(_step_of(start) < shared for start in starts):
            common = self._replayed(run, common, shared).checkpoint
        return [max(start, common, key=_step_of) for start in starts]

    def _shared_steps(self) -> int:
        """Returns how many steps the runs took with the same settings and inputs, as a parent and its fork did."""
        a, b = self._runs
        step = 0
        if _other_inputs(a, b) or _changes(a.legs[0], b.legs[0]):
            return 0
        while step < self._end and not _changes(a.leg_after(step), b.leg_after(step)):
            step = int(min(a.leg_after(step).until, b.leg_after(step).until, self._end))
        return step

    def _traced(self, run: Past, start: Checkpoint | None, begin: int, stop: int) -> Reached:
        return self._replayed(run, start, _next_record(run, stop), Tracer(begin, stop))

    def _replayed(self, run: Past, start: Checkpoint | None, stop: int, tracer: Tracer | None = None) -> Reached:
        log.info(f"Replaying steps {_step_of(start) + 1} to {stop} of {shell_path(run.path)}.")
        try:
            with _without_notes():
                reached = Replay(run, tracer, invocation=self._invocation).to(stop, start)
            if reached.status == Status.INTERRUPTED:
                raise Interrupted(reached.signal)
            _require_the_same_end(run, reached)
        except Differs as error:
            if start:
                raise _BrokenByResume from error
            raise
        return reached


class _BrokenByResume(Exception):
    """A replay that began at a checkpoint has parted from its run's history."""


def _agree(a: Metrics, b: Metrics) -> bool:
    """The losses are left out, because they are means over spans that trainer.log_every_steps decides."""
    return all(
        a[name] == b[name] for name in a.keys() & b.keys() if name.startswith(("train/grad_norm", "weight_norm/"))
    )


def _next_record(run: Past, step: int) -> int:
    """Returns the first step from this one on that a replay can be checked at: a row, or else the run's end."""
    return next((row["step"] for row in run.rows if row["step"] >= step), run.steps)


def _require_the_same_end(run: Past, reached: Reached) -> None:
    """Holds a replay against what no row records: a divergence, and the weights of a checkpoint."""
    step, diverged = reached.checkpoint.step, reached.status == Status.DIVERGED
    stored = _stored(run, step) if step == run.steps else None
    if diverged and not (run.diverged and step == run.steps):
        how = "it diverges, and the run did not"
    elif not diverged and run.diverged and step == run.steps and all(row["step"] != step for row in run.rows):
        how = "the run diverged, and it does not"
    elif stored and stored.step == step and not are_equal(_weights_of(stored), _weights_of(reached.checkpoint)):
        how = "its weights are not those of the checkpoint"
    else:
        return
    raise Differs(f"The replay of {run.path} differs from the run at step {step}: {how}.")


def _stored(run: Past, step: int) -> Checkpoint | None:
    return next(iter(Checkpoints(run.path).at_or_before(step)), None)


def _step_of(start: Checkpoint | None) -> int:
    return start.step if start else 0


def _weights_of(checkpoint: Checkpoint) -> Checksums:
    return checksums(checkpoint.training_model or checkpoint.model)


@contextmanager
def _without_notes() -> Iterator[None]:
    """Each replay would repeat what the run said of its data and its machine when it began."""
    logger = logging.getLogger("runner")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
