"""Reads and splits the data that the config's `data` keys describe."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from runner.coco.json_file import collector_paused
from runner.config import builtin, targets
from runner.config.catalog import Entry, entry_of
from runner.config.changes import DATA_PATHS, data_place
from runner.config.schema import Config
from runner.config.tree import Settings, get
from runner.config.validate import validate
from runner.data.advice import crowded_images, dark_images, long_images, small_boxes
from runner.data.assembly import Data, Splitting, assemble
from runner.data.listing import is_no_data, listing_once
from runner.data.overlap import PastTraining
from runner.data.preprocessing import Sizes
from runner.data.splits import Source
from runner.errors import Problem, RunError, UserError
from runner.formats.own import source_from
from runner.formats.recognition import packed_set, read_as_found, refuse_rival_table
from runner.seeds import derive, seed_globals
from runner.storage.checkpoints import Checkpoint
from runner.storage.directory import RunDirectory

T = TypeVar("T")


def reader_node(config: Config) -> Settings:
    """Returns the keys of `data` that its reader takes. The other keys say how to present what it has read."""
    data = config.node("data")
    ours = builtin.known_keys()
    node = {
        name: value
        for name, value in data.items()
        if f"data.{name}" not in ours or targets.accepts(data, "data", name) or targets.takes_over(data, "data", name)
    }
    if targets.accepts(data, "data", "iou_type"):
        node["iou_type"] = config.node("task").get("iou_type") or "bbox"
    return node


def read_source(config: Config) -> Source:
    """Returns the splits that the reader finds. A general reader may hand the folder to that of another format."""
    entry, root = entry_of("data", config.node("data")), config.data.root
    if not (entry and entry.format and root):
        return _read(config)

    def read(reader: Entry, place: Path) -> Source:
        keys = config.node("data") | {"root": str(place)}
        if reader is not entry:
            defaults = builtin.defaults_of(reader)
            keys = defaults | {name: value for name, value in keys.items() if name in defaults and name != "_target_"}
        return _read(config.with_values({"data": keys}))

    has_named_files = any(get(config.settings, key) for key in DATA_PATHS if key.endswith("_annotations"))
    with listing_once(), collector_paused():
        source = read_as_found(root, entry, read, may_hand_on=entry.is_general and not has_named_files)
        if source.format == "image_folder" and "train" in source.splits and config.node("data")["labels"] is None:
            refuse_rival_table(root, source, read)
    return source


def _read(config: Config) -> Source:
    # A user's dataset may split itself at random, and runs with different seeds must get the same split.
    seed_globals(derive("data"))
    found, entry = targets.build(reader_node(config), "data"), entry_of("data", config.node("data"))
    if isinstance(found, Source):
        found.format = entry.file if entry else None
        return found
    iou_type, sigmas = config.node("task").get("iou_type"), config.node("data").get("keypoint_sigmas")
    return source_from(found, Path(config.data.root or ""), iou_type or "bbox", sigmas)


def data_files_among(config: Config, files: Sequence[Path]) -> list[Path]:
    """Returns those of the files that are the data's images, label files or archives, under whatever name.

    Nothing is downloaded or unpacked for this. If the reader cannot list its files, every file in the data's folders
    counts.
    """
    places = [Path(place) for key in DATA_PATHS if (place := get(config.settings, key))]
    files = [file for file in files if not any(map(is_no_data, file.resolve().parents))]
    entry, read = entry_of("data", config.node("data")), None
    if files and places and entry and entry.format:
        with suppress(UserError, RunError):
            archive = packed_set(Path(config.data.root)) if config.data.root else None
            read = [archive, *places] if archive else read_source(config).files()
    if read is None:
        return [file for file in files if any(file.resolve().is_relative_to(place.resolve()) for place in places)]
    identities = set(map(file_identity, read)) - {None}
    return [file for file in files if file_identity(file) in identities]


def file_identity(path: str | Path) -> tuple[int, int] | None:
    """Returns the device and inode, which all links to one file share, or None if the file cannot be found."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def data_keys(config: Config) -> Settings:
    """Returns the `data` keys, without those that a user's reader takes as arguments of its own."""
    data = config.node("data")
    return {name: value for name, value in data.items() if not targets.takes_over(data, "data", name)}


def data_options(kind: type[T], config: Config, **given: Any) -> T:
    """Returns an instance of the dataclass, with each field that is not `given` taken from the data key of its name."""
    keys = data_keys(config)
    return kind(**{f.name: keys[f.name] for f in fields(kind) if f.name in keys} | given)  # type: ignore[arg-type]


def data_identity(config: Config) -> str:
    """Returns a string that two configs share if they read and split their data in the same way."""
    return repr((reader_node(config), data_options(Splitting, config)))


def load_data(config: Config) -> Data:
    return assemble(read_source(config), data_options(Splitting, config))


def settle_labels(config: Config, data: Data) -> Config:
    """Returns the config with an open `data.labels` set to single or multi, as the table's content shows.

    The config is then validated again, so that the task follows.
    """
    entry = entry_of("data", config.node("data"))
    if not (entry and "labels" in entry.keys and config.node("data")["labels"] is None):
        return config
    labels = "multi" if data.splits["train"].label_kind == "tags" else "single"
    return validate(config.with_values({"data.labels": labels}).settings, settle_subclass=False)[0]


def advice_on(config: Config, data: Data) -> list[Problem]:
    train = data.splits["train"]
    if train.label_kind == "objects":
        sizes = data_options(Sizes, config) if config.data.image_size != "auto" else Sizes()
        limit = config.node("task").get("max_detections")
        return [*dark_images(train), *crowded_images(data, limit), *small_boxes(train, train.preprocessing(sizes))]
    if data_keys(config).get("resize") in ("crop", "auto"):
        return [*dark_images(train), *long_images(train)]
    return list(dark_images(train))


def past_training(config: Config, checkpoint: Checkpoint, folder: Path) -> PastTraining:
    """Returns what a checkpoint was trained on, so that scoring it on those images can be noticed."""
    same_place = data_place(config.settings) == data_place(checkpoint["config"]) and config.data.root is not None
    return PastTraining(
        folder,
        checkpoint["data"],
        RunDirectory(folder).trained_images(),
        same_place,
        not checkpoint["config"]["init_from"],
    )
