"""Builds the objects that a training step uses: the task, optimizer, schedule and precision."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial

from torch import nn

from runner.clock import Clock
from runner.config import targets
from runner.config.catalog import entry_of, reader_of
from runner.config.schema import Config
from runner.data.splits import Split
from runner.errors import UserError
from runner.loading.batches import TrainBatches
from runner.models.batchnorm import drifting_batchnorm
from runner.tasks.task import Task
from runner.training import mps
from runner.training.ema import Ema
from runner.training.eval_weights import EvalWeights
from runner.training.hardware import Placement
from runner.training.optimizer import Clipping, Optimizer, torch_groups
from runner.training.param_groups import group_parameters
from runner.training.precision import Precision
from runner.training.schedules import Schedule, make_schedule
from runner.training.state import TrainState
from runner.training.torch_flags import TorchFlags
from runner.training.unused import has_unused_parameters

log = logging.getLogger(__name__)


def build_task(config: Config, classes: list[str], train: Split | None = None) -> Task:
    node = config.node("task")
    weighs = train is not None and node.get("class_weights") == "balanced"
    fractions = {}
    if train is not None and weighs:
        fractions["class_shares"] = targets.Lazy(lambda: train.class_counts() / len(train))
    if weighs and config.node("sampler")["_target_"].endswith(".BalancedSampler"):
        log.warning(
            "task.class_weights and sampler=balanced each make up for the rare classes, so together they overdo it."
        )
    task = targets.build(node, "task", classes=classes, num_classes=len(classes), **fractions)
    if not isinstance(task, Task):
        raise UserError(f"task._target_={node['_target_']} must be a subclass of runner.Task.")
    return task


def require_fit(task: Task, split: Split) -> None:
    """Raises UserError if the task takes another kind of label than the split has."""
    if task.label_kind and split.label_kind not in (None, task.label_kind):
        fitting = {"class": "classification", "tags": "multilabel", "objects": "detection"}[split.label_kind]
        raise UserError(
            f"The task takes labels of the kind {task.label_kind}, but the data's are {split.label_kind}. They go with "
            f"task={fitting}."
        )


def build_torch_flags(config: Config, threads: int, training: bool = True) -> TorchFlags:
    trainer, reader = config.trainer, reader_of(config.settings)
    # cuDNN times its kernels anew for each shape, which only pays over many batches of one size.
    pays = (
        training
        and not trainer.probe
        and reader.labels != "objects"
        and not reader.as_given
        and not trainer.deterministic
    )
    benchmark = pays if trainer.cudnn_benchmark is None else trainer.cudnn_benchmark
    return TorchFlags(threads, trainer.deterministic, trainer.tf32, benchmark)


def build_schedule(config: Config, clock: Clock) -> Schedule:
    return make_schedule(clock, **config.node("scheduler"))


def build_state(
    config: Config, model: nn.Module, head: Callable[[], set[str]], task: Task, batches: TrainBatches, place: Placement
) -> TrainState:
    clock = batches.order.clock
    trainer, node = config.trainer, config.node("optimizer")
    groups = group_parameters(model, node.get("weight_decay"), **asdict(config.param_groups), head=head)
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
            f"This CPU has no {precision.name} instructions for training, so convolutions and matrix products run in "
            f"fp32 and are rounded to {precision.name}."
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
        eval_weights=EvalWeights(model, optimizer, task, precision, batches_from) if optimizer.offers_weights else None,
        compile=trainer.compile and not precision.emulated,
        find_unused=place.world.size > 1 and _must_find_unused(config, model, task, precision, batches),
    )


def _must_find_unused(
    config: Config, model: nn.Module, task: Task, precision: Precision, batches: TrainBatches
) -> bool:
    """Returns whether DDP must search for unused parameters at each step."""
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
