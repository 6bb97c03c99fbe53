"""Builds the workers, loaders and sample order that turn splits into batches on the training device."""

import torch

from runner.clock import Clock
from runner.config import targets
from runner.config.catalog import entry_of
from runner.config.schema import Config
from runner.data.preprocessing import Preprocessing, View
from runner.data.splits import Split
from runner.errors import UserError
from runner.loading.batches import EvalBatches, Loader
from runner.loading.order import Order
from runner.loading.workers import Workers
from runner.setup.data import data_keys, data_options
from runner.setup.transforms import build_transforms
from runner.tasks.task import Task
from runner.training import hardware, mps
from runner.training.hardware import Placement

_USUAL_SIDE = 224  # This is assumed for a user's dataset that states no image size.


def build_workers(config: Config, place: Placement, images: int) -> Workers:
    count = config.data.workers
    count = hardware.choose_workers(place, images, _batch_mb(config, place)) if count is None else count
    return Workers(count, pin_memory=place.device.type == "cuda")


def _batch_mb(config: Config, place: Placement) -> float:
    """Estimates the size in MB of the largest batch that a worker sends, without reading an image."""
    keys = data_keys(config)
    images = max(config.data.batch_size // (config.trainer.accumulate * place.world.size), _eval_batch_size(config))
    sides = [side for name in ("image_size", "eval_size") if isinstance(side := keys.get(name), int)]
    side = max(sides, default=_USUAL_SIDE)
    longer_side = (keys["max_size"] or side * 5 // 3) if "max_size" in keys else side
    pixels = side * longer_side * max(keys.get("scale_range") or [1]) ** 2
    # The runner's own datasets, which all have `transforms`, send bytes. A user's is taken to send floats.
    return images * pixels * 3 * (1 if "transforms" in keys else 4) / 2**20


def _eval_batch_size(config: Config) -> int:
    # The size is not divided by the number of ranks: it affects rounding, and the score must not depend on them.
    return config.data.eval_batch_size or max(1, min(128, config.data.batch_size // config.trainer.accumulate))


def build_eval_batches(
    config: Config,
    split: Split,
    preprocessing: Preprocessing,
    task: Task,
    place: Placement,
    workers: Workers,
    cache_mb: float = 0,
) -> EvalBatches:
    loader = build_loader(config, split, preprocessing, task, place, workers, False, cache_mb)
    return EvalBatches(loader, _eval_batch_size(config))


def build_loader(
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
        channels_last=channels_last(config, place.device),
        training=training,
        augment=config.data.augment if training else "none",
        transforms=build_transforms(data_keys(config).get("transforms", [])) if training else [],
        cache_mb=cache_mb,
    )
    collate = None if type(task).collate is Task.collate else task.collate
    return Loader(split.dataset(view), collate, place.device, workers)


def channels_last(config: Config, device: torch.device) -> bool:
    """Returns whether the model and its batches use the channels-last memory layout."""
    if mps.breaks_channels_last(device):
        if config.trainer.channels_last:
            raise UserError("Before torch 2.14, trainer.channels_last gives wrong gradients on MPS. Leave it null.")
        return False
    if config.trainer.channels_last is not None:
        return config.trainer.channels_last
    # A user's model may call .view() on a convolution's output, which this layout breaks.
    entry = entry_of("model", config.node("model"))
    return bool(entry and entry.channels_last)


def build_clock(config: Config, pass_length: int) -> Clock:
    trainer = config.trainer
    return Clock.plan(
        pass_length,
        config.data.batch_size,
        epochs=trainer.epochs,
        max_steps=trainer.max_steps,
        steps_per_epoch=trainer.steps_per_epoch,
    )


def build_order(config: Config, train: Split) -> Order:
    node = {key: value for key, value in config.node("sampler").items() if key != "group_by_aspect"}
    arguments = {"size": len(train), "batch_size": config.data.batch_size, "seed": config.seed}
    sampler = targets.build(node, "sampler", labels=targets.Lazy(train.labels), **arguments)
    if not hasattr(sampler, "order") or not hasattr(sampler, "__len__") or not len(sampler):
        raise UserError(f"{node['_target_']} is not a sampler: it needs order(epoch) and a len() above 0.")
    shapes = train.aspect_ratios() if config.sampler.group_by_aspect else None
    return Order(sampler, build_clock(config, len(sampler)), len(train), shapes)
