"""Writes a comparison as LaTeX tables, for a document that loads booktabs."""

from runner.reports.cautions import cautions_of
from runner.reports.comparison import Comparison
from runner.reports.method import method_of
from runner.reports.tables import Table, tables_of
from runner.reports.verdict import verdict_of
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
    }
)


def as_latex(comparison: Comparison) -> str:
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% Warning: {_text(warning)}" for warning in cautions_of(comparison)),
    ]
    for table in tables_of(comparison):
        caption = [f"{table.title}.", verdict_of(comparison) if table.name == "arms" else "", *table.notes]
        lines += ["", *_table(table, " ".join(filter(None, caption)))]
    return "\n".join([*lines, "", rf"\paragraph{{Method.}} {_text(method_of(comparison))}", ""])


def _table(table: Table, caption: str) -> list[str]:
    def row(cells: list[str]) -> str:
        return rf"    {' & '.join(cells)} \\"

    def cell(text: str, is_figure: bool) -> str:
        return _text(text).replace("-", "--" if text == "-" else "$-$") if is_figure else _text(text)

    return [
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
