"""Draws the figures that span the blocks, with a panel for each workload, and gathers those of each block."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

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
from runner.reports.claim import interval_words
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
        caption = (
            "The score against the budget: the mean and sd over seeds. An arrow marks the speed-up, with its interval"
        )
        charts.append(_side_by_side("speedup", caption, curves))
    tuned = [block for block in comparison.blocks if any(arm.trials for arm in block.arms)] or comparison.longest
    is_once = len({block.workload for block in tuned}) == len(tuned)
    panels = {block.workload if is_once else block.label: panel for block in tuned if (panel := tuning_panel(block))}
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
    matches = {label: one.match for label, one in speedups.items() if one.match}
    for label, colour in zip(comparison.arms, COLOURS, strict=False):
        curve = {steps: arm for steps, arm in curve_of(blocks, label).items() if not arm.sample.diverged}
        means = {float(steps): scale * arm.sample.mean for steps, arm in curve.items()}
        spreads = [scale * (spread(arm) or 0) for arm in curve.values()]
        axes.errorbar(list(means), list(means.values()), spreads, fmt="o", color=colour, markersize=4, linewidth=1)
        # The line passes through the interpolated points too, so that the arrows end on it.
        if label == comparison.baseline:
            means = {match.baseline_steps: scale * measure.sign * match.score for match in matches.values()} | means
        elif match := matches.get(label):
            level = scale * measure.sign * match.score
            means = {match.steps: level} | means
            _mark(axes, speedups[label], level, colour, below=measure.sign < 0)
        steps = sorted(means)
        axes.plot(steps, [means[count] for count in steps], color=colour, linewidth=1.5, label=printable(label))
        budgets |= set(curve)
    unmatched = [(label, one) for label, one in speedups.items() if not one.match and (one.is_faster or one.is_slower)]
    lines = [f"{printable(label)}: speed-up {interval_words(one)}" for label, one in unmatched[: len(COLOURS)]]
    height, edge = (0.03, "bottom") if measure.sign > 0 else (0.97, "top")
    axes.text(0.98, height, "\n".join(lines), transform=axes.transAxes, ha="right", va=edge, size=8)
    if budgets:
        log_scale(axes.xaxis, axes.set_xscale, ticks=sorted(budgets) if len(budgets) <= 8 else None)
    axes.margins(x=0.08, y=0.1)
    axes.set(xlabel="steps", ylabel=printable(measure.metric) + (", in %" if measure.is_fraction else ""))


def _mark(axes: Any, found: Speedup, level: float, colour: str, below: bool) -> None:
    """Draws an arrow from the baseline's steps to the arm's, at the score that both reach."""
    assert found.match and found.ratio
    start, end = found.match.baseline_steps, found.match.steps
    arrow = {"arrowstyle": "->", "color": "#1f2328", "shrinkA": 3, "shrinkB": 1}
    axes.annotate("", (end, level), (start, level), arrowprops=arrow)
    axes.annotate(
        f"{found.ratio:.2f}\N{MULTIPLICATION SIGN} ({interval_words(found)})",
        (min(start, end), level),
        (-4, -4 if below else 4),
        textcoords="offset points",
        ha="right",
        va="top" if below else "bottom",
        color=colour,
        size=8,
    )
