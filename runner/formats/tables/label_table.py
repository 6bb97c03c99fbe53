"""Reads tables of file names and labels: one label an image, lists of them, or a column for each class."""

from functools import partial
from pathlib import Path

import numpy as np

from runner.data.listing import Listing, stem_of
from runner.data.photos import PhotoSplit
from runner.data.splits import Source, sorted_classes
from runner.data.stores import DiskStore, Store
from runner.data.tags import TagSplit
from runner.errors import Problem, UserError, some
from runner.formats.class_names import are_fractions, refuse_near_twins, refuse_what_is_no_class
from runner.formats.split_finding import SPLIT_NAMES, SPLITS, find_splits, one_file_a_split
from runner.formats.tables.box_header import holds_boxes
from runner.formats.tables.columns import NOT_A_LABEL, NoColumns
from runner.formats.tables.label_rows import LabelRows, Named, Row, has_labels, lists_images, read_rows
from runner.formats.tables.table_finding import TABLES, TableImages, tables_in
from runner.formats.tables.tag_lists import are_lists, separator_of, tags_by_cell
from runner.packed import Names

_Labelled = tuple[Row, tuple[str, ...]]
_Image = tuple[Path, str]  # a folder, and a name in it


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
    listing, problems = Listing(Path(root)), list[Problem]()
    named = {"file": file_column, "label": label_column, "split": split_column, "group": group_column}
    tables, read = _tables(listing, named, problems), {}
    for split, name in tables.items():
        table = listing.folder / name
        try:
            read[name] = read_rows(table, split if len(tables) > 1 else "", named)
        except NoColumns:
            if holds_boxes(table):
                raise UserError(f"{table} has a box in each row. Use data=box_table or experiment=detect.") from None
            if split != "test" or len(tables) == 1:
                raise
            problems.append(Problem("warning", f"{table} has no labels, so it is not scored."))
    if labels != "single" and (boxes := next(filter(holds_boxes, map(listing.folder.joinpath, read)), None)):
        message = (
            f"{boxes} has a box in each row. To find the objects, use data=box_table or experiment=detect. To classify "
            "whole images by it, set data.labels=single."
        )
        if any(len({(row.split, row.file) for row in one.rows}) < len(one.rows) for one in read.values()):
            raise UserError(message)
        problems.append(Problem("warning", message))  # one object an image, as in many sets for classification
    return _source(listing, read, TableImages(listing, images), labels, skip_unreadable, problems)


def listed_split(folder: Path) -> Source | None:
    """Reads a folder of images whose classes are in the one list that it holds, as Tiny ImageNet's validation is."""
    listing = Listing(folder)
    lists = [n for n in listing.standalone(*TABLES, ".txt") if has_labels(folder / n, label_follows_file=True)]
    if len(lists) != 1:
        return None
    read = {lists[0]: read_rows(folder / lists[0], "", {}, label_follows_file=True)}
    return _source(listing, read, TableImages(listing, None), "single", False, [])


def recognises(listing: Listing) -> bool:
    return any(not holds_boxes(listing.folder / name) for name in _with_labels(listing, {}))


def _with_labels(listing: Listing, named: Named) -> list[str]:
    """Text files are of so many kinds that they count only where there is no other table of labels."""
    fits = partial(has_labels, named=named)
    return tables_in(listing, fits) or tables_in(listing, fits, (".txt",))


def _tables(listing: Listing, named: Named, problems: list[Problem]) -> dict[str, str]:
    """Returns each split's table."""
    root = listing.root
    if not root.exists():
        raise UserError(f"data.root={root} does not exist.")
    if root.is_file():
        return {"": root.name}
    # Where no table has the columns, one is read all the same, to say what it lacks.
    names = _with_labels(listing, named) or tables_in(listing, lists_images) or listing.standalone(*TABLES)
    if not names:
        raise UserError(f"{root} has no .csv, .tsv or .jsonl file, and no list of images with their labels.")
    by_split = find_splits(names)
    # Tables at the top describe the whole set, unless training has its own table further down.
    top = find_splits([name for name in names if "/" not in name])
    if "train" in top or ("" in top and "train" not in by_split):
        by_split = top
    for split, own in by_split.items():  # train.csv comes before train_extra.csv
        by_split[split] = [name for name in own if stem_of(name).lower() in SPLIT_NAMES] or own
    tables = one_file_a_split(by_split, root, "tables", "Point data.root at the one table of labels.", [])
    others = dict.fromkeys([*names, *(name for name in listing.standalone(*TABLES) if "/" not in name)])
    if unused := [name for name in others if name not in tables.values()]:
        problems.append(Problem("warning", f"These tables of {root} are left out: {some(unused)}."))
    return tables


def _source(
    listing: Listing,
    read: dict[str, LabelRows],
    images: TableImages,
    labels: str | None,
    skip_unreadable: bool,
    problems: list[Problem],
) -> Source:
    by_table, is_multi = _labelled(read, labels, listing.root, problems)
    rows = [one for own in by_table.values() for one in own]
    _refuse_near_twins(rows)
    by_image = _by_image(by_table, images, is_multi, skip_unreadable, problems)
    columns_first = [name for one in read.values() for name in one.classes]
    tags = list(dict.fromkeys([*columns_first, *sorted_classes(name for _, own in rows for name in own)]))
    source = Source({}, problems, label_files=[listing.folder / name for name in read])
    for split in SPLITS:
        files = [image for image, (row, _) in by_image.items() if _split(row) == split]
        if not files:
            continue
        files.sort(key=lambda image: image[1])  # so that sorting a table changes nothing
        found = [by_image[image][1] for image in files]
        groups = np.array([by_image[image][0].group for image in files]) if rows[0][0].group else None
        top = files[0][0]
        store = DiskStore(top, Names(n if folder == top else (folder / n).absolute().as_posix() for folder, n in files))
        written = [own for row, own in rows if _split(row) == split]
        source.splits[split] = TagSplit.of(store, found, tags, groups) if is_multi else _single(store, found, groups)
        source.counts[split] = {"images": len(files if is_multi else written), "annotations": sum(map(len, written))}
    return source


def _split(row: Row) -> str:
    return row.split or "train"


def _by_image(
    by_table: dict[str, list[_Labelled]], images: TableImages, is_multi: bool, skip: bool, problems: list[Problem]
) -> dict[_Image, _Labelled]:
    by_image: dict[_Image, _Labelled] = {}
    repeats = 0
    for table, rows in by_table.items():
        for row, own in rows:
            folder, found = images.find(table, row.file, row.split)
            if found is None and not skip:
                raise UserError(
                    f"{row.place}: there is no image {row.file!r} in {folder}. Mend the name, set data.images to the "
                    "images' folder, or set data.skip_unreadable=true."
                )
            image = folder, found or row.file
            first, earlier = by_image.setdefault(image, (row, own))
            if first is row:
                continue
            adds = is_multi and row.marked is None and set(own) != set(earlier)  # a row for each of an image's labels
            if (_split(first), first.group) != (_split(row), row.group) or (set(own) != set(earlier) and not adds):
                raise UserError(_contradiction(row, own, first, earlier, is_multi))
            repeats += set(own) <= set(earlier)
            by_image[image] = first, tuple(dict.fromkeys([*earlier, *own]))
    if repeats:
        problems.append(Problem("warning", f"{repeats} row(s) repeat an earlier one, and are left out."))
    return by_image


def _single(store: Store, labels: list[tuple[str, ...]], groups: np.ndarray | None) -> PhotoSplit:
    classes = sorted_classes(label for (label,) in labels)
    index = {name: place for place, name in enumerate(classes)}
    return PhotoSplit(store, np.array([index[label] for (label,) in labels]), classes, groups)


def _labelled(
    read: dict[str, LabelRows], labels: str | None, root: Path, problems: list[Problem]
) -> tuple[dict[str, list[_Labelled]], bool]:
    """Returns each table's rows that count with their labels, and whether an image may have any number of them."""
    rows = [row for one in read.values() for row in one.rows]
    cells = {cell for cell in {row.label for row in rows} if not NOT_A_LABEL.fullmatch(cell)}
    row_for_each = len({(row.split, row.file) for row in rows}) < len(
        {(row.split, row.file, row.label) for row in rows}
    )
    is_multi = labels == "multi"
    if labels is None:  # only this is decided here, so that a run which has recorded it reads the table alike
        is_multi = _are_several(list(read.values()), cells, row_for_each, problems)
        if is_multi:
            problems.append(Problem("info", "Images have any number of labels, so the task is multi-label."))
        else:
            refuse_what_is_no_class(cells, len(rows), root)
    separator = separator_of(cells, row_for_each) if is_multi else None
    tags = tags_by_cell(cells, separator)
    found = {
        name: [(row, tuple(tags.get(row.label, ())) if row.marked is None else row.marked) for row in one.rows]
        for name, one in read.items()
    }
    if classes := next((one.classes for one in read.values() if one.classes), None):
        problems.append(Problem("info", f"The classes are the table's columns of 0 and 1: {some(classes, 20)}."))
    found = _without_blind_test_rows(found, is_multi, problems)
    for row, own in (one for rows in found.values() for one in rows):
        if not own and (not is_multi or row.label.startswith("#")):
            only = f" (only {row.label!r})" if row.label else ""
            raise UserError(f"{row.place}: {row.file} has no label{only}. Give it one, or delete the row.")
        if len(own) > 1 and not is_multi:
            raise UserError(f"{row.place}: {row.file} has the labels {some(own)}. For several, set data.labels=multi.")
    return found, is_multi


def _are_several(tables: list[LabelRows], cells: set[str], row_for_each: bool, problems: list[Problem]) -> bool:
    marks = ((row.marked, row.split) for table in tables for row in table.rows if row.marked is not None)
    if any(len(marked) > 1 or (not marked and split != "test") for marked, split in marks):
        return True
    called_tags = any(table.has_tags for table in tables)
    if not called_tags and any(table.has_decimal_commas for table in tables) and are_fractions(cells):
        return False
    return (called_tags and row_for_each) or are_lists(cells, called_tags, problems)


def _without_blind_test_rows(
    found: dict[str, list[_Labelled]], is_multi: bool, problems: list[Problem]
) -> dict[str, list[_Labelled]]:
    """With several labels an image may have none, but a test split with none at all is one to predict."""
    tested = [(row, own) for rows in found.values() for row, own in rows if row.split == "test"]
    if is_multi and any(own for _, own in tested):
        return found
    if unlabelled := [row for row, own in tested if not own]:
        message = f"{len(unlabelled)} test row(s) have no label and are not scored, from {unlabelled[0].place}."
        problems.append(Problem("warning", message))
    return {name: [(row, own) for row, own in rows if own or row.split != "test"] for name, rows in found.items()}


def _contradiction(row: Row, own: tuple[str, ...], first: Row, earlier: tuple[str, ...], is_multi: bool) -> str:
    if row.group != first.group:
        return f"{row.place}: {row.file} is in the group {row.group!r}, but {first.place} has it in {first.group!r}."
    rule = (
        "one row and one split." if is_multi else "one label and one split. For several labels, set data.labels=multi."
    )
    return (
        f"{row.place}: {row.file} is {'|'.join(own)!r} in {_split(row)}, but {first.place} has it as "
        f"{'|'.join(earlier)!r} in {_split(first)}. An image has {rule}"
    )


def _refuse_near_twins(rows: list[_Labelled]) -> None:
    first: dict[str, str] = {}
    for row, own in rows:
        if "\n" in row.label or "\r" in row.label:
            raise UserError(f"{row.place}: the label runs over several lines. Is a quote left open?")
        for label in own:
            first.setdefault(label, row.place)
    refuse_near_twins(first.items())
