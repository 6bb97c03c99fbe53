"""The objects that a step uses, and the part of them that a checkpoint holds."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from runner.clock import Clock
from runner.seeds import derive, seed_globals
from runner.storage.records import Checkpoint
from runner.tasks.task import Task
from runner.training.ema import Ema
from runner.training.eval_weights import EvalWeights
from runner.training.optimizer import Optimizer
from runner.training.precision import Precision
from runner.training.progress import Diverged, Progress
from runner.training.step_metrics import StepMetrics
from runner.training.watching import Live, WatchedStep, Watchers
from runner.training.world import World


@dataclass
class TrainState:
    model: nn.Module  # without DDP or torch.compile around it
    task: Task
    optimizer: Optimizer
    schedule: Callable[[int], float]
    precision: Precision
    ema: Ema | None
    clock: Clock
    world: World
    seed: int
    eval_weights: EvalWeights | None = None
    watchers: Watchers = field(default_factory=lambda: Watchers({}))
    compile: bool = False
    find_unused: bool = True  # whether DDP must look for parameters without a gradient at every step

    def __post_init__(self) -> None:
        self.progress = Progress()
        self.step_metrics = StepMetrics(self.progress, self.world, each_step=self.precision.device.type != "cuda")
        self._replica = self.world.replicate(self.model, self.precision.device, self.find_unused)
        self.network: Any = torch.compile(self._replica) if self.compile else self._replica

    def seed_forward(self, step: int, micro_batch: int, count: int) -> None:
        # Micro-batches are numbered across ranks, so that two ranks draw what one rank draws with two micro-batches.
        place = self.world.rank * count + micro_batch
        seed_globals(derive(self.seed, "forward", step, place), self.precision.device)

    def augmented(self, step: int, micro_batches: list[Any], index: int) -> Any:
        """Seeds one micro-batch's forward pass, and returns that batch as the task augments it."""
        self.seed_forward(step, index, len(micro_batches))
        return self.task.augment(micro_batches[index], self.clock.fractional_epoch(step))

    def watched_step(self, micro_batches: list[Any]) -> WatchedStep:
        """Returns the watchers' view of the step whose unscaled gradients the parameters hold."""
        step, scale = self.progress.step, float(self.precision.scale()) if self.precision.name == "fp16" else None
        live = Live(self.model, self.optimizer, self.world, partial(self._losses_of, step, micro_batches))
        return WatchedStep(step + 1, scale, live)

    def _losses_of(self, step: int, micro_batches: list[Any], model: nn.Module) -> Iterator[torch.Tensor]:
        micro_batches = copied(micro_batches)
        for index in range(len(micro_batches)):
            first, *others = self.task.losses(model, self.augmented(step, micro_batches, index)).values()
            yield sum(others, first) / len(micro_batches)

    def syncing_gradients(self, sync: bool) -> AbstractContextManager[Any]:
        if sync or not isinstance(self._replica, DistributedDataParallel):
            return nullcontext()
        return self._replica.no_sync()

    def candidates(self) -> dict[str, nn.Module]:
        """Returns the models to validate, by the prefix of their metrics."""
        self.refresh_eval_weights()
        return {"val": self.eval_weights.model if self.eval_weights else self.model} | (
            {"val_ema": self.ema.model} if self.ema else {}
        )

    def refresh_eval_weights(self) -> None:
        if self.eval_weights:
            self.eval_weights.refresh(self.progress.step)

    def check_finite(self) -> None:
        """Raises Diverged unless every step so far, and the weights that they left, are finite."""
        self.step_metrics.flush()
        statistics = [buffer for name, buffer in self.model.named_buffers() if "running_" in name]
        largest = nn.utils.get_total_norm(
            [one for one in (*self.model.parameters(), *statistics) if one.numel()], math.inf
        )
        if self.world.largest(int(not largest.isfinite()))[0]:
            raise Diverged(self.progress.step, "the weights or BatchNorm statistics are not finite")

    def state_dict(self) -> dict[str, Any]:
        """Returns the fields of a Checkpoint that change as the run trains."""
        state = {
            "model": _portable(self.model),
            "optimizer": tree_map_only(torch.Tensor, torch.Tensor.cpu, self.optimizer.state_dict()),
            "scaler": self.precision.scaler.state_dict(),
            "progress": self.progress,
        }
        if self.eval_weights:  # A checkpoint's `model` is always what was evaluated.
            state |= {"model": _portable(self.eval_weights.model), "training_model": state["model"]}
        return state | ({"ema": _portable(self.ema.model), "ema_updates": self.ema.updates} if self.ema else {})

    def restore(self, checkpoint: Checkpoint, changed: Collection[str] | None = None) -> None:
        """`changed` names the optimizer's options, if any may differ from the checkpoint's."""
        assert checkpoint.progress is not None
        self.model.load_state_dict(checkpoint.training_model or checkpoint.model)
        self.optimizer.load_state_dict(checkpoint.optimizer, changed)
        if checkpoint.scaler:  # It is empty unless the run was in fp16 when it was saved.
            self.precision.scaler.load_state_dict(checkpoint.scaler)
        if self.ema:
            self.ema.restore(checkpoint.ema or checkpoint.model, checkpoint.ema_updates or 0)
        self.progress.restore(checkpoint.progress)


def copied(micro_batches: list[Any]) -> list[Any]:
    """A task or a model may change its input in place, so a batch that is to be used again must be copied first."""
    return tree_map_only(torch.Tensor, torch.Tensor.clone, micro_batches)


def _portable(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()  # It is edited in place, because it carries the version of each module's format.
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            state[name] = value.cpu().contiguous()
    return state
