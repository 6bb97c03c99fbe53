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
from runner.errors import Problem, UserError, some
from runner.formats.index_cache import remembered
from runner.formats.shards.shard_sets import Shards, divided, labelled_source, shards_by_split, told_apart
from runner.formats.shards.shard_store import ShardIndex, ShardStore
from runner.formats.split_finding import split_on_the_hub
from runner.formats.tables.columns import OBJECT_LABEL, NoColumns, in_order, label_field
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


def parquet(root: str, label_column: str | None, labels: str | None = "single") -> Source:
    return labelled_source(read_splits(Path(root), label_column), root, labels is not None)


def read_splits(root: Path, column: str | None, field: str | None = None) -> Shards:
    """Reads the images and their values of the column. `field` says which of an object's fields is its class."""
    found, names, packed = Shards(), set(), 0
    shards, problems = shards_by_split(root, (".parquet",), found), found.problems
    for split, files in shards.items():
        numbers = [match.groups() for file in files if (match := re.search(r"(\d+)-of-(\d+)", file.name))]
        repeats = len({file.name for file in files}) < len(files) or len({of for _, of in numbers}) > 1
        if len({file.parent for file in files}) > 1 and repeats:
            folders = sorted({str(file.parent) for file in files})
            raise UserError(f"{root} holds several sets: {some(folders)}. Give one of them as data.root.")
        series = {match.groups() for file in files if (match := re.fullmatch(r"(.*?)\d+-of-(\d+).*", file.name))}
        if len(series) > len({stem for stem, _ in series}):
            raise UserError(f"{root} has two versions of its {split} files: {some(files, 6)}. Remove the older one.")
        if numbers and len(numbers) < int(numbers[0][1]):
            problems.append(
                Problem("warning", f"{root} has only {len(numbers)} of the {int(numbers[0][1])} {split} files.")
            )
        indexes = {
            file: remembered(
                ("parquet", str(file)), [file], partial(_index, file, column, field), repr((column, field))
            )
            for file in files
        }
        store = ShardStore.of(indexes, _RowGroups())
        labels, stated = ([value for index in indexes.values() for value in index[key]] for key in ("labels", "splits"))
        found.parts |= divided(split, store, labels, _splits(stated, root) if len(shards) == 1 else (), root, problems)
        names |= {tuple(index["classes"] or ()) for index in indexes.values()}
        packed += int(store.places["size"][store.places["part"] >= 0].sum())
    if len(names) > 1:
        raise UserError(f"The Parquet files of {root} have different lists of classes.")
    if packed > _KEPT_MB * 2**20:
        message = (
            f"The images in {root} are compressed in row groups, so reading one unpacks all of its group, which is "
            "slow. Rewrite the files with compression='none' to load as fast as from a folder."
        )
        problems.append(Problem("warning", message))
    found.classes = list(names.pop()) or None
    return found


def _splits(stated: list[str], root: Path) -> list[str | None]:
    splits = {value: split_on_the_hub(value) for value in dict.fromkeys(stated)}
    if len(splits) > 1 and (unknown := [repr(value) for value, split in splits.items() if not split]):
        raise UserError(f"The split column of {root} has {some(unknown)}, but must hold train, val or test.")
    return [splits[value] for value in stated]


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


def _index(file: Path, wanted: str | None, field: str | None) -> dict[str, Any]:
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
        labels = shard.read([label]).column(0).to_pylist()
        splits = shard.read(["split"]).column(0).to_pylist() if "split" in names else []
        split_names = dict(enumerate(_class_names(shard.schema_arrow.metadata, "split") or ()))
        return index.plain() | {
            "labels": labels,
            "splits": [str(split_names.get(one, one)) for one in splits],
            "classes": _class_names(shard.schema_arrow.metadata, str(label), field),
        }


def _class_names(metadata: dict[bytes, bytes] | None, column: str, field: str | None = None) -> list[str] | None:
    """Returns the names of the column's ClassLabel, which may lie inside a list or among an object's fields."""
    try:
        waiting = [json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]]
    except (KeyError, TypeError, ValueError):
        return None
    for feature in waiting:
        if isinstance(feature, dict) and isinstance(feature.get("names"), list):
            return told_apart([class_name(str(name)) for name in feature["names"]])
        inner = feature
        if isinstance(feature, dict):
            key = (
                "feature" if "feature" in feature else field or label_field(tuple(feature), OBJECT_LABEL, None, column)
            )
            inner = [feature[key]] if key in feature else []
        waiting += inner if isinstance(inner, list) else []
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
