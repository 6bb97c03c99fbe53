"""The same lr trials for every arm, and then fresh seeds at each arm's best lr."""

import logging

from runner.config import rules
from runner.status import SCORED
from runner.sweeping.launching import Dispatcher, Trial
from runner.sweeping.plan import Plan, Point
from runner.sweeping.strategies.base import Strategy, goodness

log = logging.getLogger(__name__)


class FairTuning(Strategy):
    """The best trial's score is flattered by being chosen, so only the fresh seeds decide."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.refuse_axes({"seed", "lr_scale"}, "tune.seeds and tune.lr_factors")
        tune = self.options("tune", {"lr_factors": rules.list_of(rules.positive, 2), "seeds": rules.whole(2)})
        self._factors, self._seeds = sorted(set(tune["lr_factors"])), tune["seeds"]

    @staticmethod
    def applies(plan: Plan) -> bool:
        return "tune" in plan.sections

    @property
    def most_runs(self) -> int:
        return len(self.arms) * len(self._factors) + len(self.plan.samples) * self._seeds

    def run(self, dispatcher: Dispatcher) -> None:
        arms = self.arms
        outcomes = dispatcher.run([self._trial(arm, factor, 0) for arm in arms for factor in self._factors])
        if any(outcome.status not in SCORED for outcome in outcomes):
            log.warning("Not every lr trial has ended, so the deciding runs wait: the arms would not be tuned equally.")
            return
        finals, scores = [], iter([goodness(outcome, "best") for outcome in outcomes])
        for arm in arms:
            own = {factor: score for factor in self._factors if (score := next(scores)) is not None}
            # Of equals it takes the middle one, the furthest from trouble.
            top = [factor for factor, score in own.items() if score == max(own.values())] or self._factors[:1]
            finals += [
                self._trial(job, top[(len(top) - 1) // 2], offset)
                for offset in range(1, self._seeds + 1)
                for job in self.folds[arm.arm]
            ]
        dispatcher.run(finals, superseding=lambda job: True)

    def _trial(self, arm: Point, factor: float, offset: int) -> Trial:
        values = {"lr_scale": float(f"{arm.config.lr_scale * factor:.10g}"), "seed": arm.config.seed + offset}
        point = self.plan.variant(arm, values, ["seed" if offset else "lr_scale"])
        return Trial(point, "final" if offset else "trial", {"lr_scale": arm.config.lr_scale})
