"""The ways to choose a sweep's jobs, one in each file."""

from runner.sweeping.plan import Plan
from runner.sweeping.strategies.base import Strategy
from runner.sweeping.strategies.decide import Decide
from runner.sweeping.strategies.fair import FairTuning
from runner.sweeping.strategies.grid import Grid
from runner.sweeping.strategies.search import Search
from runner.sweeping.strategies.study import Study

_STRATEGIES: list[type[Strategy]] = [Search, Study, Decide, FairTuning, Grid]  # the first that applies


def choose_strategy(plan: Plan) -> Strategy:
    """Refuses settings that the strategy cannot work with, before anything runs."""
    return next(kind for kind in _STRATEGIES if kind.applies(plan))(plan)
