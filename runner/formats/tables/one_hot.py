"""Reads a table that has a column of 0 and 1 for each class."""

import re
from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from itertools import compress
from operator import itemgetter

from runner.errors import UserError
from runner.formats.tables.columns import NOT_A_LABEL, plain
from runner.formats.tables.csv_table import Table
from runner.text import class_name

_WORDS = {"true": 1, "yes": 1, "x": 1, "false": 0, "no": 0}
# It fits patient_id, but not covid.
_COUNTER = re.compile(r"(?i:(^|[\W_])k?(id|index|fold))$|[a-z](I[Dd]|Index|Fold)$")


def class_columns(table: Table, taken: Collection[int], listed: str | None) -> dict[str, int]:
    """Returns the columns that are classes, by name: those that are `listed`, or else those that mostly hold marks."""
    header = table.header
    free = [column for column, name in enumerate(header) if name and column not in taken]
    if listed:
        names = [plain(name) for name in listed.split(",")]
        chosen = [column for column in free if plain(header[column]) in names]
        if len(chosen) < len(names):
            return {}
    else:
        columns = list(zip(*_padded(table), strict=False))
        chosen = [c for c in free if columns and not _COUNTER.search(header[c]) and _holds_marks(Counter(columns[c]))]
    classes = {class_name(header[column]): column for column in chosen}
    if len(classes) < len(chosen):
        raise UserError(f"{table.place}: two columns have the same class's name.")
    return classes if len(classes) > 1 else {}


def roboflows_classes(table: Table) -> dict[str, int]:
    """In Roboflow's _classes.csv every column after the file's is a class, also one that is called ID or target."""
    names = [class_name(name) for name in table.header[1:]]
    if table.path.name != "_classes.csv" or not names or plain(table.header[0]) != "filename":
        return {}
    is_marked = all(len(row) == len(table.header) and {*map(_mark, row[1:])} <= {0, 1} for row in table.rows)
    is_distinct = len(set(names) - {""}) == len(names) > 1
    return {name: column for column, name in enumerate(names, 1)} if is_marked and is_distinct else {}


def marked_classes(table: Table, classes: dict[str, int]) -> list[tuple[str, ...]]:
    """Returns each row's classes. An empty cell means no, unless the table writes its noes out: then it is unknown."""
    rows = list(map(itemgetter(*classes.values()), _padded(table)))
    marks = {cell: _mark(cell) for cell in set().union(*rows)}
    says_no = 0 in marks.values()
    if wrong := {cell for cell, mark in marks.items() if mark not in (0, 1) and (cell or says_no)}:
        line, row = next((line, row) for line, row in zip(table.lines, rows, strict=True) if not wrong.isdisjoint(row))
        name, cell = next((name, cell) for name, cell in zip(classes, row, strict=True) if cell in wrong)
        raise UserError(
            f"{table.path}, line {line}: {name} is {cell.lower() or 'empty'}, but a class's column holds 0 or 1. Mend "
            "it, or list the columns that are classes, as in data.label_column=cat,dog."
        )
    return [tuple(compress(classes, map(marks.__getitem__, row))) for row in rows]


def _padded(table: Table) -> list[list[str]]:
    width = len(table.header)
    return [row if len(row) >= width else row + [""] * (width - len(row)) for row in table.rows]


def _holds_marks(counts: Counter[str]) -> bool:
    """A column with a few other values still counts, so that they are refused and their class is not dropped."""
    known = {
        cell: n for cell, n in counts.items() if not NOT_A_LABEL.fullmatch(cell) and cell.lower() not in ("na", "?")
    }
    total = sum(known.values())
    numbers_the_rows = len({cell if _mark(cell) is None else _mark(cell) for cell in known}) == total > 2
    return not numbers_the_rows and sum(n for cell, n in known.items() if _mark(cell) in (-1, 0, 1)) >= 0.6 * total > 0


@lru_cache(maxsize=1024)
def _mark(cell: str) -> float | None:
    """Returns the cell's number, however it is spelled."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return _WORDS.get(cell.lower())
