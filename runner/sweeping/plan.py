"""Expands a sweep into checked jobs before any of them starts."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig, OmegaConf

from runner.config import rules
from runner.config.changes import data_place, identity, significant
from runner.config.compose import Composer, chosen_options, name_output, resolve
from runner.config.overrides import key_of, prepare
from runner.config.released import NEW_DEFAULTS, as_made
from runner.config.schema import Config
from runner.config.validate import validate
from runner.errors import UserError, nearest, some
from runner.storage.directory import read_sweep

MAX_JOBS = 10_000
_TUNE_RULES = {"lr_factors": rules.list_of(rules.number(ends="()"), 2), "seeds": rules.whole(2)}


@dataclass(frozen=True)
class Point:
    """One job of a sweep, composed and validated."""

    overrides: tuple[str, ...]
    varied: dict[str, str]  # by key, in order of key
    config: Config
    choices: dict[str, str]
    warnings: list[str]

    @property
    def arm(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.varied.items() if key != "seed") or "all runs"


@dataclass
class Plan:
    composer: Composer
    config: DictConfig
    directory: Path
    varied: set[str]
    searching: bool  # a sweeper chooses the jobs, so `samples` only tries each value of its space
    tune: dict[str, Any] | None  # lr trials and then fresh seeds, for each of `samples`
    new_defaults: list[str]  # those that the sweep's folder was made with
    samples: list[Point] = field(default_factory=list)
    count: int = 0
    warnings: list[str] = field(default_factory=list)

    def point(self, overrides: Sequence[str], also_varied: Sequence[str] = ()) -> Point:
        last = {key_of(override): override for override in overrides}
        varied = {
            key: _brief(last[key].partition("=")[2]) for key in sorted({*self.varied, *also_varied}) if key in last
        }
        try:
            with self.composer.explaining(overrides):
                config = self.composer.hydra.config_loader.load_sweep_config(self.config, list(last.values()))
            config.name = self.config.name
            raw = resolve(config, self.directory)
            raw.pop("tune", None)
            raw = self.composer.without_helpers(config, raw)
            checked, warnings = validate(as_made(raw, last, self.new_defaults), last)
        except UserError as error:
            place = " ".join(f"{key}={value}" for key, value in varied.items())
            raise UserError(f"In the job {place}: {error}" if place else str(error)) from error
        return Point(tuple(last.values()), varied, checked, chosen_options(config), warnings)


def plan_sweep(composer: Composer, config: DictConfig) -> Plan:
    directory = name_output(config, "sweep")
    params = config.hydra.sweeper.get("params") or {}
    typed = list(config.hydra.overrides.task)
    with composer.explaining(typed):
        lines = prepare([f"{key}={_text(value)}" for key, value in params.items()], sweeping=True)
        # The command line wins over the sweep's file.
        lines = list({key_of(line): line for line in [*lines, *typed]}.values())
        parsed = OverridesParser.create(config_loader=composer.hydra.config_loader).parse_overrides(lines)
    searching = not config.hydra.sweeper._target_.endswith("BasicSweeper")
    axes = [_values(override, searching) for override in parsed]
    varied = {key_of(line) for line, override in zip(lines, parsed, strict=True) if override.is_sweep_override()}
    if named := varied & {"name", "output_root", "sweeps", "restart"}:
        raise UserError(f"{some(sorted(named))} cannot vary within a sweep.")
    plan = Plan(
        composer,
        config,
        directory,
        varied,
        searching,
        _tune(config, varied, searching),
        _new_defaults(config, directory),
    )
    if searching and "params" in config.hydra.sweeper:
        # The sweeper gets the same space as was checked.
        config.hydra.sweeper.params = None
        config.hydra.overrides.task = lines

    if searching:
        firsts = [values[0] for values in axes]
        grid: Any = [
            firsts,
            *([*firsts[:i], value, *firsts[i + 1 :]] for i, values in enumerate(axes) for value in values[1:]),
        ]
    else:
        grid = list(itertools.islice(itertools.product(*axes), MAX_JOBS + 1))
    if len(grid) > MAX_JOBS:
        raise UserError(f"This sweep has more than {MAX_JOBS:,} jobs. Split it, or search with sweeps=search.")
    points = [plan.point(overrides) for overrides in grid]
    plan.samples = _distinct(points, plan.warnings)
    plan.warnings += list(
        dict.fromkeys(w for point in points for w in point.warnings if all(w in p.warnings for p in points))
    )
    plan.warnings += _twin_arms(plan.samples) + _shared_lr(plan)
    if OmegaConf.to_container(config.hydra.sweep)["subdir"] != "${hydra.job.num}":  # type: ignore[call-overload, index]
        plan.warnings.append("hydra.sweep.subdir has no effect: a job's folder is named for what varies.")

    plan.count = len(plan.samples)
    if searching:
        plan.count = config.hydra.sweeper.get("n_trials", 0)
    elif plan.tune:
        plan.count *= len(plan.tune["lr_factors"]) + plan.tune["seeds"]
    return plan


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
    return [values[0], values[-1]] if searching and override.is_range_sweep() else values


def _brief(value: str) -> str:
    try:
        return value if value.lstrip("-").isdigit() else f"{float(value):.6g}"
    except ValueError:
        return value.lower() if value in ("True", "False") else value.strip("'\"")


def _tune(config: DictConfig, varied: set[str], searching: bool) -> dict[str, Any] | None:
    if config.get("tune") is None:
        return None
    tune: Any = OmegaConf.to_container(config.tune, resolve=True)
    if (clash := varied & {"seed", "lr_scale"}) or searching:
        what = some(sorted(clash)) if not searching else "a search"
        raise UserError(
            f"This sweep chooses seeds and lrs itself, so it cannot have {what} too. Set tune.seeds and "
            "tune.lr_factors."
        )
    for key in {*tune, *_TUNE_RULES}:
        if key not in _TUNE_RULES:
            raise UserError(f"Unknown setting tune.{key}.{nearest(key, _TUNE_RULES)}")
        try:
            tune[key] = _TUNE_RULES[key](tune.get(key))
        except ValueError as error:
            raise UserError(f"tune.{key} must be {error}.") from None
    return tune | {"lr_factors": sorted(set(tune["lr_factors"]))}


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


def _shared_lr(plan: Plan) -> list[str]:
    lrs: dict[str, set[Any]] = {}
    for point in plan.samples:
        optimizer = point.config.node("optimizer")
        lrs.setdefault(optimizer["_target_"].replace("AdamW", "Adam"), set()).add(optimizer.get("lr"))
    if len(lrs) < 2 or len(set.union(*lrs.values())) > 1 or plan.tune or "lr_scale" in plan.varied:
        return []
    return [
        "These optimizers share one lr, which cannot suit them all, so this sweep ranks the lr, not the optimizer. "
        "Leave optimizer.lr unset, or use sweeps=fair_optimizers."
    ]
