"""Draws the figures that span the blocks, with a panel for each workload, and gathers those of each block."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from runner.reports.block import Block
from runner.reports.charts import (
    COLOURS,
    Chart,
    add_legend,
    charts_of,
    legend_entries,
    log_scale,
    rendered,
    tuning_panel,
)
from runner.reports.claim import ratio_words
from runner.reports.comparison import Comparison
from runner.reports.rows import spread
from runner.reports.speedups import budgeted, curve_of, speedups_of
from runner.stats.speedup import Speedup
from runner.text import printable

Panels = dict[str, Callable[[Any], None]]  # what draws each, by its title

_MOST_WORKLOADS = 12  # The tables hold the others.
_PANELS_IN_A_ROW = 3


def overview_charts(comparison: Comparison) -> list[Chart]:
    """Returns the score against the budget, and against the lr. A comparison with one block has neither."""
    if len(comparison.blocks) == 1:
        return []
    speedups, charts = speedups_of(comparison), []
    curves: Panels = {
        name: partial(_budget_curves, comparison, blocks, {one.label: one.workloads[name] for one in speedups})
        for name, blocks in budgeted(comparison).items()
    }
    if curves:
        caption = "The score against the budget: the mean and sd over seeds. An arrow marks each speed-up"
        charts.append(_side_by_side("speedup", caption, curves))
    tuned = [block for block in comparison.blocks if any(arm.trials for arm in block.arms)] or comparison.longest
    is_once = len({block.workload for block in tuned}) == len(tuned)
    panels = {block.workload if is_once else block.title: panel for block in tuned if (panel := tuning_panel(block))}
    if panels:
        charts.append(
            _side_by_side("tuning", "The score against the lr. A ring marks the one that tuning chose", panels)
        )
    return charts


def block_charts(comparison: Comparison, block: Block) -> list[Chart]:
    """Returns a block's own charts. Of a workload's budgets, only the largest has any."""
    if len(comparison.blocks) == 1:
        return charts_of(block)
    if block not in comparison.longest[:_MOST_WORKLOADS]:
        return []
    return [replace(chart, name=chart.name + block.suffix) for chart in charts_of(block) if chart.name != "tuning"]


def figure_files(comparison: Comparison) -> dict[str, bytes]:
    """Returns each chart as PDF and as SVG, by the name of its file."""
    own = [chart for block in comparison.blocks for chart in block_charts(comparison, block)]
    return {
        f"{chart.name}.{kind}": rendered(chart, kind, legend=True)
        for chart in [*overview_charts(comparison), *own]
        for kind in ("pdf", "svg")
    }


def _side_by_side(name: str, caption: str, panels: Panels) -> Chart:
    titles = list(panels)[:_MOST_WORKLOADS]
    columns = min(len(titles), _PANELS_IN_A_ROW)
    rows = math.ceil(len(titles) / columns)

    def draw(whole: Any) -> None:
        figure = whole.figure
        whole.remove()
        grid = figure.add_gridspec(rows, columns)
        entries: dict[str, Any] = {}
        for index, title in enumerate(titles):
            panels[title](axes := figure.add_subplot(grid[index]))
            axes.set_title(printable(title), size=9, wrap=True)
            entries |= legend_entries(axes)
        add_legend(figure, entries, loc="outside upper center", ncols=min(len(entries), 2 * columns))

    return Chart(name, caption, draw, (max(5.2, 3.8 * columns), 0.3 + 3.1 * rows))


def _budget_curves(comparison: Comparison, blocks: list[Block], speedups: dict[str, Speedup], axes: Any) -> None:
    measure, budgets = blocks[0].measure, set()
    scale = 100 if measure.is_fraction else 1
    colours = dict(zip(comparison.arms, COLOURS, strict=False))
    # Each arm's line passes through the interpolated points too, so that the arrows end on it.
    points: dict[str | None, dict[float, float]] = defaultdict(dict)
    for label, colour in colours.items():
        if label in speedups and (match := speedups[label].match):
            level = scale * measure.sign * match.score
            points[label][match.steps] = points[comparison.baseline][match.baseline_steps] = level
            arrow = {"arrowstyle": "-|>", "color": colour, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", (match.steps, level), (match.baseline_steps, level), arrowprops=arrow)
    for label, colour in colours.items():
        curve = {steps: arm for steps, arm in curve_of(blocks, label).items() if not arm.sample.diverged}
        means: dict[float, float] = {steps: scale * arm.sample.mean for steps, arm in curve.items()}
        spreads = [scale * (spread(arm) or 0) for arm in curve.values()]
        axes.errorbar(list(means), list(means.values()), spreads, fmt="o", color=colour, markersize=4, linewidth=1)
        line = np.array(sorted((points[label] | means).items())).reshape(-1, 2)
        axes.plot(*line.T, color=colour, linewidth=1.5, label=printable(label))
        budgets |= set(curve)
    known = {colours[label]: one for label, one in speedups.items() if label in colours and one != Speedup()}
    _write_speedups(axes, known, at_top=measure.sign < 0)
    if budgets:
        log_scale(axes.xaxis, axes.set_xscale, ticks=sorted(budgets) if len(budgets) <= 8 else None)
    axes.margins(x=0.08, y=0.1)
    unit = ", in %" if measure.is_fraction else ""
    axes.set(xlabel="steps", ylabel=f"{printable(measure.metric)}{unit} (mean ± sd)")


def _write_speedups(axes: Any, by_colour: dict[str, Speedup], at_top: bool) -> None:
    """Lists the speed-ups in the corner that the curves leave free as they improve."""
    for line, (colour, found) in enumerate(by_colour.items()):
        corner, offset = ((1, 1), -12 - 11 * line) if at_top else ((1, 0), 11 * (len(by_colour) - line) - 5)
        text = f"speed-up {ratio_words(found)}"
        axes.annotate(text, corner, (-4, offset), "axes fraction", "offset points", ha="right", color=colour)
