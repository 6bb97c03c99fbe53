"""The decision: which arms are beaten, and whether one wins or the rest are equivalent. Higher scores are better."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from runner.stats.statistics import Estimate, Sample, difference

ALPHA = 0.05


class Finding(StrEnum):
    WINNER = auto()
    EQUIVALENT = auto()
    UNDECIDED = auto()
    NONE = auto()  # there is nothing to compare


@dataclass(frozen=True)
class Rule:
    margin: float | None
    looks: tuple[int, ...] = ()  # the numbers of seeds at which the arms are compared; none is one look at all runs
    first_seed: int = 0

    @property
    def alpha(self) -> float:
        """Each look gets its share of the errors."""
        return ALPHA / max(1, len(self.looks))


@dataclass
class Decision:
    finding: Finding
    survivors: list[str]  # the leader first
    samples: dict[str, Sample]  # of the survivors, as the deciding look saw them
    dropped: dict[str, int] = field(default_factory=dict)  # after how many seeds
    needs_images: bool = False  # more seeds cannot decide
    within: float = math.inf  # the most by which two survivors may differ

    @property
    def is_open(self) -> bool:
        return self.finding is Finding.UNDECIDED and not self.needs_images


def judge(samples: Mapping[str, Sample], rule: Rule, waiting: bool = False) -> Decision:
    """Takes the looks in turn, as the sweep did. While it is `waiting` for runs, only whole looks count."""
    decision = Decision(Finding.UNDECIDED, _ranked(samples), dict(samples))
    for count in rule.looks or (0,):
        seeds = range(rule.first_seed, rule.first_seed + count)
        seen = {label: samples[label] for label in decision.survivors}
        whole = all(seed in sample.scores for sample in seen.values() for seed in seeds)
        if waiting and not whole:
            break
        if count and whole:
            seen = {label: sample.only(seeds) for label, sample in seen.items()}
        later = _look(seen, len(samples), rule)
        decision = replace(later, dropped=decision.dropped | later.dropped)
        if not decision.is_open or not whole:
            break
    return decision


def beats(first: Sample, second: Sample, alpha: float, plain: Estimate | None = None) -> bool:
    """A diverged run's very low score widens the spread, and so would shield its arm from losing.

    So that arm also loses if it would with such runs at its worst finished score, which flatters it. Each of the two
    chances gets half of the level.
    """
    estimates = [plain or difference(first, second)]
    finished = [score for seed, score in second.scores.items() if seed not in second.diverged]
    if second.diverged and finished:
        flattered = {**second.scores, **dict.fromkeys(second.diverged, min(finished))}
        estimates.append(difference(first, replace(second, scores=flattered)))
    return any(one.value > one.half_width(alpha / len(estimates)) for one in estimates)


def _look(samples: dict[str, Sample], arms: int, rule: Rule) -> Decision:
    ranked, alpha = _ranked(samples), rule.alpha
    leader = ranked[0]
    # Against every better arm, but among hundreds of arms only against the best of them.
    pairs = [(better, arm) for place, arm in enumerate(ranked) for better in ranked[: min(place, 20)]]
    gaps = {(better, arm): difference(samples[better], samples[arm]) for better, arm in pairs}
    dropped = {
        arm: len(samples[arm].scores)
        for (better, arm), gap in gaps.items()
        if beats(samples[better], samples[arm], alpha / (arms - 1), gap)
    }
    survivors = [arm for arm in ranked if arm not in dropped]
    decision = Decision(Finding.UNDECIDED, survivors, {arm: samples[arm] for arm in survivors}, dropped)
    if all(beats(samples[leader], samples[arm], alpha, gaps[leader, arm]) for arm in survivors[1:]):
        return replace(decision, finding=Finding.WINNER)

    among = (
        [gaps.get(pair) or difference(*map(samples.__getitem__, pair)) for pair in itertools.combinations(survivors, 2)]
        if all(len(samples[arm].scores) > 1 for arm in survivors)
        else []
    )
    if not among:
        return decision
    # Two one-sided tests, so the interval has twice the level.
    decision.within = max(gap.value + gap.half_width(2 * alpha) for gap in among)
    if rule.margin is None:
        return decision
    if decision.within < rule.margin:
        return replace(decision, finding=Finding.EQUIVALENT)
    never_equal = any(gap.image_term(2 * alpha) >= rule.margin for gap in among)
    never_wins = any(gaps[leader, arm].value <= gaps[leader, arm].image_term(alpha) for arm in survivors[1:])
    return replace(decision, needs_images=never_equal and never_wins)


def _ranked(samples: Mapping[str, Sample]) -> list[str]:
    return sorted(samples, key=lambda label: (-samples[label].mean, label))
