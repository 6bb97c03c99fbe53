"""Reads the rows of a table of labels, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runner.data.listing import is_image_name
from runner.data.splits import SPLIT_NAMES
from runner.errors import UserError, nearest, some
from runner.text import class_name, read_text

MAX_TABLE_BYTES = 2**30
_HEADER_ROWS = 30  # how far down the header may be
# For each role: the clear names, then those that count only when there is no clear one.
_HEADERS = {
    "file": (
        "file filename filepath path image imagename imagepath imagefile img imgname imgpath fname photo",
        "imageid imgid id name",
    ),
    "label": ("label labels class classname labelname category target", "classid labelid categoryid"),
    "split": ("split subset partition", "set dataset phase isvalid"),
    "group": ("", ""),  # only if it is named
}
FILE_HEADERS = " ".join(_HEADERS["file"]).split()
SPLIT_HEADERS = " ".join(_HEADERS["split"]).split()
_TAG_HEADERS = ("tags", "tag", "attributes", "findings", "findinglabels")  # these count if there is no label column
_MARKS = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False}
_COUNTER = re.compile(r"(?i:(^|[\W_])k?(id|index|fold))$|[a-z](I[Dd]|Index|Fold)$")  # patient_id, but not covid
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # fastai's split column
NOT_A_LABEL = re.compile(r"|nan|null|n/a|#(n/a|ref!|value!|name\?|div/0!)", re.IGNORECASE)


Lines = list[tuple[int, list[str]]]  # the rows that are not empty, with their line numbers


class NoColumns(UserError):
    pass


@dataclass(frozen=True)
class Row:
    place: str  # the file and line, for messages
    file: str
    label: str  # the cell as it is written; in a one-hot table, empty
    split: str
    group: str
    marked: tuple[str, ...] | None  # in a one-hot table, the classes that have a 1


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    classes: list[str]  # the columns of a one-hot table
    has_tags: bool  # its label column is called so


def read_sheet(table: Path, default_split: str, wanted: dict[str, str | None]) -> Sheet:
    lines, start, columns, one_hot = _parse(table, wanted)
    header = lines[start - 1][1] if start else None
    width = max(index for index, cell in enumerate(header or lines[0][1]) if cell) + 1
    body = _body(lines, start)
    splits = (
        split_words(table, header, columns["split"], body, bool(wanted["split"]))
        if header and "split" in columns
        else {}
    )
    marks = _marks(table, body, one_hot)
    rows = []
    for (number, cells), marked in zip(body, marks, strict=True):
        place = f"{table}, line {number}"
        if any(cells[width:]):
            raise UserError(
                f"{place} has more cells than the header. Put quotes around a cell that holds the separator."
            )
        file, label, split, group = (
            cells[columns[role]] if columns.get(role, len(cells)) < len(cells) else "" for role in _HEADERS
        )
        if not file:
            raise UserError(f"{place} has no file name.")
        split = split_from(split, splits, place) if splits else default_split
        if "group" in columns and NOT_A_LABEL.fullmatch(group):
            raise UserError(f"{place}: {file} has no {wanted['group']}, which data.group_column names.")
        rows.append(Row(place, file, whole_number(class_name(label)), split, whole_number(class_name(group)), marked))
    if not rows:
        raise UserError(f"{table} has a header but no rows.")
    return Sheet(rows, list(one_hot), bool(header and "label" in columns and plain(header[columns["label"]]) == "tags"))


def split_words(table: Path, header: list[str], column: int, body: Lines, chosen: bool = False) -> dict[str, str]:
    """What the words of a split column stand for. Empty if it is none, such as a `dataset` that names sources."""
    values, name = [cells[column].lower() for _, cells in body if len(cells) > column], plain(header[column])
    if name != "isvalid":
        return SPLIT_NAMES if chosen or name in _HEADERS["split"][0].split() or SPLIT_NAMES.keys() & set(values) else {}
    if sum(_IS_VALID.get(value) == "val" for value in values) > len(values) / 2:
        raise UserError(
            f"{table}: {header[column]} is true for most rows, so it may not mark the validation split. Use a column "
            "named split, or rename this one."
        )
    return _IS_VALID


def split_from(cell: str, words: dict[str, str], place: str) -> str:
    if cell.lower() not in words:
        allowed = "true or false" if words is _IS_VALID else "train, val or test"
        raise UserError(f"{place}: the split is {cell!r}, but must be {allowed}.")
    return words[cell.lower()]


def whole_number(cell: str) -> str:
    """A spreadsheet or pandas turns 3 into 3.0 or 3,00."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell)


def _body(lines: Lines, start: int) -> Lines:
    """Without comments, and the headers of tables that were pasted together."""
    header = lines[start - 1][1] if start else None
    return [
        (number, cells)
        for number, cells in lines[start:]
        if cells != header and not (cells[0].startswith("#") and not any(map(is_image_name, cells)))
    ]


def _mark_in(cells: list[str], column: int) -> str:
    return whole_number(cells[column].lower()) if column < len(cells) else ""


def _marks(table: Path, body: Lines, one_hot: dict[str, int]) -> list[tuple[str, ...] | None]:
    """An empty cell means no, unless the table writes its noes out: then it could mean unknown."""
    if not one_hot:
        return [None] * len(body)
    written = [[_mark_in(cells, column) for column in one_hot.values()] for _, cells in body]
    says_no = any(_MARKS.get(mark) is False for marks in written for mark in marks)
    for (number, _), marks in zip(body, written, strict=True):
        for name, mark in zip(one_hot, marks, strict=True):
            if mark not in _MARKS and (mark or says_no):
                raise UserError(
                    f"{table}, line {number}: {name} is {mark or 'empty'}, but a class's column holds 0 or 1. Mend it, "
                    "or list the columns that are classes, as in data.label_column=cat,dog."
                )
    return [tuple(name for name, mark in zip(one_hot, marks, strict=True) if _MARKS.get(mark)) for marks in written]


def _one_hot(lines: Lines, index: int, columns: dict[str, int], listed: str | None, place: str) -> dict[str, int]:
    """The columns that are classes, by name: those that are listed, or else those that mostly hold 0 and 1."""
    header, body = lines[index][1], _body(lines, index + 1)
    free = [column for column, name in enumerate(header) if name and column not in columns.values()]
    if listed:
        names = [plain(name) for name in listed.split(",")]
        chosen = [column for column in free if plain(header[column]) in names]
        if len(chosen) < len(names):
            return {}
    else:
        chosen = []
        for column in free:
            marks = [mark for _, cells in body if (mark := _mark_in(cells, column))]
            known = [mark for mark in marks if not NOT_A_LABEL.fullmatch(mark) and mark not in ("na", "?")]
            numbers_rows = len(set(known)) == len(known) > 2 or _COUNTER.search(header[column])
            if not numbers_rows and sum(mark in _MARKS or mark == "-1" for mark in known) >= 0.6 * len(known) > 0:
                chosen.append(column)
    classes = {class_name(header[column]): column for column in chosen}
    if len(classes) < len(chosen):
        raise UserError(f"{place}: two columns have the same class's name.")
    return classes if len(classes) > 1 else {}


def _roboflows_classes(lines: Lines) -> dict[str, int]:
    """There every column after the file's is a class, also one that is called ID or target."""
    names = [class_name(name) for name in lines[0][1][1:]] if lines else []
    marked = all(len(cells) == len(names) + 1 and {"0", "1"} >= set(cells[1:]) for _, cells in lines[1:])
    if marked and len(set(names) - {""}) == len(names) > 1 and plain(lines[0][1][0]) == "filename":
        return {name: column for column, name in enumerate(names, 1)}
    return {}


def rows_under(table: Path, is_header: Callable[[list[str]], bool]) -> tuple[list[str], Lines]:
    """The first row that is a header, with whichever separator, and the rows below it."""
    text, readings = _readings(table)
    for separator, lines in readings.items():
        for index, (_, cells) in enumerate(lines[:_HEADER_ROWS]):
            if is_header(cells):
                return cells, _body(_cells(text, separator, table), index + 1)
    raise NoColumns(f"{table} has no header that names its columns.")


def has_labels(table: Path) -> bool:
    try:
        _parse(table, dict.fromkeys(_HEADERS))
    except UserError as error:
        return not isinstance(error, NoColumns)
    return True


def _readings(table: Path) -> tuple[str, dict[str, Lines]]:
    """The text, and its first rows under each separator."""
    text = read_text(table, MAX_TABLE_BYTES)
    top = "".join(io.StringIO(text[: 2**18], newline="").readlines()[: 4 * _HEADER_ROWS])
    return text, {separator: _cells(top, separator, table, strict=False) for separator in ",;\t|"}


def _parse(table: Path, wanted: dict[str, str | None]) -> tuple[Lines, int, dict[str, int], dict[str, int]]:
    """The rows, the index of the first with data, each role's column, and in a one-hot table each class's."""
    text, readings = _readings(table)
    for separator, lines in readings.items() if table.name == "_classes.csv" and not any(wanted.values()) else ():
        if classes := _roboflows_classes(lines):
            return _cells(text, separator, table), 1, {"file": 0}, classes
    for separator, lines in readings.items():
        for index, (number, cells) in enumerate(lines[:_HEADER_ROWS]):
            if "label" in (columns := _columns(cells, wanted, f"{table}, line {number}")):
                return _cells(text, separator, table), index + 1, columns, {}
    for separator, lines in readings.items():
        for index, (number, cells) in enumerate(lines[:_HEADER_ROWS]):
            if len(cells) > 1 and (columns := _columns(cells, wanted, f"{table}, line {number}", needs_label=False)):
                every = _cells(text, separator, table)
                tags = [column for column, name in enumerate(cells) if plain(name) in _TAG_HEADERS]
                if len(tags) == 1 and not wanted["label"]:
                    return every, index + 1, columns | {"label": tags[0]}, {}
                if one_hot := _one_hot(every, index, columns, wanted["label"], f"{table}, line {number}"):
                    return every, index + 1, columns, one_hot
    # With no header that says, two columns of which one holds image names can be read only one way.
    for separator, lines in readings.items() if not any(wanted.values()) else ():
        shapes = {tuple(map(is_image_name, cells)) for _, cells in lines[1:-1] or lines}
        if shapes in ({(True, False)}, {(False, True)}):
            file = shapes.pop().index(True)
            start = 0 if any(map(is_image_name, lines[0][1])) else 1
            if start and any(plain(name) in _HEADERS["split"][0].split() for name in lines[0][1]):
                continue  # the other column says that it holds splits, so the labels are missing
            return _cells(text, separator, table), start, {"file": file, "label": 1 - file}, {}
    first = max((lines[0][1] for lines in readings.values() if lines), key=len, default=None)
    if first is None:
        raise NoColumns(f"{table} is empty.")
    absent = [
        f"data.{role}_column={name} is not there.{nearest(name, first)}"
        for role, name in wanted.items()
        if name and name not in first
    ]
    raise NoColumns(
        f"{table} has no header that names a file column and a label column. It starts with: {some(first, 10)}. "
        + (" ".join(absent) or "Name them file and label, or set data.file_column and data.label_column.")
    )


def _cells(text: str, separator: str, table: Path, strict: bool = True) -> Lines:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    lines, number = [], 1
    try:
        for row in reader:
            cells = [cell.strip().strip("\0\u200b\ufeff") for cell in row]
            if strict and any(
                "\n" in cell and separator in cell and re.search(r"(?i)\.(jpe?g|png)\b", cell) for cell in row
            ):
                raise csv.Error("a quote is opened and swallows the next rows")
            lines += [(number, cells)] if any(cells) else []
            number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(f"{table}, line {number}: {error}.") from error
    return lines


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _columns(header: list[str], wanted: dict[str, str | None], place: str, needs_label: bool = True) -> dict[str, int]:
    matches = {}
    for role, tiers in _HEADERS.items():
        names = [[plain(wanted[role] or "")]] if wanted[role] else [tier.split() for tier in tiers]
        by_tier = ([index for index, cell in enumerate(header) if cell and plain(cell) in tier] for tier in names)
        matches[role] = next(filter(None, by_tier), [])
    needed = ["file", *["label"] * needs_label, *(role for role in ("split", "group") if wanted[role])]
    if not all(matches[role] for role in needed):
        return {}
    for role, found in matches.items():
        if len(found) > 1:
            raise UserError(
                f"{place}: {some([repr(header[i]) for i in found])} could each be the {role} column. Set "
                f"data.{role}_column, or rename one."
            )
    return {role: found[0] for role, found in matches.items() if found}
