"""Expands a sweep into checked jobs before any of them starts."""

import itertools
import logging
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig, OmegaConf

from runner.config import rules
from runner.config.changes import data_place, identity, significant
from runner.config.compose import Composer, chosen_options, name_output, overrides_in, resolve
from runner.config.job_configs import JobConfigs
from runner.config.overrides import key_of, prepare
from runner.config.released import NEW_DEFAULTS, validate_as_made
from runner.config.schema import Config
from runner.config.tree import call_text, under
from runner.config.validate import check_combinations
from runner.errors import UserError, some
from runner.storage.directory import read_sweep
from runner.sweeping.cluster import tasks_of

log = logging.getLogger(__name__)

MAX_JOBS = 10_000
_QUIET_SECONDS = 3
_SECTIONS = ("tune", "decide")  # the strategies' own settings, which no job has


@dataclass(frozen=True)
class Point:
    """One job of a sweep, composed and validated."""

    overrides: tuple[str, ...]
    varied: dict[str, str]  # by key, in order of key
    config: Config
    choices: dict[str, str]
    warnings: list[str]
    arm: str  # what varies, without the seed, the fold and what is tuned


@dataclass
class Plan:
    composer: Composer
    config: DictConfig
    directory: Path
    varied: set[str]
    searching: bool  # Optuna chooses the jobs, so `samples` only tries each value of its space
    sections: dict[str, Any]
    new_defaults: list[str]  # those that the sweep's folder was made with
    samples: list[Point] = field(default_factory=list)
    axes: dict[str, Override] = field(default_factory=dict)  # the space of a search, by key
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def _jobs(self) -> JobConfigs:
        return JobConfigs(self.composer, self.config)

    def points(self, grid: Sequence[Sequence[str]]) -> list[Point]:
        found, spoke = [], time.monotonic()
        for overrides in grid:
            found.append(self.point(overrides))
            if time.monotonic() > spoke + _QUIET_SECONDS:
                log.info(f"Checked {len(found):,} of the sweep's {len(grid):,} jobs.")
                spoke = time.monotonic()
        return found

    def point(self, overrides: Sequence[str], also_varied: Sequence[str] = ()) -> Point:
        last = {key_of(override): override for override in overrides}
        varied = {
            key: _brief(last[key].partition("=")[2]) for key in sorted({*self.varied, *also_varied}) if key in last
        }
        try:
            with self.composer.explaining(overrides):
                config = self._jobs.of(list(last.values()))
            config.name = self.config.name
            raw = resolve(config, self.directory)
            raw = {key: value for key, value in raw.items() if key not in _SECTIONS}
            raw = self.composer.without_helpers(config, raw)
            checked, warnings = validate_as_made(raw, last, self.new_defaults)
            _check_tasks(checked, tasks_of(self.config.hydra.launcher))
        except UserError as error:
            place = " ".join(f"{key}={value}" for key, value in varied.items())
            raise UserError(f"In the job {place}: {error}" if place else str(error)) from error
        if "data.transforms" in varied:
            varied["data.transforms"] = call_text(checked.node("data").get("transforms", []))
        repeats = ["seed", *["data.fold"] * bool(checked.node("data").get("folds"))]
        arm = " ".join(f"{key}={value}" for key, value in varied.items() if key not in repeats) or "all runs"
        return Point(tuple(last.values()), varied, checked, chosen_options(config), warnings, arm)

    def variant(self, arm: Point, values: Mapping[str, Any], named: Sequence[str]) -> Point:
        """The arm with these values. The `named` keys go into its folder's name."""
        point = self.point([*arm.overrides, *(f"++{key}={value}" for key, value in values.items())], named)
        return replace(point, arm=arm.arm)


def _check_tasks(config: Config, tasks: int) -> None:
    if tasks > 1 and config.trainer.processes not in (1, tasks):
        raise UserError(f"The launcher's {tasks} tasks are the ranks of a job, so leave trainer.processes unset.")
    if tasks > 1:
        check_combinations(config.with_values({"trainer.processes": tasks}).settings)


def plan_sweep(composer: Composer, config: DictConfig) -> Plan:
    params = config.hydra.sweeper.get("params") or {}
    typed = overrides_in(config)
    with composer.explaining(typed):
        lines = prepare([f"{key}={_text(value)}" for key, value in params.items()], sweeping=True)
        # The command line wins over the sweep's file.
        lines = list({key_of(line): line for line in [*lines, *typed]}.values())
        parsed = OverridesParser.create(config_loader=composer.hydra.config_loader).parse_overrides(lines)
    searching = not config.hydra.sweeper.get("_target_", "").endswith("BasicSweeper")
    axes = [_values(override, searching) for override in parsed]
    varied = {key_of(line) for line, override in zip(lines, parsed, strict=True) if override.is_sweep_override()}
    if named := {
        key for key in varied if under(key, "name", "output_root", "sweeps", "restart", "redo_stale", *_SECTIONS)
    }:
        raise UserError(f"{some(sorted(named))} cannot vary within a sweep.")
    name = OmegaConf.to_container(config)["name"]  # type: ignore[call-overload, index]
    if any(
        re.search(rf"hydra:(runtime\.choices\.{re.escape(key)}\b|job\.(num|id|override))", str(name)) for key in varied
    ):
        raise UserError(
            f"name={name} differs from job to job, but it names the whole sweep. Give a plain one: each job's "
            "folder and W&B run are named for what varies."
        )
    directory = name_output(config, "sweep")
    plan = Plan(
        composer,
        config,
        directory,
        varied,
        searching,
        _sections(config),
        _new_defaults(config, directory),
    )
    if any(f"${{{key}}}" in str(name) for key in varied):
        plan.warnings.append(
            f"name={name} names the whole sweep, as {directory.name}. Its jobs are named for what varies."
        )

    if searching:
        plan.axes = {key_of(line): axis for line, axis in zip(lines, parsed, strict=True) if axis.is_sweep_override()}
        firsts = [values[0] for values in axes]
        grid: Any = [
            firsts,
            *([*firsts[:i], value, *firsts[i + 1 :]] for i, values in enumerate(axes) for value in values[1:]),
        ]
    else:
        grid = list(itertools.islice(itertools.product(*axes), MAX_JOBS + 1))
    if len(grid) > MAX_JOBS:
        raise UserError(f"This sweep has more than {MAX_JOBS:,} jobs. Split it, or search with sweeps=search.")
    if searching and "data.fold" in varied:
        raise UserError("A search would choose the easiest fold. Search on one, and then compare with sweeps=decide.")
    points = plan.points(grid)
    if not searching and config.data.get("fold") is None and "data.fold" not in map(key_of, lines):
        points = _in_every_fold(plan, points)
    plan.samples = _distinct(points, plan.warnings)
    plan.warnings += [w for w in dict.fromkeys(points[0].warnings) if all(w in p.warnings for p in points)]
    plan.warnings += _twin_arms(plan.samples) + _mixed_splits(plan) + _shared_lr(plan)
    if OmegaConf.to_container(config.hydra.sweep)["subdir"] != "${hydra.job.num}":  # type: ignore[call-overload, index]
        plan.warnings.append("hydra.sweep.subdir has no effect: a job's folder is named for what varies.")
    return plan


def _in_every_fold(plan: Plan, points: list[Point]) -> list[Point]:
    counts = [point.config.node("data").get("fold") == 0 and point.config.node("data").get("folds") for point in points]
    if not any(counts):
        return points
    if sum(count or 1 for count in counts) > MAX_JOBS:
        raise UserError(f"With its folds this sweep has more than {MAX_JOBS:,} jobs. Split it.")
    plan.varied.add("data.fold")
    return plan.points(
        [
            [*point.overrides, *[f"++data.fold={fold}"] * bool(count)]
            for point, count in zip(points, counts, strict=True)
            for fold in range(count or 1)
        ]
    )


def _new_defaults(config: DictConfig, directory: Path) -> list[str]:
    with suppress(ValueError):  # a job's own validation names a bad value
        if not rules.boolean(config.get("restart", False)) and (earlier := read_sweep(directory)):
            return earlier.get("new_defaults", [])
    return NEW_DEFAULTS


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if OmegaConf.is_list(value) else "null" if value is None else str(value)


def _values(override: Override, searching: bool) -> list[str]:
    """The override once for each of its values. An interval stands for its two ends."""
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if isinstance(span := override.value(), IntervalSweep):
        if not searching:
            raise UserError(
                f"{override.input_line} is a range to search, not a list. Add sweeps=search, or list the values."
            )
        if (span.start or 0) >= (span.end or 0) or ("log" in span.tags and (span.start or 0) <= 0):
            raise UserError(f"{override.input_line}: an interval runs from low to high, and a log one starts above 0.")
        return [f"{key}={span.start}", f"{key}={span.end}"]
    values = [f"{key}={value}" for value in itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)]
    if not values:
        raise UserError(f"{override.input_line} gives no values.")
    if searching and override.is_range_sweep() and len(values) > 2:
        return [values[0], values[-1]]
    return values


def _brief(value: str) -> str:
    try:
        return value if value.lstrip("-").isdigit() else f"{float(value):.6g}"
    except ValueError:
        return value.lower() if value in ("True", "False") else value.strip("'\"")


def _sections(config: DictConfig) -> dict[str, Any]:
    given = {name: config[name] for name in _SECTIONS if config.get(name) is not None}
    if plain := [name for name, section in given.items() if not OmegaConf.is_dict(section)]:
        raise UserError(f"{plain[0]} is a section, not a value.")
    return {name: OmegaConf.to_container(section, resolve=True) for name, section in given.items()}


def _distinct(points: list[Point], warnings: list[str]) -> list[Point]:
    first: dict[str, Point] = {}
    for point in points:
        twin = first.setdefault(identity(point.config.settings) + data_place(point.config.settings), point)
        if twin is not point:
            names = [" ".join(f"{key}={value}" for key, value in one.varied.items()) for one in (twin, point)]
            warnings.append(f"{names[0]} and {names[1]} are the same experiment, so it runs once.")
    return list(first.values())


def _twin_arms(points: list[Point]) -> list[str]:
    """Arms that are spelled differently and compute the same."""
    first: dict[str, str] = {}
    warnings = []
    for point in points:
        flat = significant(point.config.settings)
        decays = [
            flat.get(key)
            for key in ("optimizer.weight_decay", "param_groups.norm_weight_decay", "param_groups.bias_weight_decay")
        ]
        why = "they have the same settings in effect"
        if flat["optimizer._target_"] in ("torch.optim.Adam", "torch.optim.AdamW") and not any(decays):
            flat["optimizer._target_"], why = "torch.optim.Adam", "with no weight decay, AdamW is Adam"
        if isinstance(flat.get("optimizer.lr"), float):
            flat["optimizer.lr"] = float(f"{flat['optimizer.lr'] * flat.pop('lr_scale'):.10g}")
        idle = {warning.partition(" ")[0] for warning in point.warnings if "has no effect" in warning}
        twin = first.setdefault(repr(sorted((k, v) for k, v in flat.items() if k not in idle)), point.arm)
        if twin != point.arm:
            warnings.append(f"The arms {twin} and {point.arm} are equivalent: {why}, so they are the same experiment.")
    return list(dict.fromkeys(warnings))


def _mixed_splits(plan: Plan) -> list[str]:
    if "init_from" not in plan.varied or not any(
        p.config.node("data").get("split_by", "") is None for p in plan.samples
    ):
        return []
    return [
        "Where validation images are held out, each job holds them out as its init_from did. If those runs differ in "
        "data.split_by, set it, so that all arms are scored on the same images."
    ]


def _shared_lr(plan: Plan) -> list[str]:
    lrs: dict[str, set[Any]] = {}
    for point in plan.samples:
        optimizer = point.config.node("optimizer")
        lrs.setdefault(optimizer["_target_"].replace("AdamW", "Adam"), set()).add(optimizer.get("lr"))
    if len(lrs) < 2 or len(set.union(*lrs.values())) > 1 or "tune" in plan.sections or "lr_scale" in plan.varied:
        return []
    return [
        "These optimizers share one lr, which cannot suit them all, so this sweep ranks the lr, not the optimizer. "
        "Leave optimizer.lr unset, or use sweeps=study."
    ]
