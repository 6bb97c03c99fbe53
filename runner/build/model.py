"""The model, with the weights that it starts from."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.build.batches import build_eval_batches, channels_last
from runner.build.data import data_options
from runner.config import targets
from runner.config.catalog import entry_of
from runner.config.schema import Config
from runner.config.tree import get
from runner.data.assembly import Data
from runner.data.preprocessing import Preprocessing, Sizes
from runner.data.workers import Workers
from runner.errors import UserError
from runner.models.batchnorm import freeze_batchnorm, synchronise_batchnorm
from runner.models.earlier import EarlierRun
from runner.models.geometry import keep_geometry_in_fp32
from runner.models.lazy import shape_lazy_layers, unshaped
from runner.models.weights import Weights, head_entries, load_weights, normalise_as, own_normalisation, take_weights
from runner.seeds import derive, seed_globals
from runner.storage.checkpoints import Checkpoint
from runner.tasks.task import Task
from runner.training import mps
from runner.training.hardware import Placement

log = logging.getLogger(__name__)


def earlier_run(config: Config) -> EarlierRun | None:
    return EarlierRun(Path(config.init_from)) if config.init_from else None


def settle_start(config: Config, earlier: EarlierRun | None) -> Config:
    """Resolves what a new run takes over from the one that it starts from."""
    values: dict[str, Any] = {}
    before = earlier.checkpoint["config"] if earlier else {}
    if config.node("data").get("split_by", "") is None:
        # Split in another way, the same images would put that run's training images into validation.
        values["data.split_by"] = get(before, "data.split_by") or "content"
    model, entry = config.node("model"), entry_of("model", config.node("model"))
    is_same = all(get(before, f"model.{key}") == model.get(key) for key in ("_target_", "name"))
    if entry and is_same and entry.shaped_by_weights(model):
        values["model.pretrained"] = before["model"]["pretrained"]  # nothing is fetched for it
    config = config.with_values(values)
    if earlier and is_same:
        earlier.warn_of_other_settings(config.node("model"))
    return config


def build_model(
    config: Config, num_classes: int, details: dict[str, Any], preprocessing: Preprocessing
) -> tuple[nn.Module, Weights | None]:
    node = config.node("model")
    offered: dict[str, Any] = {"num_classes": num_classes}
    if preprocessing.channels:
        offered["in_channels"] = preprocessing.channels
    if entry_of("model", node):
        if not preprocessing.size:
            raise UserError(
                "The shipped models need image tensors of shape (channels, height, width), and the dataset gives none."
            )
        shape = (preprocessing.channels, preprocessing.size, preprocessing.width or preprocessing.size)
        offered |= {"image_size": preprocessing.size, "input_shape": shape}
    elif node.get("pretrained") is False and not targets.accepts(node, "model", "pretrained"):
        del node["pretrained"]  # how a user turns off a recipe's setting for a model of their own
    model = targets.build(node, "model", num_keypoints=len(details.get("keypoints", ())), **offered)
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_={node['_target_']} must give a torch.nn.Module, not a {type(model).__name__}.")
    keep_geometry_in_fp32(model)
    return model, take_weights(model)


def place_model(config: Config, model: nn.Module, device: torch.device) -> None:
    model.to(device)
    if mps.breaks_roi_align(device):
        mps.pool_on_the_cpu(model, device)
    if channels_last(config, device):
        for module in model.modules():  # the whole model's .to() refuses 3-d convolutions
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def initial_model(
    config: Config, data: Data, task: Task, earlier: EarlierRun | None, resumed: Checkpoint | None
) -> tuple[nn.Module, Preprocessing, Weights | None]:
    """The model with the weights that it starts from, and the input that those expect."""
    details = data.splits["train"].details()
    preprocessing = data.splits["train"].preprocessing(data_options(Sizes, config))

    def fresh(classes: int, details: dict[str, Any]) -> tuple[nn.Module, Weights | None]:
        model, weights = build_model(config, classes, details, preprocessing)
        if unshaped(model):
            on_cpu = Placement(torch.device("cpu"))
            first = data.splits["val"].take(np.arange(1))
            (batch,) = build_eval_batches(
                config.with_values({"trainer.channels_last": False}), first, preprocessing, task, on_cpu, Workers(0)
            ).shard()
            seed_globals(derive(config.seed, "lazy weights"))
            shape_lazy_layers(model, lambda: task.predict(model, batch))
        return model, weights

    seed_globals(derive(config.seed, "weights"))
    model, weights = fresh(len(data.classes), details)

    def head() -> set[str]:
        more = {"keypoints": [*details["keypoints"], ""]} if details.get("keypoints") else {}
        return head_entries(model, fresh(len(data.classes) + 1, more)[0])

    normalisation: Any = own_normalisation(model) or (weights and weights.normalisation)
    if resumed is not None:
        normalisation = Preprocessing(**resumed["preprocessing"])
    elif earlier:
        earlier.load_into(model, set() if earlier.has_classes(data.classes, details) else head())
        normalisation = earlier.preprocessing if earlier.preprocessing.kind == preprocessing.kind else normalisation
    elif weights:
        state = weights.download()
        fits = all(name in state and state[name].shape == value.shape for name, value in model.state_dict().items())
        load_weights(model, state, f"model.pretrained={weights.id}", set() if fits else head(), weights.scope)
    if normalisation:
        preprocessing = preprocessing.normalised_like(normalisation)
        normalise_as(model, preprocessing)
    return model, preprocessing, weights


def prepare_batchnorm(config: Config, model: nn.Module, place: Placement) -> None:
    if config.trainer.sync_bn and place.world.size > 1:
        if place.device.type != "cuda":
            raise UserError("trainer.sync_bn works on CUDA only. Set trainer.sync_bn=false.")
        synchronise_batchnorm(model)
    if not freeze_batchnorm(model, config.trainer.freeze_bn) and config.trainer.freeze_bn != "none":
        log.warning("trainer.freeze_bn has no effect: the model has no BatchNorm layer that trains.")
