"""Reads WebDataset's tars in place. A sample is the members that share a name up to its first dot."""

import itertools
import json
import logging
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from runner.data.listing import is_image_name, is_litter
from runner.data.readers.archives import TARS, plain_tar, reading
from runner.data.readers.memo import remembered
from runner.data.readers.shard_sets import divided, labelled_source, shards_by_split, told_apart
from runner.data.readers.survey import Survey
from runner.data.shards import ShardIndex, ShardStore, Slice
from runner.data.splits import SPLIT_NAMES, Source
from runner.data.stores import Store
from runner.errors import Problem, UserError, some
from runner.text import class_name, read_text

log = logging.getLogger(__name__)

_LABEL_FILES = ("cls", "cls.txt", "class", "label", "label.txt", "cls2")
_LABEL_KEYS = ("label", "cls", "class", "labels", "category", "target")
_MAX_LABEL_BYTES = 2**20


def recognises(survey: Survey) -> bool:
    return any(map(is_shard, survey.files(*TARS)[:3]))


def is_shard(file: Path) -> bool:
    """Whether its first members are images with labels, and not a folder that was packed."""
    with suppress(tarfile.TarError, OSError, EOFError), tarfile.open(file, "r|*") as tar:
        kinds: dict[str, set[str]] = {}
        for member in itertools.islice(_files_in(tar), 12):
            key, kind = _key_and_kind(member.name)
            if kind == "json" and b'"shapes"' in tar.extractfile(member).read(_MAX_LABEL_BYTES):  # type: ignore[union-attr]
                return False  # LabelMe's
            kinds.setdefault(key, set()).add("image" if is_image_name(f".{kind}") else kind)
        return any("image" in own and own & {*_LABEL_FILES, "json"} for own in kinds.values())
    return False


def webdataset(root: str, label_column: str | None) -> Source:
    problems: list[Problem] = []
    parts: dict[str, tuple[Store, list[Any]]] = {}
    by_split = shards_by_split(Path(root), TARS, problems)
    for split, files in by_split.items():
        shards = map(plain_tar, files)
        indexes = {
            tar: remembered(("tar", str(tar)), [tar], partial(_index, tar, label_column), repr(label_column))
            for tar in shards
        }
        if bare := [key for index in indexes.values() for key in index["bare"]]:
            problems.append(
                Problem("warning", f"{len(bare):,} sample(s) have no image, and are left out: {some(bare)}.")
            )
        labels, stated = ([value for index in indexes.values() for value in index[key]] for key in ("labels", "splits"))
        parts |= divided(
            split, ShardStore.of(indexes), labels, stated if len(by_split) == 1 else (), Path(root), problems
        )
    listed = (Path(root) if Path(root).is_dir() else Path(root).parent) / "classnames.txt"
    names = (
        [class_name(line) for line in read_text(listed, 2**24).splitlines() if line.strip()]
        if listed.is_file()
        else None
    )
    return labelled_source(parts, names and told_apart(names), problems)


def _files_in(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        if member.isfile() and not any(map(is_litter, filter(None, member.name.removeprefix("./").split("/")))):
            yield member


def _key_and_kind(name: str) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    stem, _, kind = base.partition(".")
    return f"{folder}{slash}{stem}", kind.lower()


def _index(shard: Path, label_key: str | None) -> dict[str, Any]:
    log.info(f"Indexing {shard}, once.", extra={"file_only": shard.stat().st_size < 2**27})
    samples: dict[str, dict[str, Slice]] = {}
    with reading(shard), tarfile.open(shard, "r:") as tar:
        for member in _files_in(tar):
            key, kind = _key_and_kind(member.name)
            part = Slice(member.name, shard, member.offset_data, member.size)
            if samples.setdefault(key, {}).setdefault(kind, part) is not part:
                raise UserError(f"{shard} has two members named {member.name}.")
        with Slice("", shard, tar.offset, 512).open("rb") as end:  # tarfile takes a cut at a header for the end
            if end.read() != bytes(512):
                raise tarfile.ReadError("it has no end mark")
    index, labels, splits, bare = ShardIndex(), [], [], []
    for key, members in samples.items():
        images = [part for kind, part in members.items() if is_image_name(f".{kind}")]
        images = [part for kind, part in members.items() if part in images and "." not in kind] or images
        if len(images) > 1:
            raise UserError(f"{shard}: the sample {key} has several images: {some([part.name for part in images])}.")
        if images:
            index.add(images[0].name, images[0], images[0].size, images[0].start)
            labels.append(_label(members, label_key))
            splits.append(next(filter(None, map(SPLIT_NAMES.get, key.lower().split("/")[:-1])), None))
        else:
            bare.append(key)
    return index.plain() | {"labels": labels, "splits": splits, "bare": bare}


def _label(members: dict[str, Slice], key: str | None) -> Any:
    """From a member of its own, or from the sample's JSON. `key` names either."""
    kind = next((kind for kind in (*([key] if key else _LABEL_FILES), "json") if kind in members), None)
    if kind is None:
        return None
    try:
        with members[kind].open("rb") as stream:
            text = stream.read(_MAX_LABEL_BYTES).decode("utf-8-sig").strip()
        found = json.loads(text) if kind == "json" else text
    except (ValueError, RecursionError) as error:
        raise UserError(f"{members[kind]} cannot be read as a label: {error}.") from error
    keys = [key] if key else _LABEL_KEYS
    return next((found[one] for one in keys if one in found), None) if isinstance(found, dict) else found
