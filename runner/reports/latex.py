"""Writes a comparison as LaTeX tables, for a document that loads booktabs."""

from runner.reports.cautions import cautions_of
from runner.reports.claim import claim_of, verdict_of
from runner.reports.comparison import Comparison
from runner.reports.method import method_of
from runner.reports.overview import is_shown_whole, overview_of
from runner.reports.tables import Table, tables_of
from runner.reports.verdict import block_verdict
from runner.text import printable

_ESCAPES = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After the \\ that ends a row, LaTeX would take these for its options.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "\n": " ",
        "±": r"$\pm$",
    }
)


def as_latex(comparison: Comparison) -> str:
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% Warning: {_text(warning)}" for warning in cautions_of(comparison)),
    ]
    for table in overview_of(comparison):
        lines += _table(table, "", claim_of(comparison) if table.name == "speedup" else "")
    for block in filter(is_shown_whole, comparison.blocks):
        place = f"{block.title}: " if len(comparison.blocks) > 1 else ""
        for table in tables_of(block):
            lines += _table(
                table, place, block_verdict(block, advising=False) if table.name == f"arms{block.suffix}" else ""
            )
    if len(comparison.blocks) > 1:
        lines += ["", rf"\paragraph{{Result.}} {_text(verdict_of(comparison))}"]
    return "\n".join([*lines, "", rf"\paragraph{{Method.}} {_text(method_of(comparison))}", ""])


def _table(table: Table, place: str, verdict: str) -> list[str]:
    caption = " ".join(filter(None, [f"{place}{table.title}.", verdict, *table.notes]))

    def row(cells: list[str]) -> str:
        return rf"    {' & '.join(cells)} \\"

    def cell(text: str, is_figure: bool) -> str:
        return _text(text).replace("-", "--" if text == "-" else "$-$") if is_figure else _text(text)

    return [
        "",
        r"\begin{table}[t]",
        r"  \centering",
        rf"  \caption{{{_text(caption)}}}",
        rf"  \label{{tab:{table.name}}}",
        rf"  \begin{{tabular}}{{{'l' * table.keys}{'r' * (len(table.header) - table.keys)}}}",
        r"    \toprule",
        row([_text(title) for title in table.header]),
        r"    \midrule",
        *(row([cell(text, index >= table.keys) for index, text in enumerate(texts)]) for texts in table.texts),
        r"    \bottomrule",
        r"  \end{tabular}",
        r"\end{table}",
    ]


def _text(text: str) -> str:
    return printable(text).translate(_ESCAPES)
