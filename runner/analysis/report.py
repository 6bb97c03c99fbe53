"""report.html: one file that works offline."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from runner.analysis import tables
from runner.analysis.charts import COLOURS, charts
from runner.analysis.comparison import Comparison
from runner.analysis.runs import varying_keys
from runner.storage.files import write_atomically
from runner.text import printable

_PAGES = Environment(
    loader=PackageLoader("runner.analysis", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)


def write_report(comparison: Comparison, path: Path, title: str) -> None:
    arms = comparison.arms
    header, rows = tables.readable(comparison)
    keys = [key for key in varying_keys([arm.records[0] for arm in arms]) if key != "seed"]
    page = _PAGES.get_template("report.html").render(
        title=title,
        comparison=comparison,
        header=header,
        rows=rows,
        colours=COLOURS,
        charts=charts(comparison),
        keys=keys,
        settings=[[(arm.label, arm.label), *(_cell(arm.records[0].settings.get(key)) for key in keys)] for arm in arms],
        troubled=tables.troubled(comparison),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page.encode())


def _cell(value: Any) -> tuple[str, Any]:
    text = f"{value:.6g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    return "-" if value is None else text, value
