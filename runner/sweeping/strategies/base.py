"""The Strategy interface."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from runner.config.rules import Rule
from runner.errors import UserError, nearest, some
from runner.jobs.job import Outcome
from runner.reports.runs import load_records
from runner.reports.scores import choose_measure
from runner.status import Status
from runner.sweeping.launching import Dispatcher
from runner.sweeping.plan import Plan, Point


class Strategy(ABC):
    """Maps the results so far to the next trials.

    It keeps no state. A job that has ended gives its saved outcome at once, so a sweep resumes by running it again.
    """

    is_adaptive = False  # whether it may stop before `most_runs`

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.folds: dict[str, list[Point]] = {}  # each arm's jobs for one seed
        for point in plan.samples:
            self.folds.setdefault(point.arm, []).append(point)
        self.arms = [points[0] for points in self.folds.values()]  # tuning is done on the first fold

    @staticmethod
    @abstractmethod
    def applies(plan: Plan) -> bool: ...

    @property
    @abstractmethod
    def most_runs(self) -> int: ...

    @abstractmethod
    def run(self, dispatcher: Dispatcher) -> None: ...

    def options(self, section: str, rules: Mapping[str, Rule]) -> dict[str, Any]:
        """The checked keys of `tune` or `decide`."""
        given, checked = self.plan.sections[section], {}
        for key in {**given, **rules}:
            if key not in rules:
                raise UserError(
                    f"Unknown setting {section}.{key}.{nearest(key, rules)} This sweep has {some(list(rules))}."
                )
            try:
                checked[key] = rules[key](given.get(key))
            except ValueError as error:
                raise UserError(f"{section}.{key} must be {error}.") from None
        return checked

    def refuse_axes(self, keys: set[str], advice: str) -> None:
        if clash := sorted(self.plan.varied & keys):
            raise UserError(f"This sweep chooses {some(clash)} itself, so it cannot be an axis too. Set {advice}.")


def goodness(outcome: Outcome, at: str | None) -> float | None:
    """A finished run's monitored score, turned so that higher is better."""
    if outcome.status != Status.FINISHED:
        return None
    records = load_records([outcome.directory])
    measure = choose_measure(records, None, None, at)
    score = measure.of(records[0], measure.prefers_average(records))
    return None if score is None else measure.sign * score
