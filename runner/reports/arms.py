"""Sorts runs into arms, and names each by what tells it from the others."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from runner.config.catalog import keys_with
from runner.config.changes import DATA_PATHS, RESOLVED, is_open
from runner.config.keys import Role, Trait
from runner.config.tree import call_text, under
from runner.errors import UserError, nearest, some
from runner.reports.runs import RunResult
from runner.stats.statistics import Sample
from runner.status import Status

Parts = dict[str, str]  # an arm's value of each key or group that varies

# A label names these groups before single keys, because a group's option accounts for the keys that it sets.
_GROUPS = ("optimizer", "model", "data", "task", "sampler", "scheduler", "trainer")


@dataclass
class Arm:
    parts: Parts
    runs: list[RunResult] = field(default_factory=list)  # the runs that are compared, without tuning trials
    trials: list[RunResult] = field(default_factory=list)
    sample: Sample = field(default_factory=lambda: Sample({}))
    test: Sample | None = None

    @property
    def label(self) -> str:
        return label_of(self.parts)

    @property
    def names(self) -> list[str]:
        """The arm's label in this comparison, followed by the names that its sweep gave it."""
        return list(dict.fromkeys([self.label, *(run.sweep.arm for run in self.runs if run.sweep.arm)]))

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


def group_into_arms(runs: Sequence[RunResult], by: Sequence[str]) -> list[Arm]:
    """Returns the arms, without their samples.

    Trials are included only if all the other runs are the finals of a tuned sweep. Beside any other run, they would
    make arms of their own.
    """
    trials, members = [run for run in runs if run.is_trial], [run for run in runs if not run.is_trial]
    if all(run.role == "final" for run in members):
        members += trials
    arms: dict[str, Arm] = {}
    for run, parts in zip(members, parts_of(members, by), strict=True):
        arm = arms.setdefault(label_of(parts), Arm(parts))
        (arm.trials if run.is_trial else arm.runs).append(run)
    return list(arms.values())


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


def label_of(parts: Parts) -> str:
    return " ".join(f"{name}={value}" for name, value in parts.items()) or "all runs"


def parts_of(runs: Sequence[RunResult], by: Sequence[str] = (), ignore: Sequence[str] = ()) -> list[Parts]:
    """Returns the values that name each run's arm.

    Two runs share an arm exactly when they differ only in the seed, the fold, what tuning chose and the keys in
    `ignore`. With `by`, only those keys and groups count.
    """
    runs = _comparable(runs)
    # A user's reader may have a `fold` key of its own, which is then a setting like any other.
    own_folds = any(run.fold is None and run.settings.get("data.fold") is not None for run in runs)
    repeats = ["seed"] if own_folds else ["seed", "data.fold"]
    ignored = [*repeats, *keys_with(Trait.DERIVED), *ignore]
    keys = [key for key in varying_keys(runs) if not under(key, *ignored)]
    columns = _chosen_columns(runs, keys, by) if by else _telling_columns(runs, keys)
    return [{name: values[index] for name, values in columns.items()} for index in range(len(runs))]


def _chosen_columns(runs: Sequence[RunResult], keys: list[str], by: Sequence[str]) -> dict[str, list[str]]:
    """Returns each run's value of each key or group in `by`. `keys` are the keys that vary."""
    columns = {}
    for name in by:
        if not any(name in run.settings or name in run.meta.choices for run in runs):
            varying = ", ".join(keys) or "nothing"
            raise UserError(f"--by {name}: the runs have no such setting. They differ in: {varying}.")
        options = _options(runs, name, [key for key in keys if under(key, name)])
        columns[name] = options if any(options) else [_text(run.settings.get(name)) for run in runs]
    return columns


def _telling_columns(runs: Sequence[RunResult], keys: list[str]) -> dict[str, list[str]]:
    """Returns each run's value of the fewest groups and keys that account for the varying `keys`."""
    columns = {}
    for group in _GROUPS:
        own = [key for key in keys if under(key, group)]
        options = _options(runs, group, own)
        if own and all(options) and len(set(options)) > 1 and _follows(options, _contents(runs, own)):
            columns[group] = options
    if "optimizer" in columns and "scheduler" in columns and _is_chosen_by_the_optimizer(runs, columns["optimizer"]):
        keys = [key for key in keys if not under(key, "scheduler")]
        del columns["scheduler"]
    for key in keys:
        shown = call_text if key == "data.transforms" else _text
        values, group_column = [shown(run.settings.get(key)) for run in runs], columns.get(key.partition(".")[0])
        if group_column is None or not _follows(values, group_column):
            columns[key] = values
    return columns


def varying_keys(runs: Sequence[RunResult]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def _comparable(runs: Sequence[RunResult]) -> list[RunResult]:
    """Returns copies of the runs, without the differences in settings that must not make separate arms."""
    resolved = next((run.settings for run in runs if run.meta.data), None)
    ways_to_data = keys_with(Role.PLACE, Trait.BY_FINGERPRINT)
    first_with: dict[str, RunResult] = {}
    weights_at: dict[tuple[str, str], Any] = {}
    result = []
    for run in runs:
        settings = run.settings | run.sweep.untuned
        if resolved and run.failed_to_start:  # It borrows the values that another run chose for its open ones.
            settings |= {key: resolved.get(key) for key in RESOLVED if is_open(settings.get(key, ""), RESOLVED[key])}
        if run.fingerprints:  # Equal splits are the same data, whatever their path.
            twin = first_with.setdefault(str(run.fingerprints), run)
            settings |= {key: twin.settings.get(key) for key in ways_to_data if key in settings}
        for sources in run.ingredients.accepted[:1]:  # Likewise, equal weight files are the same weights.
            for key, digest in sources.weights.items():
                settings[key] = weights_at.setdefault((key, digest), run.settings.get(key))
        result.append(replace(run, settings=settings))
    places = [_text([run.settings.get(key) for key in DATA_PATHS]) for run in result]
    if _follows([_text(run.settings.get("data.split_by")) for run in result], places):
        for run in result:
            run.settings.pop("data.split_by", None)
    return result


def _options(runs: Sequence[RunResult], group: str, keys: list[str]) -> list[str]:
    """Returns each run's option of the group. A run that records none takes that of a run with equal settings."""
    contents, options = _contents(runs, keys), [run.meta.choices.get(group) for run in runs]
    known = {content: option for content, option in zip(contents, options, strict=True) if option}
    return [str(option or known.get(content, "")) for content, option in zip(contents, options, strict=True)]


def _contents(runs: Sequence[RunResult], keys: list[str]) -> list[str]:
    """Returns each run's values of the keys, as one string for each run."""
    return [_text([run.settings.get(key) for key in keys]) for run in runs]


def _follows(values: Sequence[str], causes: Sequence[str]) -> bool:
    """Returns whether `causes` determine `values`, so that equal causes always go with equal values.

    For example, a group's option does not follow from the settings if two options give the same settings.
    """
    return len(set(zip(causes, values, strict=True))) == len(set(causes))


def _is_chosen_by_the_optimizer(runs: Sequence[RunResult], optimizers: list[str]) -> bool:
    """Returns whether the scheduler varies only because an optimizer chooses it, as optimizer=schedule_free does."""
    keys = [key for key in varying_keys(runs) if under(key, "scheduler")]
    swept = any("scheduler=" in run.sweep.arm or not run.meta.sweep for run in runs)
    return not swept and _follows(_contents(runs, keys), optimizers)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
