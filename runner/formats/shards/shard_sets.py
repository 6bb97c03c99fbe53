"""What WebDataset and Parquet share: finding a set's shards, and making splits from their labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.listing import Listing
from runner.data.photos import PhotoSplit
from runner.data.splits import Source, sorted_classes
from runner.data.stores import Store
from runner.data.tags import TagSplit
from runner.errors import Problem, UserError
from runner.formats.class_names import near_twin_notes, refuse_what_is_no_class, whole_number
from runner.formats.split_finding import find_splits, placed, split_on_the_hub
from runner.formats.tables.tag_lists import are_vectors
from runner.text import class_name

_Parts = dict[str, tuple[Store, list[Any]]]


@dataclass
class Shards:
    parts: _Parts = field(default_factory=dict)  # each split's images, with their labels as they are written
    classes: list[str] | None = None  # if the set lists them
    files: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def shards_by_split(root: Path, suffixes: tuple[str, ...], shards: Shards) -> dict[str, list[Path]]:
    """A shard's split is in its name, or else in its folder's."""
    listing = Listing(root)
    names = [name for name in listing.files if name.lower().endswith(suffixes)]
    if not names:
        raise UserError(f"There is no {suffixes[0]} file in {root}.")
    found = find_splits(names)
    for name in found.pop("", []):
        found.setdefault(split_on_the_hub(name) or "", []).append(name)
    shards.files += [listing.folder / name for name in names]
    splits = placed(found, root, shards.problems, lambda names: names)
    return {split: [listing.folder / name for name in own] for split, own in splits.items()}


def divided(
    split: str, store: Store, labels: list[Any], stated: Sequence[str | None], root: Path, problems: list[Problem]
) -> dict[str, tuple[Store, list[Any]]]:
    """Returns the samples as that one split, unless each has `stated` its own and those differ."""
    rows: dict[str, list[int]] = {}
    for row, own in enumerate(stated):
        rows.setdefault(own or "", []).append(row)
    if len(stated) != len(store) or len(rows.keys() - {""}) < 2:
        return {split: (store, labels)}
    rows = placed(rows, root, problems, lambda own: map(store.names.__getitem__, own))
    return {name: (store.take(own), [labels[row] for row in own]) for name, own in rows.items()}


def told_apart(names: list[str]) -> list[str]:
    """Adds its place to a name that repeats, as crane does in ImageNet."""
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({place})" for place, name in enumerate(names)]


def _without_vectors(parts: _Parts, names: list[str] | None) -> tuple[_Parts, list[str] | None]:
    """Lists of 0 and 1 that all have one length hold a mark for each class. They become the marked places."""
    lists = [label for _, labels in parts.values() for label in labels if isinstance(label, list) and label]
    if not are_vectors(lists) or isinstance(lists[0][0], str):
        return parts, names
    length = len(lists[0])
    one_hot = all(sum(own) == 1 for own in lists)

    def marked(label: Any) -> Any:
        places = [place for place, mark in enumerate(label) if mark] if isinstance(label, list) else []
        return next(iter(places), None) if one_hot else places

    names = names if names and len(names) == length else list(map(str, range(length)))
    return {split: (store, list(map(marked, labels))) for split, (store, labels) in parts.items()}, names


def labelled_source(shards: Shards, root: str, are_known_as_classes: bool) -> Source:
    """A label is a name, a number, or a list of those. If the set lists its classes, a number is a place among them."""
    problems = shards.problems
    parts, names = _without_vectors(shards.parts, shards.classes)
    are_tags = any(isinstance(label, list) for _, labels in parts.values() for label in labels)
    known: dict[Any, str | None] = {}

    def name_of(label: Any, store: Store, index: int) -> str | None:
        if isinstance(label, dict | list | bytes):
            seems = " It seems to be a mask, and masks are no classes." if "bytes" in str(label)[:20] else ""
            raise UserError(f"{store.names[index]} has the label {str(label)[:60]}, which is no name or number.{seems}")
        if label not in known:
            text = "" if label is None else whole_number(class_name(str(label)))
            if names and text.isdecimal() and text not in names and int(text) >= len(names):
                raise UserError(
                    f"{store.names[index]} has the class {text}, but the names go from 0 to {len(names) - 1}."
                )
            is_place = names and text.isdecimal() and int(text) < len(names)
            known[label] = None if text in ("", "-1", "nan") else names[int(text)] if names and is_place else text
        return known[label]

    source = Source({}, problems, label_files=list(shards.files))
    for split, (store, labels) in parts.items():
        lists = (label if isinstance(label, list) else [label] for label in labels) if are_tags else ()
        tags = [[name for one in own if (name := name_of(one, store, i))] for i, own in enumerate(lists)]
        single = [] if are_tags else [name_of(label, store, index) for index, label in enumerate(labels)]
        if split == "test" and not any(tags or single):
            problems.append(Problem("warning", "The test images have no labels, so they are not scored."))
            continue
        if None in single:
            raise UserError(f"{store.names[single.index(None)]} of the {split} split has no label.")
        used = (
            sorted_classes(name for own in tags for name in own) if are_tags else sorted_classes(filter(None, single))
        )
        classes = list(dict.fromkeys([*(names or ()), *used]))
        places = {name: place for place, name in enumerate(classes)}
        targets = np.fromiter((places[name] for name in single if name), np.int64, len(single))
        if split == "train" and not (are_known_as_classes or are_tags or names):
            refuse_what_is_no_class(used, len(store), root)
        problems += near_twin_notes(classes) if split == "train" else []
        source.add(split, TagSplit.of(store, tags, classes) if are_tags else PhotoSplit(store, targets, classes))
    return source
