"""The ways to choose a sweep's jobs: a grid, a grid with a tuned lr for each arm, and a search."""

import logging
from collections.abc import Sequence
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus

from runner.analysis.comparison import best_lr
from runner.errors import UserError
from runner.jobs.job import Outcome
from runner.metrics import natural_mode
from runner.storage.directory import RunDirectory
from runner.sweeping.launching import Dispatcher
from runner.sweeping.plan import Plan, Point

log = logging.getLogger(__name__)

_WORST = 1e9  # finite, because Optuna ends a study on NaN


def run_plan(plan: Plan, dispatcher: Dispatcher) -> None:
    if plan.searching:
        _search(plan, dispatcher)
    elif plan.tune:
        _tune_then_decide(plan, dispatcher, **plan.tune)
    else:
        dispatcher.run(plan.samples)


def _goodness(outcome: Outcome) -> float | None:
    """The best score, turned so that higher is better."""
    if outcome.status != "finished":
        return None
    mode = RunDirectory(outcome.directory).settings()["monitor"]["mode"]
    return outcome.summary["best"]["value"] * (1 if mode == "max" else -1)


def _tune_then_decide(plan: Plan, dispatcher: Dispatcher, lr_factors: list[float], seeds: int) -> None:
    """The trials choose each arm's lr. Their best score is flattered by that choice, so only fresh seeds decide."""

    def variant(arm: Point, factor: float, seed: int, named: str) -> Point:
        scale = float(f"{arm.config.lr_scale * factor:.10g}")
        return plan.point([*arm.overrides, f"++lr_scale={scale}", f"++seed={seed}"], [named])

    trials = [variant(arm, factor, arm.config.seed, "lr_scale") for arm in plan.samples for factor in lr_factors]
    outcomes = dispatcher.run(trials, "trial")
    if any(outcome.status not in ("finished", "diverged") for outcome in outcomes):
        log.warning("Not every lr trial has ended, so the deciding runs wait: the arms would not be tuned equally.")
        return
    finals = []
    for index, arm in enumerate(plan.samples):
        own = outcomes[index * len(lr_factors) : (index + 1) * len(lr_factors)]
        scores = {
            f: score for f, outcome in zip(lr_factors, own, strict=True) if (score := _goodness(outcome)) is not None
        }
        factor = best_lr(scores) if scores else lr_factors[0]
        finals += [variant(arm, factor, arm.config.seed + offset, "seed") for offset in range(1, seeds + 1)]
    dispatcher.run(finals, "final")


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
        outcomes = iter(self._dispatcher.run([point for point in points if point]))
        results = []
        for point in points:
            outcome = point and next(outcomes)
            if outcome and outcome.status == "paused":
                raise _Paused  # a made-up score would send the replay down another path
            goodness = _goodness(outcome) if outcome else None
            results.append(JobReturn(status=JobStatus.COMPLETED))
            results[-1].return_value = self._sign * (-_WORST if goodness is None else goodness)
        return results

    def _as_typed(self, overrides: Sequence[str]) -> list[str]:
        """The sweeper prints fixed values back without their quotes, so the plan's own are used."""
        chosen = [override for override in overrides if override.partition("=")[0].lstrip("+") in self._plan.varied]
        return [*self._plan.samples[0].overrides, *(override.replace("=None", "=null") for override in chosen)]


class _Paused(Exception):
    pass


def _search(plan: Plan, dispatcher: Dispatcher) -> None:
    config, monitor = plan.config, plan.samples[0].config.monitor
    options = config.hydra.sweeper
    if "sampler" in options and options.sampler.get("seed", 0) is None:
        options.sampler.seed = 0  # an unseeded search could not be resumed
    if options.get("storage"):
        raise UserError("hydra.sweeper.storage is not supported: a search resumes by replaying its saved runs.")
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
        sweeper.sweep(arguments=list(config.hydra.overrides.task))
    except _Paused:
        log.info("A trial is paused, so the search waits for it.")


def _unused(config: object) -> None:
    raise AssertionError("the sweeper's own launcher is replaced")
