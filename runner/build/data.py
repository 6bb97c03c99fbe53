"""The data, from its keys."""

from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from runner.config import shipped, targets
from runner.config.changes import data_place
from runner.config.schema import Config
from runner.config.tree import Settings
from runner.data.assembly import Data, Splitting, assemble
from runner.data.overlap import PastTraining
from runner.data.readers.own import as_source
from runner.data.splits import Source
from runner.seeds import derive, seed_globals
from runner.storage.checkpoints import Checkpoint
from runner.storage.directory import RunDirectory

T = TypeVar("T")


def reader_node(config: Config) -> Settings:
    """The part of `data` that its reader takes. The rest says how to present what it read."""
    data = config.node("data")
    ours = shipped.known_keys()
    node = {k: v for k, v in data.items() if f"data.{k}" not in ours or targets.accepts(data, "data", k)}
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


def data_options(kind: type[T], config: Config, **given: Any) -> T:
    """The dataclass, with each field that is not `given` taken from the data key of its name."""
    keys = config.node("data")
    return kind(**{f.name: keys[f.name] for f in fields(kind) if f.name in keys} | given)  # type: ignore[arg-type]


def data_identity(config: Config) -> str:
    """Equal for two configs that give the same splits."""
    return repr((reader_node(config), data_options(Splitting, config)))


def load_data(config: Config) -> Data:
    return assemble(read_source(config), data_options(Splitting, config))


def past_training(config: Config, checkpoint: Checkpoint, folder: Path) -> PastTraining:
    same_place = data_place(config.settings) == data_place(checkpoint["config"]) and config.data.root is not None
    return PastTraining(
        folder,
        checkpoint["data"],
        RunDirectory(folder).trained_images(),
        same_place,
        not checkpoint["config"]["init_from"],
    )
