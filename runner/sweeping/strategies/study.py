"""The strategy that tunes every arm equally, and then compares the arms on fresh seeds."""

import logging
from dataclasses import replace

from runner.errors import UserError
from runner.reports.arms import Arm
from runner.reports.comparison import Comparison
from runner.sweeping.dispatcher import Dispatcher, Trial
from runner.sweeping.plan import Plan
from runner.sweeping.strategies.base import Strategy
from runner.sweeping.strategies.decide import (
    commit_rounds,
    describe_rounds,
    plan_rounds,
    run_rounds,
    unbeaten_where_open,
)
from runner.sweeping.strategies.tuners import ListTuner, SpaceTuner

log = logging.getLogger(__name__)


class Study(Strategy):
    """Tunes on `seed`. The best trial's score is flattered by being chosen, so only the seeds after it decide.

    The trials come from `tune.space` or `tune.lr_factors`, and the seeds from `decide.seeds` or `tune.seeds`.
    """

    name = "study"
    sections = frozenset({"tune", "decide"})

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        if (tune := plan.sections.tune) is None:
            raise UserError("A study needs a `tune` section. Start its file with `defaults: [study]`.")
        if tune.seeds and plan.sections.decide:
            raise UserError("tune.seeds and decide.seeds both give the number of seeds. Set only one.")
        self.refuse_axes(["seed"], "tune.seeds" if tune.seeds else "decide.seeds")
        self.refuse_axes(tune.space or ["lr_scale"], "tune.space" if tune.space else "tune.lr_factors")
        self._rounds = None if tune.seeds else plan_rounds(plan, first_seed=plan.samples[0].config.seed + 1)
        across = self._rounds.across if self._rounds else []
        self._tuner = SpaceTuner(plan, tune, across) if tune.space else ListTuner(plan, tune, across)
        self.most_seeds = self._rounds.seeds[-1] if self._rounds else tune.seeds
        self.most_runs = len(plan.arms) * self._tuner.most_trials + len(plan.samples) * self.most_seeds
        self.may_stop_early = bool(self._rounds) or self._tuner.may_widen

    def run(self, dispatcher: Dispatcher) -> None:
        plan, tuner = self.plan, self._tuner
        rounds = self._rounds and commit_rounds(self._rounds, plan, dispatcher.manifest, "final")
        best = {arm.point.arm: arm.best for arm in tuner.run(dispatcher)}
        for arm, values in best.items():
            log.info(f"Tuned {arm}: {' '.join(f'{key}={value:g}' for key, value in values.items())}")
        method = f"{tuner.method} {describe_rounds(rounds)}".strip() if rounds else tuner.method
        tuned = [
            replace(Trial.tuned_to(plan, point, best[point.arm]), role="final", method=method, tuning=tuner.tuning)
            for point in plan.samples
        ]
        finals = self.deciding(tuned)
        if rounds:
            run_rounds(rounds, plan, dispatcher, finals, self.going_on)
        else:
            offsets = range(1, self.most_seeds + 1)
            batch = [final.on_seed(plan, final.point.config.seed + offset) for offset in offsets for final in finals]
            dispatcher.run(batch, superseding=lambda job: True)

    def deciding(self, tuned: list[Trial]) -> list[Trial]:
        """Returns the jobs to run on each fresh seed, given each arm at its tuned values."""
        return tuned

    def going_on(self, comparison: Comparison) -> list[Arm]:
        """Returns the arms that get the next round's seeds."""
        return unbeaten_where_open(comparison)
