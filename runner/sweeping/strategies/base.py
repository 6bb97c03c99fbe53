"""The Strategy interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from runner.errors import UserError, some
from runner.jobs.job import Outcome
from runner.reports.runs import read_run
from runner.reports.scores import score_of
from runner.status import SCORED
from runner.sweeping.dispatcher import Dispatcher
from runner.sweeping.plan import Plan


class Waiting(Exception):
    """A strategy cannot go on until jobs that are paused or have failed are done. The message says what waits."""


class Strategy(ABC):
    """Chooses a sweep's next trials from the results so far.

    It keeps no state. A job that has ended gives its saved outcome at once, so a sweep resumes by running it again.
    """

    name: ClassVar[str]  # what a sweep's file calls it
    sections: ClassVar[frozenset[str]] = frozenset()  # the sections of that file that it reads
    next_step: ClassVar[str] = ""  # advice to show after the verdict
    most_runs: int
    may_stop_early = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.expand()

    def expand(self) -> None:
        """Fills in the plan's samples. By default they are all combinations of the axes, in every fold."""
        self.plan.expand(self.plan.axes.grid(), every_fold=True)

    @abstractmethod
    def run(self, dispatcher: Dispatcher) -> None:
        """Runs the sweep to its end, or raises Waiting."""

    def refuse_axes(self, keys: Iterable[str], advice: str) -> None:
        """Raises UserError if the user varies a key that the strategy sets. `advice` names the keys to set instead."""
        if clash := sorted(self.plan.varied.intersection(keys)):
            raise UserError(f"This sweep chooses {some(clash)} itself, so it cannot be an axis too. Set {advice}.")


def require_ended(outcomes: Sequence[Outcome], message: str) -> None:
    if any(outcome.status not in SCORED for outcome in outcomes):
        raise Waiting(message)


def signed_score(outcome: Outcome, at: str | None) -> float | None:
    """Returns a job's monitored score with the sign that makes higher better, or None if it has none."""
    if outcome.status not in SCORED:
        return None
    measure, score = score_of(read_run(outcome.directory), at)
    return None if score is None else measure.sign * score
