"""Finds the settings that tell runs apart, and gives each run's value of them as text."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from runner.config.catalog import keys_with
from runner.config.changes import DATA_PATHS, RESOLVED, is_open, significant
from runner.config.keys import Role, Trait
from runner.config.tree import call_text, under
from runner.errors import UserError
from runner.reports.arms import Parts
from runner.reports.runs import RunResult

# A label names these groups before single keys, because a group's option accounts for the keys that it sets.
_GROUPS = ("optimizer", "model", "data", "task", "sampler", "scheduler", "trainer")
# These keys name no arm as long as their values follow from those of the listed keys.
_MAY_FOLLOW = {"data.split_by": list(DATA_PATHS), "trainer.plain_steps": ["optimizer._target_"]}


def parts_of(runs: Sequence[RunResult], ignore: Collection[str] = ()) -> list[Parts]:
    """Returns the values that tell each run from the others.

    Two runs get the same values exactly when they differ only in the seed, the fold, what tuning chose and the keys in
    `ignore`.
    """
    runs = comparable(runs)
    names = telling_names(runs, [key for key in defining_keys(runs) if key not in ignore])
    columns = {name: column(runs, name) for name in names}
    return [{name: values[index] for name, values in columns.items()} for index in range(len(runs))]


def varying_keys(runs: Sequence[RunResult]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def defining_keys(runs: Sequence[RunResult]) -> list[str]:
    """Returns the keys that vary, without those that only repeat an experiment or follow from other keys."""
    # A user's reader may have a `fold` key of its own, which is then a setting like any other.
    own_folds = any(run.fold is None and run.settings.get("data.fold") is not None for run in runs)
    ignored = ["seed", *([] if own_folds else ["data.fold"]), *keys_with(Trait.DERIVED)]
    return [key for key in varying_keys(runs) if not under(key, *ignored)]


def require_known(runs: Sequence[RunResult], names: Sequence[str], option: str) -> None:
    """Raises UserError unless each name is a key or a group of some run. The user gave the names with `option`."""
    for name in names:
        if not any(name in run.settings or name in run.meta.choices for run in runs):
            varying = ", ".join(telling_names(runs, defining_keys(runs))) or "nothing"
            raise UserError(f"{option} {name}: the runs have no such setting. They differ in: {varying}.")


def column(runs: Sequence[RunResult], name: str) -> list[str]:
    """Returns each run's option of the group with this name, or else its value of that key."""
    if any(options := _options(runs, name)):
        return options
    shown = call_text if name == "data.transforms" else _text
    return [shown(run.settings.get(name)) for run in runs]


def telling_names(runs: Sequence[RunResult], keys: list[str]) -> list[str]:
    """Returns the fewest groups and keys that account for the varying `keys`."""
    groups = {}
    for group in _GROUPS:
        if own := [key for key in keys if under(key, group)]:
            options = _options(runs, group)
            if all(options) and len(set(options)) > 1 and _follows(options, _contents(runs, own)):
                groups[group] = options
    if "optimizer" in groups and "scheduler" in groups and _is_chosen_by_the_optimizer(runs, groups["optimizer"]):
        keys = [key for key in keys if not under(key, "scheduler")]
        del groups["scheduler"]
    names = list(groups)
    for key in keys:
        chosen = groups.get(key.partition(".")[0])
        if chosen is None or not _follows(column(runs, key), chosen):
            names.append(key)
    return names


def comparable(runs: Sequence[RunResult]) -> list[RunResult]:
    """Returns copies of the runs, without the differences in settings that must not make separate arms."""
    resolved = [run for run in runs if run.meta.data]
    ways_to_data = keys_with(Role.PLACE, Trait.BY_FINGERPRINT)
    first_with: dict[str, RunResult] = {}
    weights_at: dict[tuple[str, str], Any] = {}
    result = []
    for run in runs:
        settings = run.settings | run.sweep.untuned | {"tuned": bool(run.sweep.untuned)}
        if resolved and not run.meta.data:  # It borrows what the most similar run chose for the open values.
            chosen = _most_like(run, resolved).settings
            settings |= {key: chosen.get(key) for key in RESOLVED if is_open(settings.get(key, ""), RESOLVED[key])}
        if run.fingerprints:  # Equal splits are the same data, whatever their path.
            twin = first_with.setdefault(str(run.fingerprints), run)
            settings |= {key: twin.settings.get(key) for key in ways_to_data if key in settings}
        for sources in run.ingredients.accepted[:1]:  # Likewise, equal weight files are the same weights.
            for key, digest in sources.weights.items():
                settings[key] = weights_at.setdefault((key, digest), run.settings.get(key))
        result.append(replace(run, settings=settings))
    if len({run.auto_accumulate for run in runs} - {None}) > 1:  # The memory decided that, so it names no arm.
        for run in result:
            if run.auto_accumulate:
                run.settings["trainer.accumulate"] = "auto"
    for key, causes in _MAY_FOLLOW.items():
        if _follows(_contents(result, [key]), _contents(result, causes)):
            for run in result:
                run.settings.pop(key, None)
    if any(run.meta.origin for run in runs):
        _tell_pasts_apart(result)
    return result


def _tell_pasts_apart(runs: Sequence[RunResult]) -> None:
    """Adds the setting `forked_at` where runs with equal settings had different pasts, so that they are not pooled."""

    def former(run: RunResult) -> str:
        earlier = run.meta.past if run.meta.origin else []
        values = [pair for one in earlier for pair in significant(one.values).items() if pair[0] != "seed"]
        return ",".join(f"{key}={_text(value)}" for key, value in values)

    steps = [str(run.meta.origin.step) if run.meta.origin else "never" for run in runs]
    pasts = [f"{step}({values})" if (values := former(run)) else step for run, step in zip(runs, steps, strict=True)]
    settings = _contents(runs, defining_keys(runs))
    if not _follows(pasts, settings):
        is_enough = _follows(pasts, [one + step for one, step in zip(settings, steps, strict=True)])
        for run, past in zip(runs, steps if is_enough else pasts, strict=True):
            run.settings["forked_at"] = past


def _most_like(run: RunResult, others: Sequence[RunResult]) -> RunResult:
    return max(others, key=lambda other: sum(other.settings.get(key) == value for key, value in run.settings.items()))


def _options(runs: Sequence[RunResult], group: str) -> list[str]:
    """Returns each run's option of the group. A run that records none takes that of a run with equal settings."""
    options = [str(run.meta.choices.get(group) or "") for run in runs]
    if all(options) or not any(options):
        return options
    contents = _contents(runs, [key for key in defining_keys(runs) if under(key, group)])
    known = {content: option for content, option in zip(contents, options, strict=True) if option}
    return [option or known.get(content, "") for content, option in zip(contents, options, strict=True)]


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
