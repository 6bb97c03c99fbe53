"""Reads the rows of one table of file names and labels."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runner.data.listing import is_image_name
from runner.errors import UserError, nearest, some
from runner.formats.class_names import whole_number
from runner.formats.split_finding import SPLIT_NAMES
from runner.formats.tables.columns import (
    FILE,
    LABEL,
    NOT_A_LABEL,
    SPLIT,
    WEAK_LABEL,
    NoColumns,
    Ranks,
    plain,
    resolve_columns,
    stated_splits,
)
from runner.formats.tables.csv_table import MAX_TABLE_BYTES, Table, json_lines, previews
from runner.formats.tables.one_hot import class_columns, marked_classes, roboflows_classes
from runner.text import class_name, read_text

Named = Mapping[str, str | None]  # the column that the user has named for each role
_ROLES = ("file", "label", "split", "group")


class Row(NamedTuple):
    place: str  # the file and line, for messages
    file: str
    label: str  # the cell as it is written; in a one-hot table, empty
    split: str  # empty if neither the row nor the table's name says
    group: str
    marked: tuple[str, ...] | None  # in a one-hot table, the classes that have a 1


@dataclass(frozen=True)
class LabelRows:
    rows: list[Row]
    classes: list[str]  # the columns of a one-hot table
    has_tags: bool  # whether its label column is called so
    has_decimal_commas: bool  # whether a comma in a number could be one, since commas do not part the cells


@dataclass(frozen=True)
class _Layout:
    table: Table
    columns: dict[str, int]  # by role
    classes: dict[str, int]  # in a one-hot table


def read_rows(path: Path, split: str, named: Named, label_follows_file: bool = False) -> LabelRows:
    """`split` is that of rows that state none. With `label_follows_file`, a list may have more than two columns."""
    layout = _layout(path, named, True, label_follows_file)
    table, columns = layout.table, layout.columns
    if not table.rows:
        raise UserError(f"{path} has a header but no rows.")
    table.refuse_extra_cells()
    blank = [""] * len(table.rows)
    files, labels, stated, groups = (table.column(columns[role]) if role in columns else blank for role in _ROLES)
    splits = []
    if "split" in columns:
        name = table.header[columns["split"]] if table.header else "split"
        splits = stated_splits(name, stated, table.lines, path, bool(named.get("split")))
    marks = marked_classes(table, layout.classes) if layout.classes else [None] * len(files)
    names = {cell: _label(cell, path) for cell in {*labels, *groups}}
    rows = []
    for index, (line, file, group) in enumerate(zip(table.lines, files, groups, strict=True)):
        place = f"{path}, line {line}"
        if not file:
            raise UserError(f"{place} has no file name.")
        if "group" in columns and NOT_A_LABEL.fullmatch(group):
            raise UserError(f"{place}: {file} has no {named['group']}, which data.group_column names.")
        rows.append(
            Row(place, file, names[labels[index]], splits[index] if splits else split, names[group], marks[index])
        )
    has_tags = bool(table.header) and "label" in columns and plain(table.header[columns["label"]]) == "tags"
    return LabelRows(rows, list(layout.classes), has_tags, table.separator not in ",{")


def has_labels(path: Path, named: Named | None = None, label_follows_file: bool = False) -> bool:
    """Tells from the file's start. A table whose columns are ambiguous counts, so that reading it says why."""
    try:
        _layout(path, named or {}, False, label_follows_file)
    except UserError as error:
        return not isinstance(error, NoColumns) and path.suffix.lower() != ".txt"
    return True


def lists_images(path: Path) -> bool:
    """Returns whether the table has a column of image files, whatever else it has."""
    with suppress(UserError):
        return any(len(row) > 1 and any(map(is_image_name, row)) for table in previews(path) for row in table.rows[:1])
    return False


def _label(cell: str, path: Path) -> str:
    if cell.startswith(('{"', '[{"')):  # Label Studio writes JSON into a cell that holds more than one choice
        with suppress(ValueError, RecursionError):
            value = json.loads(cell)
            if isinstance(value, dict) and isinstance(value.get("choices"), list):
                return "|".join(class_name(str(choice)) for choice in value["choices"])
            raise UserError(f"{path} has a label that is a JSON record and no name: {cell[:80]}")
    return whole_number(class_name(cell))


def _layout(path: Path, named: Named, in_full: bool, label_follows_file: bool) -> _Layout:
    """Returns the first way to read the file that gives a file column and labels."""
    tables, is_named = previews(path), any(named.values())
    whole = Table.in_full if in_full else lambda table: table
    headed = [table for table in tables if len(table.header) > 1]
    for table in headed:
        if not is_named and (classes := roboflows_classes(table)):
            return _Layout(whole(table), {"file": 0}, classes)
    for table in headed:
        if _columns(table, named, LABEL):
            table = whole(table)
            return _Layout(table, _columns(table, named, LABEL), {})
    for table in headed:
        if _columns(table, {**named, "label": None}, ()):
            table = whole(table)
            columns = _columns(table, {**named, "label": None}, ())
            if classes := class_columns(table, columns.values(), named.get("label")):
                return _Layout(table, columns, classes)
            if columns := _columns(table, named, WEAK_LABEL):
                return _Layout(table, columns, {})
    for table in tables:
        if not is_named and (columns := _columns_by_content(table, label_follows_file)):
            return _Layout(whole(table), columns, {})
    if in_full and path.suffix.lower() == ".jsonl":
        list(json_lines(read_text(path, MAX_TABLE_BYTES), path))  # this names a broken line
    raise NoColumns(_what_is_missing(path, tables, named))


def _columns(table: Table, named: Named, labels: Ranks) -> dict[str, int]:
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
    rows = table.rows[:-1] or table.rows  # a table may end in a total
    width = max(index for row in rows for index, cell in enumerate(row) if cell) + 1
    cells = [table.column(index)[: len(rows)] for index in range(width)]
    files = [index for index in range(width) if all(map(is_image_name, cells[index]))]
    if not files or (table.header and len(list(filter(None, table.header))) != width):
        return {}
    if any(plain(name) in SPLIT[0].split() for name in table.header):
        return {}  # the other column says that it holds splits, so the labels are missing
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
    return f"{path} has no header that names a file column and a label column. It starts with: {some(first, 10)}. " + (
        " ".join(absent)
        or "Name them file and label, or give their names to data=csv as data.file_column and data.label_column."
    )
