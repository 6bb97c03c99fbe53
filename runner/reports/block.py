"""Estimates the differences between the arms of one block, and reaches its decision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property

from runner.errors import UserError, some
from runner.reports.arms import Arm, Parts, by_value, label_of, listed
from runner.reports.columns import parts_of, varying_keys
from runner.reports.question import Question
from runner.reports.runs import RunResult, SharedSet
from runner.reports.samples import sample_of
from runner.reports.scores import MORE_CHANCES, Measure
from runner.reports.twins import differ_in_scoring, twins_among
from runner.stats import statistics
from runner.stats.rounds import ALPHA, EQUIVALENCE_SEEDS, Decision, DecisionRule, Finding, judge
from runner.stats.statistics import Estimate
from runner.status import ENDED, SCORED
from runner.storage.records import Rounds
from runner.storage.upgrade.verdicts import seeds_for_equivalence

DEFAULT_MARGIN = 0.01  # for a score from 0 to 1
_UNITS = {"trainer.max_steps": "step", "trainer.epochs": "epoch"}
_EVALUATION_RULE = ("monitor.patience", "trainer.eval_every_epochs", "trainer.eval_every_steps")


class Standing(StrEnum):
    """How an arm fares in a block."""

    WINS = auto()
    TIES = auto()  # It is one of several that are not beaten.
    LOSES = auto()
    MISSING = auto()  # It has no score there.
    UNRANKED = auto()  # It has a score, but the block has no ranking.


@dataclass(eq=False)
class Block:
    """The arms that ran under one set of conditions, and what their scores show."""

    measure: Measure
    arms: list[Arm]  # the leader first, and those with no score last
    runs: list[RunResult]
    rule: DecisionRule
    decision: Decision
    by: Sequence[str] = ()
    # The rest says where the block stands among the others.
    baseline: Arm | None = None
    workload: str = ""
    budget: Parts = field(default_factory=dict)
    is_short: bool = False  # whether the arms of its workload also compete at a larger budget
    absent: list[str] = field(default_factory=list)  # the arms that ran only in other blocks
    suffix: str = ""  # ends the names of its tables and figures

    @property
    def budget_label(self) -> str:
        return label_of(self.budget) if self.budget else ""

    @property
    def label(self) -> str:
        return f"{self.workload} {self.budget_label}".strip() or label_of({})

    @property
    def title(self) -> str:
        """The block's name in a sentence or a caption, such as "data=digits at 200 steps"."""
        return " at ".join(filter(None, [self.workload, budget_words([self])])) or self.label

    def arm(self, label: str) -> Arm | None:
        return self._arms_by_label.get(label)

    @cached_property
    def _arms_by_label(self) -> dict[str, Arm]:
        return {arm.label: arm for arm in self.arms}

    def standing(self, label: str) -> Standing:
        arm, survivors = self.arm(label), self.decision.survivors
        if not arm or not arm.sample.scores:
            return Standing.MISSING
        if self.winner:
            return Standing.WINS if label == self.winner else Standing.LOSES
        if self.decision.finding is Finding.NONE and (not survivors or favoured_over(self.arms, self.measure)):
            return Standing.UNRANKED
        if label in self.decision.dropped:
            return Standing.LOSES
        if len(survivors) < 2 or self.is_waiting or self.lacks_seeds:
            return Standing.UNRANKED
        return Standing.TIES

    @property
    def lacks_seeds(self) -> bool:
        """Whether too few seeds have run to say anything about the noise."""
        return self.decision.finding is Finding.UNDECIDED and not self.is_waiting and self.bound is None

    @cached_property
    def is_waiting(self) -> bool:
        """Whether runs that have no score hold up the decision.

        A sweep in rounds waits for every run. Any other waits only for those that have yet to start.
        """
        waits = any(self.rule.seed_counts or not run.settings for run in self.unscored)
        return self.decision.finding is Finding.UNDECIDED and (waits or len(self.scored) < len(self.arms))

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
    def shared_set(self) -> SharedSet | None:
        """The set on which `compare --on` scored the runs, if it did."""
        return next((run.rescoring.on for run in self.runs if run.rescoring), None)

    @property
    def finished(self) -> list[RunResult]:
        return [run for arm in self.arms for run in arm.finished]

    @property
    def unscored(self) -> list[RunResult]:
        """The runs, apart from tuning trials, that have failed or have yet to end."""
        return [run for run in self.runs if run.status not in ENDED and not run.is_trial]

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
        found = gap.interval(self.rule.alpha) if gap else None
        return (max(-1.0, found[0]), min(1.0, found[1])) if found and self.measure.is_fraction else found

    @cached_property
    def bound(self) -> float | None:
        """The one-sided confidence bound on how much better than the leader any arm is, or None if it is unknown."""
        return self.most_better(2 * self.rule.alpha)

    def most_better(self, alpha: float) -> float | None:
        """Returns how far above the leader any survivor's interval at this level reaches, if that is known."""
        if self.decision.finding in (Finding.NONE, Finding.WINNER):
            return 0.0 if self.winner else None
        leader, *others = (self.decision.samples[label] for label in self.decision.survivors)
        gaps = [statistics.difference(other, leader) for other in others]
        bound = max([0.0, *(gap.value + gap.half_width(alpha) for gap in gaps)])
        if not math.isfinite(bound):
            return None
        return min(bound, 1.0) if self.measure.is_fraction else bound


def budget_words(blocks: Sequence[Block]) -> str:
    """Names some budgets of one workload: "50 and 100 steps", or by their settings if nothing plainer is known."""
    keys = list(blocks[0].budget)
    if len(keys) == 1 and keys[0] in _UNITS:
        values = [block.budget[keys[0]] for block in blocks]
        return f"{listed(values, most=12)} {_UNITS[keys[0]]}{'' if values == ['1'] else 's'}"
    steps = [{run.summary.step for run in block.finished} for block in blocks]
    if keys and all(len(own) == 1 for own in steps):
        return f"{listed([str(own.pop()) for own in steps], most=12)} steps"
    return " or ".join(block.budget_label for block in blocks if keys)


def judge_block(arms: list[Arm], runs: Sequence[RunResult], measure: Measure, question: Question) -> Block:
    """Takes the arms' samples and ranks them. `runs` also holds those in no arm, which the block may be waiting for."""
    deciding = [run for arm in arms for run in arm.runs]
    _take_samples(arms, measure, question.arm_keys)
    rounds = shared_rounds(deciding)
    is_monitored = measure.metric == next((run.settings.get("monitor.metric") for run in deciding), None)
    margin = question.margin or (is_monitored and rounds.margin) or (DEFAULT_MARGIN if measure.is_fraction else None)
    if measure.is_fraction and margin and margin >= 1:
        raise UserError(f"The margin is in the score's own units, so {margin:g} points is {margin / 100:g}.")
    revision = max((run.meta.defaults_revision for run in deciding), default=0)
    enough = rounds.equivalence_seeds or seeds_for_equivalence(revision) or EQUIVALENCE_SEEDS
    rule = DecisionRule(margin, tuple(rounds.seeds), rounds.first_seed, enough, level=rounds.alpha)
    decision = _decide(arms, measure, rule, runs)
    place = {label: index for index, label in enumerate(decision.survivors)}

    def rank(arm: Arm) -> tuple[float, float, list[str | float]]:
        score = measure.sign * arm.sample.mean if arm.sample.scores else -math.inf
        return place.get(arm.label, math.inf), -score, by_value(arm.label)

    return Block(measure, sorted(arms, key=rank), list(runs), rule, decision, question.arm_keys)


def _take_samples(arms: list[Arm], measure: Measure, by: Sequence[str]) -> None:
    """Sets each arm's `sample`, and its `test` if it has test scores.

    Unless the folds are the arms, a seed needs every fold that any arm has at the same `data.folds`, so that all arms
    are scored on the same images.
    """
    counted = _balanced(arms, by) if by else [arm.runs for arm in arms]
    tested = replace(measure, metric=f"test/{measure.name}")
    folds_at: dict[int, set[int | None]] = {}
    for run in (run for arm in arms for run in arm.runs):
        if "data.fold" not in by and (count := run.settings.get("data.folds")):
            folds_at.setdefault(count, set()).add(run.fold)
    for arm, runs in zip(arms, counted, strict=True):
        folds = {fold for run in arm.runs for fold in folds_at.get(run.settings.get("data.folds", 0), ())}
        arm.sample = sample_of(runs, measure, folds)
        if measure.split == "val" and any(tested.of(run) is not None for run in arm.runs):
            arm.test = sample_of(runs, tested, folds)
    # The images' sampling error counts for all arms or for none, so that the intervals of a table mean one thing.
    if not all(arm.sample.groups for arm in arms if set(arm.sample.scores) - arm.sample.diverged):
        for arm in arms:
            arm.sample, arm.test = replace(arm.sample, groups={}), arm.test and replace(arm.test, groups={})


def _balanced(arms: list[Arm], by: Sequence[str]) -> list[list[RunResult]]:
    """Returns the runs that count in each arm of --by, which averages over the other settings that vary within it.

    The averages compare only if every arm has the same mix of those settings, and a seed needs all of them.
    """
    mixes, counted = {}, []
    for arm in arms:
        variants = list(map(label_of, parts_of(arm.runs)))
        mixes[arm.label] = frozenset(variants)
        done = {(run.seed, variant) for run, variant in zip(arm.runs, variants, strict=True) if run.status in SCORED}
        counted.append([run for run in arm.runs if all((run.seed, one) in done for one in mixes[arm.label])])
    if len(set(filter(None, mixes.values()))) > 1:
        label, mix = max(mixes.items(), key=lambda item: len(item[1]))
        raise UserError(
            f"--by {','.join(by)} would average {label} over {some(sorted(mix, key=by_value), 4)}, and another arm "
            "over other settings, so a difference could come from those. Name them too, with --by or --across."
        )
    return counted


def shared_rounds(deciding: list[RunResult]) -> Rounds:
    """Returns the plan of rounds that the runs' sweep saved before its first run.

    If the runs have different plans, or were scored anew, the result keeps only the largest number of rounds, with no
    seed counts. The arms are then compared on all their seeds, but the error rate is still divided among those rounds.
    """
    saved = [run.sweep.rounds for run in deciding]
    if saved and saved[0] and not deciding[0].rescoring and all(rounds == saved[0] for rounds in saved):
        return saved[0]
    most = max((len(rounds.seeds) for rounds in saved if rounds), default=0)
    return Rounds(margin=None, seeds=[0] * most, baseline=None, first_seed=0)


def _decide(arms: list[Arm], measure: Measure, rule: DecisionRule, runs: Sequence[RunResult]) -> Decision:
    samples = {arm.label: arm.sample.signed(measure.sign) for arm in arms if arm.sample.scores}
    if len(samples) < 2 or not any(arm.finished for arm in arms):
        return Decision(Finding.NONE, [], {})
    waiting = [run for run in runs if run.status not in SCORED and not run.is_trial]
    decision = judge(samples, rule, bool(waiting))
    begun = {run.sweep.arm for arm in arms for run in arm.runs}
    is_planned = [rule.seed_counts and run.sweep.arm in begun for run in waiting if not run.settings]
    if len(samples) < len(arms) or not all(is_planned):
        return replace(decision, finding=Finding.UNDECIDED)  # An arm that has yet to run could beat them all.
    by_label = {arm.label: arm for arm in arms}
    unbeaten = [by_label[label] for label in decision.survivors]
    if decision.finding is Finding.WINNER:
        is_void = favoured_over([unbeaten[0], *(arm for arm in arms if arm is not unbeaten[0])], measure) is not None
    else:  # That an experiment equals itself is no finding, and more seeds would not make it one.
        twins = twins_among(unbeaten)
        is_void = bool(twins) and len(twins[0]) == len(unbeaten) and not differ_in_scoring(unbeaten)
    return replace(decision, finding=Finding.NONE) if is_void else decision


def favoured_over(arms: Sequence[Arm], measure: Measure) -> Arm | None:
    """Returns an arm over which the first has an edge that the user did not choose: its score is the best of more.

    Early stopping scores a run at its best step. That is fair among arms that evaluate and stop by the same rule.
    """
    leader, *others = arms
    if measure.is_chosen_best or measure.split != "val" or not leader.finished:
        return None
    for arm in others:
        has_fewer = arm.finished and measure.chances(leader.finished) > MORE_CHANCES * measure.chances(arm.finished)
        if has_fewer and set(_EVALUATION_RULE).intersection(varying_keys(leader.finished + arm.finished)):
            return arm
    return None
