"""Reads tables in which each row gives an image file and its label, whatever kind of label that is."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import msgspec

from runner.data.listing import Listing, grouped
from runner.data.splits import Source
from runner.data.stores import DiskStore
from runner.errors import UserError
from runner.formats.builder import SourceBuilder
from runner.formats.class_names import whole_number
from runner.formats.split_finding import SPLITS, find_splits, is_split_file, one_file_a_split
from runner.formats.tables.columns import Named, NoColumns, plain, stated_splits
from runner.formats.tables.group_column import GroupCells, agreed_cells, assign_groups, table_cells
from runner.formats.tables.label_columns import find_layout, has_labels, lists_images
from runner.formats.tables.one_hot import marked_classes
from runner.formats.tables.table_finding import TABLES, TableImages, holds_boxes, tables_in
from runner.packed import Names
from runner.text import class_name


class Row(msgspec.Struct):
    table: str  # the table's name in the set
    place: str  # the file and line, for messages
    file: str
    cell: str  # the text in the label column
    labels: tuple[str, ...]  # the cell alone, until a reader takes it apart; in a one-hot table, the marked classes
    is_one_hot: bool
    stated_split: str  # empty if neither the row nor the table's name says
    group_cells: GroupCells

    @property
    def split(self) -> str:
        return self.stated_split or "train"


@dataclass(frozen=True)
class SplitRows:
    """Holds the images of one split, each with its row."""

    store: DiskStore
    rows: list[Row]


class LabelRows(SourceBuilder):
    """Holds the rows of a set's tables. A reader gets them from `at`, and makes its own splits from `splits`."""

    def __init__(self, root: str | Path) -> None:
        super().__init__(root)
        self.rows: list[Row] = []
        self.group_column: str | None = None
        self._group_cells: dict[str, list[GroupCells]] = {}
        self.class_columns: list[str] = []  # the columns of one-hot tables
        self.is_called_tags = False  # whether a label column has that name
        self.may_have_decimal_commas = False  # whether something other than commas parts a table's cells

    @classmethod
    def at(cls, root: str, named: Named) -> Self:
        """Reads the set's tables. `named` may give the columns for the file, label, split and group."""
        found = cls(root)
        found.group_column = named.get("group")
        if found.group_column in ("auto", "none"):
            named = {**named, "group": None}
        tables = found._tables(named)
        for split, name in tables.items():
            table = found.folder / name
            try:
                found.read(name, split if len(tables) > 1 else "", named)
            except NoColumns:
                if holds_boxes(table):
                    message = f"{table} has a box in each row. Use data=box_table or experiment=detect."
                    raise UserError(message) from None
                if split != "test" or len(tables) == 1:
                    raise
                found.inform(f"{table} has no labels, so it is not scored.")
        return found

    def read(self, name: str, split: str, named: Named, label_follows_file: bool = False) -> None:
        """Adds a table's rows. `split` is that of the rows that state none."""
        path = self.folder / name
        table, columns, classes = find_layout(path, named, True, label_follows_file)
        if not table.rows:
            raise UserError(f"{path} has a header but no rows.")
        table.refuse_extra_cells()
        files, cells = table.column(columns["file"]), table.column(columns.get("label"))
        taken = {*classes.values(), *(index for role, index in columns.items() if role != "group")}
        groups = table_cells(table, taken, self.group_column)
        splits = stated_splits(table, columns.get("split"), bool(named.get("split"))) or [split] * len(files)
        marked = marked_classes(table, classes) if classes else None
        texts = {cell: _text_of(cell, path) for cell in dict.fromkeys(cells)}
        for index, (line, file, group) in enumerate(zip(table.lines, files, groups, strict=True)):
            place, cell = f"{path}, line {line}", texts[cells[index]]
            if not file:
                raise UserError(f"{place} has no file name.")
            labels = marked[index] if marked else (cell,)
            self.rows.append(Row(name, place, file, cell, labels, bool(marked), splits[index], group))
        self.source.label_files.append(path)
        self.class_columns += [one for one in classes if one not in self.class_columns]
        self.is_called_tags |= bool(table.header and not classes) and plain(table.header[columns["label"]]) == "tags"
        self.may_have_decimal_commas |= table.separator not in ",{"

    def splits(self, images: str | None, skip_unreadable: bool, is_multi: bool = False) -> dict[str, SplitRows]:
        """Finds each row's image. An image's rows must agree, unless `is_multi` lets each add labels."""
        finder, by_image, repeats = TableImages(self, images), dict[tuple[Path, str], Row](), 0
        for row in self.rows:
            folder, name = finder.find(row.table, row.file, row.stated_split)
            if name is None and not skip_unreadable:
                raise UserError(
                    f"{row.place}: there is no image {row.file!r} in {folder}. Mend the name, set data.images to the "
                    "images' folder, or set data.skip_unreadable=true."
                )
            first = by_image.setdefault((folder, name or row.file), row)
            if first is not row:
                by_image[folder, name or row.file] = _merged(first, row, is_multi)
                repeats += set(row.labels) <= set(first.labels)
        if repeats:
            self.inform(f"{repeats} row(s) repeat an earlier one, and are left out.")
        # The images are sorted by name, so that sorting a table changes nothing.
        by_split = grouped(sorted(by_image.items(), key=lambda item: item[0][1]), lambda item: item[1].split)
        self._group_cells = {split: [row.group_cells for _, row in own] for split, own in by_split.items()}
        return {split: _split_rows(by_split[split]) for split in SPLITS if split in by_split}

    def finish(self) -> Source:
        assign_groups(self.source, self.group_column, self._group_cells)
        return super().finish()

    def _tables(self, named: Named) -> dict[str, str]:
        """Returns each split's table."""
        if not self.root.exists():
            raise UserError(f"data.root={self.root} does not exist.")
        if self.root.is_file():
            return {"": self.root.name}
        # Where no table has the columns, one is read all the same, to say what it lacks.
        names = tables_of_labels(self, named) or tables_in(self, lists_images) or self.standalone(*TABLES)
        if not names:
            raise UserError(f"{self.root} has no .csv, .tsv or .jsonl file, and no list of images with their labels.")
        # Tables at the top describe the whole set, unless training has its own table further down.
        by_split, top = find_splits(names), find_splits([name for name in names if "/" not in name])
        if "train" in top or ("" in top and "train" not in by_split):
            by_split = top
        by_split = {split: list(filter(is_split_file, own)) or own for split, own in by_split.items()}
        others = [*names, *(name for name in self.standalone(*TABLES) if "/" not in name)]
        return one_file_a_split(self, by_split, "tables", "Point data.root at the one table of labels.", others)


def tables_of_labels(listing: Listing, named: Named) -> list[str]:
    """Text files are of so many kinds that they count only where there is no other table of labels."""
    fits = partial(has_labels, named=named)
    return tables_in(listing, fits) or tables_in(listing, fits, (".txt",))


def _text_of(cell: str, path: Path) -> str:
    if cell.startswith(('{"', '[{"')):  # Label Studio writes JSON into a cell that holds more than one choice.
        with suppress(ValueError, RecursionError):
            value = json.loads(cell)
            if isinstance(value, dict) and isinstance(value.get("choices"), list):
                return "|".join(class_name(str(choice)) for choice in value["choices"])
            raise UserError(f"{path} has a label that is a JSON record and no name: {cell[:80]}")
    return whole_number(class_name(cell))


def _merged(first: Row, row: Row, is_multi: bool) -> Row:
    """Returns an image's first row with the labels of another, or refuses the two if they contradict each other."""
    may_add = is_multi and not row.is_one_hot
    if row.split != first.split or (set(row.labels) != set(first.labels) and not may_add):
        rule = "row and one split" if is_multi else "label and one split. For several labels, set data.labels=multi"
        raise UserError(
            f"{row.place}: {row.file} is {'|'.join(row.labels)!r} in {row.split}, but {first.place} has it as "
            f"{'|'.join(first.labels)!r} in {first.split}. An image has one {rule}."
        )
    labels, cells = tuple(dict.fromkeys(first.labels + row.labels)), agreed_cells(first.group_cells, row.group_cells)
    return msgspec.structs.replace(first, labels=labels, group_cells=cells)


def _split_rows(images: list[tuple[tuple[Path, str], Row]]) -> SplitRows:
    (top, _), _ = images[0]
    names = (name if folder == top else (folder / name).absolute().as_posix() for (folder, name), _ in images)
    return SplitRows(DiskStore(top, Names(names)), [row for _, row in images])
