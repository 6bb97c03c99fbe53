"""Reads Parquet files with embedded images, as the Hugging Face Hub stores sets, in place."""

import json
import mmap
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from runner import extras
from runner.data.listing import Listing
from runner.data.splits import Source
from runner.data.stores import Blob
from runner.errors import UserError, some
from runner.formats.builder import SourceBuilder
from runner.formats.index_cache import cached
from runner.formats.shards.shard_sets import Parts, labelled_source, parts_of, shards_by_split, told_apart
from runner.formats.shards.shard_store import ShardIndex
from runner.formats.split_finding import split_on_the_hub
from runner.formats.tables.columns import OBJECT_LABEL, NoColumns, in_order, label_field
from runner.formats.tables.group_column import group_cells, group_fields
from runner.text import class_name

_LABEL = in_order("label labels class finelabel category target cls")
_KEPT_MB = 256


def recognises(listing: Listing) -> bool:
    return bool(listing.ending_in(".parquet")) and not has_objects(listing)


def has_objects(listing: Listing) -> bool:
    for name in listing.ending_in(".parquet")[:1]:
        with _opened(listing.folder / name) as shard:
            return "objects" in shard.schema_arrow.names
    return False


def parquet(
    root: str, label_column: str | None, labels: str | None = "single", group_column: str | None = None
) -> Source:
    builder = SourceBuilder(root)
    parts, classes = read_splits(builder, label_column, group_column)
    return labelled_source(builder, parts, classes, labels is None, group_column)


def read_splits(
    builder: SourceBuilder, column: str | None, group_column: str | None, field: str | None = None
) -> tuple[Parts, list[str] | None]:
    """Returns the images with their values of the column, and the classes if the files list them.

    `field` says which of an object's fields is its class.
    """

    def index_of(file: Path) -> ShardIndex:
        options = column, group_column, field
        return cached(("parquet", str(file)), [file], partial(_index, file, *options), ShardIndex, options)

    by_split = {}
    for split, files in shards_by_split(builder, (".parquet",)).items():
        _check_series(builder, split, files)
        by_split[split] = {file: index_of(file) for file in files}
    indexes = [index for shards in by_split.values() for index in shards.values()]
    if len(by_split) == 1:
        _translate_splits(indexes, builder.root)
    if len({tuple(index.classes or ()) for index in indexes}) > 1:
        raise UserError(f"The Parquet files of {builder.root} have different lists of classes.")
    if sum(index.compressed_bytes() for index in indexes) > _KEPT_MB * 2**20:
        builder.inform(
            f"The images in {builder.root} are compressed in row groups, so reading one unpacks all of its group, "
            "which is slow. Rewrite the files with compression='none' to load as fast as from a folder."
        )
    return parts_of(builder, by_split, _RowGroups()), indexes[0].classes


def _check_series(builder: SourceBuilder, split: str, files: list[Path]) -> None:
    """Checks that files with names such as train-00001-of-00003 are one whole series."""
    root, folders = builder.root, sorted({str(file.parent) for file in files})
    series = [match.groups() for file in files if (match := re.match(r"(.*?)\d+-of-(\d+)", file.name))]
    repeats = len({file.name for file in files}) < len(files) or len({total for _, total in series}) > 1
    if len(folders) > 1 and repeats:
        raise UserError(f"{root} holds several sets: {some(folders)}. Give one of them as data.root.")
    if len(set(series)) > len({stem for stem, _ in series}):
        raise UserError(f"{root} has two versions of its {split} files: {some(files, 6)}. Remove the older one.")
    if series and len(series) < int(series[0][1]):
        builder.inform(f"{root} has only {len(series)} of the {int(series[0][1])} {split} files.")


def _translate_splits(indexes: list[ShardIndex], root: Path) -> None:
    """Replaces each value of the split column by the split that it stands for."""
    values = dict.fromkeys(value for index in indexes for value in index.splits)
    splits = {value: split_on_the_hub(str(value)) for value in values}
    if len(splits) > 1 and (unknown := [repr(value) for value, split in splits.items() if not split]):
        raise UserError(f"The split column of {root} has {some(unknown)}, but must hold train, val or test.")
    for index in indexes:
        index.splits = [splits[value] for value in index.splits]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    arrow = extras.require("pyarrow", "parquet", "Reading Parquet files")
    try:
        with extras.require("pyarrow.parquet", "parquet", "").ParquetFile(file) as shard:
            yield shard
    except (arrow.ArrowException, OSError) as error:
        raise UserError(f"{file} is not a whole Parquet file: {str(error).splitlines()[0]}") from error


def _image_column(shard: Any, file: Path) -> str:
    """Returns the path of the one leaf that holds the images' bytes."""
    leaves = [
        leaf.path for leaf in shard.schema if leaf.physical_type == "BYTE_ARRAY" and leaf.converted_type == "NONE"
    ]
    leaves = [path for path in leaves if path.partition(".")[0] in ("image", "img")] or leaves
    if len(leaves) != 1 or leaves[0].count(".") > 1:
        raise UserError(
            f"{file} must have one column of embedded images, but has {some(shard.schema_arrow.names, 10)}."
        )
    return leaves[0]


def _images_of(shard: Any, column: str, group: int) -> Any:
    return shard.read_row_group(group, [column], use_threads=False).flatten().column(0)


def _index(file: Path, wanted: str | None, group_column: str | None, field: str | None) -> ShardIndex:
    with (
        _opened(file) as shard,
        file.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as raw,
    ):
        names, column, index = shard.schema_arrow.names, _image_column(shard, file), ShardIndex()
        if not (label := label_field(tuple(names), _LABEL, wanted, file)):
            raise NoColumns(f"{file} has no label column among {some(names, 10)}. Set data.label_column.")
        leaf, count = [leaf.path for leaf in shard.schema].index(column), 0
        for group in range(shard.num_row_groups):
            chunk = shard.metadata.row_group(group).column(leaf)
            at = start = chunk.dictionary_page_offset or chunk.data_page_offset
            for row, value in enumerate(_images_of(shard, column, group)):
                count, content = count + 1, value.as_py()
                if not content:
                    raise UserError(f"{file}, row {count} has no embedded image. Paths to images are not followed.")
                # Where the bytes lie whole in the file, they are read straight from there.
                found = raw.find(content, at, at + len(content) + 2**14) if chunk.compression == "UNCOMPRESSED" else -1
                at = found + len(content) if found >= start else at
                name = f"{file.name}, row {count}"
                index.add(name, Blob(name, content), len(content), *((found,) if found >= 0 else (row, group)))
        index.labels = shard.read([label]).column(0).to_pylist()
        index.classes = _class_names(shard.schema_arrow.metadata, label, field) or None
        free = tuple(name for name in names if name not in (label, column.partition(".")[0]))
        if grouping := group_fields(free, group_column):
            index.group_cells = dict(
                enumerate(group_cells(row, group_column) for row in shard.read(grouping).to_pylist())
            )
        if "split" in names:
            split_names = dict(enumerate(_class_names(shard.schema_arrow.metadata, "split") or ()))
            index.splits = [str(split_names.get(one, one)) for one in shard.read(["split"]).column(0).to_pylist()]
        return index


def _class_names(metadata: dict[bytes, bytes] | None, column: str, field: str | None = None) -> list[str] | None:
    """Returns the names of the column's ClassLabel, which may lie inside a list or among an object's fields."""
    try:
        waiting = [json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]]
    except (KeyError, TypeError, ValueError):
        return None
    for feature in waiting:
        if isinstance(feature, dict) and isinstance(feature.get("names"), list):
            return told_apart([class_name(str(name)) for name in feature["names"]])
        if isinstance(feature, list):
            waiting += feature
        elif isinstance(feature, dict):
            key = "feature" if "feature" in feature else field
            key = key or label_field(tuple(feature), OBJECT_LABEL, None, column)
            waiting += [feature[key]] if key in feature else []
    return None


class _RowGroups:
    """Keeps the row groups that this process read last."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[Path, int], Any] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def __call__(self, file: Path, group: int, row: int) -> bytes:
        with self._lock:
            if (file, group) not in self._kept:
                with _opened(file) as shard:
                    self._kept[file, group] = _images_of(shard, _image_column(shard, file), group)
                self._bytes += self._kept[file, group].nbytes
            self._kept.move_to_end((file, group))
            while len(self._kept) > 1 and self._bytes > _KEPT_MB * 2**20:
                self._bytes -= self._kept.popitem(last=False)[1].nbytes
            return self._kept[file, group][row].as_py()

    def __reduce__(self) -> tuple[Any, ...]:
        return _RowGroups, ()
