"""Draws the report's charts, which can also be saved as files for a paper."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from runner.metrics import is_finite
from runner.reports.arms import Arm, label_of, parts_of
from runner.reports.comparison import Comparison
from runner.reports.runs import LR_KEYS
from runner.status import SCORED, Status
from runner.text import file_stem, printable

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a51a3", "#555555", "#8c6d31", "#a6a600"]
_POINTS = 400  # A curve is thinned to this many points, so that a long run does not make a heavy page.
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "pdf.fonttype": 42,  # This embeds TrueType fonts, because publishers refuse Type 3.
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
}


@dataclass(frozen=True)
class Chart:
    name: str  # the file's name, without its extension
    caption: str
    draw: Callable[[Any], None]
    size: tuple[float, float] = (5.2, 3.1)  # in inches


def charts_of(comparison: Comparison) -> list[Chart]:
    """Returns the charts, starting with the differences that the verdict rests on, if there are any.

    They show only as many arms as there are colours. The tables hold the rest.
    """
    arms, metric = comparison.arms[: len(COLOURS)], comparison.measure.metric
    height = 1.0 + sum(0.22 + 0.16 * len(_lines(arm.label)) for arm in arms)
    found = []
    if len(comparison.scored) > 1 and comparison.reference.sample.scores:
        caption = f"Differences in {metric} from {comparison.reference.label}, with their 95% intervals"
        if comparison.rule.margin:
            caption += " and the margin"
        found.append(Chart("differences", caption, partial(_differences, comparison), (8, height)))
    if comparison.scored:
        caption = f"{metric} of each seed, with the mean and its 95% interval"
        found.append(Chart("scores", caption, partial(_scores, comparison), (5.2, max(3.1, height))))
    if curves := _scores_by_lr(comparison):
        found.append(Chart("tuning", f"{metric} against lr", partial(_lr_curves, comparison, curves)))
    histories = [[run.history for run in arm.runs if run.status in SCORED] for arm in arms]
    names = {name: None for runs in histories for rows in runs for row in rows for name in row}
    settings = [run.settings for arm in arms for run in arm.runs]
    monitored = next(filter(None, (one.get("monitor.metric") for one in settings)), "")
    uses_fp16 = any(one.get("trainer.amp") == "fp16" for one in settings)
    scaled = ["train/loss_scale"] if uses_fp16 else []
    lr = next((name for name in names if name.startswith("lr/")), "")
    for name in dict.fromkeys([monitored, "train/loss", "train/grad_norm", *scaled, lr]):
        if name in names:
            found.append(Chart(file_stem(name), name, partial(_bands, comparison, histories, name)))
    return found


def rendered(chart: Chart, kind: str, legend: bool = False) -> bytes:
    """Returns the chart as a file of that `kind`, svg or pdf. A chart outside the report needs its own `legend`."""
    buffer = io.BytesIO()
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Missing glyphs do not matter, as a browser draws the text.
        figure = Figure(chart.size, layout="constrained")
        chart.draw(axes := figure.subplots())
        if legend and axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=7, frameon=False)
        undated = ["Date", "Creator", "Format", "Type"] if kind == "svg" else ["CreationDate"]
        figure.savefig(buffer, format=kind, metadata=dict.fromkeys(undated))
    return buffer.getvalue()


def inline_svg(chart: Chart) -> str:
    """Returns the chart as an <svg> element, without the XML prolog and namespaces, which HTML does not need."""
    text = rendered(chart, "svg").decode()
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", text[text.index("<svg") :], count=2)


def figure_files(comparison: Comparison) -> dict[str, bytes]:
    """Returns each chart as PDF and as SVG, by the name of its file."""
    return {
        f"{chart.name}.{kind}": rendered(chart, kind, legend=True)
        for chart in charts_of(comparison)
        for kind in ("pdf", "svg")
    }


def _log_scale(axis: Any, set_scale: Callable[[str], None]) -> None:
    set_scale("log")
    axis.set_major_formatter(lambda value, _: f"{value:g}")  # The default formatter needs mathtext, which is off.
    axis.set_minor_formatter(NullFormatter())


def _name_rows(axes: Any, arms: Sequence[Arm]) -> None:
    axes.set_yticks(range(len(arms)), ["\n".join(_lines(arm.label)) for arm in arms])
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def _differences(comparison: Comparison, axes: Any) -> None:
    measure, margin, arms = comparison.measure, comparison.rule.margin, comparison.arms[: len(COLOURS)]
    scale, unit, digits = (100, ", in points", "2f") if measure.is_fraction else (1, "", "3g")
    if margin:
        axes.axvspan(-scale * margin, scale * margin, color="#eef1f4", zorder=0, label="within the margin")
    axes.axvline(0, color="#59636e", linewidth=0.8)
    for place, (arm, colour) in enumerate(zip(arms, COLOURS, strict=False)):
        gap = comparison.gap(arm, comparison.reference)
        if interval := comparison.gap_interval(gap):
            axes.plot(scale * np.array(interval), [place, place], "|-", color=colour, linewidth=2.5, markersize=8)
        if gap or arm is comparison.reference:
            value = scale * gap.value if gap else 0
            axes.plot(value, place, "o", color=colour, markerfacecolor=colour if gap else "white")
            text = f"{value:+z.{digits}}" if gap else "reference"
            side = "center" if gap else "left"
            axes.annotate(text, (value, place), (4, 6), textcoords="offset points", ha=side, size=8)
    _name_rows(axes, arms)
    axes.margins(x=0.08)
    axes.set_xlabel(f"difference in {printable(measure.metric)}{unit} ({measure.direction})")


def _scores(comparison: Comparison, axes: Any) -> None:
    arms = comparison.arms[: len(COLOURS)]
    for place, (arm, colour) in enumerate(zip(arms, COLOURS, strict=False)):
        if interval := comparison.interval(arm):
            axes.plot(interval, [place, place], color=colour, linewidth=7, alpha=0.25, solid_capstyle="butt")
        if scores := list(arm.sample.scores.values()):
            offsets = np.linspace(-0.14, 0.14, len(scores) + 2)[1:-1]
            axes.plot(scores, place + offsets, "o", color=colour, markersize=4, alpha=0.8)
            axes.plot(arm.sample.mean, place, "|", color=colour, markersize=16, markeredgewidth=2)
    _name_rows(axes, arms)
    axes.set_xlabel(printable(comparison.measure.metric))
    axes.locator_params(axis="x", nbins=5)


def _scores_by_lr(comparison: Comparison) -> dict[str, dict[float, float | None]]:
    """Returns each arm's mean score at each lr, with None where a run diverged or has no score.

    Without tuning trials, the arms that differ only in lr form a curve. A curve needs at least two lrs.
    """
    labelled = [(arm.label, trial) for arm in comparison.arms for trial in arm.trials]
    if not labelled:
        runs = [run for arm in comparison.arms for run in arm.runs]
        labelled = list(zip(map(label_of, parts_of(runs, ignore=LR_KEYS)), runs, strict=True))
    scores: dict[str, dict[float, list[float | None]]] = {}
    for label, run in labelled:
        if run.status in SCORED and run.lr:
            scores.setdefault(label, {}).setdefault(run.lr, []).append(comparison.measure.of(run))
    return {
        label: {lr: None if None in own else float(np.mean(np.array(own))) for lr, own in sorted(curve.items())}
        for label, curve in scores.items()
        if len(curve) > 1
    }


def _lr_curves(comparison: Comparison, curves: dict[str, dict[float, float | None]], axes: Any) -> None:
    arms = {arm.label: place for place, arm in enumerate(comparison.arms[: len(COLOURS)])}
    for index, (label, curve) in enumerate(list(curves.items())[: len(COLOURS)]):
        colour, scores = COLOURS[arms.get(label, index)], [np.nan if s is None else s for s in curve.values()]
        trials = comparison.arms[arms[label]].trials if label in arms else []
        # No line joins trials that differ in more than the lr.
        style = "o" if any(len(trial.sweep.untuned) > 1 for trial in trials) else "o-"
        axes.plot(list(curve), scores, style, color=colour, markersize=4, label=printable(label))
        diverged = [lr for lr, score in curve.items() if score is None]
        pruned = [trial.lr for trial in trials if trial.status == Status.PRUNED]
        for mark, lrs in {"x": diverged, "|": list(filter(None, pruned))}.items():
            axes.plot(lrs, [0.03] * len(lrs), mark, color=colour, transform=axes.get_xaxis_transform())
    _log_scale(axes.xaxis, axes.set_xscale)
    axes.margins(y=0.12)
    ticks = ", and a tick a pruned trial" if any(run.status == Status.PRUNED for run in comparison.runs) else ""
    axes.set(xlabel=f"lr (a cross marks divergence{ticks})", ylabel=printable(comparison.measure.metric))
    if not curves.keys() <= arms.keys():  # The curves are not the arms, so the page's legend does not apply.
        axes.legend(fontsize=7, frameon=False)


def _bands(comparison: Comparison, histories: Sequence[Sequence[list[dict[str, Any]]]], metric: str, axes: Any) -> None:
    """Draws each arm's mean of the metric by step, in a band from its lowest run to its highest."""
    everything = []
    for arm, runs, colour in zip(comparison.arms, histories, COLOURS, strict=False):
        by_step: dict[int, list[float]] = {}
        for row in (row for rows in runs for row in rows if is_finite(row.get(metric))):
            by_step.setdefault(row["step"], []).append(row[metric])
        steps = sorted(by_step, reverse=True)[:: 1 + len(by_step) // _POINTS]
        low, middle, high = ([reduce(by_step[step]) for step in steps] for reduce in (min, np.mean, max))
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        style = "o-" if len(steps) < 3 else "-"
        axes.plot(steps, middle, style, color=colour, linewidth=1.5, label=printable(arm.label))
        everything += low + high
    if metric.startswith(("train/", "lr/")) and everything and max(everything) > 20 * min(everything) > 0:
        _log_scale(axes.yaxis, axes.set_yscale)
    axes.set(xlabel="step", ylabel=printable(metric))


def _lines(label: str) -> list[str]:
    """Returns the label wrapped into at most six short lines."""
    return textwrap.wrap(printable(label), 36, break_on_hyphens=False, max_lines=6)
