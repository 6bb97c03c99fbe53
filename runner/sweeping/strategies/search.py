"""A search by one of Hydra's sweepers, such as Optuna's."""

import logging
from collections.abc import Sequence
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus

from runner.config.compose import overrides_in
from runner.config.overrides import key_of
from runner.config.tree import get
from runner.errors import UserError
from runner.metrics import is_finite, natural_mode
from runner.status import Status
from runner.sweeping.launching import Dispatcher, Trial
from runner.sweeping.plan import Plan, Point
from runner.sweeping.strategies.base import Strategy, goodness

log = logging.getLogger(__name__)

_WORST = 1e9  # finite, because Optuna ends a study on NaN


class Search(Strategy):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        options = plan.config.hydra.sweeper
        if plan.sections:
            raise UserError("This sweep chooses its jobs itself, so it cannot have a search too. Set tune's own keys.")
        if options.get("storage"):
            raise UserError("hydra.sweeper.storage is not supported: a search resumes by replaying its saved runs.")
        for key in ("custom_search_space", "search_space"):
            if options.get(key):
                raise UserError(
                    f"hydra.sweeper.{key} is not supported: its values would not be checked before the search starts. "
                    "Give each range as an override, as in 'optimizer.momentum=interval(0.5,0.99)'."
                )
        self._warn_of_ranges()

    @staticmethod
    def applies(plan: Plan) -> bool:
        return plan.searching

    @property
    def most_runs(self) -> int:
        return self.plan.config.hydra.sweeper.get("n_trials", 0)

    def _warn_of_ranges(self) -> None:
        """A range that was written for one optimizer may leave out another's own value."""
        plan, seen = self.plan, set()
        for sample in plan.samples:
            if (others := tuple(line for line in sample.overrides if key_of(line) not in plan.intervals)) not in seen:
                seen.add(others)
                unsearched = plan.point(others)
                for key, (low, high) in plan.intervals.items():
                    if is_finite(own := get(unsearched.config.settings, key)) and own and not low <= own <= high:
                        plan.warnings.append(
                            f"The range of {key}, {low:g} to {high:g}, leaves out the {own:g} that "
                            f"optimizer={unsearched.choices.get('optimizer')} would run with."
                        )

    def run(self, dispatcher: Dispatcher) -> None:
        plan = self.plan
        config, monitor = plan.config, plan.samples[0].config.monitor
        options = config.hydra.sweeper
        if "sampler" in options and options.sampler.get("seed", 0) is None:
            options.sampler.seed = 0  # an unseeded search could not be resumed
        if "direction" in options:
            # The monitor knows which way is better. Its scores are then given to the sweeper as they are.
            mode = monitor.mode or natural_mode(monitor.metric or "")
            options.direction = "minimize" if mode == "min" else "maximize"
        minimise = "maximize" not in str(options.get("direction", "minimize"))
        sweeper: Any = Plugins.instance().instantiate_sweeper(
            hydra_context=dispatcher.context, task_function=_unused, config=config
        )
        getattr(sweeper, "sweeper", sweeper).launcher = _SearchLauncher(plan, dispatcher, minimise)
        logging.getLogger("optuna").setLevel(logging.WARNING)
        try:
            sweeper.sweep(arguments=overrides_in(config))
        except _Paused:
            log.info("A trial is paused, so the search waits for it.")


class _SearchLauncher:
    """Stands in for the sweeper's launcher. A finished trial returns its saved score, so a seeded search replays."""

    def __init__(self, plan: Plan, dispatcher: Dispatcher, minimise: bool) -> None:
        self._plan, self._dispatcher = plan, dispatcher
        self._sign = -1 if minimise else 1

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        points: list[Point | None] = []
        for overrides in job_overrides:
            try:
                points.append(self._plan.point(self._as_typed(overrides)))
            except UserError as error:  # a combination of values that were each valid
                log.error(str(error))
                self._dispatcher.failures += 1
                points.append(None)
        outcomes = iter(self._dispatcher.run([Trial(point) for point in points if point]))
        results = []
        for point in points:
            outcome = point and next(outcomes)
            if outcome and outcome.status == Status.PAUSED:
                raise _Paused  # a made-up score would send the replay down another path
            score = goodness(outcome, "best") if outcome else None
            results.append(JobReturn(status=JobStatus.COMPLETED))
            results[-1].return_value = self._sign * (-_WORST if score is None else score)
        return results

    def _as_typed(self, overrides: Sequence[str]) -> list[str]:
        """The sweeper prints fixed values back without their quotes, so the plan's own are used."""
        chosen = [override for override in overrides if override.partition("=")[0].lstrip("+") in self._plan.varied]
        return [*self._plan.samples[0].overrides, *(override.replace("=None", "=null") for override in chosen)]


class _Paused(Exception):
    pass


def _unused(config: object) -> None:
    raise AssertionError("the sweeper's own launcher is replaced")
