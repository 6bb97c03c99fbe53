"""Reads and splits the data that the config's `data` keys describe."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from runner.coco.json_file import collector_paused
from runner.config import builtin, targets
from runner.config.changes import DATA_PATHS, data_place
from runner.config.class_map import ClassMap, class_map
from runner.config.entries import Reader
from runner.config.schema import Config
from runner.config.tree import Settings, get
from runner.data.assembly import Data, Splitting, assemble
from runner.data.listing import is_no_data, listing_once
from runner.data.overlap import PastTraining
from runner.data.preprocessing import Sizes
from runner.data.splits import Source
from runner.errors import Problem, RunError, UserError
from runner.formats.class_names import about_to_rename
from runner.formats.downloads import download_folder
from runner.formats.own import source_from
from runner.formats.recognition import packed_set, read_as_found, refuse_rival_table
from runner.seeds import derive, seed_globals
from runner.storage.directory import RunDirectory
from runner.storage.records import Checkpoint

T = TypeVar("T")


def reader_node(config: Config) -> Settings:
    """Returns the reader's arguments: the keys that the runner does not know, and those that its signature names."""
    from_the_task = config.data.from_the_task(config)
    data = config.node("data") | from_the_task
    ours = {*builtin.known_keys(), *(f"data.{name}" for name in from_the_task)}
    node = {name: data[name] for name in data if f"data.{name}" not in ours or targets.accepts(data, "data", name)}
    for name, unset in targets.readers_own_keys(data).items():
        if data.get(name, unset) != unset and targets.may_take(data, "data", name):
            node[name] = data[name]
        elif name not in targets.required_arguments(data, "data"):
            node.pop(name, None)  # The reader's own default applies.
    return node


def renames_of(settings: Settings) -> ClassMap:
    """Returns the mapping in `data.classes`, which is empty if the user's reader takes that key for itself."""
    return class_map(targets.runners_data_keys(settings["data"]).get("classes"))


def read_source(config: Config) -> Source:
    """Returns the splits that the reader finds. A general reader may hand the folder to that of another format."""
    entry, root = config.entries.data, config.data.root
    if not (entry.format and root):
        return _read(config)

    def read(reader: Reader, place: Path) -> Source:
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
    column = config.node("data").get("group_column")
    if str(column).lower() not in ("auto", "none") and all(split.groups is None for split in source.splits.values()):
        raise UserError(f"data.group_column={column} needs a table, but {root} was read as data={source.format}.")
    return source


def _read(config: Config) -> Source:
    # A user's dataset may split itself at random, and runs with different seeds must get the same split.
    seed_globals(derive("data"))
    with about_to_rename(renames_of(config.settings)):
        found = targets.build(reader_node(config), "data")
    if isinstance(found, Source):
        found.format = config.entries.data.file if config.entries.data.is_builtin else None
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
    read = None
    if files and places and config.entries.data.format:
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


def data_options(kind: type[T], config: Config, **given: Any) -> T:
    """Returns an instance of the dataclass, with each field that is not `given` taken from the data key of its name."""
    keys = targets.runners_data_keys(config.node("data")) | {"allow_doubts": config.allow_doubts}
    return kind(**{f.name: keys[f.name] for f in fields(kind) if f.name in keys} | given)  # type: ignore[arg-type]


def data_identity(config: Config) -> str:
    """Returns a string that two configs share if they read and split their data in the same way."""
    return repr((reader_node(config), data_options(Splitting, config)))


def load_data(config: Config) -> Data:
    return assemble(read_source(config), data_options(Splitting, config), cache=download_folder())


def advice_on(config: Config, data: Data) -> list[Problem]:
    return data.splits["train"].advice(data.splits, data_options(Sizes, config), config.settings)


def past_training(config: Config, checkpoint: Checkpoint, folder: Path) -> PastTraining:
    """Returns what a checkpoint was trained on, so that those images can be kept out of its scores."""
    run, rules = RunDirectory(folder), ("data.drop_leaks", "data.near_copies")
    return PastTraining(
        folder,
        checkpoint.data,
        run.trained_images(),
        run.trained_signatures(),
        same_place=data_place(config.settings) == data_place(checkpoint.config) and config.data.root is not None,
        is_whole=not checkpoint.config["init_from"],
        same_rules=all(get(config.settings, key) == get(checkpoint.config, key) for key in rules),
    )
