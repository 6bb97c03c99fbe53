"""Finds a set's shards and makes splits from their labels, for both WebDataset and Parquet."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.data.listing import grouped
from runner.data.splits import Source, numbered, sorted_classes
from runner.data.stores import Store
from runner.errors import UserError
from runner.formats.builder import SourceBuilder, labelled_split
from runner.formats.class_names import class_at, doubt_near_twins, refuse_what_is_no_class, whole_number
from runner.formats.shards.shard_store import ShardIndex, ShardStore, Unpack
from runner.formats.split_finding import find_splits, settled_splits, split_on_the_hub
from runner.formats.tables.group_column import GroupCells, assign_groups
from runner.formats.tables.tag_lists import are_vectors
from runner.text import class_name


class Part(NamedTuple):
    """Holds the images of one split, with their labels as they are written."""

    store: Store
    labels: list[Any]
    group_cells: list[GroupCells]


Parts = dict[str, Part]


def shards_by_split(builder: SourceBuilder, suffixes: tuple[str, ...]) -> dict[str, list[Path]]:
    """Returns each split's shards. A shard's split is in its name, or else in its folder's."""
    names = [name for name in builder.files if name.lower().endswith(suffixes)]
    if not names:
        raise UserError(f"There is no {suffixes[0]} file in {builder.root}.")
    found = find_splits(names)
    for name in found.pop("", []):
        found.setdefault(split_on_the_hub(name) or "", []).append(name)
    builder.source.label_files += [builder.folder / name for name in names]
    return {split: [builder.folder / name for name in own] for split, own in settled_splits(builder, found).items()}


def parts_of(
    builder: SourceBuilder, by_split: dict[str, dict[Path, ShardIndex]], unpack: Unpack | None = None
) -> Parts:
    """Joins each split's shards. Where their names make one split, the samples may state splits of their own."""
    parts, nothing = {}, GroupCells()
    for split, shards in by_split.items():
        labels = [label for index in shards.values() for label in index.labels]
        cells = [index.group_cells.get(row, nothing) for index in shards.values() for row in range(len(index.labels))]
        parts[split] = Part(ShardStore.of(shards, unpack), labels, cells)
    if len(parts) > 1:
        return parts
    store, labels, cells = parts["train"]
    stated = [split for index in by_split["train"].values() for split in index.splits]
    rows = grouped(range(len(stated)), lambda row: stated[row] or "")
    if len(stated) != len(store) or len(rows.keys() - {""}) < 2:
        return parts
    rows = settled_splits(builder, rows, store.names.__getitem__)
    return {
        split: Part(store.take(own), [labels[row] for row in own], [cells[row] for row in own])
        for split, own in rows.items()
    }


def told_apart(names: list[str]) -> list[str]:
    """Adds its place to a name that repeats, as crane does in ImageNet."""
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({place})" for place, name in enumerate(names)]


def labelled_source(
    builder: SourceBuilder, parts: Parts, listed: list[str] | None, doubt_classes: bool, group_column: str | None
) -> Source:
    """A label is a name, a number, or a list of those. If the set has `listed` its classes, a number is an index."""
    parts, listed = _without_vectors(parts, listed or [])
    is_multi = any(isinstance(label, list) for part in parts.values() for label in part.labels)
    for split, (store, labels, _) in parts.items():
        names = _class_names(store, labels, listed)
        used = sorted_classes(name for own in names for name in own)
        if split == "test" and not used:
            builder.inform("The test images have no labels, so they are not scored.")
            continue
        if not is_multi and [] in names:
            raise UserError(f"{store.names[names.index([])]} of the {split} split has no label.")
        classes = list(dict.fromkeys([*listed, *used]))
        if split == "train":
            if doubt_classes and not (is_multi or listed):
                refuse_what_is_no_class(used, len(store), builder.root)
            doubt_near_twins(builder, used)
        builder.add(split, labelled_split(store, names, classes, is_multi))
    assign_groups(builder.source, group_column, {split: part.group_cells for split, part in parts.items()})
    return builder.finish()


def _without_vectors(parts: Parts, classes: list[str]) -> tuple[Parts, list[str]]:
    """Lists of 0 and 1 that all have one length hold a mark for each class. They become the marked indices."""
    lists = [label for part in parts.values() for label in part.labels if isinstance(label, list) and label]
    if not are_vectors(lists) or isinstance(lists[0][0], str):
        return parts, classes
    one_hot = all(sum(own) == 1 for own in lists)

    def marked(label: Any) -> Any:
        indices = [index for index, mark in enumerate(label) if mark] if isinstance(label, list) else []
        return next(iter(indices), None) if one_hot else indices

    classes = classes if len(classes) == len(lists[0]) else numbered(len(lists[0]))
    return {split: part._replace(labels=list(map(marked, part.labels))) for split, part in parts.items()}, classes


def _class_names(store: Store, labels: list[Any], listed: Sequence[str]) -> list[list[str]]:
    """Returns the names of each image's classes."""
    known: dict[Any, list[str]] = {}

    def names_of(label: Any, index: int) -> list[str]:
        if isinstance(label, dict | list | bytes):
            seems = " It seems to be a mask, and masks are no classes." if "bytes" in str(label)[:20] else ""
            raise UserError(f"{store.names[index]} has the label {str(label)[:60]}, which is no name or number.{seems}")
        if label not in known:
            name = "" if label is None else whole_number(class_name(str(label)))
            if name in ("", "-1", "nan"):
                known[label] = []
            elif listed and name.isdecimal() and (int(name) < len(listed) or name not in listed):
                known[label] = [class_at(int(name), listed, store.names[index])]
            else:
                known[label] = [name]
        return known[label]

    return [
        [name for one in label for name in names_of(one, index)] if isinstance(label, list) else names_of(label, index)
        for index, label in enumerate(labels)
    ]
