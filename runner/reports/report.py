"""Renders report.html, a single file that works offline."""

import json
import logging
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from runner.reports.block import Block
from runner.reports.cautions import cautions_of
from runner.reports.charts import COLOURS, Chart, inline_svg
from runner.reports.claim import measures_of, verdict_of
from runner.reports.claim_charts import block_charts, overview_charts
from runner.reports.columns import varying_keys
from runner.reports.comparison import Comparison
from runner.reports.method import method_of
from runner.reports.overview import is_shown_whole, overview_of
from runner.reports.tables import Table, tables_of
from runner.reports.verdict import block_verdict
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
    def drawn(charts: list[Chart]) -> list[tuple[Chart, str]]:
        return [(chart, inline_svg(chart)) for chart in charts]

    page = PAGES.get_template("report.html").render(
        **_texts(comparison),
        title=title,
        measures=measures_of(comparison),
        notes=list(dict.fromkeys(run.notes for run in comparison.runs if run.notes)),
        colours=COLOURS,
        overview_charts=drawn(overview_charts(comparison)),
        charts={block: drawn(block_charts(comparison, block)) for block in comparison.blocks},
        settings={block: _settings(block) for block in comparison.longest},
        method=method_of(comparison),
    )
    return page.encode()


def tables_as_html(comparison: Comparison) -> str:
    """Returns the tables, verdict and warnings as HTML for a notebook, which brings its own style."""
    return PAGES.get_template("notebook.html").render(_texts(comparison))


def _texts(comparison: Comparison) -> dict[str, Any]:
    return {
        "comparison": comparison,
        "verdict": verdict_of(comparison),
        "warnings": cautions_of(comparison),
        "overview": overview_of(comparison),
        "blocks": [
            (block, block_verdict(block), tables_of(block)[: None if is_shown_whole(block) else 1])
            for block in comparison.blocks
        ],
    }


def _settings(block: Block) -> Table | None:
    arms = [arm for arm in block.arms if arm.runs]
    keys = [key for key in varying_keys([arm.runs[0] for arm in arms]) if key not in ("seed", "data.fold")]
    rows = [[(arm.label, arm.label), *(_cell(arm.runs[0].settings.get(key)) for key in keys)] for arm in arms]
    name, colours = f"differences{block.suffix}", [arm.colour for arm in arms]
    return Table(name, "Settings that differ", ["arm", *keys], rows, 1, colours=colours) if keys else None


def _cell(value: Any) -> tuple[str, Any]:
    text = f"{value:.6g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    return "-" if value is None else text, value
