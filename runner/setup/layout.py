"""Finds out whether a model of the user's own can take the channels-last layout, in which convolutions are faster."""

import copy
import logging
from collections.abc import Callable
from contextlib import closing

import torch
from torch import nn

from runner.config.catalog import entry_of
from runner.config.schema import Config
from runner.loading.batches import TrainBatches
from runner.setup.model import place_model
from runner.storage.checkpoints import Checkpoint
from runner.tasks.task import Task
from runner.training import mps
from runner.training.precision import Precision

log = logging.getLogger(__name__)


def in_channels_last(config: Config) -> Config:
    return config.with_values({"trainer.channels_last": True})


def with_recorded_layout(config: Config, checkpoint: Checkpoint, device: torch.device) -> Config:
    """Returns the config with channels-last turned on, if the checkpoint used it and the key is null.

    The layout is recorded in the checkpoint and not in the run's config, where the key stays null. That keeps runs with
    and without a recorded layout in one arm.
    """
    follows = checkpoint.get("channels_last") and config.trainer.channels_last is None
    return in_channels_last(config) if follows and not mps.breaks_channels_last(device) else config


def with_tried_layout(
    config: Config, model: nn.Module, task: Task, device: torch.device, batches: Callable[[Config], TrainBatches]
) -> Config:
    """Returns the config with channels-last turned on, if a copy of the model can take the first batch in it.

    Otherwise it returns the same config object. Nothing is timed, so the choice is always the same.
    """
    is_open = config.trainer.channels_last is None and not entry_of("model", config.node("model"))
    convolves = any(isinstance(module, nn.Conv2d | nn.ConvTranspose2d) for module in model.modules())
    if not (is_open and convolves) or config.trainer.probe or mps.breaks_channels_last(device):
        return config
    tried, precision = in_channels_last(config), Precision(config.trainer.amp, device)
    try:
        place_model(tried, twin := copy.deepcopy(model), device)
        with closing(batches(tried).from_step(0, in_process=True)) as steps, precision.kernels():
            batch = next(steps)[0]
            with precision.autocast():
                first, *others = task.losses(twin.train(), task.augment(batch, 0)).values()
            sum(others, first).backward()
            if task.label_kind != "objects":  # A detector's evaluation batches have another form.
                with torch.no_grad():
                    task.predict(twin.eval(), batch)
    except Exception as error:  # If the layout is not at fault, the first step will raise this again.
        log.info(
            f"The model keeps its own memory layout, because channels-last raised {error!r}.", extra={"file_only": True}
        )
        return config
    return tried
