"""The ranges that a study tunes an arm in, as powers of ten of the arm's own values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.config import rules
from runner.config.tree import flatten
from runner.reports.tuning import EDGE


def factor_ranges(value: Any) -> dict[str, list[float]]:
    """The rule of tune.space. null takes a key out."""
    try:
        given = {key: pair for key, pair in flatten(rules.mapping(value)).items() if pair is not None}
        ranges = {key: rules.list_of(rules.positive, 2, 2)(pair) for key, pair in given.items()}
    except ValueError:
        ranges = {}
    if not ranges or any(low >= high for low, high in ranges.values()):
        raise ValueError("a mapping of keys to their lowest and highest factor, such as {lr_scale: [0.1, 10]}")
    return ranges


@dataclass(frozen=True)
class Span:
    own: float
    low: float
    high: float

    @classmethod
    def around(cls, own: float, factors: Sequence[float]) -> "Span":
        return cls(own, math.log10(factors[0]), math.log10(factors[1]))

    def value_at(self, share: float) -> float:
        value = self.own * 10 ** (self.low + share * (self.high - self.low))
        return max(1, round(value)) if isinstance(self.own, int) else float(f"{value:.3g}")

    def beyond(self, value: float) -> "Span | None":
        """If the value lies near an end: from there to ten times past that end."""
        place = math.log10(value / self.own)
        if place < self.low + EDGE * (self.high - self.low):
            return replace(self, low=self.low - 1, high=place)
        if place > self.high - EDGE * (self.high - self.low):
            return replace(self, low=place, high=self.high + 1)
        return None

    def joined(self, other: "Span") -> "Span":
        return replace(self, low=min(self.low, other.low), high=max(self.high, other.high))
