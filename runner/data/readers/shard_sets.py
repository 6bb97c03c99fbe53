"""What WebDataset and Parquet share: finding a set's shards, and making splits from their labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.listing import walk_files
from runner.data.photos import PhotoSplit
from runner.data.readers.boxes import placed
from runner.data.readers.sheet import whole_number
from runner.data.readers.survey import split_of
from runner.data.splits import Source, sorted_classes, split_named_in
from runner.data.stores import Store
from runner.data.tags import TagSplit
from runner.errors import Problem, UserError
from runner.text import class_name

_Parts = Mapping[str, tuple[Store, Sequence[Any]]]
_OTHER_SPLIT_WORDS = {"dev": "val", "eval": "test", "evaluation": "test", "holdout": "test"}


def split_in(name: str) -> str | None:
    """Also by the further words that sets on the Hugging Face Hub use."""
    words = re.findall(r"[a-z]+", name.lower())
    return split_named_in(name) or next(filter(None, map(_OTHER_SPLIT_WORDS.get, words)), None)


def shards_by_split(root: Path, suffixes: tuple[str, ...], problems: list[Problem]) -> dict[str, list[Path]]:
    """A shard's split is in its name, or else in its folder's."""
    top, names = (root, walk_files(root)) if root.is_dir() else (root.parent, [root.name] * root.exists())
    found: dict[str, list[Path]] = {}
    for name in (name for name in names if name.lower().endswith(suffixes)):
        split = split_named_in(Path(name).name) or split_of(name) or split_in(name)
        found.setdefault(split or "", []).append(top / name)
    if not found:
        raise UserError(f"There is no {suffixes[0]} file in {root}.")
    return placed(found, root, problems, lambda files: (file.name for file in files))


def divided(
    split: str, store: Store, labels: list[Any], stated: Sequence[str | None], root: Path, problems: list[Problem]
) -> dict[str, tuple[Store, list[Any]]]:
    """The shards' samples as that one split, unless each has `stated` its own and those differ."""
    rows: dict[str, list[int]] = {}
    for row, own in enumerate(stated if len(stated) == len(store) else ()):
        rows.setdefault(own or "", []).append(row)
    if len(rows.keys() - {""}) < 2:
        return {split: (store, labels)}
    rows = placed(rows, root, problems, lambda own: map(store.names.__getitem__, own))
    return {name: (store.take(own), [labels[row] for row in own]) for name, own in rows.items()}


def told_apart(names: list[str]) -> list[str]:
    """ImageNet has two classes named crane, for one."""
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({place})" for place, name in enumerate(names)]


def _without_vectors(parts: _Parts, names: list[str] | None) -> tuple[_Parts, list[str] | None]:
    """Lists of 0 and 1 that all have one length hold a mark for each class. They become the marked places."""
    lists = [label for _, labels in parts.values() for label in labels if isinstance(label, list) and label]
    length = len(lists[0]) if lists else 0
    if length < 2 or not all(len(own) == length and all(mark in (0, 1) for mark in own) for own in lists):
        return parts, names
    one_hot = all(sum(own) == 1 for own in lists)

    def marked(label: Any) -> Any:
        places = [place for place, mark in enumerate(label) if mark] if isinstance(label, list) else []
        return next(iter(places), None) if one_hot else places

    names = names if names and len(names) == length else list(map(str, range(length)))
    return {split: (store, list(map(marked, labels))) for split, (store, labels) in parts.items()}, names


def labelled_source(parts: _Parts, names: list[str] | None, problems: list[Problem]) -> Source:
    """A label is a name, a number, or a list of those. With `names`, a number is a place among them."""
    parts, names = _without_vectors(parts, names)
    are_tags = any(isinstance(label, list) for _, labels in parts.values() for label in labels)
    known: dict[Any, str | None] = {}

    def name_of(label: Any, store: Store, index: int) -> str | None:
        if isinstance(label, dict | list | bytes):
            raise UserError(f"{store.names[index]} has the label {str(label)[:60]}, which is no name or number.")
        if label not in known:
            text = "" if label is None else whole_number(class_name(str(label)))
            if names and text.isdecimal() and text not in names and int(text) >= len(names):
                raise UserError(
                    f"{store.names[index]} has the class {text}, but the names go from 0 to {len(names) - 1}."
                )
            is_place = names and text.isdecimal() and int(text) < len(names)
            known[label] = None if text in ("", "-1", "nan") else names[int(text)] if names and is_place else text
        return known[label]

    source = Source({}, problems)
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
        made = source.splits[split] = (
            TagSplit.of(store, tags, classes) if are_tags else PhotoSplit(store, targets, classes)
        )
        source.counts[split] = {"images": len(made), "annotations": made.annotation_count()}
    return source
