"""Draws what a run's watchers logged: a few series as lines, and many, such as a deep model's layers, as a map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize

from runner.metrics import Metrics, is_finite
from runner.reports.charts import COLOURS, Chart, plain_numbers
from runner.text import printable

_BUILT_IN = {
    "grad_norm": "Gradient norm by block",
    "weight_norm": "Weight norm by block",
    "update_ratio": "Size of an update over the weight norm, by block",
    "train/underflow": "Fraction of the gradients that underflow in fp16",
}
# These keep the charts of any run to about 1 MB.
_CHARTS, _MAPS, _COLUMNS, _MAP_ROWS, _SHADES = 12, 5, 200, 320, 32
_LABELS, _LABEL_LENGTH = 32, 28
_NOT_FINITE = "#d1242f"


@dataclass(frozen=True)
class Series:
    """The metrics that share a chart. A value is NaN where it was not logged, and infinite where it was not finite."""

    names: list[str]
    steps: np.ndarray
    values: np.ndarray  # This has a row for each name, and a column for each step.


def watch_charts(rows: Sequence[Metrics]) -> tuple[list[Chart], list[str]]:
    """Returns the charts, and the names of those that there was no room for."""
    families: dict[str, list[str]] = {name: [] for name in _BUILT_IN}
    logged: Metrics = {}
    for row in rows:
        logged.update(row)
    for metric in logged:
        if family := _family_of(metric):
            families.setdefault(family, []).append(metric)
    present = [family for family, metrics in families.items() if metrics]
    further_maps = [family for family in present if _is_map(families[family])][_MAPS:]
    drawn = [family for family in present if family not in further_maps][:_CHARTS]
    charts = [_chart(family, _series(rows, family, families[family])) for family in drawn]
    return charts, [family for family in present if family not in drawn]


def _is_map(names: list[str]) -> bool:
    return len(names) > len(COLOURS)


def _family_of(metric: str) -> str | None:
    """Returns the name of the metric's chart. `watch/a/x` and `watch/a/y` share one."""
    parts = metric.split("/")
    if parts[0] == "watch":
        return "/".join(parts[:2])
    return next((name for name in (parts[0], metric) if name in _BUILT_IN), None)


def _series(rows: Sequence[Metrics], family: str, metrics: list[str]) -> Series:
    rows = [row for row in rows if any(metric in row for metric in metrics)]
    values = np.empty((len(metrics), len(rows)))
    for index, metric in enumerate(metrics):
        logged = (row.get(metric, math.nan) for row in rows)
        # The history holds null for a value that was not finite.
        values[index] = [value if isinstance(value, int | float) else math.inf for value in logged]
    names = [metric.removeprefix(f"{family}/") for metric in metrics]
    return Series(names, np.array([row["step"] for row in rows]), values)


def _chart(family: str, series: Series) -> Chart:
    caption = _BUILT_IN.get(family, family)
    if not _is_map(series.names):
        return Chart(family, caption, partial(_draw_lines, series))
    height = 1.2 + 0.125 * min(len(series.names), _LABELS)
    return Chart(family, caption, partial(_draw_map, series), (5.2, max(3.1, height)))


def _in_columns(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the run into spans of equal length, and returns their ends and the highest value in each.

    A mean, or every so many rows, would lose the spike that the reader is looking for. A span without a row takes the
    next row's value.
    """
    edges = np.linspace(0, series.steps[-1], _COLUMNS + 1)
    starts = np.searchsorted(series.steps, edges[:-1], side="right").clip(max=len(series.steps) - 1)
    return edges[1:], np.fmax.reduceat(series.values, starts, axis=1)


def _wants_log(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    return bool(len(positive) and finite.min() >= 0 and positive.max() > 20 * positive.min())


def _draw_lines(series: Series, axes: Any) -> None:
    steps, values = _in_columns(series) if len(series.steps) > _COLUMNS else (series.steps, series.values)
    is_log, lines = _wants_log(values), []
    for line, colour in zip(values, COLOURS, strict=False):
        shown = np.isfinite(line)
        style = "o-" if shown.sum() < 3 else "-"
        lines += axes.plot(steps[shown], line[shown], style, color=colour, linewidth=1.2, markersize=4)
    bad = steps[np.isinf(values).any(axis=0)]
    axes.plot(bad, [0.98] * len(bad), "x", color=_NOT_FINITE, markersize=4, transform=axes.get_xaxis_transform())
    if is_log:
        axes.set_yscale("log")  # A zero leaves the chart at the bottom.
        plain_numbers(axes.yaxis)
    axes.set_xlabel("step (a red cross marks a value that is not finite)" if len(bad) else "step")
    if len(lines) > 1:
        labels = map(_label, series.names)
        axes.legend(lines, labels, fontsize=7, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def _draw_map(series: Series, axes: Any) -> None:
    count = len(series.names)
    values = _in_columns(series)[1]
    values = np.fmax.reduceat(values, np.arange(0, count, math.ceil(count / _MAP_ROWS)), axis=0)
    is_log = _wants_log(values)
    scaled = values[np.isfinite(values) & ((values > 0) | (not is_log))]
    limits = (scaled.min(), scaled.max()) if len(scaled) else (0, 1)
    scale, palette = LogNorm(*limits) if is_log else Normalize(*limits), colormaps["viridis"].resampled(_SHADES)
    picture = palette(scale(np.where(np.isfinite(values), values, limits[0]).clip(*limits)), bytes=True)
    picture[np.isnan(values)] = (255, 255, 255, 255)
    picture[np.isinf(values)] = (*bytes.fromhex(_NOT_FINITE[1:]), 255)
    picture[values == 0] = (200, 200, 200, 255)
    axes.imshow(picture, aspect="auto", interpolation="none", extent=(0, series.steps[-1], count - 0.5, -0.5))
    labelled = range(0, count, math.ceil(count / _LABELS))
    axes.set_yticks(labelled, [_label(series.names[index]) for index in labelled], fontsize=7)
    axes.set_xlabel("step (red is not finite, and grey is zero)")
    axes.grid(visible=False)
    bar = axes.figure.colorbar(ScalarMappable(scale, palette), ax=axes)
    plain_numbers(bar.ax.yaxis)
    # Not every row has a label, so the one that stands out is named.
    row, column = np.unravel_index(
        np.nan_to_num(series.values, nan=-np.inf, posinf=-np.inf).argmax(), series.values.shape
    )
    if is_finite(peak := float(series.values[row, column])):
        title = f"highest: {peak:.3g} in {_label(series.names[row], 48)}, at step {series.steps[column]}"
        axes.set_title(title, fontsize=8, loc="right")


def _label(name: str, limit: int = _LABEL_LENGTH) -> str:
    """A layer's name differs from its neighbours' at the end, so it is cut at the start."""
    name = printable(name)
    return name if len(name) <= limit else f"…{name[1 - limit :]}"
