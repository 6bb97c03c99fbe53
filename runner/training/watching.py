"""The Watcher interface, and the view of a step that a watcher is given."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, SupportsFloat

import torch
from torch import nn

from runner.errors import describe
from runner.metrics import Metrics
from runner.training.ema import copy_of
from runner.training.optimizer import Optimizer
from runner.training.world import World

log = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Live:
    """The run's own objects. Only the built-in watchers read them."""

    model: nn.Module
    optimizer: Optimizer
    world: World
    losses_of: Callable[[nn.Module], Iterator[torch.Tensor]]


class WatchedStep:
    """One step, as copies, so that nothing that a watcher does can reach the run. Tensors go by parameter name."""

    def __init__(self, number: int, loss_scale: float | None, live: Live) -> None:
        """Call this between the backward pass and the clipping."""
        parameters = live.optimizer.parameters
        self.number = number
        self.loss_scale = loss_scale  # The gradients were computed at this scale. It is None outside fp16.
        self.gradients: Tensors = {name: p.grad.clone() for name, p in parameters.items() if p.grad is not None}
        self.weights_before: Tensors = {name: p.detach().clone() for name, p in parameters.items()}
        self.live = live

    @cached_property
    def updates(self) -> Tensors:
        """What the optimizer added to each trained parameter."""
        return {name: p.detach() - self.weights_before[name] for name, p in self.live.optimizer.parameters.items()}

    @cached_property
    def model(self) -> nn.Module:
        """The model after the update, in training mode."""
        return copy_of(self.live.model)

    @cached_property
    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        optimizer = self.live.optimizer
        return copy.deepcopy({name: optimizer.state.of(p) for name, p in optimizer.parameters.items()})

    def losses(self) -> Iterator[torch.Tensor]:
        """Yields the part of the loss from each micro-batch, by running `model` in fp32 with the same random draws."""
        return self.live.losses_of(self.model)


class Watcher(ABC):
    """Subclass this to log something about the steps that are logged. It runs on every rank, and rank 0's is kept."""

    prefix = "watch/"

    @abstractmethod
    def measure(self, step: WatchedStep) -> Mapping[str, SupportsFloat | None]:
        """Returns numbers by name."""


class Watchers:
    """A run's watchers. One that raises is turned off, and the run goes on."""

    def __init__(self, watchers: Mapping[str, Watcher]) -> None:
        self._watchers = dict(watchers)

    def __bool__(self) -> bool:
        return bool(self._watchers)

    def __iter__(self) -> Iterator[Watcher]:
        return iter(self._watchers.values())

    def measure(self, step: WatchedStep) -> Metrics:
        metrics: Metrics = {}
        for name, watcher in list(self._watchers.items()):
            try:
                with torch.random.fork_rng(devices=[]):
                    values = watcher.measure(step)
                metrics |= {
                    watcher.prefix + key.removeprefix(watcher.prefix): _plain(key, values[key]) for key in values
                }
            except Exception as error:
                log.warning(f"The watcher {name} failed at step {step.number}, and is off: {describe(error)}")
                log.info("Its traceback:", extra={"file_only": True}, exc_info=True)
                del self._watchers[name]
        return metrics


def _plain(key: str, value: Any) -> float | None:
    if value is None:
        return None
    try:
        number = float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"its value for {key} is not one number ({error})") from None
    return number if math.isfinite(number) else None
