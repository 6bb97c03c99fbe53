"""Puts all the parts of a run together."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runner.config import targets
from runner.config.catalog import entry_of
from runner.config.schema import Config
from runner.config.secrets import redact
from runner.data.assembly import Data
from runner.data.preprocessing import Preprocessing
from runner.errors import UserError
from runner.loading.batches import EvalBatches, TrainBatches
from runner.loading.workers import Workers
from runner.loggers.interface import Loggers
from runner.metrics import natural_mode
from runner.models.init_from import InitialRun
from runner.setup.batches import build_eval_batches, build_loader, build_order, build_workers, channels_last
from runner.setup.data import settle_labels
from runner.setup.layout import with_recorded_layout, with_tried_layout
from runner.setup.model import initial_model, place_model, prepare_batchnorm
from runner.setup.state import build_state, build_task, require_fit
from runner.status import Status
from runner.storage.checkpoints import Checkpoint
from runner.training import hardware
from runner.training.hardware import Placement
from runner.training.loop import Cadence
from runner.training.monitor import Monitor
from runner.training.precision import Precision
from runner.training.state import TrainState

log = logging.getLogger(__name__)


@dataclass
class Experiment:
    config: Config  # the config with every open value resolved
    data: Data
    preprocessing: Preprocessing
    state: TrainState
    train_batches: TrainBatches
    eval_batches: dict[str, EvalBatches]
    eval_precision: Precision
    monitor: Monitor
    cadence: Cadence
    workers: Workers  # The experiment's owner must close these.
    definition: dict[str, Any] | None  # This describes a model that its config alone cannot build.
    channels_last: bool

    def checkpoint_header(self) -> dict[str, Any]:
        """Returns all that evaluation and prediction need besides the weights, so that a checkpoint stands alone."""
        return {
            "config": redact(self.config.settings),
            "classes": self.data.classes,
            "class_details": self.data.splits["train"].details(),
            "preprocessing": asdict(self.preprocessing),
            "data": self.data.description(),
            "channels_last": self.channels_last,
        } | ({"definition": self.definition} if self.definition else {})


def build_experiment(
    config: Config, data: Data, place: Placement, earlier: InitialRun | None = None, resumed: Checkpoint | None = None
) -> Experiment:
    """Builds everything that the training loop needs. `earlier` is the run that `init_from` names.

    With a `resumed` checkpoint, no weights are fetched and the recorded normalisation is kept.
    """
    config, train = settle_labels(config, data), data.splits["train"]
    task = build_task(config, data.classes, train)
    require_fit(task, train)
    built = initial_model(config, data, task, earlier, resumed)
    config, model, preprocessing = built.config, built.model, built.preprocessing
    prepare_batchnorm(config, model, place)
    order = build_order(config, train)

    def batches_of(settings: Config, workers: Workers, cache_mb: float = 0, rank: int = 0) -> TrainBatches:
        loader = build_loader(settings, train, preprocessing, task, place, workers, True, cache_mb)
        return TrainBatches(loader, order, config.seed, config.trainer.accumulate, rank, place.world.size, train.name)

    if resumed:
        laid_out = with_recorded_layout(config, resumed, place.device)
    else:
        laid_out = with_tried_layout(config, model, task, place.device, lambda tried: batches_of(tried, Workers(0)))
        # All ranks need the same layout, so none uses channels-last if any of them has turned it down.
        if place.world.largest(int(laid_out is config))[0]:
            laid_out = config
    place_model(laid_out, model, place.device)

    workers = build_workers(config, place, order.clock.total_steps * order.clock.batch_size // place.world.size)
    cache_mb = config.node("data").get("cache_mb")
    cache_mb = hardware.choose_cache_mb(place) if cache_mb is None else cache_mb
    mb_per_image = cache_mb / sum(len(data.splits[name]) for name in ("train", "val"))
    train_batches = batches_of(laid_out, workers, mb_per_image * len(train), place.world.rank)
    eval_batches = {
        name: build_eval_batches(
            laid_out, split, preprocessing, task, place, workers, mb_per_image * len(split) if name == "val" else 0.0
        )
        for name, split in data.splits.items()
        if name != "train"
    }

    metric = config.monitor.metric or (task.monitor if task.monitor.startswith("val") else f"val/{task.monitor}")
    monitor = Monitor(metric, config.monitor.mode or natural_mode(metric), config.monitor.patience)
    resolved = {"monitor.metric": monitor.metric, "monitor.mode": monitor.mode}
    trainer = config.trainer
    return Experiment(
        config.with_values(resolved),
        data,
        preprocessing,
        build_state(config, model, built.head, task, train_batches, place),
        train_batches,
        eval_batches,
        Precision(trainer.eval_amp, place.device),
        monitor,
        Cadence(trainer.log_every_steps, trainer.eval_every_epochs, trainer.checkpoint_every_steps),
        workers,
        built.definition,
        channels_last(laid_out, place.device),
    )


def build_loggers(
    config: Config, run_dir: Path, labels: dict[str, Any], sweep_dir: Path | None, start_step: int
) -> Loggers:
    """Starts the loggers. A built-in one that fails is turned off with a warning, unless the error is the user's."""
    arguments = {"run_dir": run_dir, "run_name": config.name, "config": redact(config.settings) | labels}
    loggers = {}
    for name, node in config.node("logger").items():
        try:
            is_builtin = targets.builtin_parent(node, f"logger.{name}")
            builtin_arguments = {"sweep_dir": sweep_dir, "start_step": start_step} if is_builtin else {}
            loggers[name] = targets.build(node, f"logger.{name}", **arguments, **builtin_arguments)
        except Exception as error:
            if not entry_of("logger", node) or isinstance(error, UserError):
                Loggers(loggers).close(Status.FAILED)
                raise
            log.warning(f"The {name} logger could not start and is off; metrics.jsonl has every row. ({error!r})")
    return Loggers(loggers)
