"""The ways to choose a sweep's jobs, one in each file."""

from runner.errors import UserError, nearest
from runner.storage.directory import load_sweep
from runner.sweeping.axes import MAX_JOBS
from runner.sweeping.plan import Plan
from runner.sweeping.strategies.base import Strategy
from runner.sweeping.strategies.decide import Decide
from runner.sweeping.strategies.grid import Grid
from runner.sweeping.strategies.search import Search
from runner.sweeping.strategies.speedup import Speedup
from runner.sweeping.strategies.study import Study

STRATEGIES: dict[str, type[Strategy]] = {kind.name: kind for kind in (Grid, Decide, Study, Speedup, Search)}


def choose_strategy(plan: Plan) -> Strategy:
    """Returns the strategy that the sweep names. It refuses settings that it cannot work with, before anything runs."""
    kind, sections = _named(plan), plan.sections.given
    if not sections <= kind.sections and (saved := load_sweep(plan.directory)):
        kind = STRATEGIES.get(saved.strategy, kind)  # A sweep that has begun has recorded whose sections they are.
    if not sections <= kind.sections:
        fitting = next(other for other in STRATEGIES.values() if sections <= other.sections)
        raise UserError(
            f"This sweep's strategy is {kind.name}, which takes no `{min(sections - kind.sections)}` section. Write "
            f"`strategy: {fitting.name}` in the sweep's file, and choose no other hydra/sweeper."
        )
    strategy = kind(plan)
    if strategy.most_runs > MAX_JOBS:
        raise UserError(
            f"This sweep could run {strategy.most_runs:,} jobs, and the limit is {MAX_JOBS:,}. Ask for fewer arms, "
            "trials or seeds."
        )
    return strategy


def _named(plan: Plan) -> type[Strategy]:
    """Returns the strategy that Hydra's sweeper or else the sweep's file names."""
    sweeper = plan.config.hydra.sweeper
    if not sweeper.get("_target_", "BasicSweeper").endswith("BasicSweeper"):
        raise UserError(
            "hydra.sweeper._target_ is not supported: the runner chooses the jobs itself. Leave the key out, and set "
            "hydra/sweeper=optuna for a search."
        )
    name = sweeper.get("strategy") or plan.sections.strategy
    if name not in STRATEGIES:
        raise UserError(
            f"There is no strategy={name}.{nearest(name, STRATEGIES)} Choose from: {', '.join(STRATEGIES)}."
        )
    return STRATEGIES[name]
