"""Builds the model, and gives it the weights that it starts from or was trained to."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.config import targets
from runner.config.schema import Config
from runner.data.preprocessing import Preprocessing, Sizes
from runner.errors import UserError
from runner.loading.workers import Workers
from runner.models.batchnorm import freeze_batchnorm, synchronise_batchnorm
from runner.models.geometry import keep_geometry_in_fp32
from runner.models.init_from import InitialRun
from runner.models.lazy import shape_lazy_layers, unshaped
from runner.models.probe import Probe
from runner.models.weights import (
    Origin,
    State,
    Weights,
    fits,
    head_entries,
    load_weights,
    normalise_as,
    own_normalisation,
    shapes_of,
    take_origin,
)
from runner.seeds import derive, seed_globals
from runner.setup.batches import Feeder
from runner.setup.data import data_options
from runner.setup.known_classes import Grown, head_from_run, published_with_head
from runner.setup.resolve import Resolved
from runner.setup.sizes import point_out_sizes, require_eval_size
from runner.storage.records import Checkpoint
from runner.tasks.task import Task
from runner.training.hardware import Placement

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    model: nn.Module
    origin: Origin
    head: Callable[[], set[str]]  # This returns the state dict's keys whose shapes depend on the classes.
    grown: Grown

    def as_probe(self, classes: list[str]) -> "Built":
        probe = Probe(self.model, self.head(), len(classes))

        def grown(more_classes: int, more_keypoints: int) -> dict[str, torch.Size]:
            head = nn.Linear(probe.head.in_features, len(classes) + more_classes, device="meta")
            return shapes_of(probe) | {"head.weight": head.weight.shape, "head.bias": head.bias.shape}

        return Built(probe, Origin(), lambda: {"head.weight", "head.bias"}, grown)


def random_model(
    config: Config,
    preprocessing: Preprocessing,
    classes: list[str],
    keypoints: int,
    definition: dict[str, Any] | None,
    shape: Callable[[nn.Module], None] = lambda model: None,
) -> Built:
    """Builds the config's model with random weights. `shape` gives any lazy layers their sizes."""
    node = config.node("model")
    arguments: dict[str, Any] = {"num_classes": len(classes), "num_keypoints": keypoints}
    if preprocessing.channels:
        arguments["in_channels"] = preprocessing.channels
    if config.entries.model.is_builtin:
        if not preprocessing.size:
            raise UserError(
                "The built-in models need image tensors of shape (channels, height, width), and the dataset gives none."
            )
        input_shape = (preprocessing.channels, preprocessing.size, preprocessing.width or preprocessing.size)
        arguments |= {"image_size": preprocessing.size, "input_shape": input_shape}
        arguments |= {"classes": classes, "definition": definition}
    elif node.get("pretrained") is False and not targets.accepts(node, "model", "pretrained"):
        del node["pretrained"]  # This lets a user turn off a recipe's setting for a model of their own.
    model = targets.build(node, "model", **arguments)
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_={node['_target_']} must give a torch.nn.Module, not a {type(model).__name__}.")
    keep_geometry_in_fp32(model)
    origin = take_origin(model)
    if unshaped(model):
        shape(model)

    @cache
    def grown(more_classes: int, more_keypoints: int) -> dict[str, torch.Size]:
        names, points = [*classes, *[""] * more_classes], keypoints + more_keypoints
        return shapes_of(random_model(config, preprocessing, names, points, definition, shape).model)

    def head() -> set[str]:
        return head_entries(model, grown(1, 1 if keypoints else 0))

    return Built(model, origin, cache(origin.head or head), grown)


def initial_model(resolved: Resolved, task: Task) -> tuple[Built, Preprocessing]:
    """Returns the model with the weights that it starts from, and the preprocessing that those expect.

    A resumed run's weights are loaded later, with the rest of its state.
    """
    config, data, initial = resolved.config, resolved.data, resolved.initial
    train = data.splits["train"]
    plain = train.preprocessing(data_options(Sizes, config))

    def shape(model: nn.Module) -> None:
        feeder = Feeder(config, plain, task, Placement(torch.device("cpu")), Workers(0), channels_last=False)
        (batch,) = feeder.evaluation(data.splits["val"].take(np.arange(1))).shard()
        seed_globals(derive(config.seed, "lazy weights"))
        shape_lazy_layers(model, lambda: task.predict(model, batch))

    seed_globals(derive(config.seed, "weights"))
    built = random_model(config, plain, data.classes, _keypoints(train.details()), resolved.definition, shape)
    normalisation: Any = own_normalisation(built.model) or built.origin.normalisation
    if resolved.resumed:
        normalisation = Preprocessing(**resolved.resumed.preprocessing)
    elif initial:
        built = _from_initial_run(built, initial, resolved)
        if initial.preprocessing.normalises_like(plain):
            normalisation = initial.preprocessing
    elif built.origin.weights:
        _load_pretrained(built, built.origin.weights, resolved)
        point_out_sizes(config, plain, built.origin.normalisation)
    if config.trainer.probe and not isinstance(built.model, Probe):
        built = built.as_probe(data.classes)
    preprocessing = plain
    if normalisation:
        preprocessing = plain.normalised_like(normalisation)
        normalise_as(built.model, preprocessing)
    require_eval_size(config, built.model, preprocessing, preprocessing.size)
    return built, preprocessing


def _from_initial_run(built: Built, initial: InitialRun, resolved: Resolved) -> Built:
    classes = resolved.data.classes
    if initial.is_probe and resolved.config.trainer.probe:
        built = built.as_probe(classes)
    # A probe's head means nothing without the standardisation that it was trained with.
    statistics = {"mean", "std"} if isinstance(built.model, Probe) else set()

    def carry(state: State) -> State:
        head = head_from_run(built.model, built.grown, state, initial, resolved)
        return head and head | {name: state[name] for name in statistics}

    is_same = initial.has_classes(classes, resolved.data.splits["train"].details())
    initial.load_into(built.model, lambda: built.head() | statistics, None if is_same else carry, built.origin.convert)
    return built


def _load_pretrained(built: Built, weights: Weights, resolved: Resolved) -> None:
    model = built.model
    state, head = published_with_head(model, built.grown, weights, resolved)
    state |= head
    keep = set() if fits(model, state) or fits(model, state, built.head()) else built.head() - head.keys()
    load_weights(model, state, f"model.pretrained={weights.id}", keep, weights.scope, built.origin.convert)


def trained_model(config: Config, checkpoint: Checkpoint, file: Path) -> nn.Module:
    preprocessing, classes = Preprocessing(**checkpoint.preprocessing), checkpoint.classes
    built = random_model(config, preprocessing, classes, _keypoints(checkpoint.class_details), checkpoint.definition)
    model, scope = (built.as_probe(classes).model, "backbone.") if config.trainer.probe else (built.model, "")
    state = checkpoint.selected_weights
    if checkpoint.definition and built.origin.convert and not fits(model, state):
        # The transformers library renames weights between its versions.
        inner = {name.removeprefix(scope): value for name, value in state.items() if name.startswith(scope)}
        state = {scope + name: value for name, value in built.origin.convert(inner).items()} | state
        state = {name: state[name] for name in model.state_dict() if name in state}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"{file} does not fit the model that its config builds today: {str(error)[:500]}") from error
    normalise_as(model, preprocessing)
    if hasattr(model, "evaluate_at") and isinstance(config.data.image_size, int):
        model.evaluate_at(config.data.image_size)  # type: ignore[operator]
    return model


def _keypoints(class_details: dict[str, Any]) -> int:
    return len(class_details.get("keypoints", ()))


def prepare_batchnorm(config: Config, model: nn.Module, place: Placement) -> None:
    if config.trainer.sync_bn and place.world.size > 1:
        if place.device.type != "cuda":
            raise UserError("trainer.sync_bn works on CUDA only. Set trainer.sync_bn=false.")
        synchronise_batchnorm(model)
    if config.trainer.freeze_bn in ("stats", "all") and not freeze_batchnorm(model, config.trainer.freeze_bn):
        log.info("trainer.freeze_bn has no effect: the model has no BatchNorm layer that trains.")
