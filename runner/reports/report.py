"""Renders report.html, a single file that works offline."""

import json
import logging
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from runner.reports.arms import varying_keys
from runner.reports.cautions import cautions_of
from runner.reports.charts import COLOURS, charts_of, inline_svg
from runner.reports.comparison import Comparison
from runner.reports.method import method_of
from runner.reports.tables import Table, tables_of
from runner.reports.verdict import verdict_of
from runner.storage.outputs import Outputs, Refused
from runner.terminal import command
from runner.text import printable

log = logging.getLogger(__name__)

PAGES = Environment(
    loader=PackageLoader("runner.reports", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)


def write_report(comparison: Comparison, path: Path, title: str) -> bool:
    """Writes a sweep's report, unless the user has edited or replaced that file. Returns whether it was written."""
    try:
        Outputs("compare").write({path: report_page(comparison, title)})
    except Refused:
        again = command("compare", path.parent, "--html", path, "--overwrite")
        log.warning(f"{path} is not as the sweep wrote it, so it is left alone. To replace it: {again}")
        return False
    return True


def report_page(comparison: Comparison, title: str) -> bytes:
    arms = [arm for arm in comparison.arms if arm.runs]
    keys = [key for key in varying_keys([arm.runs[0] for arm in arms]) if key not in ("seed", "data.fold")]
    settings = [[(arm.label, arm.label), *(_cell(arm.runs[0].settings.get(key)) for key in keys)] for arm in arms]
    page = PAGES.get_template("report.html").render(
        title=title,
        comparison=comparison,
        notes=list(dict.fromkeys(run.notes for run in comparison.runs if run.notes)),
        verdict=verdict_of(comparison),
        warnings=cautions_of(comparison),
        tables=tables_of(comparison),
        colours=COLOURS,
        charts=[(chart, inline_svg(chart)) for chart in charts_of(comparison)],
        method=method_of(comparison),
        settings=Table("differences", "Settings that differ", ["arm", *keys], settings, 1) if keys else None,
    )
    return page.encode()


def tables_as_html(comparison: Comparison) -> str:
    """Returns the tables, verdict and warnings as HTML for a notebook, which brings its own style."""
    return PAGES.get_template("notebook.html").render(
        tables=tables_of(comparison), verdict=verdict_of(comparison), warnings=cautions_of(comparison)
    )


def _cell(value: Any) -> tuple[str, Any]:
    text = f"{value:.6g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    return "-" if value is None else text, value
