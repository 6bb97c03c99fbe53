"""Builds the workers, loaders and sample order that turn splits into batches on the training device."""

from dataclasses import dataclass

from runner.clock import Clock
from runner.config import targets
from runner.config.schema import Config
from runner.data.datasets import View
from runner.data.preprocessing import Preprocessing, Sizes
from runner.data.splits import Split
from runner.errors import UserError
from runner.loading.batches import EvalBatches, Loader, TrainBatches
from runner.loading.order import Order
from runner.loading.workers import Workers
from runner.setup.data import data_options
from runner.setup.transforms import build_transforms
from runner.tasks.task import Task
from runner.training import hardware
from runner.training.hardware import Placement

_CACHE_DISK = 0.5  # The rest of the disk stays free for checkpoints.


@dataclass(frozen=True)
class Feeder:
    """Makes any split's batches in the form that one model takes."""

    config: Config
    preprocessing: Preprocessing
    task: Task
    place: Placement
    workers: Workers
    channels_last: bool

    def training(self, split: Split, order: Order, cache_mb: float = 0) -> TrainBatches:
        config, world = self.config, self.place.world
        loader, images = self._loader(split, True, cache_mb), split.training_samples(data_options(Sizes, config)).images

        def name(sample: int) -> str:
            return split.name(int(images[sample]))

        accumulate = config.trainer.micro_batches
        return TrainBatches(loader, order, config.seed, accumulate, world.rank, world.size, name)

    def evaluation(self, split: Split, cache_mb: float = 0) -> EvalBatches:
        return EvalBatches(self._loader(split, False, cache_mb), eval_batch_size(self.config))

    def _loader(self, split: Split, training: bool, cache_mb: float) -> Loader:
        listed = targets.runners_data_keys(self.config.node("data")).get("transforms", [])
        view = data_options(
            View,
            self.config,
            preprocessing=self.preprocessing,
            device=self.place.device,
            channels_last=self.channels_last,
            training=training,
            augment=self.config.data.augment if training else "none",
            transforms=build_transforms(listed) if training else [],
            cache_mb=cache_mb,
            cache_disk=_CACHE_DISK / self.place.processes,
        )
        collate = None if type(self.task).collate is Task.collate else self.task.collate
        return Loader(split.dataset(view), collate, self.place.device, self.workers)


def build_workers(config: Config, place: Placement, images: int) -> Workers:
    count = config.data.workers
    if count is None:
        micro_batch = config.data.batch_size // (config.trainer.micro_batches * place.world.size)
        batch_mb = max(micro_batch, eval_batch_size(config)) * config.data.image_bytes() / 2**20
        count = hardware.choose_workers(place, images, batch_mb)
    return Workers(count, pin_memory=place.device.type == "cuda")


def eval_batch_size(config: Config) -> int:
    # The size is not divided by the number of ranks: it affects rounding, and the score must not depend on them.
    return config.data.eval_batch_size or max(1, min(128, config.data.batch_size // config.trainer.micro_batches))


def build_clock(config: Config, pass_length: int) -> Clock:
    return config.trainer.clock(pass_length, config.data.batch_size)


def build_order(config: Config, train: Split) -> Order:
    node = {key: value for key, value in config.node("sampler").items() if key != "group_by_aspect"}
    samples = train.training_samples(data_options(Sizes, config))
    arguments = {"size": len(samples.images), "batch_size": config.data.batch_size, "seed": config.seed}
    sampler = targets.build(node, "sampler", labels=targets.Lazy(samples.labels), images=samples.images, **arguments)
    if not hasattr(sampler, "order") or not hasattr(sampler, "__len__") or not len(sampler):
        raise UserError(f"{node['_target_']} is not a sampler: it needs order(epoch) and a len() above 0.")
    shapes = samples.aspect_ratios() if config.sampler.group_by_aspect else None
    return Order(sampler, build_clock(config, len(sampler)), len(samples.images), shapes)
