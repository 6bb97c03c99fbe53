"""Turns the plain data that a user's own reader returns into splits."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.coco.reading import parse_coco
from runner.data.images import upright_size
from runner.data.splits import Source, Split, sorted_classes
from runner.data.stores import DiskStore, MemoryStore, Store
from runner.errors import UserError
from runner.formats.builder import labelled_split
from runner.packed import Names, Packed
from runner.tasks.detection.split import ObjectSplit
from runner.text import class_name

_WANTED = (
    "A reader returns a dict with train, and optionally val and test. Each is a list of (image, label) pairs, "
    "where an image is a path or a file's bytes, or else a COCO document. For datasets of tensors, use data=custom."
)


def source_from(found: Any, root: Path, iou_type: str, sigmas: Sequence[float] | None) -> Source:
    if not isinstance(found, Mapping) or not found or not set(found) <= {"train", "val", "test"}:
        what = f"the keys {list(found)}" if isinstance(found, Mapping) else f"a {type(found).__name__}"
        raise UserError(f"data._target_ returned {what}. {_WANTED}")
    source = Source({})
    for name, content in found.items():
        if isinstance(content, dict):
            read = parse_coco(content, f"The reader's {name} split", iou_type, lambda file: upright_size(root / file))
            source.splits[name] = ObjectSplit(read.annotations, DiskStore(root, read.annotations.files), sigmas)
            source.problems += read.problems
            source.counts[name] = read.counts
        else:
            source.add(name, _from_pairs(name, content, root))
    if len(set(map(type, source.splits.values()))) > 1:
        raise UserError("data._target_ returned pairs for one split and a COCO document for another.")
    return source


def _from_pairs(split: str, pairs: Any, root: Path) -> Split:
    try:
        images, labels = zip(*pairs, strict=True)
    except (TypeError, ValueError):
        raise UserError(f"The reader's {split} split holds no (image, label) pairs. {_WANTED}") from None
    store: Store
    if all(isinstance(image, bytes) for image in images):
        store = MemoryStore(Names(f"{split} image {index}" for index in range(len(images))), Packed(images))
    elif all(isinstance(image, str | os.PathLike) for image in images):
        store = DiskStore(root, Names(map(os.fspath, images)))
    else:
        raise UserError(f"The images of the reader's {split} split are neither all paths nor all bytes. {_WANTED}")
    is_multi = all(isinstance(label, list | tuple | set) for label in labels)
    lists = labels if is_multi else [[label] for label in labels]
    for name, own in zip(store.names, lists, strict=True):
        for label in own:
            if not isinstance(label, str | int | np.integer) or not str(label).strip():
                raise UserError(f"The reader gives {name} the label {label!r}. Use a name or a whole number.")
    names = [[class_name(str(label)) for label in own] for own in lists]
    return labelled_split(store, names, sorted_classes(name for own in names for name in own), is_multi)
