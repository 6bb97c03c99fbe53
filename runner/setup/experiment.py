"""Puts all the parts of a run together, as a plain function of what was resolved."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from runner.config.schema import Config
from runner.config.secrets import redact
from runner.data.assembly import Data
from runner.data.preprocessing import Preprocessing
from runner.errors import UserError
from runner.loading.batches import EvalBatches, TrainBatches
from runner.loading.workers import Workers
from runner.setup.batches import Feeder, build_order, build_workers
from runner.setup.head_fit import fit_head
from runner.setup.layout import channels_last, passes_the_trial, place_model
from runner.setup.length import account_for_length, build_cadence
from runner.setup.model import initial_model, prepare_batchnorm
from runner.setup.optimizer import breaks_on_channels_last
from runner.setup.resolve import Resolved
from runner.setup.state import build_state, build_task
from runner.storage.records import CheckpointHeader
from runner.tasks.builtin import adapt_model
from runner.training import hardware
from runner.training.cadence import Cadence
from runner.training.hardware import Placement
from runner.training.monitor import Monitor
from runner.training.precision import Precision
from runner.training.state import TrainState


@dataclass
class Experiment:
    config: Config
    reasons: dict[str, str]  # This says why each value that was left open is what it is.
    data: Data
    feeder: Feeder
    state: TrainState
    train_batches: TrainBatches
    eval_batches: dict[str, EvalBatches]
    eval_precision: Precision
    monitor: Monitor
    cadence: Cadence
    definition: dict[str, Any] | None  # This describes a model that its config alone cannot build.

    @property
    def preprocessing(self) -> Preprocessing:
        return self.feeder.preprocessing

    @property
    def workers(self) -> Workers:
        """The loader's workers, which the experiment's owner must close."""
        return self.feeder.workers

    @property
    def channels_last(self) -> bool:
        return self.feeder.channels_last

    def checkpoint_header(self) -> CheckpointHeader:
        return CheckpointHeader(
            config=redact(self.config.settings),
            classes=self.data.classes,
            class_details=self.data.splits["train"].details(),
            preprocessing=asdict(self.preprocessing),
            data=self.data.description(),
            channels_last=self.channels_last,
            definition=self.definition,
        )


def build_experiment(resolved: Resolved, place: Placement) -> Experiment:
    config, data = resolved.config, resolved.data
    train, trainer = data.splits["train"], config.trainer
    task = build_task(config, data.classes, train)
    built, preprocessing = initial_model(resolved, task)
    adapt_model(task, built.model, preprocessing)
    prepare_batchnorm(config, built.model, place)
    order = build_order(config, train)

    workers = build_workers(config, place, order.clock.total_steps * order.clock.batch_size // place.world.size)
    feeder = Feeder(config, preprocessing, task, place, workers, channels_last=False)
    works = resolved.resumed.channels_last if resolved.resumed else passes_the_trial(built.model, feeder, train, order)
    layout = channels_last(config, place.device, works)
    if layout and breaks_on_channels_last(config):
        if trainer.channels_last:
            raise UserError("This optimizer fails on channels-last weights. Leave trainer.channels_last null.")
        layout = False
    feeder = replace(feeder, channels_last=layout)
    place_model(built.model, place.device, feeder.channels_last)
    if trainer.head_fit_images and config.is_pretrained and not (config.init_from or trainer.probe or resolved.resumed):
        fit_head(built.model, built.head(), feeder, train, order, trainer.head_fit_images)

    cache_mb = config.node("data").get("cache_mb")
    cache_mb = hardware.choose_cache_mb(place) if cache_mb is None else cache_mb
    mb_per_image = cache_mb / (len(train) + len(data.splits["val"]))
    train_batches = feeder.training(train, order, mb_per_image * len(train))
    eval_batches = {
        name: feeder.evaluation(split, mb_per_image * len(split) if name == "val" else 0)
        for name, split in data.splits.items()
        if name != "train"
    }
    assert config.monitor.metric and config.monitor.mode
    return Experiment(
        config,
        resolved.reasons | account_for_length(trainer, order.clock),
        data,
        feeder,
        build_state(config, built.model, built.head, task, train_batches, place),
        train_batches,
        eval_batches,
        Precision(trainer.eval_amp, place.device),
        Monitor(config.monitor.metric, config.monitor.mode, config.monitor.patience),
        build_cadence(trainer, order.clock),
        resolved.definition,
    )
