"""Equal tuning of every arm, with pruning and widening, and then seeds in rounds."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from runner.config import builtin, rules
from runner.config.tree import get
from runner.errors import UserError, nearest, some
from runner.jobs.job import Outcome
from runner.metrics import is_finite
from runner.status import SCORED
from runner.storage.directory import RunDirectory
from runner.sweeping.launching import Dispatcher, Trial
from runner.sweeping.plan import Plan, Point
from runner.sweeping.space import Span, factor_ranges
from runner.sweeping.strategies.base import goodness
from runner.sweeping.strategies.decide import Decide

log = logging.getLogger(__name__)

# Of the full schedule: a cut at a ninth loses the best trial half of the time, and a short schedule favours high lrs.
_CUT = Fraction(1, 3)
_FINISHED = Fraction(3, 8)
_WIDENINGS = 2
_RATES = ("lr_scale", "optimizer.lr")

Values = dict[str, float]


@dataclass(eq=False)
class _Tuning:
    arm: Point
    spans: dict[str, Span]  # all that has been searched
    next_spans: dict[str, Span]
    completed: list[Values] = field(default_factory=list)  # taken past the cut, even if they then diverged
    outcomes: list[tuple[Values, Outcome]] = field(default_factory=list)  # of the completed
    results: list[tuple[float, Values]] = field(default_factory=list)

    @property
    def best(self) -> Values:
        """Of equals the middle one, the furthest from trouble. If every trial diverged, the lowest values."""
        if not self.results:
            return {key: span.value_at(0) for key, span in self.spans.items()}
        highest = max(score for score, _ in self.results)
        top = sorted((values for score, values in self.results if score == highest), key=lambda v: list(v.values()))
        return top[(len(top) - 1) // 2]

    def second_choice(self, paused: Mapping[int, Values], count: int) -> list[int]:
        """`count` of the paused trials, which come in order of merit at the cut.

        The cut comes before the lr has decayed, so it can drop every lr above some value, the best one too. If the best
        finished trial has the highest or lowest lr of those finished, the choice is spread over the lrs beyond it.
        """
        beyond: list[int] = []
        if rate := next((key for key in _RATES if key in self.spans), None):
            best = self.best[rate]
            for sign in (1, -1):
                if not beyond and all(sign * values[rate] <= sign * best for values in self.completed):
                    beyond = [index for index, values in paused.items() if sign * values[rate] > sign * best]
            beyond.sort(key=lambda index: paused[index][rate])
        spread = [beyond[(place + 1) * len(beyond) // (count + 1)] for place in range(count)] if beyond else []
        return list(dict.fromkeys([*spread, *paused]))[:count]


class Study(Decide):
    _role, _seed_offset = "final", 1  # the trials' seed has flattered the values that it chose

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        tune = self.options("tune", {"trials": rules.whole(3), "space": factor_ranges})
        self._space, self._batches = tune["space"], [tune["trials"], *[max(3, tune["trials"] // 2)] * _WIDENINGS]
        self.refuse_axes(set(self._space), "tune.space")
        for key in self._space:
            if key not in builtin.known_keys() and all(get(arm.config.settings, key) is None for arm in plan.samples):
                raise UserError(f"tune.space names {key}, which no arm has.{nearest(key, builtin.known_keys())}")
        self._spans = [self._spans_of(arm) for arm in self.arms]

    @staticmethod
    def applies(plan: Plan) -> bool:
        return {"tune", "decide"} <= plan.sections.keys()

    @property
    def most_runs(self) -> int:
        return len(self.arms) * sum(self._batches) + super().most_runs

    def run(self, dispatcher: Dispatcher) -> None:
        self.fix_the_rounds(dispatcher)
        tunings = [_Tuning(arm, spans, spans) for arm, spans in zip(self.arms, self._spans, strict=True)]
        points = self._points(dispatcher.manifest.sweep.sobol_points)
        for number, count in enumerate(self._batches):
            # Every arm gets the extra trials, whichever of them lay at an edge.
            if number and not any([self._widen(tuning) for tuning in tunings]):  # noqa: C419
                break
            if not self._try(dispatcher, tunings, points[sum(self._batches[:number]) :][:count]):
                log.warning(
                    "Not every trial has ended, so the deciding runs wait: the arms would not be tuned equally."
                )
                return
        for tuning in tunings:
            dispatcher.discard([outcome for values, outcome in tuning.outcomes if values != tuning.best])
            log.info(f"Tuned {tuning.arm.arm}: {' '.join(f'{key}={value:g}' for key, value in tuning.best.items())}")
        self.run_rounds(dispatcher, [tuning.best for tuning in tunings])

    def _spans_of(self, arm: Point) -> dict[str, Span]:
        spans = {}
        for key, factors in self._space.items():
            if is_finite(own := get(arm.config.settings, key)) and own > 0 and not isinstance(own, bool):
                spans[key] = Span.around(own, factors)
            else:
                self.plan.warnings.append(f"{key} is not tuned for {arm.arm}, which has no value above 0 to multiply.")
        if not spans:
            raise UserError(f"{arm.arm} has none of the keys of tune.space above 0: {some(list(self._space))}.")
        for end in (0, 1):  # refused now, and not in mid-sweep
            self.plan.variant(arm, {key: span.value_at(end) for key, span in spans.items()}, list(spans))
        return spans

    def _points(self, notes: dict[str, Any]) -> list[dict[str, float]]:
        """Scrambled Sobol points, the same for every arm. Saved, because another SciPy may scramble otherwise."""
        saved, count = notes.setdefault(" ".join(self._space), []), sum(self._batches)
        if len(saved) < count:
            from scipy.stats import qmc

            saved += qmc.Sobol(len(self._space), seed=0).random_base2((count - 1).bit_length())[len(saved) :].tolist()
        return [dict(zip(self._space, point, strict=True)) for point in saved]

    def _try(self, dispatcher: Dispatcher, tunings: list[_Tuning], points: Sequence[Mapping[str, float]]) -> bool:
        """Runs the points up to the cut for every arm, and each arm's best to the end. False if it must wait."""
        candidates = [
            (tuning, {key: span.value_at(point[key]) for key, span in tuning.next_spans.items()})
            for tuning in tunings
            for point in points
        ]
        candidates = [one for index, one in enumerate(candidates) if one not in candidates[:index]]  # whole numbers
        trials = [self._tuning_trial(tuning, values) for tuning, values in candidates]
        outcomes = dispatcher.run([replace(trial, cut=_CUT) for trial in trials])
        if any(outcome.status not in SCORED and not _cut_of(outcome) for outcome in outcomes):
            return False
        scores = {i: score for i, outcome in enumerate(outcomes) if (score := _score_at_cut(outcome)) is not None}
        paused = {i: candidates[i] for i in sorted(scores, key=lambda index: -scores[index])}
        places = int(_FINISHED * len(points))
        for is_second, count in enumerate((places - places // 3, places // 3)):
            chosen = []
            for tuning in tunings:
                own = {index: values for index, (owner, values) in paused.items() if owner is tuning}
                chosen += tuning.second_choice(own, count) if is_second else list(own)[:count]
            finished = dispatcher.run([trials[index] for index in chosen]) if chosen else []
            if any(outcome.status not in SCORED for outcome in finished):
                return False
            for index, outcome in zip(chosen, finished, strict=True):
                tuning, values = paused.pop(index)
                tuning.completed.append(values)
                tuning.outcomes.append((values, outcome))
                if (score := goodness(outcome, None)) is not None:
                    tuning.results.append((score, values))
        dispatcher.prune(outcomes)
        return True

    def _tuning_trial(self, tuning: _Tuning, values: Values) -> Trial:
        untuned = {key: span.own for key, span in tuning.spans.items()}
        return Trial(self.plan.variant(tuning.arm, values, list(values)), "trial", untuned)

    def _widen(self, tuning: _Tuning) -> bool:
        """Aims the arm's next trials past each edge that its best lies at, if the key takes such values."""
        further = {}
        for key, span in tuning.spans.items():
            if (beyond := span.beyond(tuning.best[key])) and self._takes(tuning.arm, key, beyond):
                further[key] = beyond
                log.info(f"{tuning.arm.arm}: the best {key} is at an edge, so the range grows tenfold.")
        tuning.next_spans = tuning.spans | further
        tuning.spans = {key: span.joined(tuning.next_spans[key]) for key, span in tuning.spans.items()}
        return bool(further)

    def _takes(self, arm: Point, key: str, span: Span) -> bool:
        try:
            for end in (0, 1):
                self.plan.variant(arm, {key: span.value_at(end)}, [key])
        except UserError:
            return False
        return True


def _cut_of(outcome: Outcome) -> dict[str, Any] | None:
    return RunDirectory(outcome.directory).meta().get("cut")


def _score_at_cut(outcome: Outcome) -> float | None:
    """Never a later score, which a resumed study would have and an unbroken one would not."""
    if not (cut := _cut_of(outcome)):
        return goodness(outcome, None)  # it diverged, or stopped early, before the cut
    mode = RunDirectory(outcome.directory).settings()["monitor"]["mode"]
    return None if cut["value"] is None else cut["value"] * (1 if mode == "max" else -1)
