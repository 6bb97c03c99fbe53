"""Finds how to read a table of labels: its separator, its header, and its columns for the file and the labels."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runner.data.listing import is_image_name
from runner.errors import UserError, nearest, some
from runner.formats.split_finding import SPLIT_NAMES
from runner.formats.tables.columns import FILE, LABEL, SPLIT, WEAK_LABEL, Named, NoColumns, plain, resolve_columns
from runner.formats.tables.csv_table import Table, json_lines, previews
from runner.formats.tables.one_hot import class_columns, roboflows_classes


class Layout(NamedTuple):
    table: Table
    columns: dict[str, int]  # by role
    classes: dict[str, int]  # the columns of a one-hot table


def has_labels(path: Path, named: Named, label_follows_file: bool = False) -> bool:
    """Tells from the file's start. A table whose columns are ambiguous counts, so that reading it says why."""
    try:
        find_layout(path, named, False, label_follows_file)
    except UserError as error:
        return not isinstance(error, NoColumns) and path.suffix.lower() != ".txt"
    return True


def lists_images(path: Path) -> bool:
    """Returns whether the table has a column of image files, whatever else it has."""
    with suppress(UserError):
        return any(len(row) > 1 and any(map(is_image_name, row)) for table in previews(path) for row in table.rows[:1])
    return False


def find_layout(path: Path, named: Named, in_full: bool, label_follows_file: bool) -> Layout:
    """Returns the first way to read the file that gives a file column and labels.

    Unless `in_full`, only the file's start is read. With `label_follows_file`, a list may have more than two columns.
    """
    tables, is_named = previews(path), any(named.values())
    whole = Table.in_full if in_full else lambda table: table
    headed = [table for table in tables if len(table.header) > 1]
    for table in headed:
        if not is_named and (classes := roboflows_classes(table)):
            return Layout(whole(table), {"file": 0}, classes)
    for table in headed:
        if _columns(table, named, LABEL):
            table = whole(table)
            return Layout(table, _columns(table, named, LABEL), {})
    for table in headed:
        if _columns(table, {**named, "label": None}, ()):
            table = whole(table)
            columns = _columns(table, {**named, "label": None}, ())
            if classes := class_columns(table, columns.values(), named.get("label")):
                return Layout(table, columns, classes)
            if columns := _columns(table, named, WEAK_LABEL):
                return Layout(table, columns, {})
    for table in tables:
        if not is_named and (columns := _columns_by_content(table, label_follows_file)):
            return Layout(whole(table), columns, {})
    if in_full and path.suffix.lower() == ".jsonl":
        list(json_lines(path))  # This names a broken line.
    raise NoColumns(_what_is_missing(path, tables, named))


def _columns(table: Table, named: Named, labels: tuple[str, ...]) -> dict[str, int]:
    """Returns each role's column, or nothing if this is no header. With no `labels`, no label column is looked for."""
    usual = {"file": FILE, "label": labels, "split": SPLIT, "group": ()}
    try:
        return resolve_columns(table.header, usual, named, table.place, ["file", "label"] if labels else ["file"])
    except NoColumns:
        return {}


def _columns_by_content(table: Table, label_follows_file: bool) -> dict[str, int]:
    """With no header that says, a column of image names and one other can be read only one way."""
    if not table.rows:
        return {}
    rows = table.rows[:-1] or table.rows  # A table may end in a total.
    width = max(index for row in rows for index, cell in enumerate(row) if cell) + 1
    cells = [table.column(index)[: len(rows)] for index in range(width)]
    files = [index for index in range(width) if all(map(is_image_name, cells[index]))]
    if not files or (table.header and len(list(filter(None, table.header))) != width):
        return {}
    if any(plain(name) in SPLIT[0].split() for name in table.header):
        return {}  # The other column says that it holds splits, so the labels are missing.
    others = [index for index in range(width) if index != files[0]]
    splits = [index for index in others if all(cell.lower() in SPLIT_NAMES for cell in cells[index])]
    if len(others) == 2 and len(splits) == 1:
        return {"file": files[0], "label": next(index for index in others if index not in splits), "split": splits[0]}
    if len(others) == 1 or (label_follows_file and files == [0] and others):
        return {"file": files[0], "label": others[0]}
    return {}


def _what_is_missing(path: Path, tables: list[Table], named: Named) -> str:
    first = max((table.rows[0] for table in tables if table.rows and not table.header), key=len, default=None)
    first = first or next((table.header for table in tables if table.header), None)
    if first is None:
        return f"{path} is empty."
    absent = [
        f"data.{role}_column={name} is not there.{nearest(name, first)}"
        for role, name in named.items()
        if name and name not in first
    ]
    if absent:
        return f"{path} starts with {some(first, 10)}, so {' '.join(absent)}"
    remedy = "Name them file and label, or give their names to data=csv as data.file_column and data.label_column."
    return (
        f"{path} has no header that names a file column and a label column. It starts with: {some(first, 10)}. {remedy}"
    )
