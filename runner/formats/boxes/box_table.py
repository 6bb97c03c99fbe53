"""Reads tables with a row for each box, and Hugging Face's rows with a list of objects for each image."""

import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from runner.data.listing import Listing, contents, is_image_name, name_in
from runner.data.splits import Source
from runner.errors import Problem, UserError, some
from runner.formats.boxes.box_columns import boxes_in, in_fractions, upright
from runner.formats.boxes.records import Labelled, Record, an_object, as_source, measured, number
from runner.formats.class_names import whole_number
from runner.formats.shards import parquet
from runner.formats.split_finding import find_splits, one_file_a_split, split_of, without_predictions
from runner.formats.tables.box_header import box_columns, holds_boxes
from runner.formats.tables.columns import (
    FILE,
    NOT_A_LABEL,
    OBJECT_LABEL,
    SPLIT,
    NoColumns,
    in_order,
    label_field,
    resolve_columns,
    stated_splits,
)
from runner.formats.tables.csv_table import MAX_TABLE_BYTES, Table, json_lines, previews
from runner.formats.tables.table_finding import TableImages, tables_in
from runner.text import class_name, read_text

_UNNAMED = "object"
_NO_LABEL = re.compile(r"(?i)source|area|score|conf(idence)?|(is_?)?(truncated|occluded)|(unnamed:? ?)?0?|index|.*id")
_COLUMNS = {
    "file": in_order(*FILE),
    "label": in_order(
        "label class classname labelname category categoryname labels name classid categoryid cls target"
    ),
    "split": in_order(*SPLIT),
    "crowd": in_order("iscrowd isgroupof crowd difficult"),
    "width": in_order("imagewidth imgwidth width"),
    "height": in_order("imageheight imgheight height"),
}


def recognises(listing: Listing) -> bool:
    return bool(without_predictions(listing.folder, tables_in(listing, holds_boxes))) or parquet.has_objects(listing)


def box_table(
    root: str,
    images: str | None,
    file_column: str | None,
    label_column: str | None,
    box_format: str,
    iou_type: str,
    drop_repeats: bool = True,
) -> Source:
    listing, found, problems = Listing(Path(root)), Labelled(), list[Problem]()
    if not (names := tables_in(listing, holds_boxes)):
        if parquet.has_objects(listing):
            return _from_parquet(listing.root, label_column, box_format, iou_type, drop_repeats)
        raise UserError(f"{root} has no table whose header names a box's columns, such as xmin, ymin, xmax and ymax.")
    by_split = find_splits(names) if len(names) > 1 else {split_of(names[0]) or "": names}
    remedy = "Give one as data.root, or name them by split."
    tables = one_file_a_split(by_split, listing.root, "tables of boxes", remedy, problems)
    finder = TableImages(listing, images)
    for split, name in tables.items():
        table = listing.folder / name
        if split == "test" and not holds_boxes(table):
            problems.append(Problem("warning", f"{table} has no boxes, so it is not scored."))
            continue
        if table.suffix.lower() == ".jsonl":
            rows = _from_lines(table, label_column, box_format)
        else:
            rows = _from_table(table, file_column, label_column, box_format, found)
        _add(found, name, rows, split, finder, listing.folder)
    source = as_source(found, listing.folder, iou_type, drop_repeats)
    source.problems += problems
    source.label_files += [listing.folder / name for name in tables.values()]
    return source


_Row = tuple[str, str, tuple[float, float], list[Record]]  # the file as written, its split, its size and objects


def _add(found: Labelled, table: str, rows: Iterator[_Row], split: str, finder: TableImages, top: Path) -> None:
    by_image = _by_image(found, table, rows, split, finder, top)
    folders = sorted({image.rpartition("/")[0] for image in by_image})
    beside = (f"{one}/{name}" if one else name for one in folders for name in contents(top / one).files)
    if unlisted := [name for name in beside if is_image_name(name) and name not in by_image]:
        if finder.owns_folder(table):  # as Roboflow exports an image with nothing on it
            by_image |= {name: (name, "", (0, 0), []) for name in unlisted}
            found.note("image(s) have no row, and count as having no objects", *unlisted)
        elif not split:
            found.note("image(s) have no row, and are left out", *unlisted)
    every = [one for *_, objects in by_image.values() for one in objects]
    _note_unnamed(found, {one["label"] for one in every}, top / table)
    are_fractions = in_fractions([one["bbox"] for one in every])
    for image, (_, own_split, size, objects) in by_image.items():
        if are_fractions and objects:
            size = size if all(size) else measured(top / image)
            for one in objects:
                one["bbox"] = [value * size[index % 2] for index, value in enumerate(one["bbox"])]
        found.add(own_split or split or finder.split_of(image), image, size, objects)


def _by_image(
    found: Labelled, table: str, rows: Iterator[_Row], split: str, finder: TableImages, top: Path
) -> dict[str, _Row]:
    """Joins the rows of each image, which is named relative to `top` or by its absolute path."""
    taken = {image["file_name"] for images in found.images.values() for image in images}

    @cache
    def prefix(folder: Path) -> str:
        return "" if folder == top else f"{name_in(top, folder)}/"

    def locate(written: str, stated: str) -> str | None:
        folder, name = finder.find(table, written, stated or split)
        if name is None:
            return None
        image = name if os.path.isabs(name) else prefix(folder) + name
        is_in_another_split = len({split_of(name), split or None} - {None}) > 1
        is_namesake = is_in_another_split and not (stated or split_of(written)) and (split == "train" or image in taken)
        return None if is_namesake else image  # of an image that is missing here

    by_image: dict[str, _Row] = {}
    located: dict[tuple[str, str], str | None] = {}
    for row in rows:
        if row[:2] not in located:
            located[row[:2]] = locate(*row[:2])
        if (image := located[row[:2]]) is None:
            continue
        first = by_image.setdefault(image, row)
        if first[1:3] != row[1:3]:
            raise UserError(f"{top / table}: the rows of {row[0]} disagree on its split or its size.")
        if first is not row:
            first[3].extend(row[3])
    missing = [written for (written, _), image in located.items() if not image]
    found.note("image(s) of the table are not there, and are left out", *missing)
    return by_image


def _note_unnamed(found: Labelled, labels: set[str], table: Path) -> None:
    if labels == {_UNNAMED}:
        found.note(f"table(s) name no class, so every box is an {_UNNAMED!r}", table.name)


def _from_table(
    table: Path, file_column: str | None, label_column: str | None, box_format: str, found: Labelled
) -> Iterator[_Row]:
    preview = next((one for one in previews(table) if box_columns(one.header)), None)
    if preview is None:
        raise NoColumns(f"{table} has no header that names a box's columns, such as xmin, ymin, xmax and ymax.")
    read = preview.in_full()
    box = box_columns(read.header)
    assert box
    header = ["" if index in (*box.places, box.angle) else cell for index, cell in enumerate(read.header)]
    columns = resolve_columns(header, _COLUMNS, {"file": file_column, "label": label_column}, table, ["file"])
    cells = {role: read.column(index) for role, index in columns.items()}
    splits = (
        stated_splits(header[columns["split"]], cells["split"], read.lines, table, False) if "split" in cells else []
    )
    if not splits:
        columns.pop("split", None)
    labels = cells.get("label") or _remaining_labels(read, header, set(columns.values()))
    read.refuse_extra_cells()
    boxes = boxes_in(read, box, box_format, found)
    for index, line in enumerate(read.lines):
        where = f"{table}, line {line}"
        if not cells["file"][index]:
            raise UserError(f"{where} has no file name.")
        objects = [_object(f"{table.name}, line {line}", where, labels[index], boxes[line])] if line in boxes else []
        if objects and "crowd" in cells:
            crowd = whole_number(cells["crowd"][index])
            objects[0]["iscrowd"] = "0" if crowd == "-1" else crowd  # Open Images writes -1 where nobody looked
        width, height = (
            number(cells[side][index] or 0, where, header[columns[side]]) if side in cells else 0
            for side in ("width", "height")
        )
        yield cells["file"][index], splits[index] if splits else "", (width, height), objects


def _remaining_labels(table: Table, header: list[str], taken: set[int]) -> list[str]:
    """With no column of a usual name, the labels are in the one column that is left, if it holds words."""
    left = [index for index, name in enumerate(header) if index not in taken and not _NO_LABEL.fullmatch(name)]
    words = [index for index in left if any(re.search(r"[^\W\d]{2}", cell) for cell in set(table.column(index)))]
    if left and len(words) != 1:
        raise UserError(f"{table.path}: {some([header[i] for i in left])} could be the label. Set data.label_column.")
    return table.column(words[0]) if words else [_UNNAMED] * len(table.rows)


def _object(place: str, where: str, label: object, box: list[float]) -> Record:
    if label is None or not (name := _name(str(label))):
        raise UserError(f"{where}: a box has no label.")
    return an_object(place, name, box)


@lru_cache(maxsize=4096)
def _name(label: str) -> str:
    name = whole_number(class_name(label))
    return "" if NOT_A_LABEL.fullmatch(name) else name


def _listed(
    objects: Any, place: str, where: str, field: str | None, box_format: str, names: list[str] | None = None
) -> list[Record]:
    """Reads an image's objects from a dict of lists, or from a list of dicts."""
    if isinstance(objects, dict):
        columns = {key: value for key, value in objects.items() if isinstance(value, list)}
        if len(set(map(len, columns.values()))) > 1:
            raise UserError(f"{where}: the lists of its objects differ in length.")
        objects = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if not isinstance(objects, list) or not all(isinstance(one, dict) for one in objects):
        raise UserError(f"{where} has no `objects`, with a bbox and a category for each.")
    found = []
    for one in objects:
        key = label_field(tuple(one), OBJECT_LABEL, field, where)
        label = one[key] if key else _UNNAMED
        if names and isinstance(label, int):
            if not 0 <= label < len(names):
                raise UserError(f"{where} has the class {label}, but the names go from 0 to {len(names) - 1}.")
            label = names[label]
        box = upright(one.get("bbox", one.get("bboxes")), box_format, where)
        found.append(_object(place, where, label, box) | {"iscrowd": one.get("iscrowd", 0)})
    return found


def _from_lines(table: Path, field: str | None, box_format: str) -> Iterator[_Row]:
    for line, row in json_lines(read_text(table, MAX_TABLE_BYTES), table):
        where = f"{table}, line {line}"
        if not isinstance(row.get("file_name"), str):
            raise UserError(f"{where} has no file_name.")
        objects = _listed(row.get("objects"), f"{table.name}, line {line}", where, field, box_format)
        yield row["file_name"], "", (0, 0), objects


def _from_parquet(root: Path, field: str | None, box_format: str, iou_type: str, drop_repeats: bool) -> Source:
    found, shards = Labelled(), parquet.read_splits(root, "objects", field)
    parts, names = shards.parts, shards.classes
    for split, (store, rows) in parts.items():
        for index, objects in enumerate(rows):
            place = store.names[index]
            found.add(
                split,
                place,
                measured(store.file(index)),
                _listed(objects or [], place, place, field, box_format, names),
            )
    used = {one["label"] for images in found.images.values() for image in images for one in image["objects"]}
    _note_unnamed(found, used, root)
    classes = names if names and used <= set(names) else None
    source = as_source(found, root, iou_type, drop_repeats, classes, stores=lambda name: parts[name][0])
    source.problems += shards.problems
    source.label_files += shards.files
    return source
