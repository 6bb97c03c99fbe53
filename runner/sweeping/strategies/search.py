"""The strategy in which Optuna proposes each trial from the scores of those before it."""

import logging
import shlex
import sys
from typing import Any

import yaml

from runner import extras
from runner.config.compose import overrides_in
from runner.config.overrides import key_of
from runner.config.sections import checked
from runner.config.sweep_sections import SearchSection
from runner.config.tree import get
from runner.errors import UserError, doubt
from runner.metrics import is_finite, natural_mode
from runner.status import Status
from runner.storage.files import write_atomically
from runner.sweeping.dispatcher import Dispatcher, Trial
from runner.sweeping.plan import Plan, Point, resolved_part
from runner.sweeping.strategies.base import Strategy, Waiting, signed_score

log = logging.getLogger(__name__)

_OLDEST_OPTUNA = 4


class Search(Strategy):
    """Saves each trial's values before it runs, so that it continues whatever the sampler would propose today."""

    name = "search"
    next_step = "A search's best score is flattered by being chosen. Confirm its settings with sweeps=decide."

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        sweeper = plan.config.hydra.sweeper
        if "strategy" not in sweeper:
            raise UserError("A search needs hydra/sweeper=optuna. Start the sweep's file with `defaults: [search]`.")
        self._options = checked(SearchSection, resolved_part(sweeper, sweeper.keys() - {"params"}), "hydra.sweeper.")
        self.most_runs = self._options.n_trials
        _require_optuna()
        from runner.sweeping.optuna_study import OptunaStudy

        monitor = plan.samples[0].config.monitor
        mode = monitor.mode or natural_mode(monitor.metric or "")
        self._cover_own_values()
        self._study = OptunaStudy(plan.axes.varied, self._options.sampler, minimize=mode == "min")

    def expand(self) -> None:
        """A search cannot list its jobs ahead, so its samples only try each choice and each end of a range."""
        if "data.fold" in self.plan.varied:
            raise UserError(
                "A search would choose the easiest fold. Search on one, and then compare with sweeps=decide."
            )
        self.plan.expand(self.plan.axes.probes(), every_fold=False)
        readers = {point.config.node("data")["_target_"] for point in self.plan.samples}
        if len(readers) > 1:
            message = "A search would choose the easiest data set. Search on each, or use sweeps=study."
            doubt(message, self.plan.samples[0].config.allow_doubts, log)

    def run(self, dispatcher: Dispatcher) -> None:
        study, recorded = self._study, dispatcher.manifest.sweep.search_trials
        saved = list(filter(study.covers, recorded))
        method = f"Each arm is a trial of a search with Optuna's {study.sampler_name}, so the best score is optimistic."
        for first in range(0, self.most_runs, self._options.n_jobs):
            batch = []
            for index in range(first, min(first + self._options.n_jobs, self.most_runs)):
                if index < len(saved):
                    trial, values = study.repeat(saved[index]), saved[index]
                else:
                    trial, values = study.ask(len(recorded))
                    recorded.append(values)  # The dispatcher saves this before it launches a job.
                batch.append((trial, self._point(study.overrides(values), dispatcher)))
            outcomes = dispatcher.run([Trial(point, method=method) for _, point in batch if point])
            if any(outcome.status == Status.PAUSED for outcome in outcomes):
                raise Waiting("A trial is paused, so the search waits for it.")
            scores = (signed_score(outcome, "best") for outcome in outcomes)
            for trial, point in batch:
                study.tell(trial, next(scores) if point else None)
        results = yaml.safe_dump({"name": "optuna"} | study.best(), sort_keys=False)
        write_atomically(self.plan.directory / "optimization_results.yaml", results.encode())

    def _point(self, overrides: list[str], dispatcher: Dispatcher) -> Point | None:
        """Returns the trial's job, or None if values that are each valid cannot be combined."""
        try:
            return self.plan.point([*self.plan.samples[0].overrides, *overrides])
        except UserError as error:
            log.error(str(error))
            dispatcher.failures += 1
            return None

    def _cover_own_values(self) -> None:
        """Widens a range that leaves out an optimizer's own value, if the sweep's file allows it, and else warns."""
        plan = self.plan
        may_grow = set(self._options.widen) - set(map(key_of, overrides_in(plan.config)))
        spans: dict[str, Any] = {
            key: axis.value() for key, axis in plan.axes.varied.items() if axis.is_interval_sweep()
        }
        choices = (tuple(line for line in sample.overrides if key_of(line) not in spans) for sample in plan.samples)
        for unsearched in map(plan.point, dict.fromkeys(choices)):
            for key, span in spans.items():
                own = get(unsearched.config.settings, key)
                if not (is_finite(own) and own) or span.start <= own <= span.end:
                    continue
                value = f"the {own:g} that optimizer={unsearched.choices.get('optimizer')} would run with"
                if key in may_grow:
                    span.start, span.end = (own / 10, span.end) if own < span.start else (span.start, own * 10)
                    log.info(f"{key} is searched from {span.start:g} to {span.end:g}, to take in {value}.")
                else:
                    plan.warnings.append(f"The range of {key}, {span.start:g} to {span.end:g}, leaves out {value}.")


def _require_optuna() -> None:
    installed = extras.require("optuna", "optuna", "A search").__version__
    if int(installed.partition(".")[0]) < _OLDEST_OPTUNA:
        pip = shlex.join([sys.executable, "-m", "pip"])
        raise UserError(
            f"A search needs Optuna {_OLDEST_OPTUNA} or later, and {installed} is installed. Upgrade it with:\n"
            f"  {pip} uninstall -y hydra-optuna-sweeper\n  {pip} install --upgrade optuna"
        )
