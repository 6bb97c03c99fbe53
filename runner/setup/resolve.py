"""Settles every value that a config leaves open, and records why. Nothing after this step changes the config."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from runner.config.changes import GROUPING, RESOLVED, data_place, is_open
from runner.config.keys import Role
from runner.config.schema import Config
from runner.config.tree import Settings, get
from runner.config.validate import validate
from runner.data.assembly import Data
from runner.data.preprocessing import Sizes
from runner.data.renaming import require_classes
from runner.data.splits import Split
from runner.metrics import natural_mode
from runner.models.init_from import InitialRun, is_of
from runner.models.sides import Sides
from runner.models.weights import Description, Normalisation
from runner.setup.data import data_options, renames_of
from runner.setup.state import build_task
from runner.storage.records import Checkpoint
from runner.tasks.builtin import BuiltinTask

_USUAL_SQUARE = 640  # Most real-time detectors are published for this side.


@dataclass(frozen=True)
class Resolved:
    """All that a run is built from."""

    config: Config
    reasons: dict[str, str]  # This says, for each key that was settled, why it has its value.
    data: Data
    definition: dict[str, Any] | None  # This describes a model that its config alone cannot build.
    resumed: Checkpoint | None
    initial: InitialRun | None  # This is the run that `init_from` names. A resumed run has none.


class _Choices:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.reasons: dict[str, str] = {}

    def is_open(self, key: str) -> bool:
        """Returns whether the config has the key, and leaves its value to the run."""
        return is_open(get(self.config.settings, key, ...), RESOLVED[key])

    def settle(self, values: Settings, reason: str) -> None:
        """Gives these values to those of the keys that are open."""
        self.overrule({key: value for key, value in values.items() if value is not None and self.is_open(key)}, reason)

    def overrule(self, values: Settings, reason: str) -> None:
        if changed := {key: value for key, value in values.items() if get(self.config.settings, key) != value}:
            self.config = self.config.with_values(changed)
            self.reasons |= dict.fromkeys(changed, reason)


def resolve(
    config: Config, read: Callable[[Config], Data], threads: int, resumed: Checkpoint | None = None
) -> Resolved:
    """Returns the final config with its data, which `read` gives once it is settled how that is split.

    A resumed run's config already holds what it chose. `threads` is the number that the hardware suggests.
    """
    choices = _Choices(config)
    choices.settle({"trainer.threads": threads}, "It is the number of cores that this process has.")
    initial = InitialRun(Path(config.init_from)) if config.init_from and not resumed else None
    if initial:
        _follow_initial_run(choices, initial)
    choices.settle({"data.split_by": "content"}, "An image then stays on its side of the split when files are renamed.")
    data = read(choices.config)
    if not resumed:  # A class may also be renamed for the sake of the weights, which know it by its former name.
        require_classes(renames_of(config.settings), [*data.read_classes, *(initial.class_names if initial else ())])
    train = data.splits["train"]
    _follow_data(choices, data)
    description = _describe_model(choices.config, resumed or (initial.checkpoint if initial else None))
    if description.sides:
        _follow_sides(choices, description.sides, description.normalisation, resumed)
    _follow_weights(choices, description, train)
    _follow_resize(choices)
    _follow_objects(choices, data, initial)
    _follow_task(choices, train)
    return Resolved(choices.config, choices.reasons, data, description.definition, resumed, initial)


def _follow_initial_run(choices: _Choices, initial: InitialRun) -> None:
    config, before = choices.config, initial.checkpoint.config
    if choices.is_open("data.split_by"):
        reason = "Another split of the same images would validate on those that init_from's run trained on."
        choices.settle({"data.split_by": get(before, "data.split_by")}, reason)
        if data_place(before) == data_place(config.settings):
            were_off = [key for key in GROUPING if key in config.keys_with(*Role) and not get(before, key)]
            choices.overrule(dict.fromkeys(were_off, False), reason)
            choices.settle({"data.group_column": get(before, "data.group_column")}, reason)
    if is_of(initial.checkpoint, config.node("model")):
        choices.settle({"model.pooling": get(before, "model.pooling")}, "The model of init_from's run pools so.")
        if config.entries.model.shaped_by_weights(config.node("model")):
            reason = "It shaped the model of init_from's run. Nothing is fetched."
            choices.overrule({"model.pretrained": before["model"]["pretrained"]}, reason)
        initial.compare_settings(choices.config.node("model"), config.allow_doubts)


def _follow_data(choices: _Choices, data: Data) -> None:
    before = choices.config
    ours = before.keys_with(*Role)  # A user's own reader may have an argument of the same name.
    for key, (value, reason) in (data.implied | data.splits["train"].implied_settings(data.splits)).items():
        if (key in ours or key.startswith("task.")) and choices.is_open(key):
            choices.overrule({key: value}, reason)
    if choices.config is not before:
        choices.config, _ = validate(choices.config.settings)  # The task follows, and the monitor must fit it.


def _describe_model(config: Config, known: Checkpoint | None) -> Description:
    """Asks the model's family. A checkpoint of the same model spares it the network."""
    model, home = config.node("model"), config.entries.model.describe
    if home is None:
        return Description()
    describe = resolve_name(home)
    arguments = model | {"definition": known.definition if known and is_of(known, model) else None}
    return describe(**{name: arguments[name] for name in inspect.signature(describe).parameters})


def _follow_sides(choices: _Choices, sides: Sides, published: Normalisation | None, resumed: Checkpoint | None) -> None:
    side = choices.config.data.image_size
    if not isinstance(side, int):
        wanted = published and published.image_size
        side = sides.nearest(wanted or _USUAL_SQUARE)
        reason = "The weights were published for it." if side == wanted else "The model takes only certain sizes."
        choices.overrule({"data.image_size": side}, reason)
    elif not resumed or side != get(resumed.config, "data.image_size"):
        sides.require(side)


def _follow_weights(choices: _Choices, description: Description, train: Split) -> None:
    pinned = {f"model.{key}": value for key, value in description.settings.items()}
    choices.overrule(pinned, "It names the same weights whatever is published later.")
    choices.settle({"model.pooling": "published"}, "The weights were trained to give that embedding.")
    if published := description.normalisation:
        sizes = {"image_size": published.image_size, "eval_crop": published.eval_crop, "resize": published.resize}
        choices.settle({f"data.{key}": value for key, value in sizes.items()}, "The weights were published for it.")
    if choices.is_open("data.image_size"):
        choices.overrule({"data.image_size": train.preprocessing(Sizes()).size}, "It is the data's usual size.")
    choices.settle({"data.eval_crop": 0.875, "data.resize": "crop"}, "The weights publish no other value.")


def _follow_resize(choices: _Choices) -> None:
    if get(choices.config.settings, "data.resize") == "crop":
        choices.settle({"data.min_crop_area": 0.35}, "Evaluation crops the images, so training does too.")
    elif choices.is_open("data.min_crop_area"):
        choices.overrule({"data.min_crop_area": None}, "A crop could lose what decides the label.")


def _follow_objects(choices: _Choices, data: Data, initial: InitialRun | None) -> None:
    """Settles `data.tile` from the sizes of the objects. It needs the final `data.image_size`."""
    config, train = choices.config, data.splits["train"]
    if "data.tile" not in config.keys_with(*Role) or not choices.is_open("data.tile"):
        return
    task, tile = build_task(config, train.classes, train), None
    if isinstance(task, BuiltinTask):
        pool = train.joined(data.splits["val"]) if data.folds else train  # All folds must get the same tile.
        whole = train.preprocessing(data_options(Sizes, config))
        tile = task.tile_for(pool, whole, initial.preprocessing if initial else None)
    if tile is None:
        reason = "Tiles would not help with these objects, or the task takes whole images."
    elif initial and tile == initial.preprocessing.tile:
        reason = "The model of init_from's run knows the objects at that scale."
    else:
        reason = "The objects would be too small in a whole image at data.image_size."
    choices.settle({"data.tile": tile or "none"}, reason)


def _follow_task(choices: _Choices, train: Split) -> None:
    if choices.is_open("monitor.metric"):
        metric = build_task(choices.config, train.classes, train).monitor
        metric = metric if metric.startswith("val") else f"val/{metric}"
        choices.settle({"monitor.metric": metric}, "It is the task's main score.")
    mode = natural_mode(str(choices.config.monitor.metric))
    choices.settle({"monitor.mode": mode}, "The metric's name says whether higher is better.")
