"""An arm, which is the runs of one competitor in one block, and the ways to name it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.errors import UserError, nearest, some
from runner.reports.runs import RunResult
from runner.stats.statistics import Sample
from runner.status import SCORED, Status

Parts = dict[str, str]  # the value of each key or group that varies

_NUMBER = re.compile(r"((?:(?<![\w.])-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")


@dataclass
class Arm:
    parts: Parts
    runs: list[RunResult] = field(default_factory=list)  # the runs that are compared, without tuning trials
    trials: list[RunResult] = field(default_factory=list)
    sample: Sample = field(default_factory=lambda: Sample({}))
    test: Sample | None = None
    name: str = ""  # what the user calls it, in place of its parts
    colour: int = 0  # its place among the arms of all blocks, which gives it the same colour in every chart

    @property
    def label(self) -> str:
        return self.name or label_of(self.parts)

    @property
    def names(self) -> list[str]:
        """The arm's label in this comparison, followed by its parts and the names that its sweep gave it."""
        swept = (run.sweep.arm for run in self.runs + self.trials if run.sweep.arm)
        return list(dict.fromkeys([self.label, label_of(self.parts), *swept]))

    @property
    def scored(self) -> list[RunResult]:
        return [run for run in self.runs if run.status in SCORED]

    @property
    def finished(self) -> list[RunResult]:
        return [run for run in self.runs if run.status == Status.FINISHED]

    @property
    def lr(self) -> float | None:
        """The lr of the arm's runs, or None unless they all have the same one."""
        lrs = {run.lr for run in self.runs}
        return lrs.pop() if len(lrs) == 1 else None

    @property
    def range_to_widen(self) -> str | None:
        """The key that gave the trials' range, if the arm's lr lies at an end of that range."""
        tried = [math.log(trial.lr) for trial in self.trials if trial.lr]
        if not self.lr or len(set(tried)) < 2 or not (tuning := self.runs[0].sweep.tuning):
            return None
        place = (math.log(self.lr) - min(tried)) / (max(tried) - min(tried))
        return tuning.range_key if min(place, 1 - place) <= tuning.edge else None

    def count(self, status: Status) -> int:
        return sum(run.status == status for run in self.runs)


def label_of(parts: Parts) -> str:
    return " ".join(f"{name}={value}" for name, value in parts.items()) or "all runs"


def listed(names: Sequence[str], most: int = 5) -> str:
    """Returns the names as in a sentence: "a, b and c"."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if 1 < len(names) <= most else some(names, most - 1)


def by_value(text: str) -> list[str | float]:
    """Returns a sort key that puts the numbers in a text in numeric order: 2e-05, 0.1, 20, resnet18, resnet101."""
    return [float(piece) if index % 2 else piece for index, piece in enumerate(_NUMBER.split(text))]


def fitting(names: Sequence[Sequence[str]], wanted: str) -> list[int]:
    """Returns the indices of the arms that have the name `wanted`, or else of those that have all of its words.

    A word is key=value, or the value alone.
    """

    def fits(name: str) -> bool:
        words = {*name.split(), *(word.partition("=")[2] for word in name.split())}
        return set(wanted.replace(",", " ").split()) <= words

    exact = [index for index, own in enumerate(names) if wanted in own]
    return exact or [index for index, own in enumerate(names) if any(map(fits, own))]


def find_arm(names: Sequence[Sequence[str]], wanted: str, key: str) -> int:
    """Returns the index of the one arm that fits `wanted`. `key` names the option in the error if there is no such."""
    if len(found := fitting(names, wanted)) != 1:
        labels = [names[index][0] for index in found or range(len(names))]
        hint = "" if found else nearest(wanted, labels)
        raise UserError(f"{key} {wanted!r} fits {len(found)} arms.{hint} Choose one of: {some(labels, 20)}.")
    return found[0]
