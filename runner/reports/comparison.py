"""Groups runs into arms, estimates their differences and reaches a decision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from runner.config.tree import get
from runner.errors import UserError, nearest, some
from runner.metrics import is_finite
from runner.reports.alike import require_same_data, require_same_sources
from runner.reports.arms import Parts, arms_of, label_of
from runner.reports.runs import Record
from runner.reports.scores import Measure, choose_measure, diverged_score, is_share, sample_of
from runner.stats import statistics
from runner.stats.rounds import ALPHA, Decision, Finding, Rule, judge
from runner.stats.statistics import Estimate, Sample
from runner.status import ENDED, SCORED, Status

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
class Arm:
    parts: Parts
    records: list[Record] = field(default_factory=list)  # the runs that are compared, without tuning trials
    trials: list[Record] = field(default_factory=list)
    sample: Sample = field(default_factory=lambda: Sample({}))
    test: Sample | None = None

    @property
    def label(self) -> str:
        return label_of(self.parts)

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.status == Status.FINISHED]

    @property
    def lr(self) -> float | None:
        """The lr of the arm's runs, or None unless they all have the same one."""
        lrs = {record.lr for record in self.records}
        return lrs.pop() if len(lrs) == 1 else None

    def count(self, status: Status) -> int:
        return sum(record.status == status for record in self.records)

    def typical(self, key: str) -> float | None:
        """Returns the mean of a summary's entry over the finished runs."""
        values = [value for record in self.finished if is_finite(value := get(record.summary, key))]
        return float(np.mean(values)) if values else None


@dataclass
class Comparison:
    measure: Measure
    arms: list[Arm]  # the leader first, and those with no score last
    records: list[Record]
    rule: Rule
    decision: Decision
    is_share: bool  # whether the score is a fraction from 0 to 1
    worst: float  # the score of a diverged run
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
    def unscored(self) -> list[Record]:
        """The runs, apart from tuning trials, that have failed or have yet to end."""
        return [record for record in self.records if record.status not in ENDED and record.role != "trial"]

    def arm(self, label: str) -> Arm:
        return next(arm for arm in self.arms if arm.label == label)

    def interval(self, arm: Arm) -> tuple[float, float] | None:
        found = statistics.level(arm.sample).interval(ALPHA) if arm.sample.scores else None
        return (max(0.0, found[0]), min(1.0, found[1])) if found and self.is_share else found

    def gap(self, arm: Arm, other: Arm, test: bool = False) -> Estimate | None:
        """Returns the score of `arm` minus that of `other`, or None if they are one arm or either has no score."""
        first, second = (arm.test, other.test) if test else (arm.sample, other.sample)
        usable = arm is not other and first and second and first.scores and second.scores
        return statistics.difference(first, second) if usable and first and second else None

    def words(self, amount: float, unit: bool = True) -> str:
        """Formats a difference for a sentence. If the score is a fraction, it is given in percentage points."""
        if not self.is_share:
            return f"{amount:.3g}"
        number = f"{100 * amount:.{2 if 0 < abs(amount) < 0.001 else 1}f}"
        return f"{number} points" if unit else number

    def gap_interval(self, gap: Estimate | None) -> tuple[float, float] | None:
        """Returns the interval of a difference at the level that the decision uses, so that the two agree."""
        found = gap and gap.interval(self.rule.alpha)
        return (max(-1.0, found[0]), min(1.0, found[1])) if found and self.is_share else found or None

    @cached_property
    def bound(self) -> float | None:
        """The one-sided confidence bound on how much better than the leader any arm is, or None if it is unknown."""
        if self.decision.finding in (Finding.NONE, Finding.WINNER):
            return 0.0 if self.winner else None
        leader, *others = (self.decision.samples[label] for label in self.decision.survivors)
        gaps = [statistics.difference(other, leader) for other in others]
        bound = max([0.0, *(gap.value + gap.half_width(2 * self.rule.alpha) for gap in gaps)])
        return bound if math.isfinite(bound) else None


def compare_runs(records: Sequence[Record], question: Question = Question()) -> Comparison:
    started = [record for record in records if record.settings]
    deciding = [record for record in started if record.role != "trial"]
    measure = choose_measure(started, question.metric, question.mode, question.at)
    by_label: dict[str, Arm] = {}
    for record, parts in _with_arms(deciding, [record for record in started if record.role == "trial"], question.keys):
        arm = by_label.setdefault(label_of(parts), Arm(parts))
        (arm.trials if record.role == "trial" else arm.records).append(record)
    arms = list(by_label.values())
    is_fraction, worst = is_share(measure, deciding), diverged_score(measure, deciding)
    require_same_data([record for arm in arms for record in arm.records + arm.trials])
    for arm in arms:
        require_same_sources(arm.records + arm.trials)
    _take_samples(arms, measure, worst, "data.fold" not in question.keys)

    rounds = _shared_rounds(deciding)
    is_monitored = measure.metric == next((record.settings.get("monitor.metric") for record in deciding), None)
    margin = question.margin or (is_monitored and rounds.get("margin")) or (DEFAULT_MARGIN if is_fraction else None)
    if is_fraction and margin and margin >= 1:
        raise UserError(f"The margin is in the score's own units, so {margin:g} points is {margin / 100:g}.")
    rule = Rule(margin, tuple(rounds.get("seeds", ())), rounds.get("first_seed", 0))
    decision = _decide(arms, measure, rule, records)
    place = {label: index for index, label in enumerate(decision.survivors)}
    arms.sort(
        key=lambda arm: (
            place.get(arm.label, math.inf),
            -measure.sign * arm.sample.mean if arm.sample.scores else math.inf,
            arm.label,
        )
    )
    comparison = Comparison(measure, arms, list(records), rule, decision, is_fraction, worst, question.keys)
    if question.baseline:
        comparison.baseline = arms[find_arm([names_of(arm) for arm in arms], question.baseline, "--baseline")]
    elif rounds.get("baseline"):
        comparison.baseline = next((arm for arm in arms if rounds["baseline"] in names_of(arm)), None)
    return comparison


def folds_of(arm: Arm, arms: Sequence[Arm]) -> set[int | None]:
    """Returns the folds that each seed of the arm must have, so that all arms are scored on the same images.

    These are the folds of every run, in any arm, that has the same `data.folds`.
    """
    counts = {record.settings.get("data.folds") for record in arm.records} - {None}
    return (
        {r.fold for other in arms for r in other.records if r.settings.get("data.folds") in counts} if counts else set()
    )


def names_of(arm: Arm) -> list[str]:
    """Returns the arm's label in this comparison, followed by the names that its sweep gave it."""
    return list(dict.fromkeys([arm.label, *filter(None, (record.sweep.get("arm") for record in arm.records))]))


def find_arm(names: Sequence[Sequence[str]], wanted: str, key: str) -> int:
    """Returns the index of the one arm that has the name `wanted`, or else has all of its words.

    A word is key=value, or the value alone. `key` names the option in the error that is raised unless exactly one arm
    fits.
    """

    def fits(name: str) -> bool:
        words = {*name.split(), *(word.partition("=")[2] for word in name.split())}
        return set(wanted.replace(",", " ").split()) <= words

    exact = [index for index, own in enumerate(names) if wanted in own]
    found = exact or [index for index, own in enumerate(names) if any(map(fits, own))]
    if len(found) != 1:
        labels = [names[index][0] for index in found or range(len(names))]
        hint = "" if found else nearest(wanted, labels)
        raise UserError(f"{key} {wanted!r} fits {len(found)} arms.{hint} Choose one of: {some(labels, 20)}.")
    return found[0]


def _with_arms(deciding: list[Record], trials: list[Record], by: Sequence[str]) -> list[tuple[Record, Parts]]:
    """Returns each record with its arm.

    Trials are included only if all the other runs are the finals of a tuned sweep. Beside any other run, they would
    make arms of their own.
    """
    records = deciding + trials if all(record.role == "final" for record in deciding) else deciding
    return list(zip(records, arms_of(records, by), strict=True))


def _take_samples(arms: list[Arm], measure: Measure, worst: float, pooling: bool) -> None:
    """Sets each arm's `sample`, and its `test` if it has test scores. With `pooling`, a seed needs all the folds."""
    tested = replace(measure, metric=f"test/{measure.metric.partition('/')[2]}")
    for arm in arms:
        folds = folds_of(arm, arms) if pooling else ()
        arm.sample = sample_of(arm.records, measure, worst, folds)
        if measure.split == "val" and any(tested.of(record) is not None for record in arm.records):
            arm.test = sample_of(arm.records, tested, worst, folds)
    # The images' sampling error counts for all arms or for none, so that the intervals of a table mean one thing.
    if not all(arm.sample.groups for arm in arms if set(arm.sample.scores) - arm.sample.diverged):
        for arm in arms:
            arm.sample, arm.test = replace(arm.sample, groups={}), arm.test and replace(arm.test, groups={})


def _shared_rounds(deciding: list[Record]) -> dict[str, Any]:
    """Returns the plan of rounds that the runs' sweep saved before its first run.

    If the runs have different plans, the result keeps only the largest number of rounds, with no seed counts. The arms
    are then compared on all their seeds, but the error rate is still divided among that many rounds.
    """
    saved = [record.sweep.get("rounds") for record in deciding]
    if all(one == saved[0] for one in saved):
        return (saved and saved[0]) or {}
    return {"seeds": [0] * max(len(one["seeds"]) for one in saved if one)}


def _decide(arms: list[Arm], measure: Measure, rule: Rule, records: Sequence[Record]) -> Decision:
    samples = {arm.label: arm.sample.signed(measure.sign) for arm in arms if arm.sample.scores}
    if len(samples) < 2 or not any(arm.finished for arm in arms):
        return Decision(Finding.NONE, [], {})
    waiting = [record for record in records if record.status not in SCORED and record.role != "trial"]
    decision = judge(samples, rule, bool(waiting))
    if len(samples) < len(arms) or (not rule.looks and any(not record.settings for record in waiting)):
        return replace(decision, finding=Finding.UNDECIDED)  # An arm that has yet to run could beat them all.
    return decision
