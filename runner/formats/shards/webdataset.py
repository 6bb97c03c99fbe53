"""Reads WebDataset's tars in place. A sample is the members that share a name, but for its extensions."""

import itertools
import json
import logging
import tarfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from runner.data.listing import Listing, is_image_name, is_litter
from runner.data.splits import Source
from runner.errors import UserError, some
from runner.formats.archives import TARS, naming_damage, plain_tar
from runner.formats.builder import SourceBuilder
from runner.formats.index_cache import cached
from runner.formats.shards.shard_sets import labelled_source, parts_of, shards_by_split, told_apart
from runner.formats.shards.shard_store import ShardIndex, Slice
from runner.formats.split_finding import SPLIT_NAMES
from runner.formats.tables.columns import in_order, label_field
from runner.formats.tables.group_column import group_cells
from runner.text import class_name, read_lines

log = logging.getLogger(__name__)

_LABEL_FILES = ("cls", "cls.txt", "class", "label", "label.txt", "cls2")
_LABEL = in_order("label cls class labels category target")
_LABELS = (*_LABEL_FILES, "json")
_MAX_LABEL_BYTES = 2**20


def recognises(listing: Listing) -> bool:
    return any(is_shard(listing.folder / name) for name in listing.ending_in(*TARS))


def is_shard(file: Path) -> bool:
    """Returns whether its first members are images with labels, and not a folder that was packed."""
    with suppress(tarfile.TarError, OSError, EOFError), tarfile.open(file, "r|*") as tar:
        names = []
        for member in itertools.islice(_files_in(tar), 12):
            names.append(member.name)
            if member.name.lower().endswith(".json") and b'"shapes"' in tar.extractfile(member).read(_MAX_LABEL_BYTES):  # type: ignore[union-attr]
                return False  # It is a packed folder of LabelMe's files.
        return any(_images_of(kinds) and kinds.keys() & _LABELS for kinds in _samples(names, _LABELS).values())
    return False


def webdataset(
    root: str, label_column: str | None, labels: str | None = "single", group_column: str | None = None
) -> Source:
    builder, classes = SourceBuilder(root), None

    def index_of(tar: Path) -> ShardIndex:
        options = label_column, group_column
        index = cached(("tar", str(tar)), [tar], partial(_index, tar, *options), ShardIndex, options)
        builder.note("sample(s) have no image, and are left out", *index.without_image)
        return index

    by_split = shards_by_split(builder, TARS)
    indexes = {split: {tar: index_of(tar) for tar in map(plain_tar, files)} for split, files in by_split.items()}
    if (listed := builder.folder / "classnames.txt").is_file():
        classes = told_apart(list(map(class_name, read_lines(listed, 2**24))))
        builder.source.label_files.append(listed)
    return labelled_source(builder, parts_of(builder, indexes), classes, labels is None, group_column)


def _files_in(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        if member.isfile() and not any(map(is_litter, filter(None, member.name.removeprefix("./").split("/")))):
            yield member


def _samples(names: Iterable[str], labels: Collection[str]) -> dict[str, dict[str, str]]:
    """Returns the members of each sample, by their extensions.

    WebDataset's rule is that a key ends at the first dot, as in 1.left.jpg and 1.cls. Where that leaves a sample with
    no label and no plain image, the dots are part of the key, as in Roboflow's a_jpg.rf.1f.jpg and a_jpg.rf.1f.cls.
    """
    by_first_dot: dict[str, dict[str, str]] = {}
    for name in names:
        folder, slash, base = name.rpartition("/")
        stem, _, kind = base.partition(".")
        by_first_dot.setdefault(f"{folder}{slash}{stem}", {})[kind.lower()] = name
    samples: dict[str, dict[str, str]] = {}
    for key, members in by_first_dot.items():
        if any(kind in labels or "." not in kind for kind in members):
            samples[key] = members
            continue
        for name in members.values():
            ending = next((one for one in labels if name.lower().endswith(f".{one}")), name.rpartition(".")[2])
            samples.setdefault(name[: -len(ending) - 1], {})[ending.lower()] = name
    return samples


def _images_of(kinds: Collection[str]) -> list[str]:
    """Returns the extensions that stand for a sample's image. Beside 1.jpg, 1.mask.png is not one."""
    images = [kind for kind in kinds if is_image_name(f".{kind}")]
    return [kind for kind in images if "." not in kind] or images


def _index(shard: Path, label_key: str | None, group_column: str | None) -> ShardIndex:
    log.info(f"Indexing {shard}, once.", extra={"file_only": shard.stat().st_size < 2**27})
    parts: dict[str, Slice] = {}
    with naming_damage(shard), tarfile.open(shard, "r:") as tar:
        for member in _files_in(tar):
            if member.name in parts:
                raise UserError(f"{shard} has two members named {member.name}.")
            parts[member.name] = Slice(member.name, shard, member.offset_data, member.size)
        with Slice("", shard, tar.offset, 512).open("rb") as end:  # tarfile takes a cut at a header for the end.
            if end.read() != bytes(512):
                raise tarfile.ReadError("it has no end mark")
    index, label_kinds = ShardIndex(), (label_key, *_LABELS) if label_key else _LABELS
    for key, names in _samples(parts, label_kinds).items():
        members = {kind: parts[name] for kind, name in names.items()}
        images = [members[kind] for kind in _images_of(members)]
        if len(images) > 1:
            raise UserError(f"{shard}: the sample {key} has several images: {some([part.name for part in images])}.")
        if images:
            index.add(images[0].name, images[0], images[0].size, images[0].start)
            label, fields = _label_and_fields(members, label_key, wants_fields=group_column not in (None, "none"))
            if cells := group_cells(fields, group_column):
                index.group_cells[len(index.labels)] = cells
            index.labels.append(label)
            index.splits.append(next(filter(None, map(SPLIT_NAMES.get, key.lower().split("/")[:-1])), None))
        else:
            index.without_image.append(key)
    return index


def _label_and_fields(members: dict[str, Slice], key: str | None, wants_fields: bool) -> tuple[Any, dict[str, Any]]:
    """Returns the label, and the other fields of the sample's JSON. `key` names the label's member or field."""
    kinds = (key, "json") if key else _LABELS
    if not (kind := next((kind for kind in kinds if kind in members), None)):
        return None, {}
    found = _content(members[kind], is_json=kind == "json")
    if isinstance(found, dict):
        return found.pop(key or label_field(tuple(found), _LABEL, None, members[kind]), None), found
    fields = None
    if wants_fields and "json" in members:
        with suppress(UserError):  # The label is elsewhere, so the sample does not need its JSON.
            fields = _content(members["json"], is_json=True)
    return found, fields if isinstance(fields, dict) else {}


def _content(member: Slice, is_json: bool) -> Any:
    try:
        with member.open("rb") as stream:
            text = stream.read(_MAX_LABEL_BYTES).decode("utf-8-sig").strip()
        return json.loads(text) if is_json else text
    except (ValueError, RecursionError) as error:
        raise UserError(f"{member} cannot be read as a label: {error}.") from error
