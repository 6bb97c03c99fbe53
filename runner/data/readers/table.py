"""Reads tables of file names and labels: one label an image, lists of them, or a column for each class."""

from pathlib import Path

import numpy as np

from runner.data.listing import Finder, entries
from runner.data.photos import PhotoSplit
from runner.data.readers.box_table import holds_boxes
from runner.data.readers.sheet import NOT_A_LABEL, NoColumns, Row, Sheet, has_labels, read_sheet
from runner.data.readers.survey import Survey, split_of
from runner.data.readers.tag_lists import are_lists, separator_of, tags_in
from runner.data.splits import SPLIT_NAMES, Source, Split, refuse_near_twins, sorted_classes, split_named_in
from runner.data.stores import DiskStore, Store
from runner.data.tags import TagSplit
from runner.errors import Problem, UserError, some
from runner.packed import Names

_Labelled = tuple[Row, tuple[str, ...]]


def label_table(
    root: str,
    images: str | None,
    file_column: str | None,
    label_column: str | None,
    split_column: str | None,
    skip_unreadable: bool,
    group_column: str | None = None,
    labels: str | None = "single",
) -> Source:
    problems: list[Problem] = []
    tables = _tables(Path(root), problems)
    if images and not Path(images).is_dir():
        raise UserError(f"data.images={images} is not a folder.")
    in_folders = not images and len({table.parent for table in tables}) > 1
    shared = Finder(Path(images) if images else next(iter(tables)).parent)
    finders = {split: Finder(table.parent) for table, split in tables.items()} if in_folders else {}
    columns = {"file": file_column, "label": label_column, "split": split_column, "group": group_column}
    sheets: list[Sheet] = []
    for table, split in tables.items():
        try:
            sheets.append(read_sheet(table, split, columns))
        except NoColumns:
            if holds_boxes(table):
                raise UserError(f"{table} has a box in each row. Use data=box_table or experiment=detect.") from None
            if split != "test" or len(tables) == 1:
                raise
            problems.append(Problem("warning", f"{table} has no file and label columns, so it is not scored."))
    if labels != "single" and (boxes := next(filter(holds_boxes, tables), None)):
        message = (
            f"{boxes} has a box in each row. To find the objects, use data=box_table or experiment=detect. To classify "
            "whole images by it, set data.labels=single."
        )
        if any(len({(row.split, row.file) for row in sheet.rows}) < len(sheet.rows) for sheet in sheets):
            raise UserError(message)
        problems.append(Problem("warning", message))  # one object an image, as in many sets for classification
    rows, is_multi = _labelled(sheets, labels, problems)
    _refuse_near_twins(rows)

    by_file: dict[tuple[Path, str], _Labelled] = {}
    repeats = 0
    for row, own in rows:
        finder = finders.get(row.split, shared)
        found = (len(tables) > 1 and _in_split_folder(finder.root, row)) or finder.find(row.file)
        if found is None and not skip_unreadable:
            raise UserError(
                f"{row.place}: there is no image {row.file!r} in {finder.root}. Mend the name, set data.images to the "
                "images' folder, or set data.skip_unreadable=true."
            )
        first, earlier = by_file.setdefault((finder.root, found or row.file), (row, own))
        adds = is_multi and row.marked is None and set(own) != set(earlier)  # a row for each of an image's labels
        if (first.split, first.group) != (row.split, row.group) or (set(own) != set(earlier) and not adds):
            raise UserError(_contradiction(row, own, first, earlier, is_multi))
        repeats += first is not row and set(own) <= set(earlier)
        by_file[finder.root, found or row.file] = first, tuple(dict.fromkeys([*earlier, *own]))
    if repeats:
        problems.append(Problem("warning", f"{repeats} row(s) repeat an earlier one, and are left out."))

    columns_first = [name for sheet in sheets for name in sheet.classes]
    tags = list(dict.fromkeys([*columns_first, *sorted_classes(name for _, own in rows for name in own)]))
    splits: dict[str, Split] = {}
    counts = {}
    for split in ("train", "val", "test"):
        files = sorted(
            file for file, (row, _) in by_file.items() if row.split == split
        )  # sorting a sheet changes nothing
        if files:
            found_labels = [by_file[file][1] for file in files]
            groups = np.array([by_file[file][0].group for file in files]) if group_column else None
            store = DiskStore(files[0][0], Names(name for _, name in files))
            splits[split] = (
                TagSplit.of(store, found_labels, tags, groups) if is_multi else _single(store, found_labels, groups)
            )
            written = [own for row, own in rows if row.split == split]
            counts[split] = {"images": len(files if is_multi else written), "annotations": sum(map(len, written))}
    return Source(splits, problems, counts)


def _single(store: Store, labels: list[tuple[str, ...]], groups: np.ndarray | None) -> PhotoSplit:
    classes = sorted_classes(label for (label,) in labels)
    index = {name: place for place, name in enumerate(classes)}
    return PhotoSplit(store, np.array([index[label] for (label,) in labels]), classes, groups)


def _labelled(sheets: list[Sheet], labels: str | None, problems: list[Problem]) -> tuple[list[_Labelled], bool]:
    """The rows that count with their labels, and whether an image may have any number of them."""
    rows = [row for sheet in sheets for row in sheet.rows]
    cells = {row.label for row in rows if not NOT_A_LABEL.fullmatch(row.label)}
    files = {(row.split, row.file) for row in rows}
    row_for_each = len(files) < len({(row.split, row.file, row.label) for row in rows})
    is_multi, called_tags = labels == "multi", any(sheet.has_tags for sheet in sheets)
    if labels is None:  # only this is decided here, so that a run which has recorded it reads the table alike
        marked = any(
            len(row.marked) > 1 or (not row.marked and row.split != "test") for row in rows if row.marked is not None
        )
        is_multi = marked or (called_tags and row_for_each) or are_lists(cells, called_tags, problems)
        if is_multi:
            problems.append(Problem("info", "Images have any number of labels, so the task is multi-label."))
    separator = separator_of(cells, row_for_each) if is_multi else None
    found = [(row, tuple(tags_in(row.label, separator)) if row.marked is None else row.marked) for row in rows]
    if classes := next((sheet.classes for sheet in sheets if sheet.classes), None):
        problems.append(Problem("info", f"The classes are the table's columns of 0 and 1: {some(classes, 20)}."))

    # With several labels an image may have none, but a test split with none at all is one to predict.
    is_blind = not is_multi or not any(own for row, own in found if row.split == "test")
    if unlabelled := [row for row, own in found if row.split == "test" and not own and is_blind]:
        message = f"{len(unlabelled)} test row(s) have no label and are not scored, from {unlabelled[0].place}."
        problems.append(Problem("warning", message))
    found = [(row, own) for row, own in found if own or row.split != "test" or not is_blind]
    for row, own in found:
        if not own and (not is_multi or row.label.startswith("#")):
            only = f" (only {row.label!r})" if row.label else ""
            raise UserError(f"{row.place}: {row.file} has no label{only}. Give it one, or delete the row.")
        if len(own) > 1 and not is_multi:
            raise UserError(f"{row.place}: {row.file} has the labels {some(own)}. For several, set data.labels=multi.")
    return found, is_multi


def _contradiction(row: Row, own: tuple[str, ...], first: Row, earlier: tuple[str, ...], is_multi: bool) -> str:
    if row.group != first.group:
        return f"{row.place}: {row.file} is in the group {row.group!r}, but {first.place} has it in {first.group!r}."
    rule = (
        "one row and one split." if is_multi else "one label and one split. For several labels, set data.labels=multi."
    )
    return (
        f"{row.place}: {row.file} is {'|'.join(own)!r} in {row.split}, but {first.place} has it as "
        f"{'|'.join(earlier)!r} in {first.split}. An image has {rule}"
    )


def _tables(root: Path, problems: list[Problem]) -> dict[Path, str]:
    """Each table, and the split of its rows if they name none."""
    if not root.exists():
        raise UserError(f"data.root={root} does not exist.")
    if root.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserError(f"{root} is a workbook. Save its sheet as CSV.")
    if root.is_file():
        return {root: "train"}
    found = _sheets_in(root)
    if not found and (inside := _in_split_folders(Survey(root))):
        return inside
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


def _sheets_in(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if entry.name.lower().endswith((".csv", ".tsv"))]


def _in_split_folders(survey: Survey) -> dict[Path, str]:
    """Roboflow's _classes.csv, or Hugging Face's metadata.csv, in each split's folder or in the one folder."""
    tables = {t: split_of(t.relative_to(survey.root)) for t in survey.files(".csv", ".tsv") if has_labels(t)}
    if len(set(tables.values())) < len(tables) or (len(tables) > 1 and None in tables.values()):
        raise UserError(
            f"{survey.root} has the tables {some(list(tables))}. Point data.root at one, or keep one a split."
        )
    return {table: split if split and len(tables) > 1 else "train" for table, split in tables.items()}


def recognises(survey: Survey) -> bool:
    return any(not holds_boxes(table) and has_labels(table) for table in survey.files(".csv", ".tsv"))


def _in_split_folder(root: Path, row: Row) -> str | None:
    names = (f"{folder}/{row.file}" for folder, split in SPLIT_NAMES.items() if split == row.split)
    return next((name for name in names if (root / name).is_file()), None)


def _refuse_near_twins(rows: list[_Labelled]) -> None:
    for row, _ in rows:
        if "\n" in row.label or "\r" in row.label:
            raise UserError(f"{row.place}: the label runs over several lines. Is a quote left open?")
    refuse_near_twins((label, row.place) for row, own in rows for label in own)
