"""The one place where settings become objects. Everything below takes plain arguments."""

import copy
import logging
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.clock import Clock
from runner.config import targets
from runner.config.secrets import redact
from runner.config.tree import Settings, get
from runner.config.validate import is_shipped
from runner.data.assembly import Data, assemble
from runner.data.loading import EvalBatches, Loader, TrainBatches
from runner.data.order import Order
from runner.data.photos import Photos
from runner.data.preprocessing import Preprocessing, View
from runner.data.splits import Source, Split
from runner.errors import UserError
from runner.loggers.interface import Loggers
from runner.metrics import natural_mode
from runner.models.batchnorm import freeze_batchnorm
from runner.models.geometry import keep_geometry_in_fp32
from runner.models.weights import Weights, head_entries, load_weights, normalise_as, own_normalisation, take_weights
from runner.seeds import derive, seed_globals
from runner.storage.checkpoints import Checkpoint, find_checkpoint, read_checkpoint, selected_weights
from runner.tasks.task import Task
from runner.training.ema import Ema
from runner.training.loop import Cadence
from runner.training.monitor import Monitor
from runner.training.optimizer import Clipping, Optimizer, torch_groups
from runner.training.param_groups import group_parameters
from runner.training.precision import Precision
from runner.training.schedules import make_schedule
from runner.training.state import TrainState
from runner.training.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    workers: int
    world: World = World()  # noqa: RUF009


@dataclass
class Experiment:
    settings: Settings  # with every open value resolved
    data: Data
    preprocessing: Preprocessing
    trainer: TrainState
    train_batches: TrainBatches
    eval_batches: dict[str, EvalBatches]
    eval_precision: Precision
    monitor: Monitor
    cadence: Cadence

    def checkpoint_header(self) -> dict[str, Any]:
        """All that evaluation and prediction need, so that a checkpoint stands alone."""
        return {
            "config": redact(self.settings),
            "classes": self.data.classes,
            "class_details": self.data.splits["train"].details(),
            "preprocessing": asdict(self.preprocessing),
            "data": self.data.description(),
        }


def reader_node(settings: Settings) -> Settings:
    """The part of `data` that its reader takes. The rest says how to present what it read."""
    data = settings["data"]
    node = {key: value for key, value in data.items() if key == "_target_" or targets.accepts(data, "data", key)}
    if targets.accepts(data, "data", "iou_type"):
        node["iou_type"] = settings["task"].get("iou_type") or "bbox"
    return node


def read_source(settings: Settings) -> Source:
    seed_globals(derive("data"))  # a user's dataset may split itself at random; every seed must get one split
    return targets.build(reader_node(settings), "data")


def split_options(settings: Settings) -> dict[str, Any]:
    data = settings["data"]
    return {key: data.get(key) for key in ("val_fraction", "eval_subset", "skip_unreadable")}


def load_data(settings: Settings) -> Data:
    return assemble(read_source(settings), **split_options(settings))


def build_experiment(settings: Settings, data: Data, place: Placement, resumed: Checkpoint | None = None) -> Experiment:
    """With `resumed`, no weights are fetched and the recorded normalisation is kept."""
    settings = copy.deepcopy(settings)
    config, train = settings["trainer"], data.splits["train"]
    preprocessing = train.preprocessing(**settings["data"])

    seed_globals(derive(settings["seed"], "weights"))
    model, weights = build_model(settings, len(data.classes), train.details(), preprocessing)
    normalisation: Any = own_normalisation(model) or (weights and weights.normalisation)
    if weights:
        settings["model"]["pretrained"] = weights.id
    if resumed is not None:
        normalisation = Preprocessing(**resumed["preprocessing"])
    elif settings["init_from"]:
        normalisation = _init_from(settings, model, data, preprocessing) or normalisation
    elif weights:
        state = weights.download()
        fits = all(name in state and state[name].shape == value.shape for name, value in model.state_dict().items())
        head = set() if fits else _head(settings, model, data, preprocessing)
        load_weights(model, state, f"model.pretrained={weights.id}", head, weights.scope)
    if normalisation:
        preprocessing = preprocessing.normalised_like(normalisation)
        normalise_as(model, preprocessing)

    if config["sync_bn"] and place.world.size > 1:
        if place.device.type != "cuda":
            raise UserError("trainer.sync_bn works on CUDA only. Set trainer.sync_bn=false.")
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if not freeze_batchnorm(model, config["freeze_bn"]) and config["freeze_bn"] != "none":
        log.warning("trainer.freeze_bn has no effect: the model has no BatchNorm layer that trains.")
    place_model(settings, model, place.device)

    task = build_task(settings, data.classes)
    batch_size = settings["data"]["batch_size"]
    sampler_node = {key: value for key, value in settings["sampler"].items() if key != "group_by_aspect"}
    sampler = targets.build(
        sampler_node,
        "sampler",
        size=len(train),
        batch_size=batch_size,
        seed=settings["seed"],
        labels=targets.Lazy(train.labels),
    )
    if not hasattr(sampler, "order") or not hasattr(sampler, "__len__") or not len(sampler):
        raise UserError(f"{sampler_node['_target_']} is not a sampler: it needs order(epoch) and a len() above 0.")
    clock = Clock.plan(
        len(sampler),
        batch_size,
        epochs=config["epochs"],
        max_steps=config["max_steps"],
        steps_per_epoch=config["steps_per_epoch"],
    )
    trainer = _build_trainer(settings, model, task, clock, place)

    grouped = settings["sampler"].get("group_by_aspect") and hasattr(train, "aspect_ratios")
    order = Order(sampler, clock, len(train), train.aspect_ratios() if grouped else None)  # type: ignore[attr-defined]
    share = 1 / sum(len(data.splits[name]) for name in ("train", "val"))  # of the cache, for each image
    loader = _loader(settings, train, preprocessing, task, place, True, share * len(train))
    train_batches = TrainBatches(
        loader, order, settings["seed"], config["accumulate"], place.world.rank, place.world.size, train.name
    )
    eval_batches = {
        name: build_eval_batches(settings, split, preprocessing, task, place, share * len(split) * (name == "val"))
        for name, split in data.splits.items()
        if name != "train"
    }

    watch = settings["monitor"]
    watch["metric"] = watch["metric"] or (task.monitor if task.monitor.startswith("val") else f"val/{task.monitor}")
    watch["mode"] = watch["mode"] or natural_mode(watch["metric"])
    cadence = Cadence(config["log_every_steps"], config["eval_every_epochs"], config["checkpoint_every_steps"])
    eval_precision = Precision(config["eval_amp"], place.device)
    return Experiment(
        settings,
        data,
        preprocessing,
        trainer,
        train_batches,
        eval_batches,
        eval_precision,
        Monitor(**watch),
        cadence,
    )


def build_model(
    settings: Settings, num_classes: int, details: dict[str, Any], preprocessing: Preprocessing
) -> tuple[nn.Module, Weights | None]:
    node = dict(settings["model"])
    offered: dict[str, Any] = {"num_classes": num_classes}
    if preprocessing.channels:
        offered["in_channels"] = preprocessing.channels
    if is_shipped(node):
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


def place_model(settings: Settings, model: nn.Module, device: torch.device) -> None:
    model.to(device)
    if _channels_last(settings):
        for module in model.modules():  # the whole model's .to() refuses 3-d convolutions
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_task(settings: Settings, classes: list[str]) -> Task:
    task = targets.build(settings["task"], "task", classes=classes, num_classes=len(classes))
    if not isinstance(task, Task):
        raise UserError(f"task._target_={settings['task']['_target_']} must be a subclass of runner.Task.")
    return task


def build_eval_batches(
    settings: Settings,
    split: Split,
    preprocessing: Preprocessing,
    task: Task,
    place: Placement,
    cache_share: float = 0,
) -> EvalBatches:
    data = settings["data"]
    # Not divided by the ranks: a batch's rounding, and so the score, must not depend on them.
    size = data["eval_batch_size"] or max(1, min(128, data["batch_size"] // settings["trainer"]["accumulate"]))
    return EvalBatches(_loader(settings, split, preprocessing, task, place, False, cache_share), size)


def build_loggers(
    settings: Settings, run_dir: Path, labels: dict[str, Any], sweep_dir: Path | None, start_step: int
) -> Loggers:
    offered = {"run_dir": run_dir, "run_name": settings["name"], "config": redact(settings) | labels}
    loggers = {}
    for name, node in settings["logger"].items():
        own = {"sweep_dir": sweep_dir, "start_step": start_step} if is_shipped(node) else {}
        try:
            loggers[name] = targets.build(node, f"logger.{name}", **offered, **own)
        except Exception as error:
            if not own or isinstance(error, UserError):
                Loggers(loggers).close("failed")
                raise
            log.warning(f"The {name} logger could not start and is off; metrics.jsonl has every row. ({error!r})")
    return Loggers(loggers)


def _build_trainer(settings: Settings, model: nn.Module, task: Task, clock: Clock, place: Placement) -> TrainState:
    config, node = settings["trainer"], settings["optimizer"]
    groups = group_parameters(model, node.get("weight_decay"), **settings["param_groups"])
    fusable = (
        is_shipped(node) and place.device.type in ("cpu", "cuda") and not (node.get("foreach") or node.get("dampening"))
    )
    try:
        inner = targets.build(node, "optimizer", torch_groups(groups), **({"fused": True} if fusable else {}))
    except ValueError as error:
        raise UserError(f"{node['_target_']} refuses its settings: {error}") from error
    precision = Precision(config["amp"], place.device, config["initial_loss_scale"])
    if precision.emulated:
        log.info(
            f"This CPU has no {precision.name} instructions, so convolutions and matrix products run in fp32 and are "
            f"rounded to {precision.name}."
        )
    if precision.emulated and config["compile"]:
        log.warning(f"trainer.compile has no effect with {precision.name} on this CPU.")
    return TrainState(
        model=model,
        task=task,
        optimizer=Optimizer(inner, groups, settings["lr_scale"], Clipping(**config["clip"])),
        schedule=make_schedule(clock, **settings["scheduler"]),
        precision=precision,
        ema=Ema(model, config["ema_decay"]) if config["ema_decay"] else None,
        clock=clock,
        world=place.world,
        seed=settings["seed"],
        compile=config["compile"] and not precision.emulated,
    )


def _init_from(settings: Settings, model: nn.Module, data: Data, preprocessing: Preprocessing) -> Preprocessing | None:
    """Loads an earlier run's weights, and returns the preprocessing that they were trained with."""
    start = Path(settings["init_from"])
    has_best = (start / "checkpoints/best.pt").is_file()
    checkpoint = read_checkpoint(find_checkpoint(start, "best" if has_best else "last"))
    keypoints = (get(checkpoint, "class_details.keypoints"), data.splits["train"].details().get("keypoints"))
    head: set[str] = set()
    if checkpoint["classes"] != data.classes or keypoints[0] != keypoints[1]:
        head = _head(settings, model, data, preprocessing)
        log.info(f"The classes differ from those of {start}, so the head starts anew.")
    weights = selected_weights(checkpoint)
    if unused := [
        name for name in weights if name not in model.state_dict() and not name.endswith("num_batches_tracked")
    ]:
        trained = checkpoint["config"]["model"]
        raise UserError(
            f"init_from={start} has weights that this model lacks, such as {unused[0]}. It was trained with model: "
            f"{trained}"
        )
    load_weights(model, weights, f"init_from={start}", head)
    recorded = Preprocessing(**checkpoint["preprocessing"])
    return recorded if recorded.kind == preprocessing.kind else None


def _head(settings: Settings, model: nn.Module, data: Data, preprocessing: Preprocessing) -> set[str]:
    keypoints = data.splits["train"].details().get("keypoints")
    details = {"keypoints": [*keypoints, ""]} if keypoints else {}
    return head_entries(model, build_model(settings, len(data.classes) + 1, details, preprocessing)[0])


def _channels_last(settings: Settings) -> bool:
    # A user's model may call .view() on a convolution's output, which this layout breaks.
    chosen = settings["trainer"]["channels_last"]
    return (
        is_shipped(settings["model"]) and not settings["model"]["_target_"].endswith(".mlp")
        if chosen is None
        else chosen
    )


def _loader(
    settings: Settings,
    split: Split,
    preprocessing: Preprocessing,
    task: Task,
    place: Placement,
    training: bool,
    cache_share: float,
) -> Loader:
    data = settings["data"]
    options = {field.name: data[field.name] for field in fields(View) if field.name in data}
    options |= {"cache_mb": data.get("cache_mb", 0) * cache_share} | ({} if training else {"augment": "none"})
    view = View(preprocessing, place.device, _channels_last(settings), training, **options)
    dataset = split.dataset(view)
    collate = dataset.collate if isinstance(dataset, Photos) and type(task).collate is Task.collate else task.collate
    return Loader(dataset, collate, place.device, place.workers if data["workers"] is None else data["workers"])
