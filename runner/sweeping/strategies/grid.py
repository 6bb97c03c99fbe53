"""Every combination of the axes, once."""

from runner.sweeping.launching import Dispatcher, Trial
from runner.sweeping.plan import Plan
from runner.sweeping.strategies.base import Strategy


class Grid(Strategy):
    @staticmethod
    def applies(plan: Plan) -> bool:
        return True

    @property
    def most_runs(self) -> int:
        return len(self.plan.samples)

    def run(self, dispatcher: Dispatcher) -> None:
        dispatcher.run([Trial(point) for point in self.plan.samples])
