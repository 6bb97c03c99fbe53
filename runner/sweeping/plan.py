"""Expands a sweep into checked jobs before any of them starts."""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from runner.config.changes import data_place, identity, significant
from runner.config.compose import Composer, chosen_options, name_output, resolve
from runner.config.job_configs import JobConfigs
from runner.config.overrides import key_of
from runner.config.schema import Config
from runner.config.sweep_sections import SWEEP_KEYS, SweepSections
from runner.config.tree import Settings, call_text, get, under
from runner.config.validate import validate
from runner.errors import UserError, some
from runner.sweeping.axes import MAX_JOBS, Axes
from runner.sweeping.cluster import tasks_of

log = logging.getLogger(__name__)

_QUIET_SECONDS = 3
_NEVER_VARIED = ("name", "output_root", "sweeps", "restart", "redo_stale", *SWEEP_KEYS)
_ADAM, _ADAMW = "torch.optim.Adam", "torch.optim.AdamW"
_DECAYS = ("optimizer.weight_decay", "param_groups.norm_weight_decay", "param_groups.bias_weight_decay")


@dataclass(frozen=True)
class Point:
    """One job of a sweep, composed and validated."""

    overrides: tuple[str, ...]
    varied: dict[str, str]  # the values that name its folder, in order of key
    config: Config
    choices: dict[str, str]
    warnings: list[str]
    arm: str  # what varies, without the seed, the fold and what is tuned


class Plan:
    """A sweep's settings and folder, and the jobs that its axes give."""

    def __init__(self, composer: Composer, config: DictConfig) -> None:
        self.composer, self.config = composer, config
        self.axes = Axes.read(composer, config)
        self.varied = set(self.axes.varied)
        if fixed := sorted(key for key in self.varied if under(key, *_NEVER_VARIED)):
            raise UserError(f"{some(fixed)} cannot vary within a sweep.")
        self.warnings: list[str] = []
        self.directory = self._name_directory()
        self.sections = SweepSections.of(resolved_part(config, SWEEP_KEYS))
        self.samples: list[Point] = []  # The strategy fills these in, through `expand`.
        self._jobs = JobConfigs(composer, config)
        self._alone: dict[str | None, DictConfig] = {}

    @property
    def arms(self) -> dict[str, Point]:
        """The first job of each arm, by the arm's name. With folds, it is that of the first fold."""
        first: dict[str, Point] = {}
        for point in self.samples:
            first.setdefault(point.arm, point)
        return first

    def expand(self, grid: Iterable[Sequence[str]], every_fold: bool) -> None:
        """Sets `samples` to the distinct jobs of the grid. With `every_fold`, a job is repeated for each fold."""
        points = self._points(grid)
        fold_is_chosen = self.config.data.get("fold") is not None or "data.fold" in self.axes.overrides
        if every_fold and not fold_is_chosen and any(map(_fold_count, points)):
            self.varied.add("data.fold")
            points = self._points(_in_every_fold(points))
        first: dict[str, Point] = {}
        for point in points:
            twin = first.setdefault(identity(point.config.settings) + data_place(point.config.settings), point)
            if twin is not point:
                both = f"{_label(twin.varied)} and {_label(point.varied)}"
                self.warnings.append(f"{both} are the same experiment, so it runs once.")
        self.samples = list(first.values())
        self.warnings += [text for text in points[0].warnings if all(text in point.warnings for point in points)]
        self.warnings += _warnings_about_arms(self)

    def point(self, overrides: Sequence[str], also_varied: Sequence[str] = ()) -> Point:
        """Composes and validates one job. The keys in `also_varied` name it, although they are not axes."""
        last = {key_of(override): override for override in overrides}
        named = sorted({*self.varied, *also_varied} & last.keys())
        varied = {key: _brief(last[key].partition("=")[2]) for key in named}
        try:
            with self.composer.explaining(overrides):
                composed = self._jobs.of(list(last.values()))
            composed.name = self.config.name
            raw = {key: value for key, value in resolve(composed, self.directory).items() if key not in SWEEP_KEYS}
            config, warnings = validate(self.composer.job_settings(composed, raw), last)
            _check_tasks(config, tasks_of(self.config.hydra.launcher))
        except UserError as error:
            raise UserError(f"In the job {_label(varied)}: {error}" if varied else str(error)) from error
        data = config.node("data")
        if "data.transforms" in varied:
            varied["data.transforms"] = call_text(data.get("transforms", []))
        repeats = ("seed", "data.fold") if data.get("folds") else ("seed",)
        arm = _label({key: value for key, value in varied.items() if key not in repeats}) or "all runs"
        return Point(tuple(last.values()), varied, config, chosen_options(composed), warnings, arm)

    def variant(self, point: Point, values: Mapping[str, Any]) -> Point:
        """Returns the job with these values, which go into its folder's name. It stays in the same arm."""
        return replace(self.changed(point, values, also_varied=list(values)), arm=point.arm)

    def changed(self, point: Point, values: Mapping[str, Any], also_varied: Sequence[str] = ()) -> Point:
        """Returns the job with these values. Only those of the axes and of `also_varied` name it."""
        return self.point([*point.overrides, *(f"++{key}={value}" for key, value in values.items())], also_varied)

    def composed_alone(self, optimizer: str | None) -> DictConfig:
        """Returns the config that this option of `optimizer` gives, without the sweep and its other overrides."""
        if optimizer not in self._alone:
            self._alone[optimizer] = self.composer.compose([f"optimizer={optimizer}"] if optimizer else [])
        return self._alone[optimizer]

    def _points(self, combinations: Iterable[Sequence[str]]) -> list[Point]:
        grid = list(islice(combinations, MAX_JOBS + 1))
        if len(grid) > MAX_JOBS:
            raise UserError(f"This sweep has more than {MAX_JOBS:,} jobs. Split it, or search with sweeps=search.")
        points, last_message = [], time.monotonic()
        for overrides in grid:
            points.append(self.point(overrides))
            if time.monotonic() > last_message + _QUIET_SECONDS:
                log.info(f"Checked {len(points):,} of the sweep's {len(grid):,} jobs.")
                last_message = time.monotonic()
        return points

    def _name_directory(self) -> Path:
        """Returns the sweep's folder, after checking that nothing tries to name each job in its own way."""
        unresolved: Any = OmegaConf.to_container(self.config)
        name = str(unresolved["name"])
        for key in self.varied:
            if re.search(rf"hydra:(runtime\.choices\.{re.escape(key)}\b|job\.(num|id|override))", name):
                raise UserError(
                    f"name={name} differs from job to job, but it names the whole sweep. Give a plain one: each job's "
                    "folder and W&B run are named for what varies."
                )
        directory = name_output(self.config, "sweep")
        if any(f"${{{key}}}" in name for key in self.varied):
            self.warnings.append(
                f"name={name} names the whole sweep, as {directory.name}. Its jobs are named for what varies."
            )
        if get(unresolved, "hydra.sweep.subdir") != "${hydra.job.num}":
            self.warnings.append("hydra.sweep.subdir has no effect: a job's folder is named for what varies.")
        return directory


def resolved_part(config: DictConfig, keys: Iterable[Any]) -> Settings:
    """Returns these keys as plain values. The others may interpolate what only a job has, so they stay unresolved."""
    given = {key: config.get(key) for key in keys}
    return {key: OmegaConf.to_object(value) if OmegaConf.is_config(value) else value for key, value in given.items()}


def _warnings_about_arms(plan: Plan) -> Iterator[str]:
    """Yields a warning for whatever makes the sweep's comparison pointless or unfair."""
    yield from _equivalent_arms(plan.samples)
    if not plan.sections.tune and "lr_scale" not in plan.varied and _optimizers_share_an_lr(plan):
        yield (
            "These optimizers share one lr, which cannot suit them all, so this sweep ranks the lr, not the optimizer. "
            "Leave optimizer.lr unset, or use sweeps=study."
        )


def _equivalent_arms(points: list[Point]) -> Iterator[str]:
    """Yields a warning for each arm that computes the same as another, although it is spelled differently."""
    first_with: dict[str, str] = {}
    for point in points:
        settings, why = _effective_settings(point), "they have the same settings in effect"
        if settings["optimizer._target_"] in (_ADAM, _ADAMW) and not any(map(settings.get, _DECAYS)):
            settings["optimizer._target_"], why = _ADAM, "with no weight decay, AdamW is Adam"
        twin = first_with.setdefault(repr(sorted(settings.items())), point.arm)
        if twin != point.arm:
            yield f"The arms {twin} and {point.arm} are equivalent: {why}, so they are the same experiment."


def _effective_settings(point: Point) -> Settings:
    """Returns the flat settings without those that have no effect, and with lr_scale multiplied into the lr."""
    ineffective = {warning.partition(" ")[0] for warning in point.warnings if "has no effect" in warning}
    settings = significant(point.config.settings)
    if isinstance(settings.get("optimizer.lr"), float):
        settings["optimizer.lr"] = float(f"{settings['optimizer.lr'] * settings.pop('lr_scale'):.10g}")
    return {key: value for key, value in settings.items() if key not in ineffective}


def _optimizers_share_an_lr(plan: Plan) -> bool:
    """Returns whether different optimizers were all given one lr, which is not simply the default of each.

    Adam and AdamW count as one, since one lr suits both.
    """
    optimizers = [point.config.node("optimizer") for point in plan.samples]
    kinds = {optimizer["_target_"].replace("AdamW", "Adam") for optimizer in optimizers}
    lrs = {optimizer.get("lr") for optimizer in optimizers}
    if len(kinds) == 1 or len(lrs) > 1:
        return False
    alone = (plan.composed_alone(point.choices.get("optimizer")) for point in plan.samples)
    return any(OmegaConf.select(config, "optimizer.lr") not in lrs for config in alone)


def _label(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _brief(value: str) -> str:
    """Returns an override's value as a folder's name shows it."""
    try:
        return value if value.lstrip("-").isdigit() else f"{float(value):.6g}"
    except ValueError:
        return value.lower() if value in ("True", "False") else value.strip("'\"")


def _fold_count(point: Point) -> int:
    """Returns how many folds the runner deals the job's data into. A user's reader may have a `folds` of its own."""
    data = point.config.node("data")
    return (data.get("folds") or 0) if data.get("fold") == 0 else 0


def _in_every_fold(points: list[Point]) -> Iterator[Sequence[str]]:
    for point in points:
        if count := _fold_count(point):
            yield from ([*point.overrides, f"++data.fold={fold}"] for fold in range(count))
        else:
            yield point.overrides


def _check_tasks(config: Config, tasks: int) -> None:
    """Checks a job for a launcher that starts it as several tasks, which then are its ranks."""
    if tasks > 1:
        if config.trainer.processes not in (1, tasks):
            raise UserError(f"The launcher's {tasks} tasks are the ranks of a job, so leave trainer.processes unset.")
        as_launched = config.with_values({"trainer.processes": tasks})
        as_launched.trainer.check(as_launched)
