"""Tunes a study's arms on their first fold: at a fixed list of points, or at points drawn from a space."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction

from runner.config import builtin
from runner.config.sweep_sections import TuneSection
from runner.config.tree import get
from runner.errors import UserError, nearest, some
from runner.jobs.job import Outcome
from runner.metrics import is_finite
from runner.reports.runs import LR_KEYS
from runner.storage.directory import RunDirectory
from runner.storage.records import Sweep, Tuning
from runner.sweeping.blocks import blocks_of
from runner.sweeping.dispatcher import Dispatcher, Trial
from runner.sweeping.plan import Plan, Point
from runner.sweeping.strategies.base import require_ended, signed_score

log = logging.getLogger(__name__)

# Trials pause at this fraction of the full schedule. A cut at a ninth loses the best trial half of the time, and a
# shorter schedule would favour high lrs.
_CUT = Fraction(1, 3)
_FINISHED = Fraction(3, 8)  # the fraction of the trials that go on past the cut
_EDGE = 0.15  # the fraction of a range, on a log scale, that counts as its end
_WIDENINGS = 2
_LIST_STEP = 3  # A list of lrs grows by this factor beyond its end.
_WAITING = "Not every trial has ended, so the deciding runs wait: the arms would not be tuned equally."

Values = dict[str, float]


@dataclass(frozen=True)
class Span:
    """The range of one key, in powers of ten of the arm's own value."""

    own: float
    low: float
    high: float

    def value_at(self, fraction: float) -> float:
        value = self.own * 10 ** (self.low + fraction * (self.high - self.low))
        return max(1, round(value)) if isinstance(self.own, int) else float(f"{value:.3g}")

    def beyond(self, value: float) -> "Span | None":
        """Returns the span from the value to ten times past the end that it lies near, or None if it lies inside."""
        place = math.log10(value / self.own)
        if place < self.low + _EDGE * (self.high - self.low):
            return replace(self, low=self.low - 1, high=place)
        if place > self.high - _EDGE * (self.high - self.low):
            return replace(self, low=place, high=self.high + 1)
        return None

    def joined(self, other: "Span") -> "Span":
        return replace(self, low=min(self.low, other.low), high=max(self.high, other.high))


@dataclass(frozen=True)
class Result:
    """A trial that has run to its end, or has diverged."""

    values: Values
    outcome: Outcome
    score: float | None  # Higher is better.


@dataclass
class ArmTuning:
    """One arm's tuning so far."""

    point: Point
    spans: dict[str, Span] = field(default_factory=dict)  # all that has been searched
    next_spans: dict[str, Span] = field(default_factory=dict)  # where the next trials go
    results: list[Result] = field(default_factory=list)
    paused: list[Values] = field(default_factory=list)  # this batch's trials at the cut, the best first
    block: int = 0

    @property
    def best(self) -> Values:
        """The best trial's values, or the lowest ones if every trial diverged.

        Among equals it is the middle one, which is the furthest from trouble.
        """
        if not (scores := [result.score for result in self.results if result.score is not None]):
            lowest = {key: span.value_at(0) for key, span in self.spans.items()}
            return lowest or {"lr_scale": min(result.values["lr_scale"] for result in self.results)}
        top = [result.values for result in self.results if result.score == max(scores)]
        return sorted(top, key=lambda values: list(values.values()))[(len(top) - 1) // 2]

    def second_choice(self, count: int) -> list[Values]:
        """Returns `count` more of the paused trials to finish.

        The cut comes before the lr has decayed, so it can drop every lr above some value, the best one too. If the best
        finished trial has the highest or lowest lr of those finished, the choice is spread over the lrs beyond it.
        """
        beyond: list[Values] = []
        if lr := next((key for key in LR_KEYS if key in self.spans), None):
            best = self.best[lr]
            for sign in (1, -1):
                if not beyond and all(sign * result.values[lr] <= sign * best for result in self.results):
                    beyond = [values for values in self.paused if sign * values[lr] > sign * best]
            beyond.sort(key=lambda values: values[lr])
        spread = [beyond[(place + 1) * len(beyond) // (count + 1)] for place in range(count)] if beyond else []
        return _distinct([*spread, *self.paused])[:count]


def _finish(plan: Plan, dispatcher: Dispatcher, chosen: list[tuple[ArmTuning, Values]], at: str | None) -> None:
    """Runs each arm with these values to the end, and adds the results to the arm."""
    outcomes = dispatcher.run([Trial.tuned_to(plan, arm.point, values) for arm, values in chosen])
    require_ended(outcomes, _WAITING)
    for (arm, values), outcome in zip(chosen, outcomes, strict=True):
        arm.paused = [other for other in arm.paused if other != values]
        arm.results.append(Result(values, outcome, signed_score(outcome, at)))


def _arms_to_tune(plan: Plan, across: Sequence[str] | None) -> list[ArmTuning]:
    blocks = enumerate(blocks_of(plan, across))
    return [ArmTuning(point, block=number) for number, points in blocks for point in points]


def _in_blocks_where(is_at_an_edge: Callable[[ArmTuning], bool], arms: list[ArmTuning]) -> list[ArmTuning]:
    """Returns the arms that get more trials. Tuning must stay equal, so these are all arms of a block, or none."""
    blocks = {arm.block for arm in arms if is_at_an_edge(arm)}
    return [arm for arm in arms if arm.block in blocks]


class ListTuner:
    """Runs every arm to the end at each factor of its own lr_scale, and extends the list past a best lr at its end."""

    tuning = Tuning("tune.lr_factors", edge=0.0)

    def __init__(self, plan: Plan, tune: TuneSection, across: Sequence[str] | None) -> None:
        self._plan, self._factors, self._across = plan, sorted(set(tune.lr_factors)), across
        self._widenings = 0 if "tune.lr_factors" in plan.axes.overrides else tune.widenings  # A typed list is meant.
        self.most_trials, self.may_widen = len(self._factors) + self._widenings, self._widenings > 0
        self.method = ""
        if self.may_widen:
            self.method = (
                f"If an arm's best learning rate was its highest or lowest, it tried one {_LIST_STEP} times further, "
                f"and each other arm tried one more beside its best, up to {self._widenings} times."
            )

    def run(self, dispatcher: Dispatcher) -> list[ArmTuning]:
        arms = searching = _arms_to_tune(self._plan, self._across)
        self._try(dispatcher, [(arm, arm.point.config.lr_scale * factor) for arm in arms for factor in self._factors])
        for _ in range(self._widenings):
            if searching := _in_blocks_where(lambda arm: None in _neighbours(arm), searching):
                self._try(dispatcher, [(arm, _next_scale(arm)) for arm in searching])
        return arms

    def _try(self, dispatcher: Dispatcher, scales: list[tuple[ArmTuning, float]]) -> None:
        _finish(self._plan, dispatcher, [(arm, {"lr_scale": float(f"{scale:.10g}")}) for arm, scale in scales], "best")


def _neighbours(arm: ArmTuning) -> tuple[float | None, float | None]:
    """Returns the nearest lr_scale that was tried below the best one, and the nearest above it."""
    best, tried = arm.best["lr_scale"], [result.values["lr_scale"] for result in arm.results]
    return max((s for s in tried if s < best), default=None), min((s for s in tried if s > best), default=None)


def _next_scale(arm: ArmTuning) -> float:
    """Returns an lr_scale beyond the best one if that lies at an end, and else in the wider gap beside it."""
    best, (below, above) = arm.best["lr_scale"], _neighbours(arm)
    if below is None or above is None:
        return best / _LIST_STEP if below is None else best * _LIST_STEP
    return float(f"{math.sqrt(best * (below if best / below > above / best else above)):.3g}")


class SpaceTuner:
    """Tries the same Sobol points in every arm's ranges, prunes most of them, and widens a range that is too narrow."""

    tuning = Tuning("tune.space", edge=0.0)
    may_widen = True
    method = (
        "The trials were scrambled Sobol points on a log scale around each arm's default. All ran a third of the "
        "schedule, and three eighths finished: the best at that point, and some with learning rates beyond the best "
        "finished trial's if that was the highest or lowest. A range whose best trial lay near an end was extended "
        "tenfold, at most twice."
    )

    def __init__(self, plan: Plan, tune: TuneSection, across: Sequence[str] | None) -> None:
        self._plan, self._space, self._across = plan, tune.space, across
        self._batches = [tune.trials, *[max(3, tune.trials // 2)] * _WIDENINGS]
        self.most_trials = sum(self._batches)
        for key in tune.space:
            if key not in builtin.known_keys() and all(get(p.config.settings, key) is None for p in plan.samples):
                raise UserError(f"tune.space names {key}, which no arm has.{nearest(key, builtin.known_keys())}")
        self._spans = {name: self._spans_of(point) for name, point in plan.arms.items()}

    def run(self, dispatcher: Dispatcher) -> list[ArmTuning]:
        arms = searching = _arms_to_tune(self._plan, self._across)
        for arm in arms:
            arm.spans = arm.next_spans = self._spans[arm.point.arm]
        points = self._sobol_points(dispatcher.manifest.sweep)
        for number, count in enumerate(self._batches):
            if number and not (searching := _in_blocks_where(self._widen, searching)):
                break
            self._run_batch(dispatcher, searching, points[:count])
            points = points[count:]
        for arm in arms:
            dispatcher.discard([result.outcome for result in arm.results if result.values != arm.best])
        return arms

    def _spans_of(self, point: Point) -> dict[str, Span]:
        spans = {}
        for key, (low, high) in self._space.items():
            if is_finite(own := get(point.config.settings, key)) and own > 0 and not isinstance(own, bool):
                spans[key] = Span(own, math.log10(low), math.log10(high))
            else:
                log.info(f"{key} is not tuned for {point.arm}, which has no value above 0 to multiply.")
        if not spans:
            raise UserError(f"{point.arm} has none of the keys of tune.space above 0: {some(list(self._space))}.")
        self._validate_ends(point, spans)
        return spans

    def _validate_ends(self, point: Point, spans: Mapping[str, Span]) -> None:
        """Raises UserError unless the keys accept both ends of their spans, so that no trial is refused later."""
        for end in (0, 1):
            self._plan.variant(point, {key: span.value_at(end) for key, span in spans.items()})

    def _sobol_points(self, sweep: Sweep) -> list[Values]:
        """Returns points in the unit cube. The sweep saves them, because another SciPy may scramble otherwise."""
        saved = sweep.sobol_points.setdefault(" ".join(self._space), [])
        if len(saved) < self.most_trials:
            from scipy.stats import qmc

            drawn = qmc.Sobol(len(self._space), seed=0).random_base2((self.most_trials - 1).bit_length())
            saved += drawn[len(saved) :].tolist()
        return [dict(zip(self._space, point, strict=True)) for point in saved]

    def _run_batch(self, dispatcher: Dispatcher, arms: list[ArmTuning], points: list[Values]) -> None:
        """Runs the points up to the cut for every arm, finishes the most promising, and prunes the rest."""
        plan, candidates = self._plan, []
        for arm in arms:
            arm.paused = []
            scaled = [{key: span.value_at(point[key]) for key, span in arm.next_spans.items()} for point in points]
            candidates += [(arm, values) for values in _distinct(scaled)]  # Rounding can make two points equal.
        trials = [replace(Trial.tuned_to(plan, arm.point, values), cut=_CUT) for arm, values in candidates]
        at_cut = dispatcher.run(trials)
        require_ended([outcome for outcome in at_cut if not RunDirectory(outcome.directory).meta().cut], _WAITING)
        scores = {index: score for index, outcome in enumerate(at_cut) if (score := _score_at_cut(outcome)) is not None}
        for index in sorted(scores, key=lambda index: -scores[index]):
            arm, values = candidates[index]
            arm.paused.append(values)

        places = int(_FINISHED * len(points))
        first, second = places - places // 3, places // 3
        _finish(plan, dispatcher, [(arm, values) for arm in arms for values in arm.paused[:first]], None)
        _finish(plan, dispatcher, [(arm, values) for arm in arms for values in arm.second_choice(second)], None)
        dispatcher.prune(at_cut)

    def _widen(self, arm: ArmTuning) -> bool:
        """Aims the arm's next trials past each edge that its best trial lies at, and returns whether there was one."""
        further = {}
        for key, span in arm.spans.items():
            if beyond := span.beyond(arm.best[key]):
                with suppress(UserError):  # The key takes no such values, as a momentum takes none above 1.
                    self._validate_ends(arm.point, {key: beyond})
                    further[key] = beyond
                    log.info(f"{arm.point.arm}: the best {key} is at an edge, so the range grows tenfold.")
        arm.next_spans = arm.spans | further
        arm.spans = {key: span.joined(arm.next_spans[key]) for key, span in arm.spans.items()}
        return bool(further)


def _distinct(points: list[Values]) -> list[Values]:
    return [values for index, values in enumerate(points) if values not in points[:index]]


def _score_at_cut(outcome: Outcome) -> float | None:
    """Returns the signed score at the cut. A later one would tell a resumed study from an unbroken one."""
    run = RunDirectory(outcome.directory)
    if not (cut := run.meta().cut):
        return signed_score(outcome, None)  # The trial diverged, or stopped early, before the cut.
    sign = 1 if run.settings()["monitor"]["mode"] == "max" else -1
    return None if cut.value is None else sign * cut.value
