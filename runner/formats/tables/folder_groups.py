"""Takes the groups of images in class folders from a table that lies beside them."""

from contextlib import suppress
from pathlib import Path

from runner.errors import UserError
from runner.formats.builder import SourceBuilder
from runner.formats.tables.columns import FILE, resolve_columns
from runner.formats.tables.csv_table import previews
from runner.formats.tables.group_column import GroupCells, assign_groups, group_fields, likely_column, table_cells
from runner.formats.tables.table_finding import TABLES, TableImages


def group_by_tables(builder: SourceBuilder, setting: str | None) -> None:
    """Assigns the groups of the column that data.group_column names. With `auto`, it asks about a likely one."""
    if setting in (None, "none"):
        return
    tables = {name: rows for name in builder.standalone(*TABLES) if (rows := _rows(builder.folder / name, setting))}
    if setting == "auto":
        if column := likely_column([cells for rows in tables.values() for _, cells in rows]):
            builder.doubt(
                f"The classes are the folders, but {column} in {builder.path(next(iter(tables)))} seems to say which "
                f"images belong together. Set data.group_column='{column}' to keep those together, or else to none."
            )
    elif tables:
        finder, by_file = TableImages(builder, None), {}
        for name, rows in tables.items():
            for written, cells in rows:
                folder, image = finder.find(name, written, None)
                by_file[folder / (image or written)] = cells
        stores = {name: split.store for name, split in builder.source.splits.items() if split.store}
        files = {name: map(store.file, range(len(store))) for name, store in stores.items()}
        of_images = {name: [by_file.get(Path(str(file)), {}) for file in own] for name, own in files.items()}
        assign_groups(builder.source, setting, of_images)
        builder.source.label_files += map(builder.path, tables)


def _rows(path: Path, setting: str | None) -> list[tuple[str, GroupCells]]:
    """Returns each row's file and cells, if the table has columns for both. The folders win over a damaged table."""
    with suppress(UserError):
        for preview in previews(path):
            if not group_fields(tuple(preview.header), setting):
                continue
            if column := resolve_columns(preview.header, {"file": FILE}, {}, path):
                table = preview.in_full()
                return list(
                    zip(table.column(column["file"]), table_cells(table, column.values(), setting), strict=True)
                )
    return []
