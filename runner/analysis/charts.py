"""The report's charts, as inline SVG."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from runner.analysis.comparison import Comparison
from runner.errors import UserError
from runner.metrics import is_finite
from runner.storage.directory import RunDirectory
from runner.text import printable

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a51a3", "#555555", "#8c6d31", "#a6a600"]
_POINTS = 400  # of a curve, so that a long run does not make a heavy page
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
}


def charts(comparison: Comparison) -> dict[str, str]:
    """By title. Arms beyond the colours are left to the table."""
    arms = comparison.arms[: len(COLOURS)]
    histories = [
        [_history(record.path) for record in arm.records if record.status in ("finished", "diverged")] for arm in arms
    ]
    drawn = {}
    if any(arm.scores for arm in arms):
        drawn[f"{comparison.metric} of each seed, with the mean and its 95% interval"] = _svg(
            lambda axes: _scores(axes, comparison)
        )
    if comparison.trials:
        drawn[f"{comparison.metric} against lr"] = _svg(lambda axes: _lr_curves(axes, comparison))
    monitored = next(
        (r.settings["monitor.metric"] for arm in arms for r in arm.records if r.settings.get("monitor.metric")), ""
    )
    lr = next(
        (name for runs in histories for rows in runs for row in rows[:1] for name in row if name.startswith("lr/")), ""
    )
    for metric in dict.fromkeys([monitored, "train/loss", "train/grad_norm", "train/loss_scale", lr]):
        if any(metric in row for runs in histories for rows in runs for row in rows):
            drawn[metric] = _svg(lambda axes, metric=metric: _bands(axes, histories, metric))  # type: ignore[misc]
    return drawn


def _history(path: Any) -> list[dict[str, Any]]:
    try:
        return RunDirectory(path).rows()
    except UserError:
        return []


def _svg(draw: Callable[[Any], None]) -> str:
    buffer = io.StringIO()
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # missing glyphs: the browser draws the text
        figure = Figure((5.2, 3.1), layout="constrained")
        draw(figure.subplots())
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    # Inline SVG needs no prolog, and no namespace addresses.
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", buffer.getvalue()[buffer.getvalue().index("<svg") :], count=2)


def _log_scale(axis: Any, set_scale: Callable[[str], None]) -> None:
    set_scale("log")
    axis.set_major_formatter(lambda value, _: f"{value:g}")  # the default formats are mathtext, which is off
    axis.set_minor_formatter(NullFormatter())


def _scores(axes: Any, comparison: Comparison) -> None:
    arms = comparison.arms[: len(COLOURS)]
    for place, (arm, colour) in enumerate(zip(arms, COLOURS, strict=False)):
        if arm.interval:
            axes.plot(arm.interval, [place, place], color=colour, linewidth=7, alpha=0.25, solid_capstyle="butt")
        if arm.scores:
            offsets = np.linspace(-0.14, 0.14, len(arm.scores) + 2)[1:-1]
            axes.plot(list(arm.scores.values()), place + offsets, "o", color=colour, markersize=4, alpha=0.8)
            axes.plot(arm.mean, place, "|", color=colour, markersize=16, markeredgewidth=2)
    axes.set_yticks(range(len(arms)), [_short(arm.label) for arm in arms])
    axes.set(ylim=(len(arms) - 0.5, -0.5), xlabel=printable(comparison.metric))
    axes.locator_params(axis="x", nbins=5)


def _lr_curves(axes: Any, comparison: Comparison) -> None:
    labels = [arm.label for arm in comparison.arms[: len(COLOURS)]]
    for index, (label, curve) in enumerate(list(comparison.trials.items())[: len(COLOURS)]):
        colour = COLOURS[labels.index(label) if label in labels else index]
        axes.plot(
            list(curve),
            [np.nan if s is None else s for s in curve.values()],
            "o-",
            color=colour,
            markersize=4,
            label=_short(label),
        )
        diverged = [lr for lr, score in curve.items() if score is None]
        axes.plot(diverged, [0.03] * len(diverged), "x", color=colour, transform=axes.get_xaxis_transform())
    _log_scale(axes.xaxis, axes.set_xscale)
    axes.set_xlabel("lr (a cross marks divergence)")
    axes.legend(fontsize=7, frameon=False)


def _bands(axes: Any, histories: Sequence[Sequence[list[dict[str, Any]]]], metric: str) -> None:
    everything = []
    for runs, colour in zip(histories, COLOURS, strict=False):
        by_step: dict[int, list[float]] = {}
        for row in (row for rows in runs for row in rows if is_finite(row.get(metric))):
            by_step.setdefault(row["step"], []).append(row[metric])
        steps = sorted(by_step, reverse=True)[:: 1 + len(by_step) // _POINTS]
        low, middle, high = ([reduce(by_step[step]) for step in steps] for reduce in (min, np.mean, max))
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.plot(steps, middle, color=colour, linewidth=1.5, marker="o" if len(steps) < 3 else None)
        everything += low + high
    if metric.startswith("train/") and everything and min(everything) > 0 and max(everything) > 20 * min(everything):
        _log_scale(axes.yaxis, axes.set_yscale)
    axes.set_xlabel("step")


def _short(label: str) -> str:
    text = printable(label)
    return text if len(text) <= 40 else f"...{text[-37:]}"
