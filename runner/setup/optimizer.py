"""Builds the optimizer, and refuses one that the loop cannot drive as its author meant."""

import inspect
import logging
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from runner.config import targets
from runner.config.schema import Config
from runner.errors import UserError
from runner.training import mps
from runner.training.optimizer import Optimizer
from runner.training.param_groups import Group
from runner.training.precision import Precision

log = logging.getLogger(__name__)


def build_optimizer(config: Config, groups: list[Group], device: torch.device) -> Optimizer:
    node, entry, trainer = config.node("optimizer"), config.entries.optimizer, config.trainer
    fusable = entry.is_builtin and not (
        mps.breaks_fused_steps(device, trainer.amp) or node.get("foreach") or node.get("dampening")
    )
    try:
        inner = targets.build(node, "optimizer", _torch_groups(groups), **({"fused": True} if fusable else {}))
    except (ValueError, UserError) as error:
        if isinstance(cause := error.__cause__ or error, ValueError):
            raise UserError(f"{node['_target_']} refuses its settings: {cause}{_advice_on(groups, cause)}") from cause
        raise
    _require_drivable(inner, config)
    takes_closure = not entry.is_builtin and _may_use_a_closure(inner)
    if takes_closure and trainer.plain_steps:
        log.info("With trainer.plain_steps=true the optimizer gets no closure, so it makes one pass in each step.")
    optimizer = Optimizer(inner, groups, config.lr_scale, trainer.clip)
    optimizer.takes_closure = takes_closure and not trainer.plain_steps
    optimizer.may_set_its_lr = not trainer.plain_steps
    if entry.uses_bf16(node) and device.type == "cpu":
        optimizer.kernels = Precision("bf16", device).kernels
    return optimizer


def breaks_on_channels_last(config: Config) -> bool:
    """Returns whether the optimizer calls .view() on a gradient or a weight, as L-BFGS does. It tries a step to see."""
    if config.entries.optimizer.takes_any_layout:
        return False

    def steps_in(layout: torch.memory_format) -> bool:
        weight = nn.Parameter(torch.ones(2, 2, 3, 3).contiguous(memory_format=layout))
        weight.grad = torch.ones_like(weight)
        with suppress(Exception), torch.random.fork_rng(devices=[]):  # The real step will raise any other error again.
            inner = targets.build(config.node("optimizer"), "optimizer", [{"params": [weight]}])
            if hasattr(inner, "train"):  # A schedule-free optimizer steps only in that mode.
                inner.train()
            inner.step(**({"closure": lambda: _loss_with_gradient(weight)} if _may_use_a_closure(inner) else {}))
            return True
        return False

    return not steps_in(torch.channels_last) and steps_in(torch.contiguous_format)


@torch.enable_grad()
def _loss_with_gradient(weight: nn.Parameter) -> torch.Tensor:
    weight.grad, loss = None, weight.square().sum()
    loss.backward()
    return loss.detach()


def _torch_groups(groups: list[Group]) -> list[dict[str, Any]]:
    return [
        {"params": list(group.parameters.values())}
        | ({} if group.weight_decay is None else {"weight_decay": group.weight_decay})
        for group in groups
    ]


def _advice_on(groups: list[Group], error: ValueError) -> str:
    if len(groups) == 1 or "group" not in str(error):
        return ""
    return f". The keys under param_groups make {len(groups)} groups here: {', '.join(one.name for one in groups)}."


def _binds(inner: torch.optim.Optimizer, **arguments: Any) -> bool:
    try:
        inspect.signature(inner.step).bind(**arguments)
    except TypeError:
        return False
    return True


def _may_use_a_closure(inner: torch.optim.Optimizer) -> bool:
    """torch's own optimizers only hand back the loss of a closure that they do not require."""
    is_torchs = type(inner).step.__module__.startswith("torch.optim.")
    return _binds(inner, closure=None) and not (is_torchs and _binds(inner))


def _require_drivable(inner: Any, config: Config) -> None:
    name, trainer = type(inner).__name__, config.trainer
    if not all(hasattr(inner, part) for part in ("step", "param_groups", "state", "state_dict")):
        raise UserError(f"optimizer._target_ gave a {name}, and not a torch.optim.Optimizer.")
    if any(group.get("lr") is None for group in inner.param_groups):
        raise UserError(
            f"{name} has no lr in its parameter groups, so lr_scale and the schedule do nothing. Set optimizer.lr."
        )
    if getattr(inner, "is_second_order", False):
        raise UserError(f"{name} differentiates the gradient, whose graph the runner does not keep. Choose another.")
    takes_closure = _binds(inner, closure=None)
    if not _binds(inner) and (not takes_closure or trainer.plain_steps):
        raise UserError(
            f"{name}.step{inspect.signature(inner.step)} needs arguments that it would not get. The runner passes only "
            "`closure`, and not with trainer.plain_steps=true."
        )
    if hasattr(inner, "second_step") and not _may_use_a_closure(inner) and not trainer.plain_steps:
        raise UserError(f"{name} needs a step(closure) that calls first_step, the closure and second_step.")
    if isinstance(inner, torch.optim.LBFGS) and trainer.clip.mode != "none":
        raise UserError(
            "L-BFGS learns the curvature from gradients, which clipping falsifies. Set trainer.clip.mode=none."
        )
