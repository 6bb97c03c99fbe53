"""Builds the model, and loads the weights that it starts from."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.config import targets
from runner.config.catalog import entry_of
from runner.config.changes import data_place
from runner.config.schema import Config
from runner.config.tree import get
from runner.data.assembly import Data
from runner.data.preprocessing import Preprocessing, Sizes
from runner.errors import UserError
from runner.loading.workers import Workers
from runner.models.batchnorm import freeze_batchnorm, synchronise_batchnorm
from runner.models.geometry import keep_geometry_in_fp32
from runner.models.init_from import InitialRun, is_of
from runner.models.lazy import shape_lazy_layers, unshaped
from runner.models.limits import allow_detections
from runner.models.probe import Probe
from runner.models.weights import (
    Normalisation,
    Origin,
    fits,
    head_entries,
    load_weights,
    normalise_as,
    own_normalisation,
    take_origin,
)
from runner.seeds import derive, seed_globals
from runner.setup.batches import build_eval_batches, channels_last
from runner.setup.data import data_options
from runner.setup.sizes import point_out_sizes, require_eval_size, sized_for
from runner.storage.checkpoints import Checkpoint, selected_weights
from runner.tasks.task import Task
from runner.training import mps
from runner.training.hardware import Placement

log = logging.getLogger(__name__)


def initial_run(config: Config) -> InitialRun | None:
    return InitialRun(Path(config.init_from)) if config.init_from else None


def settle_start(config: Config, earlier: InitialRun | None) -> Config:
    """Returns the config with the values that a new run takes over from `earlier`, the run that `init_from` names."""
    values: dict[str, Any] = {}
    before = earlier.checkpoint["config"] if earlier else {}
    if config.node("data").get("split_by", "") is None:
        # Splitting the same images in another way would put that run's training images into validation.
        values["data.split_by"] = get(before, "data.split_by") or "content"
        if earlier and "group_copies" in config.node("data") and data_place(before) == data_place(config.settings):
            values["data.group_copies"] = bool(get(before, "data.group_copies"))
    model, entry = config.node("model"), entry_of("model", config.node("model"))
    is_same = earlier is not None and is_of(earlier.checkpoint, model)
    if entry and is_same and entry.shaped_by_weights(model):
        values["model.pretrained"] = before["model"]["pretrained"]  # This only shapes the model, and fetches nothing.
    config = config.with_values(values)
    if earlier and is_same:
        earlier.warn_of_other_settings(config.node("model"))
    return config


@dataclass(frozen=True)
class Built:
    model: nn.Module
    preprocessing: Preprocessing
    config: Config  # the config with the values that the model has resolved
    head: Callable[[], set[str]]  # This returns the state dict's keys whose shapes depend on the classes.
    definition: dict[str, Any] | None


@dataclass
class _Maker:
    """Builds the config's model, with random weights."""

    config: Config
    preprocessing: Preprocessing
    details: dict[str, Any]
    definition: dict[str, Any] | None
    shape: Callable[[nn.Module], None] = lambda model: None  # This gives lazy layers their sizes.

    def make(self, classes: list[str], details: dict[str, Any] | None = None) -> tuple[nn.Module, Origin]:
        node, preprocessing = self.config.node("model"), self.preprocessing
        arguments: dict[str, Any] = {"num_classes": len(classes)}
        if preprocessing.channels:
            arguments["in_channels"] = preprocessing.channels
        if entry_of("model", node):
            if not preprocessing.size:
                raise UserError(
                    "The shipped models need image tensors of shape (channels, height, width), and the dataset gives "
                    "none."
                )
            shape = (preprocessing.channels, preprocessing.size, preprocessing.width or preprocessing.size)
            arguments |= {"image_size": preprocessing.size, "input_shape": shape}
            arguments |= {"classes": classes, "definition": self.definition}
        elif node.get("pretrained") is False and not targets.accepts(node, "model", "pretrained"):
            del node["pretrained"]  # This lets a user turn off a recipe's setting for a model of their own.
        keypoints = (details or self.details).get("keypoints", ())
        model = targets.build(node, "model", num_keypoints=len(keypoints), **arguments)
        if not isinstance(model, nn.Module):
            raise UserError(
                f"model._target_={node['_target_']} must give a torch.nn.Module, not a {type(model).__name__}."
            )
        keep_geometry_in_fp32(model)
        origin = take_origin(model)
        if unshaped(model):
            self.shape(model)
        return model, origin

    def head_of(self, model: nn.Module, origin: Origin, classes: list[str]) -> Callable[[], set[str]]:
        """Returns a function that gives the state dict's keys whose shapes depend on the classes.

        Unless the model's builder knows them, they are found by building another model with one more class, and one
        more keypoint if it has any.
        """
        more = {"keypoints": [*self.details["keypoints"], ""]} if self.details.get("keypoints") else None
        return cache(origin.head or (lambda: head_entries(model, self.make([*classes, ""], more)[0])))


def trained_model(config: Config, checkpoint: Checkpoint, file: Path) -> nn.Module:
    preprocessing, classes = Preprocessing(**checkpoint["preprocessing"]), checkpoint["classes"]
    maker = _Maker(config, preprocessing, checkpoint["class_details"], checkpoint.get("definition"))
    model, origin = maker.make(classes)
    state, scope = selected_weights(checkpoint), "backbone." if config.trainer.probe else ""
    if config.trainer.probe:
        model = Probe(model, maker.head_of(model, origin, classes)(), len(classes))
    if origin.definition and origin.convert and not fits(model, state):
        # The transformers library renames weights between its versions.
        inner = {name.removeprefix(scope): value for name, value in state.items() if name.startswith(scope)}
        state = {scope + name: value for name, value in origin.convert(inner).items()} | state
        state = {name: state[name] for name in model.state_dict() if name in state}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"{file} does not fit the model that its config builds today: {str(error)[:500]}") from error
    normalise_as(model, preprocessing)
    return model


def place_model(config: Config, model: nn.Module, device: torch.device) -> None:
    """Moves the model to the device, and applies the memory layout, detection limit and MPS workaround in place."""
    model.to(device)
    if (limit := config.node("task").get("max_detections")) and targets.builtin_parent(config.node("task"), "task"):
        allow_detections(model, limit)
    if mps.breaks_roi_align(device):
        mps.pool_on_the_cpu(model, device)
    if channels_last(config, device):
        for module in model.modules():  # Calling .to() on the whole model would fail on 3-d convolutions.
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def initial_model(
    config: Config, data: Data, task: Task, earlier: InitialRun | None, resumed: Checkpoint | None
) -> Built:
    """Returns the model with the weights that it starts from, and the preprocessing that those expect.

    `earlier` is the run that `init_from` names. With a `resumed` checkpoint no weights are loaded here.
    """
    train, classes = data.splits["train"], data.classes
    known = resumed or (earlier.checkpoint if earlier else {})
    known = known if known and is_of(known, config.node("model")) else {}

    def shape(model: nn.Module) -> None:
        plain, first = maker.config.with_values({"trainer.channels_last": False}), data.splits["val"].take(np.arange(1))
        on_cpu = Placement(torch.device("cpu"))
        (batch,) = build_eval_batches(plain, first, maker.preprocessing, task, on_cpu, Workers(0)).shard()
        seed_globals(derive(config.seed, "lazy weights"))
        shape_lazy_layers(model, lambda: task.predict(model, batch))

    def maker_for(expected: Normalisation | None) -> _Maker:
        sized = sized_for(config, train, expected)
        preprocessing = train.preprocessing(data_options(Sizes, sized))
        return _Maker(sized, preprocessing, train.details(), known.get("definition"), shape)

    maker = maker_for(None)
    seed_globals(derive(config.seed, "weights"))
    model, origin = maker.make(classes)
    expected = origin.normalisation or (origin.weights.normalisation if origin.weights else None)
    tried, maker = maker, replace(maker_for(expected), definition=origin.definition)
    if maker.preprocessing.size != tried.preprocessing.size:
        seed_globals(derive(config.seed, "weights"))
        model, origin = maker.make(classes)
    config = maker.config.with_values({f"model.{key}": value for key, value in origin.settings.items()})
    head, preprocessing = maker.head_of(model, origin, classes), maker.preprocessing

    normalisation: Any = own_normalisation(model) or expected
    probe_to_probe = earlier is not None and earlier.is_probe and config.trainer.probe
    keeps_head = earlier is not None and earlier.has_classes(classes, maker.details)
    if resumed is not None:
        normalisation = Preprocessing(**resumed["preprocessing"])
    elif earlier:
        if not probe_to_probe:
            earlier.load_into(model, head, keeps_head, origin.convert)
        normalisation = earlier.preprocessing if earlier.preprocessing.kind == preprocessing.kind else normalisation
    elif weights := origin.weights:
        state = weights.download()
        keep = set() if fits(model, state) or fits(model, state, head()) else head()
        load_weights(model, state, f"model.pretrained={weights.id}", keep, weights.scope, origin.convert)
        point_out_sizes(config, preprocessing, expected)
    if config.trainer.probe:
        model, head = Probe(model, head(), len(classes)), lambda: {"head.weight", "head.bias"}  # type: ignore[assignment]
    if earlier and probe_to_probe:
        earlier.load_into(model, lambda: {*head(), "mean", "std"}, keeps_head, None)
    if normalisation:
        preprocessing = preprocessing.normalised_like(normalisation)
        normalise_as(model, preprocessing)
    require_eval_size(config, model, preprocessing, preprocessing.size)
    return Built(model, preprocessing, config, head, origin.definition)


def prepare_batchnorm(config: Config, model: nn.Module, place: Placement) -> None:
    if config.trainer.sync_bn and place.world.size > 1:
        if place.device.type != "cuda":
            raise UserError("trainer.sync_bn works on CUDA only. Set trainer.sync_bn=false.")
        synchronise_batchnorm(model)
    if not freeze_batchnorm(model, config.trainer.freeze_bn) and config.trainer.freeze_bn != "none":
        log.warning("trainer.freeze_bn has no effect: the model has no BatchNorm layer that trains.")
