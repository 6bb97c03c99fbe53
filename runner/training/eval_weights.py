"""Keeps an optimizer's evaluation weights on a copy of the model, which has its own BatchNorm statistics."""

import itertools
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import torch
from torch import nn

from runner.models.batchnorm import tracking_batchnorm
from runner.seeds import derive, seed_globals
from runner.tasks.task import Task
from runner.training.ema import frozen_copy
from runner.training.optimizer import Optimizer
from runner.training.precision import Precision

_STATISTICS_STEPS = 16  # The BatchNorm statistics are estimated on the batches of this many recent steps.


class EvalWeights:
    def __init__(
        self,
        trained: nn.Module,
        optimizer: Optimizer,
        task: Task,
        precision: Precision,
        batches_from: Callable[[int], Generator[list[Any], None, None]],
    ) -> None:
        self.model = frozen_copy(trained)
        self._trained, self._optimizer, self._task, self._precision = trained, optimizer, task, precision
        self._batches_from = batches_from
        self._step: int | None = None

    def refresh(self, step: int) -> None:
        """Copies the evaluation weights into `model`, and estimates its BatchNorm statistics again.

        Every rank must call this. The batches and seeds depend on the step alone, so the result cannot differ after a
        resume.
        """
        if step == self._step:
            return
        self._step = step
        with self._optimizer.at_eval_weights():
            self.model.load_state_dict(self._trained.state_dict())
        if not (layers := list(tracking_batchnorm(self.model).values())):
            return
        for layer in layers:
            layer.reset_running_stats()
            layer.momentum = None  # BatchNorm then keeps a plain mean over the batches.
        first = max(0, step - _STATISTICS_STEPS)
        with closing(self._batches_from(first)) as steps:
            for index, batch in enumerate(itertools.chain.from_iterable(itertools.islice(steps, max(1, step - first)))):
                seed_globals(derive("statistics", step, index), self._precision.device)
                with torch.no_grad(), self._precision.kernels(), self._precision.autocast():
                    self._task.losses(self.model, batch)
