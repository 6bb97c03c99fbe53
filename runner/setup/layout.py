"""Chooses a model's memory layout, and puts the model on its device. Convolutions are faster in channels-last."""

import copy
import logging
from contextlib import closing
from dataclasses import replace

import torch
from torch import nn

from runner.config.schema import Config
from runner.data.splits import Split
from runner.errors import UserError
from runner.loading.order import Order
from runner.loading.workers import Workers
from runner.setup.batches import Feeder
from runner.tasks.kinds import can_predict_training_batches
from runner.training import mps
from runner.training.precision import Precision

log = logging.getLogger(__name__)

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)


def channels_last(config: Config, device: torch.device, known_to_work: bool = False) -> bool:
    """Returns whether the model and its batches use the channels-last layout.

    A user's model may call .view() on a convolution's output, which this layout breaks. So it must be `known_to_work`,
    from a trial or from its checkpoint. The config's key stays null, which keeps runs of both layouts in one arm.
    """
    if mps.breaks_channels_last(device):
        if config.trainer.channels_last:
            raise UserError("Before torch 2.14, trainer.channels_last gives wrong gradients on MPS. Leave it null.")
        return False
    if config.trainer.channels_last is not None:
        return config.trainer.channels_last
    return known_to_work or config.entries.model.channels_last


def passes_the_trial(model: nn.Module, feeder: Feeder, train: Split, order: Order) -> bool:
    """Returns whether a copy of the user's own model takes the first batch in channels-last, on every rank.

    Nothing is timed, so the answer is always the same.
    """
    config, device, task = feeder.config, feeder.place.device, feeder.task
    is_open = config.trainer.channels_last is None and not config.entries.model.is_builtin
    convolves = any(isinstance(module, _CONVOLUTIONS) for module in model.modules())
    if not (is_open and convolves) or config.trainer.probe or mps.breaks_channels_last(device):
        return False
    precision, failed = Precision(config.trainer.amp, device), False
    try:
        place_model(twin := copy.deepcopy(model), device, True)
        batches = replace(feeder, workers=Workers(0), channels_last=True).training(train, order)
        with closing(batches.from_step(0, in_process=True)) as steps, precision.kernels():
            batch = next(steps)[0]
            with precision.autocast():
                first, *others = task.losses(twin.train(), task.augment(batch, 0)).values()
            sum(others, first).backward()
            if can_predict_training_batches(task):
                with torch.no_grad():
                    task.predict(twin.eval(), batch)
    except Exception as error:  # If the layout is not at fault, the first step will raise this again.
        message = f"The model keeps its own memory layout, because channels-last raised {error!r}."
        log.info(message, extra={"file_only": True})
        failed = True
    return not feeder.place.world.largest(int(failed))[0]


def place_model(model: nn.Module, device: torch.device, in_channels_last: bool) -> None:
    model.to(device)
    if mps.breaks_roi_align(device):
        mps.pool_on_the_cpu(model, device)
    if in_channels_last:
        for module in model.modules():  # Calling .to() on the whole model would fail on 3-d convolutions.
            if isinstance(module, _CONVOLUTIONS):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
