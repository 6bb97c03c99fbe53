"""Decides which arms are beaten, and whether one wins or the rest are equivalent. Higher scores are better."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from runner.stats.statistics import Estimate, Sample, difference

ALPHA = 0.05
# Fewer seeds too often miss an arm's rare bad runs, and so show it closer to the others than it is.
EQUIVALENCE_SEEDS = 20
# For the same reason, a sweep in rounds spends at most a third of ALPHA on one test of equivalence.
_EQUIVALENCE_SHARES = 3


class Finding(StrEnum):
    WINNER = auto()
    EQUIVALENT = auto()
    UNDECIDED = auto()
    NONE = auto()  # There is nothing to compare.


@dataclass(frozen=True)
class DecisionRule:
    margin: float | None
    seed_counts: tuple[int, ...] = ()  # The arms are compared after each of these numbers of seeds, or else once.
    first_seed: int = 0
    equivalence_seeds: int = EQUIVALENCE_SEEDS  # Arms are called equivalent only if each has this many.
    level: float | None = None  # of each comparison. With it, an arm that the leader beats rests: see `judge`.

    @property
    def alpha(self) -> float:
        """The significance level of one comparison. Without a `level`, ALPHA is divided equally among them."""
        return self.level or ALPHA / max(1, len(self.seed_counts))

    @property
    def equivalence_alpha(self) -> float:
        """The level of each one-sided test of equivalence. Rounds with too few seeds for that need no share of it."""
        tests = sum(count >= self.equivalence_seeds for count in self.seed_counts)
        return max(self.level, ALPHA / max(_EQUIVALENCE_SHARES, tests)) if self.level else self.alpha


def level_of_each(seed_counts: Sequence[int]) -> float:
    """Returns the level at which to compare after each of these numbers of seeds, so that all stay within ALPHA.

    A comparison reuses the seeds of the one before, and so adds little risk if it adds few. To first order that risk is
    proportional to the arc cosine of their correlation. One that doubles the seeds takes a whole share of ALPHA.
    """
    angles = (math.acos(math.sqrt(fewer / more)) for fewer, more in itertools.pairwise(seed_counts))
    return ALPHA / round(1 + sum(min(1, angle / (math.pi / 4)) for angle in angles), 1)


@dataclass
class Decision:
    finding: Finding
    survivors: list[str]  # the leader first
    samples: dict[str, Sample]  # the survivors' samples, with the seeds that the last comparison used
    dropped: dict[str, int] = field(default_factory=dict)  # how many seeds each beaten arm had when it was dropped
    needs_images: bool = False  # True means that no number of seeds can decide.
    within: float = math.inf  # the most by which two survivors may differ
    resting: frozenset[str] = frozenset()  # the survivors that get no seeds in the next round

    @property
    def is_open(self) -> bool:
        """Whether more seeds could still lead to a decision."""
        return self.finding is Finding.UNDECIDED and not self.needs_images


def judge(samples: Mapping[str, Sample], rule: DecisionRule, waiting: bool = False) -> Decision:
    """Returns the decision, by repeating the sweep's comparisons in order until one of them settles it.

    While the sweep is `waiting` for runs, a comparison counts only if every arm in it has all of its seeds.

    An arm rests while the leader beats it, although too narrowly for it to be dropped. It is still compared, on the
    seeds that it has, and catches up if that lead is lost or the arms could be found equivalent.
    """
    decision = Decision(Finding.UNDECIDED, _ranked(samples), dict(samples))
    counts = rule.seed_counts or (0,)
    seeds: dict[str, range] = {}
    for count, following in itertools.zip_longest(counts, counts[1:]):
        seen = {label: samples[label] for label in decision.survivors}
        seeds |= dict.fromkeys(seen.keys() - decision.resting, range(rule.first_seed, rule.first_seed + count))
        complete = all(seed in sample.scores for label, sample in seen.items() for seed in seeds[label])
        if waiting and not complete:
            break
        if count and complete:
            seen = {label: sample.only(seeds[label]) for label, sample in seen.items()}
        later = _compare_once(seen, len(samples), rule)
        may_rest = rule.level and following and following < min(counts[-1], rule.equivalence_seeds)
        resting = later.resting if may_rest else frozenset()
        decision = replace(
            later, dropped=decision.dropped | later.dropped, resting=resting if complete else decision.resting
        )
        if not decision.is_open or not complete:
            break
    return decision


def beats(first: Sample, second: Sample, alpha: float, plain: Estimate | None = None) -> bool:
    """Returns whether `first` is significantly better than `second`. `plain` is their difference, if already known.

    A diverged run's very low score widens the spread, and so would shield its arm from losing. So `second` is also
    tested with such runs at its worst finished score, which can only favour it. Each of the two tests then gets half of
    `alpha`.
    """
    estimates = [plain or difference(first, second)]
    finished = [score for seed, score in second.scores.items() if seed not in second.diverged]
    if second.diverged and finished:
        flattered = {**second.scores, **dict.fromkeys(second.diverged, min(finished))}
        estimates.append(difference(first, replace(second, scores=flattered)))
    return any(one.value > one.half_width(alpha / len(estimates)) for one in estimates)


def _compare_once(samples: dict[str, Sample], arms: int, rule: DecisionRule) -> Decision:
    """Returns the decision of one comparison. `arms` counts the dropped arms too, for the Bonferroni correction."""
    ranked, alpha = _ranked(samples), rule.alpha
    leader = ranked[0]
    # Each arm is tested against the better ones, but only the best 20, because a sweep may have hundreds of arms.
    pairs = [(better, arm) for place, arm in enumerate(ranked) for better in ranked[: min(place, 20)]]
    gaps = {(better, arm): difference(samples[better], samples[arm]) for better, arm in pairs}
    dropped = {
        arm: len(samples[arm].scores)
        for (better, arm), gap in gaps.items()
        if beats(samples[better], samples[arm], alpha / (arms - 1), gap)
    }
    survivors = [arm for arm in ranked if arm not in dropped]
    behind = frozenset(arm for arm in survivors[1:] if beats(samples[leader], samples[arm], alpha, gaps[leader, arm]))
    decision = Decision(Finding.UNDECIDED, survivors, {arm: samples[arm] for arm in survivors}, dropped, resting=behind)
    if len(behind) == len(survivors) - 1:
        return replace(decision, finding=Finding.WINNER)

    among = (
        [gaps.get(pair) or difference(*map(samples.__getitem__, pair)) for pair in itertools.combinations(survivors, 2)]
        if all(len(samples[arm].scores) > 1 or samples[arm].is_fixed for arm in survivors)
        else []
    )
    if not among:
        return decision
    # Equivalence takes two one-sided tests at its level, which match a two-sided interval at twice that.
    two_sided = 2 * rule.equivalence_alpha
    decision.within = max(gap.value + gap.half_width(two_sided) for gap in among)
    if rule.margin is None:
        return decision
    has_seeds = all(one.is_fixed or len(one.scores) >= rule.equivalence_seeds for one in decision.samples.values())
    if decision.within < rule.margin and has_seeds:
        return replace(decision, finding=Finding.EQUIVALENT)
    never_equal = any(gap.image_term(two_sided) >= rule.margin for gap in among)
    never_wins = any(gaps[leader, arm].value <= gaps[leader, arm].image_term(alpha) for arm in survivors[1:])
    return replace(decision, needs_images=never_equal and never_wins)


def _ranked(samples: Mapping[str, Sample]) -> list[str]:
    return sorted(samples, key=lambda label: (-samples[label].mean, label))
