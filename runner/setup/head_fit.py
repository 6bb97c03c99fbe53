"""Starts a pretrained classifier's head from a least-squares fit to the model's features.

A random head sends noise through the pretrained layers until it has learnt, which takes much of a short run. A fitted
one is as good as a probe before the first step, whatever the optimizer.
"""

import logging
from collections.abc import Collection
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import torch
from torch import nn

from runner.clock import ceil_div
from runner.data.splits import Split
from runner.loading.order import Order
from runner.setup.batches import Feeder
from runner.tasks.builtin import BuiltinTask
from runner.training.display import progress_bar
from runner.training.evaluation import predictions_of
from runner.training.precision import Precision

log = logging.getLogger(__name__)

_RIDGE = 3.0  # The penalty is this many times a feature's mean sum of squares, so their scale does not matter.
_MARGIN = 6.0  # The logit of a class that an image has is fitted to lie this far above that of one that it lacks.


def fit_head(model: nn.Module, head: Collection[str], feeder: Feeder, train: Split, order: Order, most: int) -> None:
    """Fits the entries that `head` names to at most `most` training images. Every rank must call this."""
    modules = [model.get_submodule(name) for name in sorted({entry.rpartition(".")[0] for entry in head})]
    layers = [one for one in modules if isinstance(one, nn.Linear) and one.out_features == len(train.classes)]
    if not layers or layers != modules or train.is_custom or not isinstance(feeder.task, BuiltinTask):
        log.info("The head keeps its start: only a linear classifier on the runner's own data and task is fitted.")
        return
    # They are those of the first steps, because the sampler may keep the run to a subset.
    steps = range(ceil_div(min(most, len(train)), order.clock.batch_size))
    images = train.take(np.unique(np.concatenate([order.indices(step) for step in steps])[:most]))
    log.info(f"Fitting the whole head anew to the features of {len(images):,} training image(s).")
    targets = torch.full((len(images), len(train.classes)), -_MARGIN / 2, dtype=torch.float64)
    for row, labels in zip(targets, images.labels(), strict=True):
        row[labels] = _MARGIN / 2
    inputs = _inputs_of(layers, model, feeder, images)
    if inputs is None:
        log.info("The head keeps its start, because it does not get one vector for each image.")
        return
    for layer, features in zip(layers, inputs, strict=True):
        _fit(layer, features.double(), targets)


def _inputs_of(layers: list[nn.Linear], model: nn.Module, feeder: Feeder, images: Split) -> list[torch.Tensor] | None:
    """Returns what each layer gets, with a row for each image. The ranks share the work, and all get the result."""
    world, batches = feeder.place.world, feeder.evaluation(images)
    mine: list[list[torch.Tensor]] = [[] for _ in layers]
    with ExitStack() as stack:
        stack.enter_context(closing(feeder.workers))  # They start again when training has added its loaders.
        for layer, seen in zip(layers, mine, strict=True):
            stack.enter_context(layer.register_forward_pre_hook(partial(_note_input, seen)))
        bar = stack.enter_context(progress_bar(len(batches), wanted=world.leads))
        for _ in predictions_of(model, feeder.task, batches, Precision("fp32", feeder.place.device), world):
            bar.advance(bar.task_ids[0], world.size)
    inputs = []
    for shards in zip(*world.gather(mine), strict=True):
        if sum(map(len, shards)) != len(batches):
            return None
        parts = [shards[index % world.size][index // world.size] for index in range(len(batches))]
        if any(part.ndim != 2 for part in parts) or sum(map(len, parts)) != len(images):
            return None
        inputs.append(torch.cat(parts))
    return inputs


def _note_input(seen: list[torch.Tensor], layer: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
    seen.append(arguments[0].to("cpu", copy=True))  # A view of a class token would keep all the other tokens too.


@torch.no_grad()
def _fit(layer: nn.Linear, features: torch.Tensor, targets: torch.Tensor) -> None:
    """Gives the layer the weights of ridge regression. Its bias is not penalised."""
    mean = features.mean(dim=0) * (layer.bias is not None)
    centred = features - mean
    gram = centred.T @ centred
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean().clamp(min=1e-12))
    weight = torch.linalg.solve(gram, centred.T @ targets).T
    layer.weight.copy_(weight)
    if layer.bias is not None:
        layer.bias.copy_(targets.mean(dim=0) - weight @ mean)
