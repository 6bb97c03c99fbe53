"""Reads tables with a row for each box, and Hugging Face's rows with a list of objects for each image."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from runner.data.listing import Listing, contents, folder_of, is_image_name, prefix_in
from runner.data.splits import Source
from runner.errors import UserError
from runner.formats.boxes.box_builder import (
    Annotation,
    BoxBuilder,
    LabelledImage,
    annotation,
    measured,
    unlabelled_image,
)
from runner.formats.boxes.box_rows import UNNAMED, box_label, box_rows
from runner.formats.boxes.geometry import in_fractions, in_pixels, upright
from runner.formats.boxes.unlabelled import usual_for_unlisted
from runner.formats.class_names import class_at
from runner.formats.shards import parquet
from runner.formats.split_finding import find_splits, one_file_a_split, split_of, without_predictions
from runner.formats.tables.columns import OBJECT_LABEL, label_field
from runner.formats.tables.csv_table import json_lines
from runner.formats.tables.group_column import agreed_cells, group_cells
from runner.formats.tables.table_finding import TableImages, holds_boxes, tables_in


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
    unlabelled: str | None = None,
    group_column: str | None = None,
) -> Source:
    builder = _BoxTables(root, label_column, box_format)
    builder.group_column = group_column
    if not (names := tables_in(builder, holds_boxes)):
        if parquet.has_objects(builder):
            return builder.from_parquet(iou_type, drop_repeats)
        raise UserError(f"{root} has no table whose header names a box's columns, such as xmin, ymin, xmax and ymax.")
    by_split = find_splits(names) if len(names) > 1 else {split_of(names[0]) or "": names}
    tables = one_file_a_split(builder, by_split, "tables of boxes", "Give one as data.root, or name them by split.")
    finder = TableImages(builder, images)
    for split, name in tables.items():
        path = builder.folder / name
        builder.source.label_files.append(path)
        if split == "test" and not holds_boxes(path):
            builder.inform(f"{path} has no boxes, so it is not scored.")
        elif path.suffix.lower() == ".jsonl":
            builder.add_table(name, split, builder.json_rows(path), finder)
        else:
            named = {"file": file_column, "label": label_column}
            builder.add_table(name, split, box_rows(builder, path, named, box_format), finder)
    return builder.parsed(iou_type, drop_repeats, unlabelled)


class _BoxTables(BoxBuilder):
    def __init__(self, root: str, label_field: str | None, box_format: str) -> None:
        super().__init__(root)
        self._label_field, self._box_format = label_field, box_format

    def add_table(self, table: str, split: str, rows: Iterable[LabelledImage], finder: TableImages) -> None:
        """Adds the images of a table's rows. `split` is the one that the table is named for, if any."""
        images = self._by_image(table, split, rows, finder)
        folders = sorted(set(map(folder_of, images)))
        beside = (f"{one}/{name}" if one else name for one in folders for name in contents(self.path(one)).files)
        unlisted = [name for name in beside if is_image_name(name) and name not in images]
        if finder.owns_folder(table) or not split:  # Otherwise they may be another table's.
            usual = usual_for_unlisted(unlisted) if finder.owns_folder(table) else "skip"
            images |= {name: unlabelled_image(name, None, usual) for name in unlisted}
        objects = [one for image in images.values() for one in image.objects]
        self._note_unnamed(objects, table)
        are_fractions = in_fractions([one["bbox"] for one in objects])
        for file, image in images.items():
            if are_fractions and image.objects:
                image.size = image.size if all(image.size) else self.size_of(file)
                for one in image.objects:
                    one["bbox"] = in_pixels(one["bbox"], image.size)
            image.file, image.split = file, image.split or split or finder.split_of(file)
            self.labelled.append(image)

    def _by_image(
        self, table: str, split: str, rows: Iterable[LabelledImage], finder: TableImages
    ) -> dict[str, LabelledImage]:
        """Joins the rows of each image, under its name in the set."""
        taken, prefix = {image.file for image in self.labelled if image.usual != "skip"}, cache(prefix_in)

        @cache
        def locate(written: str, stated: str | None) -> str | None:
            folder, name = finder.find(table, written, stated or split)
            if name is not None:
                file = name if os.path.isabs(name) else prefix(self.folder, folder) + name
                # An image of that name in another split's folder does not stand in for one that is missing here.
                is_elsewhere = len({split_of(name), split or None} - {None}) > 1 and not (stated or split_of(written))
                if not (is_elsewhere and (split == "train" or file in taken)):
                    return file
            self.note("image(s) of the table are not there, and are left out", written)
            return None

        images: dict[str, LabelledImage] = {}
        for row in rows:
            if (file := locate(row.file, row.split)) and (first := images.setdefault(file, row)) is not row:
                if (first.split, first.size) != (row.split, row.size):
                    raise UserError(f"{self.folder / table}: the rows of {row.file} disagree on its split or its size.")
                first.objects += row.objects
                first.group_cells = agreed_cells(first.group_cells, row.group_cells)
        return images

    def json_rows(self, path: Path) -> Iterator[LabelledImage]:
        for line, row in json_lines(path):
            place = f"{path}, line {line}"
            if not isinstance(row.get("file_name"), str):
                raise UserError(f"{place} has no file_name.")
            objects = self._listed_objects(row.get("objects"), place, f"{path.name}, line {line}")
            yield LabelledImage(row["file_name"], None, (0, 0), objects, group_cells(row, self.group_column))

    def from_parquet(self, iou_type: str, drop_repeats: bool) -> Source:
        parts, self.classes = parquet.read_splits(self, "objects", self.group_column, self._label_field)
        for split, (store, rows, cells) in parts.items():
            for index, (name, row) in enumerate(zip(store.names, rows, strict=True)):
                objects = self._listed_objects(row or [], name, name)
                self.labelled.append(LabelledImage(name, split, measured(store.file(index)), objects, cells[index]))
        self._note_unnamed(self.objects(), self.root.name)
        if not {one["label"] for one in self.objects()} <= set(self.classes or ()):
            self.classes = None
        return self.parsed(iou_type, drop_repeats, None, stores={split: part.store for split, part in parts.items()})

    def _listed_objects(self, objects: Any, place: str, short_place: str) -> list[Annotation]:
        """Reads an image's objects from a dict of lists, or from a list of dicts."""
        if isinstance(objects, dict):
            columns = {key: value for key, value in objects.items() if isinstance(value, list)}
            if len(set(map(len, columns.values()))) > 1:
                raise UserError(f"{place}: the lists of its objects differ in length.")
            objects = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if not isinstance(objects, list) or not all(isinstance(one, dict) for one in objects):
            raise UserError(f"{place} has no `objects`, with a bbox and a category for each.")
        found = []
        for one in objects:
            key = label_field(tuple(one), OBJECT_LABEL, self._label_field, place)
            label = one[key] if key else UNNAMED
            if self.classes and isinstance(label, int):
                label = class_at(label, self.classes, place)
            box = upright(one.get("bbox", one.get("bboxes")), self._box_format, place)
            found.append(annotation(short_place, box_label(label, place), box, iscrowd=one.get("iscrowd", 0)))
        return found

    def _note_unnamed(self, objects: Iterable[Annotation], table: str) -> None:
        if {one["label"] for one in objects} == {UNNAMED}:
            self.note(f"table(s) name no class, so every box is an {UNNAMED!r}", Path(table).name)
