"""Builds the objects that a training step uses: the task, optimizer, schedule and precision."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial

from torch import nn

from runner.clock import Clock
from runner.config import builtin, targets
from runner.config.schema import Config
from runner.config.tree import without
from runner.data.splits import Split
from runner.errors import UserError, doubt
from runner.loading.batches import TrainBatches
from runner.models.batchnorm import freeze_batchnorm, freeze_statistics_with_weights
from runner.seeds import derive, seed_globals
from runner.setup.optimizer import build_optimizer
from runner.tasks.kinds import require_fit
from runner.tasks.task import Task
from runner.training.ema import Ema
from runner.training.eval_weights import EvalWeights
from runner.training.hardware import Placement
from runner.training.param_groups import group_parameters
from runner.training.precision import Precision
from runner.training.schedules import Schedule, checked_schedule, make_schedule
from runner.training.state import TrainState
from runner.training.torch_flags import TorchFlags
from runner.training.unused import has_unused_parameters
from runner.training.watching import Watcher, Watchers

log = logging.getLogger(__name__)


def build_task(config: Config, classes: list[str], train: Split | None = None) -> Task:
    node, attributes = config.node("task"), {}
    if not config.entries.task.is_builtin and (parent := targets.builtin_parent(node, "task")):
        # A subclass need not take those of its parent's keys that are attributes, null or at their defaults.
        defaults, names = builtin.defaults_of(parent), getattr(targets.locate(node, "task"), "attribute_keys", ())
        lacked = [key for key in parent.keys.model_fields if key in node and not targets.may_take(node, "task", key)]
        attributes = {key: node[key] for key in lacked if key in names and node[key] is not None}
        node = without(node, [key for key in lacked if key in attributes or node[key] in (defaults[key], None)])
    elif not config.entries.task.is_builtin:  # Nor need any other task take a built-in task's key that is off.
        off = [key for key in node if node[key] is False and f"task.{key}" in builtin.known_keys()]
        node = without(node, [key for key in off if not targets.accepts(node, "task", key)])
    fractions = {}
    if train is not None:
        seed_globals(derive("data"))  # A task that draws random numbers is then the same in each invocation.
        if node.get("class_weights") == "balanced":
            fractions["class_shares"] = targets.Lazy(lambda: train.class_counts() / len(train))
    task = targets.build(node, "task", classes=classes, num_classes=len(classes), **fractions)
    if not isinstance(task, Task):
        raise UserError(f"task._target_={node['_target_']} must be a subclass of runner.Task.")
    vars(task).update(attributes)
    if train is not None:
        require_fit(task, train)
    return task


def build_torch_flags(config: Config, threads: int, training: bool = True) -> TorchFlags:
    trainer = config.trainer
    # cuDNN times its kernels anew for each shape, which only pays over many batches of one size.
    pays = training and config.data.one_shape and not trainer.probe and not trainer.deterministic
    benchmark = pays if trainer.cudnn_benchmark is None else trainer.cudnn_benchmark
    return TorchFlags(threads, trainer.deterministic, trainer.tf32, benchmark)


def build_schedule(config: Config, clock: Clock) -> Schedule:
    node = config.node("scheduler")
    if "_target_" not in node:
        return make_schedule(clock, **node)
    if not targets.accepts(node, "scheduler", "step"):
        raise UserError(
            f"scheduler._target_={node['_target_']} must be a function of `step` and `total_steps` that returns the "
            "factor of the lr, and it has no argument `step`. For epochs, name `steps_per_epoch` too and divide by it."
        )
    known = {"step": 0, "total_steps": clock.total_steps, "steps_per_epoch": clock.steps_per_epoch}
    function = targets.bound(node, "scheduler", **known)
    schedule = checked_schedule(lambda step: function(step=step), node["_target_"])
    schedule(0)
    schedule(clock.total_steps - 1)  # A mistake at either end shows before training starts.
    return schedule


def build_state(
    config: Config, model: nn.Module, head: Callable[[], set[str]], task: Task, batches: TrainBatches, place: Placement
) -> TrainState:
    clock = batches.order.clock
    trainer, node = config.trainer, config.node("optimizer")
    if config.node("task").get("class_weights") == "balanced" and config.entries.sampler.file == "balanced":
        both = "task.class_weights=balanced and sampler=balanced each make up for the rare classes"
        doubt(f"{both}, so together they favour them. Set only one.", config.allow_doubts, log)
    rules = dict(config.param_groups)
    if not config.is_pretrained:  # A recipe's frozen blocks would stay random.
        rules["freeze_blocks"] = None
    groups = group_parameters(model, node.get("weight_decay"), **rules, head=head)
    if trainer.freeze_bn == "auto":
        freeze_statistics_with_weights(model)
        if trainer.head_fit_images and config.is_pretrained and not trainer.probe:
            freeze_batchnorm(model, "stats")  # Other statistics would move the features that the head was fitted to.
    optimizer = build_optimizer(config, groups, place.device)
    precision = Precision(trainer.amp, place.device, trainer.initial_loss_scale)
    if precision.emulated:
        log.info(
            f"This CPU has no {precision.name} instructions for training, so convolutions and matrix products run in "
            f"fp32 and are rounded to {precision.name}."
        )
    if precision.emulated_by_cuda:
        log.info("This GPU only emulates bf16, so it is no faster than fp32. trainer.amp=fp16 uses its tensor cores.")
    if precision.emulated and trainer.compile:
        log.info(f"trainer.compile has no effect with {precision.name} on this CPU.")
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
        eval_weights=EvalWeights(model, optimizer, task, precision, batches_from)
        if optimizer.has_eval_weights
        else None,
        watchers=_build_watchers(config),
        compile=trainer.compile and not precision.emulated,
        find_unused=place.world.size > 1 and _must_find_unused(config, model, task, precision, batches),
    )


def _build_watchers(config: Config) -> Watchers:
    watchers = {name: targets.build(node, f"watch.{name}") for name, node in config.node("watch").items()}
    for name, watcher in watchers.items():
        if not isinstance(watcher, Watcher):
            raise UserError(f"watch.{name}._target_ must be a subclass of runner.Watcher.")
    return Watchers(watchers)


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
    if not (config.entries.model.fixed_graph and config.entries.task.is_builtin):
        return True
    with closing(batches.from_step(0, in_process=True)) as steps:
        return has_unused_parameters(model, task, precision, next(steps)[0])
