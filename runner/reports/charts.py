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
from matplotlib.ticker import FixedLocator, LogLocator, NullFormatter, NullLocator

from runner.metrics import is_finite
from runner.reports.arms import Arm, label_of
from runner.reports.block import Block
from runner.reports.columns import parts_of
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


def charts_of(block: Block) -> list[Chart]:
    """Returns the charts, starting with the differences that the verdict rests on, if there are any."""
    arms, metric = _shown(block), block.measure.metric
    height = 1.0 + sum(0.22 + 0.16 * len(_lines(arm.label)) for arm in arms)
    found = []
    if len(block.scored) > 1 and block.reference.sample.scores:
        caption = f"Differences in {metric} from {block.reference.label}, with their 95% intervals"
        if block.rule.margin:
            caption += " and the margin"
        found.append(Chart("differences", caption, partial(_differences, block), (8, height)))
    if block.scored:
        caption = f"{metric} of each seed, with the mean and its 95% interval"
        found.append(Chart("scores", caption, partial(_scores, block), (5.2, max(3.1, height))))
    if tuning := tuning_panel(block):
        ring = ". A ring marks the one that tuning chose" if any(arm.trials for arm in arms) else ""
        found.append(Chart("tuning", f"{metric} against lr{ring}", tuning))
    histories = [[run.history for run in arm.runs if run.status in SCORED] for arm in arms]
    steps_of: dict[str, set[int]] = {}
    for row in (row for runs in histories for rows in runs for row in rows):
        for name in row:
            steps_of.setdefault(name, set()).add(row["step"])
    settings = [run.settings for arm in arms for run in arm.runs]
    monitored = next(filter(None, (one.get("monitor.metric") for one in settings)), "")
    uses_fp16 = any(one.get("trainer.amp") == "fp16" for one in settings)
    scaled = ["train/loss_scale"] if uses_fp16 else []
    lr = next((name for name in steps_of if name.startswith("lr/")), "")
    for name in dict.fromkeys([monitored, "train/loss", "train/grad_norm", *scaled, lr]):
        if len(steps_of.get(name, ())) > 1:  # One point is no curve.
            found.append(Chart(file_stem(name), name, partial(_bands, block, histories, name)))
    return found


def rendered(chart: Chart, kind: str, legend: bool = False) -> bytes:
    """Returns the chart as a file of that `kind`, svg or pdf. A chart outside the report needs its own `legend`."""
    buffer = io.BytesIO()
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Missing glyphs do not matter, as a browser draws the text.
        figure = Figure(chart.size, layout="constrained")
        chart.draw(axes := figure.subplots())
        if legend and not figure.legends:
            add_legend(axes, legend_entries(axes), fontsize=7)
        undated = ["Date", "Creator", "Format", "Type"] if kind == "svg" else ["CreationDate"]
        figure.savefig(buffer, format=kind, metadata=dict.fromkeys(undated))
    return buffer.getvalue()


def inline_svg(chart: Chart) -> str:
    """Returns the chart as an <svg> element, without the XML prolog and namespaces, which HTML does not need."""
    text = rendered(chart, "svg").decode()
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", text[text.index("<svg") :], count=2)


def legend_entries(axes: Any) -> dict[str, Any]:
    """Returns the lines and areas that have a label, by that label. matplotlib would skip one that starts with `_`."""
    drawn = [*axes.lines, *axes.patches]
    return {label: one for one in drawn if not re.fullmatch(r"_child\d+|_nolegend_|", label := one.get_label())}


def add_legend(owner: Any, entries: dict[str, Any], **place: Any) -> None:
    """Gives the axes or the figure a legend, unless it would be empty."""
    if entries:
        owner.legend(list(entries.values()), ["\n".join(_lines(label)) for label in entries], frameon=False, **place)


def log_scale(axis: Any, set_scale: Callable[[str], None], ticks: Sequence[float] | None = None) -> None:
    set_scale("log")
    low, high = axis.get_data_interval()
    if ticks:
        axis.set_major_locator(FixedLocator(ticks))
        axis.set_minor_locator(NullLocator())
    elif high < 300 * low:  # Powers of ten alone would leave such an axis with hardly a number.
        axis.set_major_locator(LogLocator(subs=(1, 3) if high > 20 * low else (1, 2, 5)))
    plain_numbers(axis)


def plain_numbers(axis: Any) -> None:
    axis.set_major_formatter(lambda value, _: f"{value:g}")  # The default formatter needs mathtext, which is off.
    axis.set_minor_formatter(NullFormatter())


def _shown(block: Block) -> list[Arm]:
    """Returns the arms that have a colour. The tables hold the rest."""
    return [arm for arm in block.arms if arm.colour < len(COLOURS)]


def _name_rows(axes: Any, arms: Sequence[Arm]) -> None:
    axes.set_yticks(range(len(arms)), ["\n".join(_lines(arm.label)) for arm in arms])
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def _differences(block: Block, axes: Any) -> None:
    measure, margin, arms = block.measure, block.rule.margin, _shown(block)
    scale, unit, digits = (100, ", in points", "2f") if measure.is_fraction else (1, "", "3g")
    if margin:
        axes.axvspan(-scale * margin, scale * margin, color="#eef1f4", zorder=0, label="within the margin")
    axes.axvline(0, color="#59636e", linewidth=0.8)
    for place, arm in enumerate(arms):
        gap, colour = block.gap(arm, block.reference), COLOURS[arm.colour]
        if interval := block.gap_interval(gap):
            axes.plot(scale * np.array(interval), [place, place], "|-", color=colour, linewidth=2.5, markersize=8)
        if gap or arm is block.reference:
            value = scale * gap.value if gap else 0
            axes.plot(value, place, "o", color=colour, markerfacecolor=colour if gap else "white")
            text = f"{value:+z.{digits}}" if gap else "reference"
            side = "center" if gap else "left"
            axes.annotate(text, (value, place), (4, 6), textcoords="offset points", ha=side, size=8)
    _name_rows(axes, arms)
    axes.margins(x=0.08)
    axes.set_xlabel(f"difference in {printable(measure.metric)}{unit} ({measure.direction})")


def _scores(block: Block, axes: Any) -> None:
    arms = _shown(block)
    for place, arm in enumerate(arms):
        colour = COLOURS[arm.colour]
        if interval := block.interval(arm):
            axes.plot(interval, [place, place], color=colour, linewidth=7, alpha=0.25, solid_capstyle="butt")
        if scores := list(arm.sample.scores.values()):
            offsets = np.linspace(-0.14, 0.14, len(scores) + 2)[1:-1]
            axes.plot(scores, place + offsets, "o", color=colour, markersize=4, alpha=0.8)
            axes.plot(arm.sample.mean, place, "|", color=colour, markersize=16, markeredgewidth=2)
    _name_rows(axes, arms)
    axes.set_xlabel(printable(block.measure.metric))
    axes.locator_params(axis="x", nbins=5)


def _scores_by_lr(block: Block) -> dict[str, dict[float, float | None]]:
    """Returns each arm's mean score at each lr, with None where a run diverged or has no score.

    Without tuning trials, the arms that differ only in lr form a curve. A curve needs at least two lrs.
    """
    labelled = [(arm.label, trial) for arm in block.arms for trial in arm.trials]
    if not labelled:
        runs = [run for arm in block.arms for run in arm.runs]
        labelled = list(zip(map(label_of, parts_of(runs, ignore=LR_KEYS)), runs, strict=True))
    scores: dict[str, dict[float, list[float | None]]] = {}
    for label, run in labelled:
        if run.status in SCORED and run.lr:
            scores.setdefault(label, {}).setdefault(run.lr, []).append(block.measure.of(run))
    return {
        label: {lr: None if None in own else float(np.mean(np.array(own))) for lr, own in sorted(curve.items())}
        for label, curve in scores.items()
        if len(curve) > 1
    }


def tuning_panel(block: Block) -> Callable[[Any], None] | None:
    """Returns what draws the score against the lr, or None if no arm ran at two lrs."""
    curves = _scores_by_lr(block)
    return partial(_lr_curves, block, curves) if curves else None


def _lr_curves(block: Block, curves: dict[str, dict[float, float | None]], axes: Any) -> None:
    scale, marks = 100 if block.measure.is_fraction else 1, {}
    for index, (label, curve) in enumerate(list(curves.items())[: len(COLOURS)]):
        arm = block.arm(label)
        colour, trials = COLOURS[arm.colour % len(COLOURS) if arm else index], arm.trials if arm else []
        scores = {lr: scale * score for lr, score in curve.items() if score is not None}
        # No line joins trials that differ in more than the lr.
        style = "o" if any(len(trial.sweep.untuned) > 1 for trial in trials) else "o-"
        axes.plot(list(scores), list(scores.values()), style, color=colour, markersize=4, label=printable(label))
        if arm and trials and arm.lr in scores:
            axes.plot(arm.lr, scores[arm.lr], "o", color=colour, markersize=10, markerfacecolor="none")
            marks["ring: chosen"] = "o"
        diverged = [lr for lr in curve if lr not in scores]
        pruned = [trial.lr for trial in trials if trial.status == Status.PRUNED and trial.lr]
        for mark, meaning, lrs in [("x", "cross: diverged", diverged), ("|", "tick: pruned", pruned)]:
            if lrs:
                marks[meaning], heights = mark, [0.03 + 0.03 * index] * len(lrs)
                axes.plot(lrs, heights, mark, color=colour, transform=axes.get_xaxis_transform())
    log_scale(axes.xaxis, axes.set_xscale)
    axes.margins(y=0.15)
    axes.set_xlabel(f"lr ({'; '.join(sorted(marks))})" if marks else "lr")
    axes.set_ylabel(printable(block.measure.metric) + (", in %" if block.measure.is_fraction else ""))
    if not block.suffix and not all(map(block.arm, curves)):  # The page's legend of the arms does not apply.
        add_legend(axes, legend_entries(axes), fontsize=7)


def _bands(block: Block, histories: Sequence[Sequence[list[dict[str, Any]]]], metric: str, axes: Any) -> None:
    """Draws each arm's mean of the metric by step, in a band from its lowest run to its highest."""
    everything = []
    for arm, runs in zip(_shown(block), histories, strict=True):
        colour = COLOURS[arm.colour]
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
        log_scale(axes.yaxis, axes.set_yscale)
    axes.set(xlabel="step", ylabel=printable(metric))


def _lines(label: str) -> list[str]:
    """Returns the label wrapped into at most six short lines."""
    return textwrap.wrap(printable(label), 36, break_on_hyphens=False, max_lines=6)
