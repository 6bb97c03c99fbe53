"""The ways to choose a sweep's jobs, one in each file."""

from runner.errors import UserError
from runner.sweeping.plan import MAX_JOBS, Plan
from runner.sweeping.strategies.base import Strategy
from runner.sweeping.strategies.decide import Decide
from runner.sweeping.strategies.fair import FairTuning
from runner.sweeping.strategies.grid import Grid
from runner.sweeping.strategies.search import Search
from runner.sweeping.strategies.study import Study

_STRATEGIES: list[type[Strategy]] = [Search, Study, Decide, FairTuning, Grid]  # the first that applies


def choose_strategy(plan: Plan) -> Strategy:
    """Refuses settings that the strategy cannot work with, before anything runs."""
    strategy = next(kind for kind in _STRATEGIES if kind.applies(plan))(plan)
    if strategy.most_runs > MAX_JOBS:
        raise UserError(
            f"This sweep could run {strategy.most_runs:,} jobs, and the limit is {MAX_JOBS:,}. Ask for fewer arms, "
            "trials or seeds."
        )
    return strategy
