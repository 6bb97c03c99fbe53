"""The one place where settings become objects. Everything below takes plain arguments."""

import logging
from contextlib import closing
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from runner.clock import Clock
from runner.config import shipped, targets
from runner.config.catalog import entry_of, reader_of
from runner.config.changes import data_place
from runner.config.schema import Config
from runner.config.secrets import redact
from runner.config.tree import Settings, get
from runner.data.assembly import Data, Splitting, assemble
from runner.data.loading import EvalBatches, Loader, TrainBatches
from runner.data.order import Order
from runner.data.overlap import PastTraining
from runner.data.preprocessing import Preprocessing, Sizes, View
from runner.data.readers.own import as_source
from runner.data.splits import Source, Split
from runner.data.workers import Workers
from runner.errors import UserError
from runner.loggers.interface import Loggers
from runner.metrics import natural_mode
from runner.models.batchnorm import drifting_batchnorm, freeze_batchnorm, synchronise_batchnorm
from runner.models.earlier import EarlierRun
from runner.models.geometry import keep_geometry_in_fp32
from runner.models.lazy import shape_lazy_layers, unshaped
from runner.models.weights import Weights, head_entries, load_weights, normalise_as, own_normalisation, take_weights
from runner.seeds import derive, seed_globals
from runner.status import Status
from runner.storage.checkpoints import Checkpoint
from runner.storage.directory import RunDirectory
from runner.tasks.task import Task
from runner.training import hardware, mps
from runner.training.ema import Ema
from runner.training.hardware import Placement
from runner.training.loop import Cadence
from runner.training.monitor import Monitor
from runner.training.offered import OfferedWeights
from runner.training.optimizer import Clipping, Optimizer, torch_groups
from runner.training.param_groups import group_parameters
from runner.training.precision import Precision
from runner.training.schedules import Schedule, make_schedule
from runner.training.state import TrainState
from runner.training.switches import Switches
from runner.training.unused import has_unused_parameters

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Experiment:
    config: Config  # with every open value resolved
    data: Data
    preprocessing: Preprocessing
    state: TrainState
    train_batches: TrainBatches
    eval_batches: dict[str, EvalBatches]
    eval_precision: Precision
    monitor: Monitor
    cadence: Cadence
    workers: Workers  # for the owner to close

    def checkpoint_header(self) -> dict[str, Any]:
        """All that evaluation and prediction need, so that a checkpoint stands alone."""
        return {
            "config": redact(self.config.settings),
            "classes": self.data.classes,
            "class_details": self.data.splits["train"].details(),
            "preprocessing": asdict(self.preprocessing),
            "data": self.data.description(),
        }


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


def past_training(config: Config, checkpoint: Checkpoint, folder: Path) -> PastTraining:
    same_place = data_place(config.settings) == data_place(checkpoint["config"]) and config.data.root is not None
    return PastTraining(
        folder,
        checkpoint["data"],
        RunDirectory(folder).trained_images(),
        same_place,
        not checkpoint["config"]["init_from"],
    )


def build_switches(config: Config, threads: int, training: bool = True) -> Switches:
    trainer, reader = config.trainer, reader_of(config.settings)
    # cuDNN times its kernels anew for each shape, which only pays over many batches of one size.
    pays = training and reader.labels != "objects" and not reader.as_given and not trainer.deterministic
    benchmark = pays if trainer.cudnn_benchmark is None else trainer.cudnn_benchmark
    return Switches(threads, trainer.deterministic, trainer.tf32, benchmark)


def build_experiment(
    config: Config, data: Data, place: Placement, earlier: EarlierRun | None = None, resumed: Checkpoint | None = None
) -> Experiment:
    """With `resumed`, no weights are fetched and the recorded normalisation is kept."""
    train, task = data.splits["train"], build_task(config, data.classes)
    if task.label_kind and train.label_kind not in (None, task.label_kind):
        raise UserError(f"The task takes labels of the kind {task.label_kind}, but the data's are {train.label_kind}.")
    model, preprocessing, weights = _initial_model(config, data, task, earlier, resumed)
    _prepare_batchnorm(config, model, place)
    place_model(config, model, place.device)

    order = _build_order(config, train)
    workers = build_workers(config, place, order.clock.total_steps * order.clock.batch_size // place.world.size)
    cache_mb = config.node("data").get("cache_mb")
    cache_mb = hardware.choose_cache_mb(place) if cache_mb is None else cache_mb
    share = cache_mb / sum(len(data.splits[name]) for name in ("train", "val"))  # for each image
    loader = _loader(config, train, preprocessing, task, place, workers, True, share * len(train))
    train_batches = TrainBatches(
        loader, order, config.seed, config.trainer.accumulate, place.world.rank, place.world.size, train.name
    )
    eval_batches = {
        name: build_eval_batches(
            config, split, preprocessing, task, place, workers, share * len(split) * (name == "val")
        )
        for name, split in data.splits.items()
        if name != "train"
    }

    metric = config.monitor.metric or (task.monitor if task.monitor.startswith("val") else f"val/{task.monitor}")
    monitor = Monitor(metric, config.monitor.mode or natural_mode(metric), config.monitor.patience)
    resolved = {"monitor.metric": monitor.metric, "monitor.mode": monitor.mode}
    trainer = config.trainer
    return Experiment(
        config.with_values(resolved | ({"model.pretrained": weights.id} if weights else {})),
        data,
        preprocessing,
        _build_state(config, model, task, train_batches, place),
        train_batches,
        eval_batches,
        Precision(trainer.eval_amp, place.device),
        monitor,
        Cadence(trainer.log_every_steps, trainer.eval_every_epochs, trainer.checkpoint_every_steps),
        workers,
    )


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
    if _channels_last(config, device):
        for module in model.modules():  # the whole model's .to() refuses 3-d convolutions
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_task(config: Config, classes: list[str]) -> Task:
    node = config.node("task")
    task = targets.build(node, "task", classes=classes, num_classes=len(classes))
    if not isinstance(task, Task):
        raise UserError(f"task._target_={node['_target_']} must be a subclass of runner.Task.")
    return task


def build_workers(config: Config, place: Placement, images: int) -> Workers:
    count = config.data.workers
    count = hardware.choose_workers(place, images) if count is None else count
    return Workers(count, pin_memory=place.device.type == "cuda")


def build_eval_batches(
    config: Config,
    split: Split,
    preprocessing: Preprocessing,
    task: Task,
    place: Placement,
    workers: Workers,
    cache_mb: float = 0,
) -> EvalBatches:
    # Not divided by the ranks: a batch's rounding, and so the score, must not depend on them.
    size = config.data.eval_batch_size or max(1, min(128, config.data.batch_size // config.trainer.accumulate))
    return EvalBatches(_loader(config, split, preprocessing, task, place, workers, False, cache_mb), size)


def build_loggers(
    config: Config, run_dir: Path, labels: dict[str, Any], sweep_dir: Path | None, start_step: int
) -> Loggers:
    offered = {"run_dir": run_dir, "run_name": config.name, "config": redact(config.settings) | labels}
    loggers = {}
    for name, node in config.node("logger").items():
        try:
            is_ours = targets.shipped_parent(node, f"logger.{name}")
            ours = {"sweep_dir": sweep_dir, "start_step": start_step} if is_ours else {}
            loggers[name] = targets.build(node, f"logger.{name}", **offered, **ours)
        except Exception as error:
            if not entry_of("logger", node) or isinstance(error, UserError):
                Loggers(loggers).close(Status.FAILED)
                raise
            log.warning(f"The {name} logger could not start and is off; metrics.jsonl has every row. ({error!r})")
    return Loggers(loggers)


def build_clock(config: Config, pass_length: int) -> Clock:
    trainer = config.trainer
    return Clock.plan(
        pass_length,
        config.data.batch_size,
        epochs=trainer.epochs,
        max_steps=trainer.max_steps,
        steps_per_epoch=trainer.steps_per_epoch,
    )


def build_schedule(config: Config, clock: Clock) -> Schedule:
    return make_schedule(clock, **config.node("scheduler"))


def _initial_model(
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


def _prepare_batchnorm(config: Config, model: nn.Module, place: Placement) -> None:
    if config.trainer.sync_bn and place.world.size > 1:
        if place.device.type != "cuda":
            raise UserError("trainer.sync_bn works on CUDA only. Set trainer.sync_bn=false.")
        synchronise_batchnorm(model)
    if not freeze_batchnorm(model, config.trainer.freeze_bn) and config.trainer.freeze_bn != "none":
        log.warning("trainer.freeze_bn has no effect: the model has no BatchNorm layer that trains.")


def _build_order(config: Config, train: Split) -> Order:
    node = {key: value for key, value in config.node("sampler").items() if key != "group_by_aspect"}
    offered = {"size": len(train), "batch_size": config.data.batch_size, "seed": config.seed}
    sampler = targets.build(node, "sampler", labels=targets.Lazy(train.labels), **offered)
    if not hasattr(sampler, "order") or not hasattr(sampler, "__len__") or not len(sampler):
        raise UserError(f"{node['_target_']} is not a sampler: it needs order(epoch) and a len() above 0.")
    shapes = train.aspect_ratios() if config.sampler.group_by_aspect else None
    return Order(sampler, build_clock(config, len(sampler)), len(train), shapes)


def _build_state(config: Config, model: nn.Module, task: Task, batches: TrainBatches, place: Placement) -> TrainState:
    clock = batches.order.clock
    trainer, node = config.trainer, config.node("optimizer")
    groups = group_parameters(model, node.get("weight_decay"), **asdict(config.param_groups))
    if drifting := drifting_batchnorm(model):
        log.warning(
            f"The weights of {len(drifting)} BatchNorm layer(s) are frozen, such as {drifting[0]}, but their running "
            "statistics still follow your data. To keep those too, set trainer.freeze_bn=stats."
        )
    entry = entry_of("optimizer", node)
    fusable = entry and not (
        mps.breaks_fused_steps(place.device, trainer.amp) or node.get("foreach") or node.get("dampening")
    )
    try:
        inner = targets.build(node, "optimizer", torch_groups(groups), **({"fused": True} if fusable else {}))
    except ValueError as error:
        raise UserError(f"{node['_target_']} refuses its settings: {error}") from error
    precision = Precision(trainer.amp, place.device, trainer.initial_loss_scale)
    if precision.emulated:
        log.info(
            f"This CPU has no {precision.name} instructions, so convolutions and matrix products run in fp32 and are "
            f"rounded to {precision.name}."
        )
    if precision.emulated_by_cuda:
        log.warning(
            "This GPU only emulates bf16, so it is no faster than fp32. trainer.amp=fp16 uses its tensor cores."
        )
    if precision.emulated and trainer.compile:
        log.warning(f"trainer.compile has no effect with {precision.name} on this CPU.")
    optimizer = Optimizer(inner, groups, config.lr_scale, Clipping(**asdict(trainer.clip)))
    if entry and entry.uses_bf16 and place.device.type == "cpu":
        optimizer.kernels = Precision("bf16", place.device).kernels
    batches_from = partial(batches.from_step, in_process=True)
    return TrainState(
        model=model,
        task=task,
        optimizer=optimizer,
        schedule=build_schedule(config, clock),
        precision=precision,
        ema=Ema(model, trainer.ema_decay) if trainer.ema_decay else None,
        clock=clock,
        world=place.world,
        seed=config.seed,
        offered=OfferedWeights(model, optimizer, task, precision, batches_from) if optimizer.offers_weights else None,
        compile=trainer.compile and not precision.emulated,
        find_unused=place.world.size > 1 and _must_find_unused(config, model, task, precision, batches),
    )


def _must_find_unused(
    config: Config, model: nn.Module, task: Task, precision: Precision, batches: TrainBatches
) -> bool:
    if config.trainer.find_unused_parameters is not None:
        return config.trainer.find_unused_parameters
    # Without that search DDP also reorders its buckets after the first step. That changes the order of
    # addition over three or more ranks, so a resumed run would differ in the last bit.
    if batches.ranks > 2 and (precision.device.type == "cpu" or config.trainer.deterministic):
        return True
    family = entry_of("model", config.node("model"))
    if not (family and family.fixed_graph and entry_of("task", config.node("task"))):
        return True
    with closing(batches.from_step(0, in_process=True)) as steps:
        return has_unused_parameters(model, task, precision, next(steps)[0])


def _channels_last(config: Config, device: torch.device) -> bool:
    if mps.breaks_channels_last(device):
        if config.trainer.channels_last:
            raise UserError("Before torch 2.14, trainer.channels_last gives wrong gradients on MPS. Leave it null.")
        return False
    if config.trainer.channels_last is not None:
        return config.trainer.channels_last
    # A user's model may call .view() on a convolution's output, which this layout breaks.
    entry = entry_of("model", config.node("model"))
    return bool(entry and entry.channels_last)


def _loader(
    config: Config,
    split: Split,
    preprocessing: Preprocessing,
    task: Task,
    place: Placement,
    workers: Workers,
    training: bool,
    cache_mb: float,
) -> Loader:
    view = data_options(
        View,
        config,
        preprocessing=preprocessing,
        device=place.device,
        channels_last=_channels_last(config, place.device),
        training=training,
        augment=config.data.augment if training else "none",
        cache_mb=cache_mb,
    )
    collate = None if type(task).collate is Task.collate else task.collate
    return Loader(split.dataset(view), collate, place.device, workers)
