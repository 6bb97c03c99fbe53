"""Finds each key's main effect, and the keys that interact, when two or more keys vary in every combination."""

import itertools
import math
from dataclasses import dataclass

from runner.reports.arms import Arm, by_value
from runner.reports.block import Block
from runner.stats.statistics import Estimate, Sample, average, difference


@dataclass(frozen=True)
class Effect:
    """The change in score when `key` has `value` in place of `reference`, averaged over the other keys."""

    key: str
    value: str
    reference: str
    estimate: Estimate


@dataclass(frozen=True)
class Ablation:
    levels: dict[str, list[str]]  # each key's values, in order
    cells: dict[tuple[str, ...], Arm]
    effects: list[Effect]
    interactions: list[str]


def ablation_of(block: Block) -> Ablation | None:
    """Returns None unless the scored arms form a full grid over two or more keys, and have a seed in common."""
    arms, words = block.scored, block.measure.words
    every = block.reference.parts if arms else {}
    reference = {key: own for key, own in every.items() if any(arm.parts[key] != own for arm in arms)}
    if len(reference) < 2:
        return None
    levels = {key: sorted({own, *(arm.parts[key] for arm in arms)}, key=by_value) for key, own in reference.items()}
    cells = {tuple(arm.parts[key] for key in reference): arm for arm in arms}
    seeds = average([arm.sample for arm in arms]).scores.keys()  # A dropped arm lacks the later seeds.
    if len(cells) != math.prod(map(len, levels.values())) or not seeds:
        return None

    def mean_at(*places: dict[str, str]) -> Sample:
        """Returns the average of the arms that match any of these sets of key values."""
        matching = [arm for arm in arms if any(place.items() <= arm.parts.items() for place in places)]
        return average([arm.sample.only(seeds) for arm in matching])

    steps = [(key, value, own) for key, own in reference.items() for value in levels[key] if value != own]
    effects = [
        Effect(key, value, own, difference(mean_at({key: value}), mean_at({key: own}))) for key, value, own in steps
    ]
    pairs = [(one, other) for one, other in itertools.combinations(steps, 2) if one[0] != other[0]]
    interactions: dict[tuple[str, str], str] = {}
    for (a, a1, a0), (b, b1, b0) in pairs:
        contrast = difference(mean_at({a: a1, b: b1}, {a: a0, b: b0}), mean_at({a: a1, b: b0}, {a: a0, b: b1}))
        if abs(contrast.value) > contrast.half_width(block.rule.alpha / len(pairs)):
            here, there = (mean_at({a: a1, b: level}).mean - mean_at({a: a0, b: level}).mean for level in (b0, b1))
            interactions.setdefault(
                (a, b),
                f"{a} and {b} interact: {a}={a1} in place of {a0} changes the score by {words(here)} with {b}={b0}, "
                f"and by {words(there)} with {b}={b1}. Their main effects are only averages.",
            )
    return Ablation(levels, cells, effects, list(interactions.values()))
