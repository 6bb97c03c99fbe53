"""Takes checksums of all that passes through a training step, so that two runs' steps can be compared afterwards.

A checksum covers the whole step's batch in its order, however accumulation and ranks have split it.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import SequenceKey, tree_flatten_with_path

from runner.training.state import TrainState


class Checksum(NamedTuple):
    size: int = 0  # in bytes
    crc: int = 0

    def extended(self, tensor: torch.Tensor) -> "Checksum":
        """Equal values give equal checksums, whatever their layout, and in 16 bits as in 32."""
        tensor = tensor.detach().as_subclass(torch.Tensor).to_dense()
        if tensor.is_floating_point():
            tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)) + 0.0  # This turns -0 into 0.
        content = tensor.reshape(-1).cpu().contiguous().numpy()
        return Checksum(self.size + content.nbytes, zlib.crc32(content.data, self.crc))

    def joined(self, other: "Checksum") -> "Checksum":
        """Returns the checksum of both contents in a row. A CRC is affine, so zeros can stand in for the second."""
        zeros = bytes(other.size)
        return Checksum(self.size + other.size, zlib.crc32(zeros, self.crc) ^ zlib.crc32(zeros) ^ other.crc)


class Place(NamedTuple):
    """Where a tensor was seen."""

    module: str
    detail: str  # tells it from the module's other tensors


Checksums = dict[Place, Checksum]  # in the order in which the tensors came


@dataclass
class StepTrace:
    lrs: list[float]
    micro_batches: int = 0  # over all ranks
    batch: Checksums = field(default_factory=dict)  # as the task augmented it
    outputs: Checksums = field(default_factory=dict)
    loss: float = 0.0
    # The gradients of the parameters and of the innermost modules' inputs, as the backward pass reached them.
    backward: Checksums = field(default_factory=dict)
    gradients: Checksums = field(default_factory=dict)  # of every parameter, unscaled and before clipping
    overflowed: bool = False
    weights: Checksums = field(default_factory=dict)  # after the step, with the buffers
    buffers: Checksums = field(default_factory=dict)


@dataclass
class Tracer:
    """Observes a replay's steps after `begin`, up to `stop`. It changes no value in them."""

    begin: int
    stop: int
    first_weights: Checksums = field(default_factory=dict)  # at `begin`
    steps: dict[int, StepTrace] = field(default_factory=dict)

    @contextmanager
    def step(self, state: TrainState) -> Iterator[None]:
        with self._traced(state) if self.begin <= state.progress.step < self.stop else nullcontext():
            yield
        if state.progress.step >= self.stop:  # On a GPU, a divergence after the last row would otherwise not show.
            state.step_metrics.flush()

    @contextmanager
    def _traced(self, state: TrainState) -> Iterator[None]:
        if not self.steps:
            self.first_weights = checksums(state.model.state_dict())
        done = state.progress.step
        trace = self.steps[done + 1] = StepTrace(list(state.optimizer.lrs(state.schedule(done)).values()))
        try:
            with closing(_FirstPass(state, trace)):
                yield
        finally:
            weights = state.model.state_dict(keep_vars=True)
            trace.weights = checksums(weights)
            trace.buffers = checksums({name: one for name, one in weights.items() if not isinstance(one, nn.Parameter)})


def checksums(tensors: Mapping[str, Any]) -> Checksums:
    """Returns the checksums of a state dict."""
    return {_place_of(name): Checksum().extended(one) for name, one in tensors.items() if torch.is_tensor(one)}


def _place_of(tensor_name: str) -> Place:
    module, _, name = tensor_name.rpartition(".")
    return Place(module, name)


class _FirstPass:
    """Fills a trace until the gradients are whole. An optimizer's further passes belong to its update."""

    def __init__(self, state: TrainState, trace: StepTrace) -> None:
        self._state, self._trace = state, trace
        self._calls: Counter[str] = Counter()  # of each module in this micro-batch
        # Each rank's loss is the mean of its own samples, so its gradients are that many times as large.
        self._gradient_factor = float(state.precision.scale()) * state.world.size
        self._hooks = hooks = ExitStack()
        hooks.enter_context(_wrapped(state.task, "losses", self._losses))
        hooks.enter_context(_wrapped(state.optimizer, "clip", self._clip))
        for name, parameter in state.model.named_parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(partial(self._reached, _place_of(name))))
        for name, module in state.model.named_modules():
            # Hooks would make torch.compile choose other kernels, and TorchScript refuses them.
            if not state.compile and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(self._before, name)))
                hooks.enter_context(module.register_forward_hook(partial(self._after, name)))

    def close(self) -> None:
        self._hooks.close()

    def _losses(self, losses_of: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
        self._calls.clear()
        _extend(self._trace.batch, "", "", batch)
        losses = losses_of(model, batch)
        self._trace.loss += sum(float(loss.detach()) for loss in losses.values())
        self._trace.micro_batches += 1
        return losses

    def _before(self, name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._calls[name] += 1
        is_innermost = next(module.children(), None) is None
        if is_innermost and inputs and torch.is_tensor(inputs[0]) and inputs[0].grad_fn is not None:
            inputs[0].register_hook(partial(self._passed_back, name, f"input {self._calls[name]}"))

    def _after(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        _extend(self._trace.outputs, name, f"output {self._calls[name]}", output)

    def _passed_back(self, name: str, detail: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            _extend(self._trace.backward, name, detail, gradient.float() / self._gradient_factor)

    def _reached(self, place: Place, gradient: torch.Tensor) -> None:
        self._trace.backward.setdefault(place, Checksum())  # This notes its turn. The sum is not yet whole.

    def _clip(self, clip: Callable[[torch.Tensor], None], norm: torch.Tensor) -> None:
        self.close()
        trace, parameters = self._trace, dict(self._state.model.named_parameters())
        ranks = self._state.world.gather(trace)
        trace.batch = _joined(rank.batch for rank in ranks)
        trace.outputs = _joined(rank.outputs for rank in ranks)
        trace.backward = _joined(rank.backward for rank in ranks)
        trace.micro_batches = sum(rank.micro_batches for rank in ranks)
        trace.loss = sum(rank.loss for rank in ranks) / trace.micro_batches
        trace.overflowed = not bool(norm.isfinite())
        trace.gradients = checksums({n: torch.empty(0) if p.grad is None else p.grad for n, p in parameters.items()})
        trace.backward |= {place: checksum for place, checksum in trace.gradients.items() if place in trace.backward}
        clip(norm)


def _extend(sums: Checksums, module: str, detail: str, tree: Any) -> None:
    """Adds the tensors in any nesting of containers. The items of an inner list, such as images, count as one."""
    for path, leaf in tree_flatten_with_path(tree)[0]:
        if torch.is_tensor(leaf):
            keys = [*path[:1], *(key for key in path[1:] if not isinstance(key, SequenceKey))]
            place = Place(module, detail + "".join(map(str, keys)))
            sums[place] = sums.get(place, Checksum()).extended(leaf)


def _joined(ranks: Iterable[Checksums]) -> Checksums:
    whole: Checksums = {}
    for sums in ranks:
        for place, checksum in sums.items():
            whole[place] = whole[place].joined(checksum) if place in whole else checksum
    return whole


@contextmanager
def _wrapped(owner: object, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends this one object's calls of a method to `wrapper`, which is given the method first."""
    vars(owner)[method] = partial(wrapper, getattr(owner, method))
    try:
        yield
    finally:
        del vars(owner)[method]
