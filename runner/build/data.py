"""The data, from its keys."""

from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from runner.config import shipped, targets
from runner.config.catalog import entry_of
from runner.config.changes import data_place
from runner.config.schema import Config
from runner.config.tree import Settings
from runner.config.validate import validate
from runner.data.advice import dark_images, long_images
from runner.data.assembly import Data, Splitting, assemble
from runner.data.overlap import PastTraining
from runner.data.readers.own import as_source
from runner.data.splits import Source
from runner.errors import Problem
from runner.seeds import derive, seed_globals
from runner.storage.checkpoints import Checkpoint
from runner.storage.directory import RunDirectory

T = TypeVar("T")


def reader_node(config: Config) -> Settings:
    """The part of `data` that its reader takes. The rest says how to present what it read."""
    data = config.node("data")
    ours = shipped.known_keys()
    node = {
        name: value
        for name, value in data.items()
        if f"data.{name}" not in ours or targets.accepts(data, "data", name) or targets.takes_over(data, "data", name)
    }
    if targets.accepts(data, "data", "iou_type"):
        node["iou_type"] = config.node("task").get("iou_type") or "bbox"
    return node


def read_source(config: Config) -> Source:
    seed_globals(derive("data"))  # a user's dataset may split itself at random; every seed must get one split
    found = targets.build(reader_node(config), "data")
    if isinstance(found, Source):
        return found
    iou_type, sigmas = config.node("task").get("iou_type"), config.node("data").get("keypoint_sigmas")
    return as_source(found, Path(config.data.root or ""), iou_type or "bbox", sigmas)


def data_keys(config: Config) -> Settings:
    """Without those that a user's reader has for its own purposes."""
    data = config.node("data")
    return {name: value for name, value in data.items() if not targets.takes_over(data, "data", name)}


def data_options(kind: type[T], config: Config, **given: Any) -> T:
    """The dataclass, with each field that is not `given` taken from the data key of its name."""
    keys = data_keys(config)
    return kind(**{f.name: keys[f.name] for f in fields(kind) if f.name in keys} | given)  # type: ignore[arg-type]


def data_identity(config: Config) -> str:
    """Equal for two configs that give the same splits."""
    return repr((reader_node(config), data_options(Splitting, config)))


def load_data(config: Config) -> Data:
    return assemble(read_source(config), data_options(Splitting, config))


def settle_labels(config: Config, data: Data) -> Config:
    """A table says by its content whether an image has one label or several, and the task follows."""
    entry = entry_of("data", config.node("data"))
    if not (entry and "labels" in entry.keys and config.node("data")["labels"] is None):
        return config
    labels = "multi" if data.splits["train"].label_kind == "tags" else "single"
    return validate(config.with_values({"data.labels": labels}).settings, settle_subclass=False)[0]


def advice_on(config: Config, data: Data) -> list[Problem]:
    train = data.splits["train"]
    return [*dark_images(train), *(long_images(train) if data_keys(config).get("resize") in ("crop", "auto") else ())]


def past_training(config: Config, checkpoint: Checkpoint, folder: Path) -> PastTraining:
    same_place = data_place(config.settings) == data_place(checkpoint["config"]) and config.data.root is not None
    return PastTraining(
        folder,
        checkpoint["data"],
        RunDirectory(folder).trained_images(),
        same_place,
        not checkpoint["config"]["init_from"],
    )
