"""report.html: one file that works offline."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from runner.analysis import tables
from runner.analysis.charts import COLOURS, charts
from runner.analysis.comparison import Comparison
from runner.analysis.runs import varying_keys
from runner.storage.files import write_atomically
from runner.text import printable


def write_report(comparison: Comparison, path: Path, title: str) -> None:
    arms = comparison.arms
    header, rows = tables.readable(comparison)
    described = [arm.records[0] for arm in arms]
    keys = [key for key in varying_keys(described) if key != "seed"]
    differences = [
        [(arm.label, arm.label), *(_value(arm.records[0].settings.get(key)) for key in keys)] for arm in arms
    ]
    troubled = [f"{r.path.name}: {r.status}. {r.summary.get('error') or ''}" for r in tables.troubled(comparison)]
    page = Template(resources.files("runner.analysis").joinpath("report.html").read_text(encoding="utf-8")).substitute(
        title=_text(title),
        subtitle=_text(
            f"{len(comparison.records)} runs. {comparison.metric}: "
            f"{'higher' if comparison.mode == 'max' else 'lower'} is better."
        ),
        kind="winner" if comparison.winner else "open",
        verdict=_text(comparison.verdict),
        warnings=_list("warnings", comparison.warnings),
        table=_table("arms", header, rows),
        legend="".join(
            f"<span>{_swatch(index)}{_text(arm.label)}</span>" for index, arm in enumerate(arms[: len(COLOURS)])
        ),
        charts="".join(
            f"<figure><figcaption>{_text(name)}</figcaption>{svg}</figure>" for name, svg in charts(comparison).items()
        ),
        differences=_table("differences", ["arm", *keys], differences)
        if keys
        else "<p>The arms' settings are the same.</p>",
        troubled=f"<h2>Runs that did not finish</h2>{_list('troubled', troubled)}" if troubled else "",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page.encode())


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _value(value: Any) -> tuple[str, Any]:
    text = f"{value:.6g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    return "-" if value is None else text, value


def _swatch(index: int) -> str:
    return f'<i style="background:{COLOURS[index]}"></i>' if index < len(COLOURS) else ""


def _list(name: str, items: Iterable[str]) -> str:
    inner = "".join(f"<li>{_text(item)}</li>" for item in items)
    return f'<ul class="{name}">{inner}</ul>' if inner else ""


def _table(name: str, header: Sequence[str], rows: Sequence[Sequence[tuple[str, Any]]]) -> str:
    def cell(text: str, value: Any, swatch: str) -> str:
        return f'<td data-value="{_text("" if value is None else value)}">{swatch}{_text(text)}</td>'

    head = "".join(f"<th><button>{_text(title)}</button></th>" for title in header)
    body = "".join(
        f"<tr>{''.join(cell(*pair, '' if column else _swatch(index)) for column, pair in enumerate(row))}</tr>"
        for index, row in enumerate(rows)
    )
    return f'<div class="scroll"><table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
