"""Groups runs into arms, estimates their differences and reaches a decision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from runner.errors import UserError
from runner.metrics import is_finite
from runner.reports.alike import require_same_data, require_same_sources
from runner.reports.arms import Arm, find_arm, group_into_arms
from runner.reports.runs import RunResult
from runner.reports.samples import sample_of
from runner.reports.scores import Measure, choose_measure
from runner.stats import statistics
from runner.stats.rounds import ALPHA, EQUIVALENCE_SEEDS, Decision, DecisionRule, Finding, judge
from runner.stats.statistics import Estimate
from runner.status import ENDED, SCORED, Status
from runner.storage.records import Rounds
from runner.storage.upgrade.verdicts import seeds_for_equivalence

DEFAULT_MARGIN = 0.01  # for a score from 0 to 1


@dataclass(frozen=True)
class Question:
    """The options of `compare`. An option that is left unset is inferred from the runs."""

    by: Sequence[str] = ()
    metric: str | None = None
    mode: str | None = None
    at: str | None = None
    baseline: str | None = None
    margin: float | None = None

    def __post_init__(self) -> None:
        if self.margin is not None and not (is_finite(self.margin) and self.margin > 0):
            raise UserError(f"The margin must be a number above 0, such as 0.01 for one point, not {self.margin!r}.")
        if self.at not in (None, "last", "best") or self.mode not in (None, "max", "min"):
            raise UserError("`at` is last or best, and `mode` is max or min.")

    @property
    def keys(self) -> list[str]:
        return [key for given in ([self.by] if isinstance(self.by, str) else self.by) for key in given.split(",")]


@dataclass
class Comparison:
    """The answer to one question about one set of runs. Every table, chart and sentence is a function of it."""

    measure: Measure
    arms: list[Arm]  # the leader first, and those with no score last
    runs: list[RunResult]
    rule: DecisionRule
    decision: Decision
    by: Sequence[str] = ()
    baseline: Arm | None = None
    notes: list[str] = field(default_factory=list)  # extra warnings that the caller adds

    @cached_property
    def scored(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.sample.scores]

    @property
    def reference(self) -> Arm:
        """The arm that differences are taken from."""
        return self.baseline or self.arms[0]

    @property
    def winner(self) -> str | None:
        return self.arms[0].label if self.decision.finding is Finding.WINNER else None

    @property
    def counts_images(self) -> bool:
        """Whether the intervals include the sampling error of the images."""
        return any(arm.sample.groups for arm in self.arms)

    @property
    def finished(self) -> list[RunResult]:
        return [run for arm in self.arms for run in arm.finished]

    @property
    def unscored(self) -> list[RunResult]:
        """The runs, apart from tuning trials, that have failed or have yet to end."""
        return [run for run in self.runs if run.status not in ENDED and not run.is_trial]

    @property
    def troubled(self) -> list[RunResult]:
        """The runs that have not finished, apart from diverged and pruned trials, which are normal in tuning."""
        return [run for run in self.runs if run.status not in (ENDED if run.is_trial else (Status.FINISHED,))]

    @property
    def survivors(self) -> list[Arm]:
        """The arms that are not beaten, with the leader first."""
        return self.arms[: len(self.decision.survivors)]

    def interval(self, arm: Arm) -> tuple[float, float] | None:
        found = statistics.level(arm.sample).interval(ALPHA) if arm.sample.scores else None
        return (max(0.0, found[0]), min(1.0, found[1])) if found and self.measure.is_fraction else found

    def gap(self, arm: Arm, other: Arm, test: bool = False) -> Estimate | None:
        """Returns the score of `arm` minus that of `other`, or None if they are one arm or either has no score."""
        first, second = (arm.test, other.test) if test else (arm.sample, other.sample)
        if arm is not other and first and second and first.scores and second.scores:
            return statistics.difference(first, second)
        return None

    def gap_interval(self, gap: Estimate | None) -> tuple[float, float] | None:
        """Returns the interval of a difference at the level that the decision uses, so that the two agree."""
        found = gap and gap.interval(self.rule.alpha)
        return (max(-1.0, found[0]), min(1.0, found[1])) if found and self.measure.is_fraction else found or None

    @cached_property
    def bound(self) -> float | None:
        """The one-sided confidence bound on how much better than the leader any arm is, or None if it is unknown."""
        if self.decision.finding in (Finding.NONE, Finding.WINNER):
            return 0.0 if self.winner else None
        leader, *others = (self.decision.samples[label] for label in self.decision.survivors)
        gaps = [statistics.difference(other, leader) for other in others]
        bound = max([0.0, *(gap.value + gap.half_width(2 * self.rule.alpha) for gap in gaps)])
        return bound if math.isfinite(bound) else None


def compare_runs(runs: Sequence[RunResult], question: Question = Question()) -> Comparison:
    started = [run for run in runs if run.settings]
    deciding = [run for run in started if not run.is_trial]
    measure = choose_measure(started, question.metric, question.mode, question.at)
    arms = group_into_arms(started, question.keys)
    require_same_data([run for arm in arms for run in arm.runs + arm.trials])
    for arm in arms:
        require_same_sources(arm.runs + arm.trials)
    _take_samples(arms, measure, pooling="data.fold" not in question.keys)

    rounds = _shared_rounds(deciding)
    is_monitored = measure.metric == next((run.settings.get("monitor.metric") for run in deciding), None)
    margin = question.margin or (is_monitored and rounds.margin) or (DEFAULT_MARGIN if measure.is_fraction else None)
    if measure.is_fraction and margin and margin >= 1:
        raise UserError(f"The margin is in the score's own units, so {margin:g} points is {margin / 100:g}.")
    revision = max((run.meta.defaults_revision for run in deciding), default=0)
    enough = rounds.equivalence_seeds or seeds_for_equivalence(revision) or EQUIVALENCE_SEEDS
    rule = DecisionRule(margin, tuple(rounds.seeds), rounds.first_seed, enough)
    decision = _decide(arms, measure, rule, runs)
    place = {label: index for index, label in enumerate(decision.survivors)}

    def rank(arm: Arm) -> tuple[float, float, str]:
        score = measure.sign * arm.sample.mean if arm.sample.scores else -math.inf
        return place.get(arm.label, math.inf), -score, arm.label

    arms.sort(key=rank)
    if question.baseline:
        baseline: Arm | None = arms[find_arm([arm.names for arm in arms], question.baseline, "--baseline")]
    else:
        baseline = next((arm for arm in arms if rounds.baseline in arm.names), None)
    return Comparison(measure, arms, list(runs), rule, decision, question.keys, baseline)


def _take_samples(arms: list[Arm], measure: Measure, pooling: bool) -> None:
    """Sets each arm's `sample`, and its `test` if it has test scores.

    With `pooling`, a seed needs every fold that any arm has at the same `data.folds`, so that all arms are scored on
    the same images.
    """
    tested = replace(measure, metric=f"test/{measure.name}")
    folds_at: dict[int, set[int | None]] = {}
    for run in (run for arm in arms for run in arm.runs):
        if pooling and (count := run.settings.get("data.folds")):
            folds_at.setdefault(count, set()).add(run.fold)
    for arm in arms:
        folds = {fold for run in arm.runs for fold in folds_at.get(run.settings.get("data.folds", 0), ())}
        arm.sample = sample_of(arm.runs, measure, folds)
        if measure.split == "val" and any(tested.of(run) is not None for run in arm.runs):
            arm.test = sample_of(arm.runs, tested, folds)
    # The images' sampling error counts for all arms or for none, so that the intervals of a table mean one thing.
    if not all(arm.sample.groups for arm in arms if set(arm.sample.scores) - arm.sample.diverged):
        for arm in arms:
            arm.sample, arm.test = replace(arm.sample, groups={}), arm.test and replace(arm.test, groups={})


def _shared_rounds(deciding: list[RunResult]) -> Rounds:
    """Returns the plan of rounds that the runs' sweep saved before its first run.

    If the runs have different plans, the result keeps only the largest number of rounds, with no seed counts. The arms
    are then compared on all their seeds, but the error rate is still divided among that many rounds.
    """
    saved = [run.sweep.rounds for run in deciding]
    if saved and saved[0] and all(rounds == saved[0] for rounds in saved):
        return saved[0]
    most = max((len(rounds.seeds) for rounds in saved if rounds), default=0)
    return Rounds(margin=None, seeds=[0] * most, baseline=None, first_seed=0)


def _decide(arms: list[Arm], measure: Measure, rule: DecisionRule, runs: Sequence[RunResult]) -> Decision:
    samples = {arm.label: arm.sample.signed(measure.sign) for arm in arms if arm.sample.scores}
    if len(samples) < 2 or not any(arm.finished for arm in arms):
        return Decision(Finding.NONE, [], {})
    waiting = [run for run in runs if run.status not in SCORED and not run.is_trial]
    decision = judge(samples, rule, bool(waiting))
    if len(samples) < len(arms) or (not rule.seed_counts and any(not run.settings for run in waiting)):
        return replace(decision, finding=Finding.UNDECIDED)  # An arm that has yet to run could beat them all.
    return decision


def compare_block(runs: Sequence[RunResult]) -> Comparison:
    """Compares all the runs with each other, whatever their conditions."""
    return compare_runs(runs)
