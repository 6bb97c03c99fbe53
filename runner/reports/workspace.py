"""Lays out a sweep's W&B workspace. Importing this imports wandb-workspaces, which takes a while."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as spaces
from wandb_workspaces import expr

from runner.loggers.wandb_client import hidden
from runner.loggers.wandb_view import Selection
from runner.reports.arms import by_value
from runner.reports.block import Block
from runner.reports.cautions import cautions_of
from runner.reports.claim import measures_of, verdict_of
from runner.reports.columns import defining_keys
from runner.reports.comparison import Comparison
from runner.reports.overview import overview_of
from runner.reports.printout import MOST_ARMS
from runner.reports.runs import LR_KEYS, RunResult
from runner.reports.tables import Table, tables_of
from runner.status import SCORED
from runner.text import printable

_TRAINING = ("train/loss", "train/grad_norm", "train/loss_scale", "train/skipped_steps")
_NORMS = ("grad_norm/", "weight_norm/", "update_ratio/")
_MOST_NORMS = 24  # charts of each kind
_MOST_LINES = 100  # W&B draws ten unless it is told otherwise.
_MOST_RUNS = 1000


@dataclass(frozen=True)
class Layout:
    runs: Sequence[RunResult]
    comparison: Comparison | None
    conditions: Mapping[Path, Sequence[str]]  # of each run that is on W&B
    key: str  # the key of the config whose equal values may share a mean
    score: str  # the key of the summary that holds the verdict's score
    notes: Sequence[str]

    def spec(self, selection: Selection) -> dict[str, Any]:
        """Returns the workspace as W&B stores it."""
        workspace = spaces.Workspace(
            entity="",
            project="",
            sections=[section for section in self._sections() if section.panels],
            settings=spaces.WorkspaceSettings(x_axis="step", max_runs=_MOST_LINES),
            runset_settings=spaces.RunsetSettings(groupby=[spaces.Config(self.key)]),
        )
        spec = workspace._to_model().spec.model_dump(mode="json", by_alias=True, exclude_none=True)
        spec["section"]["runSets"][0]["filters"] = _filters(selection)
        return spec

    def _sections(self) -> Iterator[Any]:
        verdict = panels.MarkdownPanel(markdown=_markdown(self.comparison, self.notes))
        yield _section("Verdict", [verdict], columns=1, rows=1)
        blocks = self.comparison.blocks if self.comparison else []
        longest = self.comparison.longest if self.comparison else []
        mixed: list[RunResult] = []  # the runs whose curves no key tells from another block's
        for block in blocks:
            place = f": {block.label}" if len(blocks) > 1 else ""
            runs = self._shown(run for arm in block.arms for run in arm.runs)
            curved = runs if self._has_own_steps(runs, block) else []
            mixed += [] if curved else runs
            yield _section(f"Scores{place}", self._scores(block, runs, curved), is_open=block in longest)
            yield _section(f"Training{place}", self._curves(curved, _TRAINING), is_open=len(blocks) == 1)
            if block in longest:
                yield _section(f"Norms{place}", self._curves(curved, _norms_of(curved)), is_open=False)
            trials = self._shown(run for arm in block.arms for run in arm.trials)
            if not trials and any(f"{key}=" in run.sweep.arm for run in runs for key in LR_KEYS):
                trials = runs  # A grid or a search over the lr is all tuning.
            yield _section(f"Tuning{place}", self._tuning(block, trials) if trials else [])
        names = _logged(mixed, dict.fromkeys([*(block.measure.metric for block in blocks), *_TRAINING]))
        yield _section("Curves of all blocks", [self._curve(name, "step", y=[name]) for name in names])
        begun = {(run.role, run.sweep.arm) for run in self.runs if run.settings}
        if not blocks or any((run.role, run.sweep.arm) not in begun for run in self.runs):
            yield _section("All runs so far", self._early_curves())
        yield _section("Settings", self._settings(), is_open=False, columns=1)

    def _shown(self, runs: Iterable[RunResult]) -> list[RunResult]:
        return [run for run in runs if run.path in self.conditions and run.meta.data]

    def _has_own_steps(self, runs: list[RunResult], block: Block) -> bool:
        """Returns whether a chart of these runs would leave out those of all other blocks."""
        own, condition = {run.path for run in block.runs}, self._step_key(runs).partition("/")[2]
        others = self._shown(run for run in self.runs if run.path not in own and not run.is_trial)
        return not any(not condition or condition in _axes(run) for run in others)

    def _scores(self, block: Block, runs: list[RunResult], curved: list[RunResult]) -> list[Any]:
        measure = block.measure
        curves = self._curves(curved, dict.fromkeys([measure.metric, measure.metric.replace("val/", "val_ema/", 1)]))
        if not any(run.status in SCORED for run in runs):
            return curves
        bars = panels.BarPlot(
            title=f"{measure.metric} at the {measure.steps_of(runs)} step: mean and standard error",
            metrics=[self._score_key(self.score, runs)],
            max_runs_to_show=_MOST_RUNS,
            max_bars_to_show=_MOST_LINES,
            **self._by_arm,
        )
        return [bars, *curves]

    def _tuning(self, block: Block, trials: list[RunResult]) -> list[Any]:
        metric = block.measure.metric
        titles = {self.score: f"{metric} against the lr"}
        if self.score == "score" and any(run.meta.cut for run in trials):
            titles["cut_score"] = f"{metric} where the trials paused, against the lr"
        charts = [
            panels.ScatterPlot(
                title=title, x=panels.Config("lr"), y=panels.SummaryMetric(self._score_key(name, trials)), log_x=True
            )
            for name, title in titles.items()
        ]
        if not (trials[0].is_trial and self._has_own_steps(trials, block)):
            return charts
        lines: dict[str, Any] = {"x": self._step_key(trials), "title_x": "step", "max_runs_to_show": _MOST_LINES}
        by_lr: Any = lines | {"groupby": panels.Metric("Name")}  # A mean over lrs would say nothing.
        logged = _logged(trials, [metric, "train/loss"])
        return [*charts, *(panels.LinePlot(title=f"{name} of each trial", y=[name], **by_lr) for name in logged)]

    def _early_curves(self) -> list[Any]:
        """A job that has yet to start has no block, and has not said what its score and its model's blocks are."""
        charts = [self._curve(name, "step", y=[name]) for name in _TRAINING]
        scores = self._curve("Validation", "step", metric_regex="^val/[^/]+$")
        return [scores, *charts, *(self._curve(kind[:-1], "step", metric_regex=f"^{kind}") for kind in _NORMS)]

    def _settings(self) -> list[Any]:
        if not (runs := self._shown(run for run in self.runs if run.summary.best)):
            return []
        keys = [key for key in defining_keys(runs) if all(key in run.settings for run in runs) and key not in LR_KEYS]
        axes: list[Any] = [*map(panels.Config, [self.key, *keys[:8], "lr"]), panels.SummaryMetric(self.score)]
        columns = [panels.ParallelCoordinatesPlotColumn(metric=axis) for axis in axes]
        return [panels.ParallelCoordinatesPlot(columns=columns), panels.RunComparer(diff_only="split")]

    def _curves(self, runs: list[RunResult], names: Iterable[str]) -> list[Any]:
        step = self._step_key(runs)
        return [self._curve(name, step, y=[name]) for name in _logged(runs, names)]

    def _curve(self, name: str, step: str, **metrics: Any) -> Any:
        spans_decades = any(word in name for word in ("norm", "loss_scale", "update_ratio"))
        lines: dict[str, Any] = {"x": step, "title_x": "step", "log_y": spans_decades, "max_runs_to_show": _MOST_LINES}
        return panels.LinePlot(title=name, **lines, **metrics, **self._by_arm)

    @property
    def _by_arm(self) -> dict[str, Any]:
        return {"groupby": panels.Config(self.key), "groupby_aggfunc": "mean", "groupby_rangefunc": "stderr"}

    def _step_key(self, runs: list[RunResult]) -> str:
        return self._narrowest("step", runs, _axes)

    def _score_key(self, name: str, runs: list[RunResult]) -> str:
        return self._narrowest(name, runs, lambda run: self.conditions[run.path])

    def _narrowest(self, name: str, runs: list[RunResult], conditions: Callable[[RunResult], Sequence[str]]) -> str:
        """Returns the form of the key that all these runs have, and the fewest others."""
        everyone = self._shown(self.runs)
        if not runs or (len(runs) == len(everyone) and not runs[0].is_trial):
            return name
        shared = [one for one in conditions(runs[0]) if all(one in conditions(run) for run in runs)]
        best = min(shared, key=lambda one: sum(one in conditions(run) for run in everyone), default=None)
        return f"{name}/{best}" if best else name


def _filters(selection: Selection) -> dict[str, Any]:
    """The library's own way leads through a text in which it would rewrite a name's quotes and signs."""
    group, run, groups = spaces.Metric("Group"), spaces.Metric("ID"), selection.groups
    member: Any = spaces.Config("sweep_id") == selection.sweep_id
    terms: list[Any] = []
    if groups:
        terms.append(group == groups[0] if len(groups) == 1 else group.isin(groups))
    terms.append(spaces.Or(member, run.isin(selection.borrowed)) if selection.borrowed else member)
    if selection.outdated:
        terms.append(run.notin(selection.outdated))
    return expr.filters_tree_to_v2(spaces.And(*terms).to_model())


def title_of(folder: Path) -> str:
    """wandb-workspaces takes every symbol in a name for an emoji, even a plus sign, and would not load the view."""
    name = f"Sweep {hidden(folder.name)}"[:128]
    return "".join(" " if unicodedata.category(char)[0] in "SC" else char for char in name)


def _section(name: str, content: list[Any], is_open: bool = True, columns: int = 3, rows: int = 2) -> Any:
    return spaces.Section(
        name=printable(hidden(name)),
        panels=content,
        is_open=is_open,
        layout_settings=spaces.SectionLayoutSettings(columns=columns, rows=rows),
        panel_settings=spaces.SectionPanelSettings(x_axis="step"),
    )


def _axes(run: RunResult) -> list[str]:
    return run.meta.wandb.axes if run.meta.wandb else []


def _logged(runs: Sequence[RunResult], names: Iterable[str]) -> list[str]:
    return [name for name in names if any(name in run.summary.metrics for run in runs)]


def _norms_of(runs: Sequence[RunResult]) -> list[str]:
    names = sorted({name for run in runs for name in run.summary.metrics}, key=by_value)
    return [name for kind in _NORMS for name in [name for name in names if name.startswith(kind)][:_MOST_NORMS]]


def _markdown(comparison: Comparison | None, notes: Sequence[str]) -> str:
    """Returns the verdict, its tables and the warnings."""
    parts = []
    if comparison:
        parts += [f"**{_escaped(verdict_of(comparison))}**", _escaped(f"Score: {measures_of(comparison)}.")]
        parts += map(_table, overview_of(comparison, MOST_ARMS))
        for block in comparison.longest:
            place = f"{block.label}: " if len(comparison.blocks) > 1 else ""
            parts += [_table(table, place) for table in tables_of(block, MOST_ARMS)[:1]]
        parts += [f"- {_escaped(warning)}" for warning in cautions_of(comparison)]
    return "\n\n".join([*parts, *map(_escaped, notes)])


def _table(table: Table, place: str = "") -> str:
    head, *body = (f"| {' | '.join(map(_escaped, row))} |" for row in [table.header, *table.texts])
    grid = "\n".join([head, "|---" * len(table.header) + "|", *body])
    return "\n\n".join([_escaped(place + table.title), grid, *map(_escaped, table.notes)])


def _escaped(text: str) -> str:
    """Credentials are hidden first, since a backslash would break their shape. An address does not become a link."""
    text = printable(hidden(text)).replace("\n", " ")
    return re.sub(r"[\\`*_\[\]<>|#!$~&@]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
