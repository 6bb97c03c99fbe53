"""Reads tables with a row for each box, and Hugging Face's rows with a list of objects for each image."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.data.listing import Finder, entries, is_image_name
from runner.data.readers import parquet
from runner.data.readers.box_columns import box_columns, boxes_in, in_shares, upright
from runner.data.readers.boxes import Labelled, Record, an_object, as_source, measured, number
from runner.data.readers.sheet import (
    FILE_HEADERS,
    MAX_TABLE_BYTES,
    NOT_A_LABEL,
    SPLIT_HEADERS,
    plain,
    rows_under,
    split_from,
    split_words,
    whole_number,
)
from runner.data.readers.survey import Survey, split_of, start_of
from runner.data.splits import SPLIT_NAMES, Source, split_named_in
from runner.errors import UserError, some
from runner.text import class_name, read_text

_UNNAMED = "object"
_NO_LABEL = re.compile(r"source|area|score|conf(idence)?|iscrowd|difficult|truncated|occluded|(unnamed)?0?|index|.*id")
_LABELS = [
    "label",
    "class",
    "classname",
    "labelname",
    "category",
    "categoryname",
    "labels",
    "name",
    "classid",
    "categoryid",
    "cls",
    "target",
]


def recognises(survey: Survey) -> bool:
    return any(map(holds_boxes, survey.files(".csv", ".tsv", ".jsonl", ".parquet")))


def holds_boxes(file: Path) -> bool:
    if file.suffix.lower() == ".parquet":
        return parquet.has_objects(file)
    if file.suffix.lower() == ".jsonl":
        return b'"bbox' in start_of(file)
    lines = start_of(file).decode(errors="ignore").splitlines()[:30]
    return any(box_columns(re.split(r"[,;\t|]", line)) for line in lines)


def box_table(
    root: str, images: str | None, file_column: str | None, label_column: str | None, box_format: str, iou_type: str
) -> Source:
    top = Path(root) if os.path.isdir(root) else Path(root).parent
    tables = list(filter(holds_boxes, Survey(Path(root)).files(".csv", ".tsv", ".jsonl", ".parquet")))
    if not tables:
        raise UserError(f"{root} has no table whose header names a box's columns, such as xmin, ymin, xmax and ymax.")
    if tables[0].suffix.lower() == ".parquet":
        return _from_parquet(Path(root), label_column, box_format, iou_type)
    splits = {
        table: split_of(table.relative_to(top)) or (len(tables) > 1 and split_named_in(table.stem)) or ""
        for table in tables
    }
    if len(set(splits.values())) < len(tables):
        raise UserError(
            f"{root} has several tables of boxes: {some(tables)}. Give one as data.root, or name them by split."
        )
    found = Labelled()
    for table, split in sorted(splits.items(), key=lambda pair: pair[1] != "train"):
        in_its_folder = not images and bool(split_of(table.relative_to(top)))
        finder = Finder(Path(images) if images else table.parent if in_its_folder else top)
        if table.suffix.lower() == ".jsonl":
            rows = _from_lines(table, label_column, box_format)
        else:
            rows = _from_table(table, file_column, label_column, box_format, found)
        _add(found, table, rows, split, finder, top, in_its_folder)
    return as_source(found, top, iou_type)


_Row = tuple[str, str, tuple[float, float], list[Record]]  # the file as written, its split, its size and objects


def _add(
    found: Labelled, table: Path, rows: Iterator[_Row], split: str, finder: Finder, top: Path, owns_folder: bool
) -> None:
    by_image: dict[str, _Row] = {}
    located: dict[str, str | None] = {}
    taken = {top / image["file_name"] for images in found.images.values() for image in images}
    for row in rows:
        if row[0] not in located:
            own = [f"{folder}/{row[0]}" for folder, name in SPLIT_NAMES.items() if name == (row[1] or split)]
            image = next((name for name in own if (finder.root / name).is_file()), None) or finder.find(row[0])
            is_namesake = (  # of an image that is missing here
                image
                and not (row[1] or split_of(row[0]))
                and len({split_of(image), split or None} - {None}) > 1
                and (split == "train" or finder.root / image in taken)
            )
            located[row[0]] = None if is_namesake else image
        if (image := located[row[0]]) is None:
            continue
        first = by_image.setdefault(image, row)
        if first[1:3] != row[1:3]:
            raise UserError(f"{table}: the rows of {row[0]} disagree on its split or its size.")
        first[3].extend(row[3] if first is not row else ())
    found.note(
        "image(s) of the table are not there, and are left out", *(name for name, at in located.items() if not at)
    )
    folders = {finder.root / os.path.dirname(image) for image in by_image}
    unlisted = [
        os.path.relpath(e.path, finder.root) for f in sorted(folders) for e in entries(f) if is_image_name(e.name)
    ]
    if unlisted := [name for name in unlisted if name not in by_image]:
        if owns_folder:  # as Roboflow exports an image with nothing on it
            by_image |= {name: (name, "", (0, 0), []) for name in unlisted}
            found.note("image(s) have no row, and count as having no objects", *unlisted)
        elif not split:
            found.note("image(s) have no row, and are left out", *unlisted)
    every = [one for *_, objects in by_image.values() for one in objects]
    _note_unnamed(found, {one["label"] for one in every}, table)
    are_shares = in_shares([one["bbox"] for one in every])
    for image, (_, own_split, size, objects) in by_image.items():
        file = finder.root / image
        for one in objects if are_shares else ():
            size = size if all(size) else measured(file)
            one["bbox"] = [value * size[index % 2] for index, value in enumerate(one["bbox"])]
        found.add(
            own_split or split or (None if os.path.isabs(image) else split_of(image)),
            str(file.relative_to(top) if file.is_relative_to(top) else file),
            size,
            objects,
        )


def _note_unnamed(found: Labelled, labels: set[str], table: Path) -> None:
    if labels == {_UNNAMED}:
        found.note(f"table(s) name no class, so every box is an {_UNNAMED!r}", table.name)


def _from_table(
    table: Path, file_column: str | None, label_column: str | None, box_format: str, found: Labelled
) -> Iterator[_Row]:
    header, lines = rows_under(table, lambda cells: bool(box_columns(cells)))
    box = box_columns(header)
    assert box
    names = [plain(cell) if index not in (*box.places, box.angle) else "" for index, cell in enumerate(header)]

    def column(options: list[str], *taken: int | None) -> int | None:
        return next((names.index(name) for name in options if name in names and names.index(name) not in taken), None)

    file = column([plain(file_column)] if file_column else FILE_HEADERS)
    label = column([plain(label_column)] if label_column else _LABELS, file)
    split = column(SPLIT_HEADERS)
    splits = {} if split is None else split_words(table, header, split, lines)
    split = split if splits else None
    sides = [column([f"{start}{side}" for start in ("image", "img", "")]) for side in ("width", "height")]
    if label is None and not label_column:  # the one column that is left, if it holds words
        left = [i for i, name in enumerate(names) if i not in (file, split, *sides) and not _NO_LABEL.fullmatch(name)]
        words = [i for i in left if any(re.search(r"[^\W\d]{2}", "".join(cells[i : i + 1])) for _, cells in lines)]
        if left and len(words) != 1:
            raise UserError(f"{table}: {some([header[i] for i in left])} could be the label. Set data.label_column.")
        label = next(iter(words), None)
    for role, place, wanted in [("file", file, True), ("label", label, label_column)]:
        if place is None and wanted:
            raise UserError(f"{table} has no {role} column among {some(header, 12)}. Set data.{role}_column.")
    for line, cells in lines:
        if any(cells[len(header) :]):
            raise UserError(
                f"{table}, line {line} has more cells than the header. Put quotes around a cell that holds the "
                "separator."
            )
    boxes = boxes_in(table, header, lines, box, box_format, found)
    for line, cells in lines:
        where = f"{table}, line {line}"
        cell = dict(enumerate(cells))
        if not cell.get(file or 0):
            raise UserError(f"{where} has no file name.")
        own_split = "" if split is None else split_from(cell.get(split, ""), splits, where)
        name = _UNNAMED if label is None else cell.get(label, "")
        objects = [_object(f"{table.name}, line {line}", where, name, boxes[line])] if line in boxes else []
        width, height = (0 if side is None else number(cell.get(side) or 0, where, header[side]) for side in sides)
        yield cell[file or 0], own_split, (width, height), objects


def _object(place: str, where: str, label: object, box: list[float]) -> Record:
    if label is None or NOT_A_LABEL.fullmatch(name := whole_number(class_name(str(label)))):
        raise UserError(f"{where}: a box has no label.")
    return an_object(place, name, box)


def _listed(
    objects: Any, place: str, where: str, field: str | None, box_format: str, names: list[str] | None = None
) -> list[Record]:
    """From a dict of lists, or a list of dicts."""
    if isinstance(objects, dict):
        columns = {key: value for key, value in objects.items() if isinstance(value, list)}
        if len(set(map(len, columns.values()))) > 1:
            raise UserError(f"{where}: the lists of its objects differ in length.")
        objects = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if not isinstance(objects, list) or not all(isinstance(one, dict) for one in objects):
        raise UserError(f"{where} has no `objects`, with a bbox and a category for each.")
    found = []
    for one in objects:
        if field and field not in one:
            raise UserError(f"{where}: its objects have {some(list(one), 8)}, but no {field}. Mend data.label_column.")
        label = one[field] if field else next((one[key] for key in parquet.OBJECT_LABELS if key in one), _UNNAMED)
        if names and isinstance(label, int):
            if not 0 <= label < len(names):
                raise UserError(f"{where} has the class {label}, but the names go from 0 to {len(names) - 1}.")
            label = names[label]
        box = upright(one.get("bbox", one.get("bboxes")), box_format, where)
        found.append(_object(place, where, label, box) | {"iscrowd": one.get("iscrowd", 0)})
    return found


def _from_lines(table: Path, field: str | None, box_format: str) -> Iterator[_Row]:
    for line, text in enumerate(re.split(r"\r\n?|\n", read_text(table, MAX_TABLE_BYTES)), 1):
        where = f"{table}, line {line}"
        if not text.strip("\ufeff \t\0"):
            continue
        try:
            row = json.loads(text.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{where} is not valid JSON: {error}.") from error
        if not isinstance(row, dict) or not isinstance(row.get("file_name"), str):
            raise UserError(f"{where} has no file_name.")
        objects = _listed(row.get("objects"), f"{table.name}, line {line}", where, field, box_format)
        yield row["file_name"], "", (0, 0), objects


def _from_parquet(root: Path, field: str | None, box_format: str, iou_type: str) -> Source:
    found, (parts, names, problems) = Labelled(), parquet.read_splits(root, "objects", field)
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
    source = as_source(
        found, root, iou_type, names if names and used <= set(names) else None, stores=lambda name: parts[name][0]
    )
    source.problems += problems
    return source
