"""Reads a table of file names and labels, as spreadsheets save it."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.data.listing import Finder, entries, is_image_name
from runner.data.photos import PhotoSplit
from runner.data.splits import SPLIT_NAMES, Source, Split, sorted_classes, split_named_in
from runner.data.stores import DiskStore
from runner.errors import Problem, UserError, nearest, some
from runner.packed import Names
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
}
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # fastai's split column
_NOT_A_LABEL = re.compile(r"|nan|null|n/a|#(n/a|ref!|value!|name\?|div/0!)", re.IGNORECASE)


class _NoColumns(UserError):
    pass


@dataclass(frozen=True)
class _Row:
    place: str  # the file and line, for messages
    file: str
    label: str
    split: str


def label_table(
    root: str,
    images: str | None,
    file_column: str | None,
    label_column: str | None,
    split_column: str | None,
    skip_unreadable: bool,
) -> Source:
    problems: list[Problem] = []
    tables = _tables(Path(root), problems)
    if images and not Path(images).is_dir():
        raise UserError(f"data.images={images} is not a folder.")
    finder = Finder(Path(images) if images else next(iter(tables)).parent)
    columns = {"file": file_column, "label": label_column, "split": split_column}
    rows: list[_Row] = []
    for table, split in tables.items():
        try:
            rows += _read_rows(table, split, columns)
        except _NoColumns:
            if split != "test" or len(tables) == 1:
                raise
            problems.append(Problem("warning", f"{table} has no file and label columns, so it is not scored."))
    if unlabelled := [row for row in rows if row.split == "test" and not row.label]:
        problems.append(
            Problem(
                "warning",
                f"{len(unlabelled)} test row(s) have no label and are not scored, from {unlabelled[0].place}.",
            )
        )
    rows = [row for row in rows if row.label]
    _refuse_near_twins(rows)

    by_file: dict[str, _Row] = {}
    for row in rows:
        found = (len(tables) > 1 and _in_split_folder(finder.root, row)) or finder.find(row.file)
        if found is None and not skip_unreadable:
            raise UserError(
                f"{row.place}: there is no image {row.file!r} in {finder.root}. Mend the name, set data.images to the "
                "images' folder, or set data.skip_unreadable=true."
            )
        first = by_file.setdefault(found or row.file, row)
        if (first.label, first.split) != (row.label, row.split):
            raise UserError(
                f"{row.place}: {row.file} is {row.label!r} in {row.split}, but {first.place} has it as "
                f"{first.label!r} in "
                f"{first.split}. An image has one label and one split."
            )
    if len(by_file) < len(rows):
        problems.append(
            Problem("warning", f"{len(rows) - len(by_file)} row(s) repeat an earlier one, and are left out.")
        )

    splits: dict[str, Split] = {}
    counts = {}
    for split in ("train", "val", "test"):
        files = sorted(file for file, row in by_file.items() if row.split == split)  # sorting a sheet changes nothing
        classes = sorted_classes(by_file[file].label for file in files)
        index = {name: place for place, name in enumerate(classes)}
        if files:
            splits[split] = PhotoSplit(
                DiskStore(finder.root, Names(files)), np.array([index[by_file[f].label] for f in files]), classes
            )
            counts[split] = dict.fromkeys(["images", "annotations"], sum(row.split == split for row in rows))
    return Source(splits, problems, counts)


def _tables(root: Path, problems: list[Problem]) -> dict[Path, str]:
    """Each table, and the split of its rows if they name none."""
    if not root.exists():
        raise UserError(f"data.root={root} does not exist.")
    if root.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserError(f"{root} is a workbook. Save its sheet as CSV.")
    if root.is_file():
        return {root: "train"}
    found = [Path(entry.path) for entry in entries(root) if entry.name.lower().endswith((".csv", ".tsv"))]
    named = {table: SPLIT_NAMES[table.stem.lower()] for table in found if table.stem.lower() in SPLIT_NAMES}
    worded = {table: split for table in found if (split := split_named_in(table.stem)) and split not in named.values()}
    if len(found) > 1:  # train_labels.csv, val_labels.csv
        named |= worded
    if named and len(named) == len(set(named.values())):
        if unused := [table.name for table in found if table not in named]:
            problems.append(Problem("warning", f"These tables of {root} are left out: {some(unused)}."))
        return named
    if len(found) != 1:
        raise UserError(
            f"{root} has {some([t.name for t in found]) or 'no .csv or .tsv file'}. Point data.root at the one table "
            "of labels."
        )
    return {found[0]: "train"}


def _in_split_folder(root: Path, row: _Row) -> str | None:
    names = (f"{folder}/{row.file}" for folder, split in SPLIT_NAMES.items() if split == row.split)
    return next((name for name in names if (root / name).is_file()), None)


def _read_rows(table: Path, default_split: str, wanted: dict[str, str | None]) -> list[_Row]:
    lines, start, columns = _parse(table, wanted)
    header = lines[start - 1][1] if start else None
    width = max(index for index, cell in enumerate(header or lines[0][1]) if cell) + 1
    splits = SPLIT_NAMES
    if header and "split" in columns:
        values = [cells[columns["split"]].lower() for _, cells in lines[start:] if len(cells) > columns["split"]]
        name = _plain(header[columns["split"]])
        if name == "isvalid":
            splits = _IS_VALID
            if sum(splits.get(value) == "val" for value in values) > len(values) / 2:
                raise UserError(
                    f"{table}: {header[columns['split']]} is true for most rows, so it may not mark the validation "
                    "split. Use a column named split, or rename this one."
                )
        elif not wanted["split"] and name not in _HEADERS["split"][0].split() and not splits.keys() & set(values):
            del columns["split"]  # such as a column "dataset" that says where each image came from
    rows = []
    for number, cells in lines[start:]:
        place = f"{table}, line {number}"
        if cells == header or (cells[0].startswith("#") and not any(map(is_image_name, cells))):
            continue
        if any(cells[width:]):
            raise UserError(
                f"{place} has more cells than the header. Put quotes around a cell that holds the separator."
            )
        file, label, split = (
            cells[columns[role]] if columns.get(role, len(cells)) < len(cells) else "" for role in _HEADERS
        )
        if not file:
            raise UserError(f"{place} has no file name.")
        if "split" in columns and split.lower() not in splits:
            allowed = "true or false" if splits is _IS_VALID else "train, val or test"
            raise UserError(f"{place}: the split is {split!r}, but must be {allowed}.")
        split = splits[split.lower()] if "split" in columns else default_split
        if _NOT_A_LABEL.fullmatch(label):
            if split != "test":
                raise UserError(
                    f"{place}: {file} has no label{f' (only {label!r})' if label else ''}. Give it one, or delete the "
                    "row."
                )
            label = ""
        # A spreadsheet or pandas turns the label 3 into 3.0 or 3,00.
        rows.append(_Row(place, file, re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", class_name(label)), split))
    if not rows:
        raise UserError(f"{table} has a header but no rows.")
    return rows


def _parse(table: Path, wanted: dict[str, str | None]) -> tuple[list[tuple[int, list[str]]], int, dict[str, int]]:
    """The non-empty rows with their line numbers, the index of the first data row, and each role's column."""
    text = read_text(table, MAX_TABLE_BYTES)
    top = "".join(io.StringIO(text[: 2**18], newline="").readlines()[: 4 * _HEADER_ROWS])
    readings = {separator: _cells(top, separator, table, strict=False) for separator in ",;\t|"}
    for separator, lines in readings.items():
        for index, (number, cells) in enumerate(lines[:_HEADER_ROWS]):
            if columns := _columns(cells, wanted, f"{table}, line {number}"):
                return _cells(text, separator, table), index + 1, columns
    # With no header that says, two columns of which one holds image names can be read only one way.
    for separator, lines in readings.items() if not any(wanted.values()) else ():
        shapes = {tuple(map(is_image_name, cells)) for _, cells in lines[1:-1] or lines}
        if shapes in ({(True, False)}, {(False, True)}):
            file = shapes.pop().index(True)
            start = 0 if any(map(is_image_name, lines[0][1])) else 1
            if start and any(_plain(name) in _HEADERS["split"][0].split() for name in lines[0][1]):
                continue  # the other column says that it holds splits, so the labels are missing
            return _cells(text, separator, table), start, {"file": file, "label": 1 - file}
    first = max((lines[0][1] for lines in readings.values() if lines), key=len, default=None)
    if first is None:
        raise UserError(f"{table} is empty.")
    absent = [
        f"data.{role}_column={name} is not there.{nearest(name, first)}"
        for role, name in wanted.items()
        if name and name not in first
    ]
    raise _NoColumns(
        f"{table} has no header that names a file column and a label column. It starts with: {some(first, 10)}. "
        + (" ".join(absent) or "Name them file and label, or set data.file_column and data.label_column.")
    )


def _cells(text: str, separator: str, table: Path, strict: bool = True) -> list[tuple[int, list[str]]]:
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


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _columns(header: list[str], wanted: dict[str, str | None], place: str) -> dict[str, int] | None:
    matches = {}
    for role, tiers in _HEADERS.items():
        names = [[_plain(wanted[role] or "")]] if wanted[role] else [tier.split() for tier in tiers]
        by_tier = ([index for index, cell in enumerate(header) if _plain(cell) in tier] for tier in names)
        matches[role] = next(filter(None, by_tier), [])
    if not matches["file"] or not matches["label"] or (wanted["split"] and not matches["split"]):
        return None
    for role, found in matches.items():
        if len(found) > 1:
            raise UserError(
                f"{place}: {some([repr(header[i]) for i in found])} could each be the {role} column. Set "
                f"data.{role}_column, or rename one."
            )
    return {role: found[0] for role, found in matches.items() if found}


def _refuse_near_twins(rows: list[_Row]) -> None:
    first: dict[str, _Row] = {}
    for row in rows:
        if "\n" in row.label or "\r" in row.label:
            raise UserError(f"{row.place}: the label runs over several lines. Is a quote left open?")
        twin = first.setdefault(" ".join(row.label.casefold().split()), row)
        # Single letters in both cases are how character sets are labelled.
        if twin.label != row.label and len(row.label) > 1:
            raise UserError(
                f"{row.place}: the label {row.label!r} differs only in case or spacing from {twin.label!r} "
                f"({twin.place}). "
                "Spell it one way, or give different classes different names."
            )
