"""Sorts runs into blocks, which hold the conditions equal, and each block's runs into the arms that compete in it."""

import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from runner.config.catalog import entry_of, keys_with
from runner.config.changes import DATA_PATHS
from runner.config.keys import Role
from runner.config.tree import under
from runner.errors import UserError
from runner.reports.alike import data_settings
from runner.reports.arms import Arm, Parts, by_value, label_of
from runner.reports.columns import column, comparable, defining_keys, require_known, telling_names
from runner.reports.runs import RunResult

LENGTH_KEYS = ("trainer.max_steps", "trainer.epochs", "trainer.steps_per_epoch")
# These may grow with the length, and the runs still follow one recipe.
_WITH_THE_LENGTH = (
    *LENGTH_KEYS,
    *("scheduler.warmup_steps", "scheduler.warmup_epochs", "scheduler.warmup_fraction", "scheduler.milestones"),
    *("trainer.eval_every_steps", "trainer.eval_every_epochs"),
)
_DATA_SET_KEYS = ("data._target_", *DATA_PATHS)
_GENERATED_NAME = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_[0-9a-f]{6}")
_SHORT_LABEL = 40  # characters

Places = Sequence[Hashable]  # Each run has one, and the runs with equal places belong together.


@dataclass
class Workload:
    """What a block holds equal apart from the budget: a data set, and a value of each key in `across`."""

    parts: Parts = field(default_factory=dict)
    name: str = ""  # the user's own name for it
    budgets: list[tuple[Parts, list[Arm]]] = field(default_factory=list)  # the arms at each budget, the shortest first

    @property
    def label(self) -> str:
        return self.name or (label_of(self.parts) if self.parts else "")

    @property
    def arms(self) -> list[Arm]:
        return [arm for _, arms in self.budgets for arm in arms]


def competing(varied: Collection[str], across: Sequence[str] = ()) -> list[str]:
    """Returns those of a sweep's axes that make arms. Its other axes make blocks or repeats."""
    axes = [key for key in varied if key not in ("seed", "data.fold", "data", *across)]
    others = [key for key in axes if key not in (*LENGTH_KEYS, *DATA_PATHS)]
    return others or [key for key in axes if key in LENGTH_KEYS] or axes


def sort_runs(
    runs: Sequence[RunResult],
    by: Sequence[str] = (),
    across: Sequence[str] = (),
    split: str | None = "val",
    crossing: bool = True,
) -> list[Workload]:
    """Returns the workloads with their arms, which have no samples yet.

    Other images in `split` make blocks, and so do the keys in `across`. With `crossing`, budgets and training sets do
    too, unless they are themselves what is compared.
    """
    if both := set(by) & set(across):
        raise UserError(f"{min(both)} cannot make both arms (--by) and blocks (--across). Choose one.")
    if not (runs := _members(runs)):
        return [Workload(budgets=[({}, [])])]
    alike = comparable(runs)
    require_known(alike, by, "--by")
    require_known(alike, across, "--across")
    images = _scored_sets(alike, split) if split else [""] * len(alike)
    lengths, across = set(across).intersection(LENGTH_KEYS), [name for name in across if name not in LENGTH_KEYS]
    fixed: Places = list(zip(images, *(column(alike, name) for name in across), strict=True))
    budgets = _values(alike, LENGTH_KEYS) if lengths else _if_crossed(alike, fixed, LENGTH_KEYS if crossing else (), by)
    data_sets = _if_crossed(alike, list(zip(fixed, budgets, strict=True)), _DATA_SET_KEYS if crossing else (), by)
    homes = _by_recipe(alike, list(zip(fixed, data_sets, strict=True)), budgets)
    places = list(zip(homes, budgets, strict=True))

    parts = _arm_parts(alike, places, by)
    if len(set(zip(places, map(label_of, parts), strict=True))) == len(set(places)):
        # No two arms meet, so the conditions are all that tells the arms apart.
        parts = _arm_parts(alike, [0] * len(alike), by)
    workloads = {home: Workload(own) for home, own in _workload_parts(alike, homes, across).items()}
    for home, members in _grouped(homes).items():
        named = _budget_parts([alike[index] for index in members], [budgets[index] for index in members])
        for budget, own in named.items():
            arms: dict[str, Arm] = {}
            for index in members:
                if budgets[index] == budget:
                    arm = arms.setdefault(label_of(parts[index]), Arm(parts[index]))
                    (arm.trials if runs[index].is_trial else arm.runs).append(runs[index])
            workloads[home].budgets.append((own, list(arms.values())))
    if not by:
        _name_after_folders([arm for workload in workloads.values() for arm in workload.arms])
    return sorted(workloads.values(), key=lambda workload: _order(workload.parts))


def _members(runs: Sequence[RunResult]) -> list[RunResult]:
    """Returns the runs that belong to an arm.

    Trials do only if all the other runs are the finals of a tuned sweep. Beside any other run, they would make arms of
    their own.
    """
    trials, others = [run for run in runs if run.is_trial], [run for run in runs if not run.is_trial]
    return others + trials if all(run.role == "final" for run in others) else others


def _grouped(places: Places) -> dict[Hashable, list[int]]:
    """Returns the indices of the runs in each place."""
    groups: dict[Hashable, list[int]] = {}
    for index, place in enumerate(places):
        groups.setdefault(place, []).append(index)
    return groups


def _scored_sets(runs: Sequence[RunResult], split: str) -> list[str]:
    """Returns what runs share if they are scored on the same images. The folds of one set count as that whole set."""

    def recorded(run: RunResult) -> str:
        if split == "val" and run.meta.data and run.meta.data.folds:
            return run.meta.data.pool or ""
        return run.fingerprints.get(split, "")

    # These keys change how the images are prepared or dealt into folds, but not which images the set holds.
    unrelated = (*keys_with(Role.SCORING), "data.channels")
    chosen = [data_settings(run, unrelated if run.fold is None else (*unrelated, "data.fold")) for run in runs]
    known = {settings: recorded(run) for run, settings in zip(runs, chosen, strict=True) if run.meta.data}
    found = []
    for run, settings in zip(runs, chosen, strict=True):
        # A run may not have read its data yet, and the fingerprint of a user's dataset changes with the images' size.
        is_builtin = entry_of("data", {"_target_": run.settings.get("data._target_")})
        is_exact = run.meta.data and (is_builtin or run.meta.data.left_out)
        found.append(recorded(run) if is_exact else known.get(settings, settings))
    return found


def _if_crossed(runs: Sequence[RunResult], places: Places, keys: Sequence[str], by: Sequence[str]) -> Places:
    """Returns each run's values of the keys if they are a condition within the places, and else one value for all.

    They are a condition if two arms meet at one value, and some arm ran at two. Otherwise they are part of the arms, as
    in a sweep over the length alone, or among recipes that each have their own length.
    """
    values = _values(runs, keys)
    finer = list(zip(places, values, strict=True))
    if len(set(finer)) > len(set(places)) and not any(under(key, *by) for key in keys):
        cells = set(zip(places, values, map(label_of, _arm_parts(runs, finer, by)), strict=True))
        do_arms_meet = len(cells) > len(set(finer))
        if do_arms_meet and len(cells) > len({(place, arm) for place, _, arm in cells}):
            return values
    return [""] * len(runs)


def _values(runs: Sequence[RunResult], keys: Sequence[str]) -> Places:
    return [repr([run.settings.get(key) for key in keys]) for run in runs]


def _by_recipe(runs: Sequence[RunResult], homes: Places, budgets: Places) -> Places:
    """Splits each workload whose budgets differ in more than their length, since they do not lie on one curve.

    The jobs of one sweep stay together: whatever else changes there follows from the length, as by an interpolation.
    """
    finer = list(homes)
    for home, members in _grouped(homes).items():
        if _are_one_sweep(own := [runs[index] for index in members]):
            continue
        keys = [key for key in _keys_between(own, [budgets[index] for index in members]) if key not in _WITH_THE_LENGTH]
        for index, recipe in zip(members, _values(own, keys), strict=True):
            finer[index] = home, recipe
    return finer


def _are_one_sweep(runs: Sequence[RunResult]) -> bool:
    return all(run.meta.sweep and run.path.parent == runs[0].path.parent for run in runs)


def _keys_between(runs: Sequence[RunResult], places: Places) -> list[str]:
    """Returns the keys that vary from place to place, and within none."""
    within = {key for members in _grouped(places).values() for key in defining_keys([runs[index] for index in members])}
    return [key for key in defining_keys(runs) if key not in within]


def unlike_settings(runs: Sequence[RunResult]) -> list[str]:
    """Returns the keys in which one arm's runs at several budgets differ, apart from the length and what was tuned."""
    return [key for key in defining_keys(comparable(runs)) if key not in _WITH_THE_LENGTH]


def _arm_parts(runs: Sequence[RunResult], places: Places, by: Sequence[str]) -> list[Parts]:
    """Returns the values that name each run's arm: those of `by`, or else of whatever varies within any one place."""
    blocks = [(members, [runs[index] for index in members]) for members in _grouped(places).values()]
    names = by or list(dict.fromkeys(name for _, own in blocks for name in telling_names(own, defining_keys(own))))
    parts: list[Parts] = [{} for _ in runs]
    for members, own in blocks:
        for name in names:
            for index, value in zip(members, column(own, name), strict=True):
                parts[index][name] = value
    return parts


def _workload_parts(runs: Sequence[RunResult], homes: Places, across: Sequence[str]) -> dict[Hashable, Parts]:
    """Returns the values that name each workload: those of `across`, and as few others as tell them apart.

    The axes that a sweep varied come first, since they are what the user calls the workloads.
    """
    parts: dict[Hashable, Parts] = {home: {} for home in homes}
    if len(parts) == 1:
        return parts
    axes = [word.partition("=")[0] for word in runs[0].sweep.arm.split()]
    preferred = [
        name
        for name in (*axes, "experiment", *DATA_PATHS)
        if name not in LENGTH_KEYS and all(run.settings.get(name) or run.meta.choices.get(name) for run in runs)
    ]
    keys = [key for key in _keys_between(runs, homes) if key not in LENGTH_KEYS]
    data_keys = [key for key in keys if under(key, "data", "task", "init_from")]
    for name in dict.fromkeys([*preferred, "data", *across, *data_keys, *telling_names(runs, keys)]):
        values = _shortened(column(runs, name)) if name in DATA_PATHS else column(runs, name)
        pairs = set(zip(homes, values, strict=True))
        labels = {(label_of(parts[home]), value) for home, value in pairs}
        tells_more = len(labels) > len({label for label, _ in labels}) or (name in across and len(set(values)) > 1)
        if tells_more and len(pairs) == len(parts):
            for home, value in pairs:
                parts[home][name] = value
    if len(set(map(label_of, parts.values()))) < len(parts):
        for number, own in enumerate(parts.values(), 1):
            own["validation_set"] = str(number)
    return parts


def _shortened(values: list[str]) -> list[str]:
    """Returns the paths without the folder that they all lie in."""
    paths = [PurePath(value) for value in values]
    shared = next((folder for folder in paths[0].parents if all(folder in path.parents for path in paths)), None)
    return [str(path.relative_to(shared)) for path in paths] if shared else values


def _budget_parts(runs: Sequence[RunResult], budgets: Places) -> dict[Hashable, Parts]:
    """Returns the values that name each of a workload's budgets, the shortest first.

    They include any other setting that changes with the budget, such as a warm-up that grows with it.
    """
    groups = _grouped(budgets)
    names = sorted(telling_names(runs, _keys_between(runs, budgets)), key=lambda name: name not in LENGTH_KEYS)
    columns = {name: column(runs, name) for name in names}
    parts = {budget: {name: columns[name][members[0]] for name in names} for budget, members in groups.items()}
    if len(set(names).intersection(LENGTH_KEYS)) > 1:  # Only the runs themselves tell which mix of these is longer.
        return dict(sorted(parts.items(), key=lambda item: max(runs[index].summary.step for index in groups[item[0]])))
    return dict(sorted(parts.items(), key=lambda item: _order(item[1])))


def _order(parts: Parts) -> list[object]:
    return [by_value(value) for value in parts.values()]


def _folder_of(arm: Arm) -> Path | None:
    """Returns the folder of an arm's only run. With --on, a sweep's folder stands for its seeds too."""
    if len(arm.runs) == 1:
        return arm.runs[0].path
    return arm.runs[0].path.parent if arm.runs and arm.runs[0].rescoring and _are_one_sweep(arm.runs) else None


def _name_after_folders(arms: Sequence[Arm]) -> None:
    """Names the arms after their folders, if each has one of its own and they are not the jobs of one sweep.

    A name that the runner generated says less than a short list of settings, which is then kept.
    """
    paths = list(dict.fromkeys(filter(None, map(_folder_of, arms))))
    if len(arms) < 2 or len({arm.label for arm in arms}) < len(arms) or len(paths) < len(arms):
        return
    runs = [arm.runs[0] for arm in arms]
    if _are_one_sweep(runs):
        return
    jobs = {run.path for run in runs if run.meta.sweep}
    is_generated = any(path in jobs or _GENERATED_NAME.fullmatch(path.name) for path in paths)
    if is_generated and all(len(arm.label) <= _SHORT_LABEL for arm in arms):
        return
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        names = _shortened(list(map(str, paths)))
    for arm, name in zip(arms, names, strict=True):
        arm.name = name
