"""Reads tables of file names and classes: one class an image, lists of them, or a column for each class."""

from pathlib import Path

from runner.data.listing import Listing
from runner.data.splits import Source, sorted_classes
from runner.errors import UserError, some
from runner.formats.builder import labelled_split
from runner.formats.class_names import are_fractions, refuse_near_twins, refuse_what_is_no_class
from runner.formats.tables.columns import NOT_A_LABEL
from runner.formats.tables.label_columns import has_labels
from runner.formats.tables.label_rows import LabelRows, Row, tables_of_labels
from runner.formats.tables.table_finding import TABLES, holds_boxes
from runner.formats.tables.tag_lists import are_lists, separator_of, tags_by_cell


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
    named = {"file": file_column, "label": label_column, "split": split_column, "group": group_column}
    tables = LabelRows.at(root, named)
    if labels != "single":
        _doubt_tables_of_boxes(tables)
    return _source(tables, images, labels, skip_unreadable)


def listed_split(folder: Path) -> Source | None:
    """Reads a folder of images whose classes are in the one list that it holds, as Tiny ImageNet's validation is."""
    tables = LabelRows(folder)
    lists = [name for name in tables.standalone(*TABLES, ".txt") if has_labels(folder / name, {}, True)]
    if len(lists) != 1:
        return None
    tables.read(lists[0], "", {}, label_follows_file=True)
    return _source(tables, None, "single", skip_unreadable=False)


def recognises(listing: Listing) -> bool:
    return any(not holds_boxes(listing.folder / name) for name in tables_of_labels(listing, {}))


def _doubt_tables_of_boxes(tables: LabelRows) -> None:
    """Refuses boxes as classes, unless each image has one box, as in many sets for classification."""
    if boxes := next(filter(holds_boxes, map(Path, tables.source.label_files)), None):
        message = (
            f"{boxes} has a box in each row. To find the objects, use data=box_table or experiment=detect. To classify "
            "whole images by it, set data.labels=single."
        )
        if len({(row.table, row.stated_split, row.file) for row in tables.rows}) < len(tables.rows):
            raise UserError(message)
        tables.inform(message)


def _source(tables: LabelRows, images: str | None, labels: str | None, skip_unreadable: bool) -> Source:
    is_multi = _take_cells_apart(tables, labels)
    if tables.class_columns:
        tables.inform(f"The classes are the table's columns of 0 and 1: {some(tables.class_columns, 20)}.")
    _drop_unlabelled_test_rows(tables, is_multi)
    first_places = _checked_labels(tables.rows, is_multi)
    tags = list(dict.fromkeys([*tables.class_columns, *sorted_classes(first_places)]))
    for split, part in tables.splits(images, skip_unreadable, is_multi).items():
        own = [row.labels for row in part.rows]
        classes = tags if is_multi else sorted_classes(label for (label,) in own)
        written = [len(row.labels) for row in tables.rows if row.split == split]
        counts = {"images": len(own if is_multi else written), "annotations": sum(written)}
        tables.add(split, labelled_split(part.store, own, classes, is_multi), counts)
    return tables.finish()


def _take_cells_apart(tables: LabelRows, labels: str | None) -> bool:
    """Sets each row's labels, and returns whether an image may have any number of them."""
    rows = tables.rows
    cells = {cell for cell in {row.cell for row in rows} if not NOT_A_LABEL.fullmatch(cell)}
    images = {(row.stated_split, row.file) for row in rows}
    row_for_each = len(images) < len({(row.stated_split, row.file, row.cell) for row in rows})
    # Only `is_multi` follows from an open data.labels, so that a run which has recorded it reads the table alike.
    is_multi = _are_several(tables, cells, row_for_each) if labels is None else labels == "multi"
    if labels is None and is_multi:
        tables.inform("Images have any number of labels, so the task is multi-label.")
    elif labels is None:
        refuse_what_is_no_class(cells, len(rows), tables.root)
    tags = tags_by_cell(cells, separator_of(cells, row_for_each) if is_multi else None)
    for row in rows:
        if not row.is_one_hot:
            row.labels = tags.get(row.cell, ())
    return is_multi


def _are_several(tables: LabelRows, cells: set[str], row_for_each: bool) -> bool:
    if any(len(row.labels) > 1 or (not row.labels and row.split != "test") for row in tables.rows):
        return True  # A one-hot table marks several classes, or none.
    if tables.is_called_tags and row_for_each:
        return True
    if not tables.is_called_tags and tables.may_have_decimal_commas and are_fractions(cells):
        return False
    return are_lists(cells, tables.is_called_tags, tables.inform)


def _drop_unlabelled_test_rows(tables: LabelRows, is_multi: bool) -> None:
    """With several labels an image may have none, but a test split with none at all is one to predict."""
    tested = [row for row in tables.rows if row.split == "test"]
    unlabelled = [row for row in tested if not row.labels]
    if unlabelled and (not is_multi or len(unlabelled) == len(tested)):
        tables.inform(f"{len(unlabelled)} test row(s) have no label and are not scored, from {unlabelled[0].place}.")
        tables.rows = [row for row in tables.rows if row.labels or row.split != "test"]


def _checked_labels(rows: list[Row], is_multi: bool) -> dict[str, str]:
    """Returns each label with the place where it first occurs."""
    first: dict[str, str] = {}
    for row in rows:
        if not row.labels and (not is_multi or row.cell.startswith("#")):
            only = f" (only {row.cell!r})" if row.cell else ""
            raise UserError(f"{row.place}: {row.file} has no label{only}. Give it one, or delete the row.")
        if len(row.labels) > 1 and not is_multi:
            raise UserError(
                f"{row.place}: {row.file} has the labels {some(row.labels)}. For several, set data.labels=multi."
            )
        if "\n" in row.cell or "\r" in row.cell:
            raise UserError(f"{row.place}: the label runs over several lines. Is a quote left open?")
        for label in row.labels:
            first.setdefault(label, row.place)
    refuse_near_twins(first.items())
    return first
