"""The strategy that tunes every arm equally, and then runs it at several budgets, from which its speed-up is read."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from runner.config.compose import chosen_options
from runner.errors import UserError, some
from runner.reports.arms import Arm
from runner.reports.comparison import Comparison
from runner.sweeping.dispatcher import Dispatcher, Trial
from runner.sweeping.plan import Plan, Point
from runner.sweeping.strategies.decide import require_rivals
from runner.sweeping.strategies.study import Study

_STEPS = "trainer.max_steps"
_LENGTHS = (_STEPS, "trainer.epochs")


class Speedup(Study):
    """Tunes at the largest budget only. All of an arm's budgets then have one lr, and so can share their steps."""

    name = "speedup"
    sections = frozenset({"tune", "decide", "speedup"})

    def __init__(self, plan: Plan) -> None:
        if not (plan.sections.speedup and plan.sections.equal_steps and plan.sections.tune):
            raise UserError("This sweep lacks the settings of a speed-up. Start its file with `defaults: [speedup]`.")
        self._fractions = sorted(set(plan.sections.speedup.budgets))
        super().__init__(plan)
        require_rivals(plan, plan.sections.across)
        if fixed := sorted(plan.sections.tune.space.keys() & {*_LENGTHS, "scheduler.warmup_fraction"}):
            raise UserError(f"This sweep sets the length and the warm-up, so take {some(fixed)} out of tune.space.")
        if any(point.config.monitor.patience for point in plan.samples):
            raise UserError("A run that stops early does not use its budget. Set monitor.patience=null.")
        if self._rounds and not self._rounds.baseline:
            self._rounds = structs.replace(self._rounds, baseline=plan.samples[0].arm)
        self._method = _describe(self._fractions, plan.samples)
        self.most_runs += len(plan.samples) * self.most_seeds * (len(self._fractions) - 1)

    def expand(self) -> None:
        self.refuse_axes(_LENGTHS, "one length, and its fractions in speedup.budgets")
        self.plan.expand(([*self._own_scheduler(row), *row] for row in self.plan.axes.grid()), every_fold=True)

    def run(self, dispatcher: Dispatcher) -> None:
        self.plan.samples = list(map(self._with_warmup_in_steps, self.plan.samples))
        super().run(dispatcher)

    def deciding(self, tuned: list[Trial]) -> list[Trial]:
        plan, trials = self.plan, []
        plan.varied.add(_STEPS)  # From here on, the budget names a job too.
        for trial in tuned:
            for steps in sorted({max(1, round(fraction * _length(trial.point))) for fraction in self._fractions}):
                point = plan.changed(trial.point, {_STEPS: steps})
                trials.append(replace(trial, point=point, method=f"{trial.method} {self._method}".strip()))
        return trials

    def going_on(self, comparison: Comparison) -> list[Arm]:
        """A speed-up needs each seed at every budget, so a whole workload goes on while its largest budget is open."""
        workloads = [blocks for blocks in comparison.workloads.values() if blocks[-1].decision.is_open]
        return [arm for blocks in workloads for block in blocks for arm in block.arms]

    def _own_scheduler(self, overrides: Sequence[str]) -> list[str]:
        """Returns the override that keeps a scheduler which the optimizer chooses, as optimizer=schedule_free does."""
        plan = self.plan
        own = chosen_options(plan.composed_alone(plan.point(overrides).choices.get("optimizer"))).get("scheduler")
        return [] if own == chosen_options(plan.composed_alone(None)).get("scheduler") else [f"scheduler={own}"]

    def _with_warmup_in_steps(self, point: Point) -> Point:
        """Returns the job with a warm-up that does not shrink with the budget."""
        if not (fraction := _warmup_fraction(point)):
            return point
        return self.plan.changed(point, {"scheduler.warmup_steps": int(fraction * _length(point))})


def _length(point: Point) -> int:
    assert point.config.trainer.max_steps, "equal_steps gives every job its length in steps."
    return point.config.trainer.max_steps


def _warmup_fraction(point: Point) -> float | None:
    """Returns the share of the steps that the job warms up for, or None if its warm-up is not given as a share."""
    scheduler = point.config.node("scheduler")
    is_a_share = scheduler.get("warmup_steps") is None and scheduler.get("warmup_epochs") is None
    return scheduler.get("warmup_fraction") if is_a_share else None


def _describe(fractions: Sequence[float], points: Sequence[Point]) -> str:
    """Returns the sentences on the budgets for a paper's method, and on the schedule if all arms have the same."""
    *shorter, longest = (f"{100 * fraction:g}%" for fraction in fractions)
    method = (
        f"Tuning used the full length. With the tuned values, each arm was then trained for {', '.join(shorter)} and "
        f"{longest} of those steps, and each of these runs completed its own schedule."
    )
    scheduler, *others = (point.config.node("scheduler") for point in points)
    if scheduler.get("name") != "wsd" or any(other != scheduler for other in others):
        return method
    share = _warmup_fraction(points[0])
    warmup = f"a warm-up for {100 * share:g}% of the full length at every budget" if share else "the warm-up"
    return (
        f"{method} After {warmup}, the learning rate stayed constant, and it fell linearly in the last "
        f"{100 * scheduler['decay_fraction']:g}% of a run's steps."
    )
