"""A torch optimizer with its named groups, base lrs and gradient clipping."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from runner.config.trainer_keys import ClipKeys
from runner.errors import UserError
from runner.training.optimizer_state import OptimizerState
from runner.training.param_groups import Group

log = logging.getLogger(__name__)


class Optimizer:
    def __init__(self, inner: torch.optim.Optimizer, groups: list[Group], lr_scale: float, clipping: ClipKeys) -> None:
        self.inner = inner
        self.groups = _as_held_by(inner, groups)
        self.parameters = {name: p for group in groups for name, p in group.parameters.items()}
        self.base_lrs = [
            float(own["lr"]) * lr_scale * group.lr_factor
            for own, group in zip(inner.param_groups, self.groups, strict=True)
        ]
        self.kernels: Callable[[], AbstractContextManager[Any]] = nullcontext  # Each step runs in this context.
        self.takes_closure = False
        self.may_set_its_lr = True
        self._clipping = clipping
        self._parameters = list(self.parameters.values())
        # For each group whose lr the optimizer has set, this holds that lr and what was scheduled at the time.
        self._own_lrs: dict[str, tuple[float, float]] = {}
        # A schedule-free optimizer trains at one point, and has the weights to evaluate at another.
        self.has_eval_weights = all(callable(getattr(inner, mode, None)) for mode in ("train", "eval"))
        if self.has_eval_weights:
            inner.train()  # type: ignore[attr-defined]
        self.state = OptimizerState(inner, {parameter: name for name, parameter in self.parameters.items()})

    @contextmanager
    def at_eval_weights(self) -> Iterator[None]:
        """Gives the model the weights to evaluate. The optimizer's way back rounds, so the others are copied back."""
        training = [parameter.detach().clone() for parameter in self._parameters]
        self.inner.eval()  # type: ignore[attr-defined]
        try:
            yield
        finally:
            self.inner.train()  # type: ignore[attr-defined]
            with torch.no_grad():
                torch._foreach_copy_(list(self._parameters), training)

    @contextmanager
    def at_lr_factor(self, factor: float) -> Iterator[None]:
        """Sets the lrs for the step that the block takes. An lr that the optimizer sets meanwhile is kept."""
        given = self._lrs(factor)
        for own, lr in zip(self.inner.param_groups, given, strict=True):
            own["lr"] = lr
        with self.kernels():
            yield
        for own, lr, base, group in zip(self.inner.param_groups, given, self.base_lrs, self.groups, strict=True):
            if own["lr"] != lr and self.may_set_its_lr:
                if not self._own_lrs:
                    log.info(
                        "The optimizer sets its own lr, which is kept. The schedule and lr_scale act only as far as it "
                        "builds on the lr that it is given."
                    )
                self._own_lrs[group.name] = (float(own["lr"]), base * factor)

    def lrs(self, factor: float) -> dict[str, float]:
        return {f"lr/{group.name}": lr for group, lr in zip(self.groups, self._lrs(factor), strict=True)}

    def _lrs(self, factor: float) -> list[float]:
        lrs = []
        for group, base in zip(self.groups, self.base_lrs, strict=True):
            own, scheduled_then = self._own_lrs.get(group.name, (1.0, 1.0))
            lrs.append(own * (base * factor / scheduled_then) if scheduled_then else own + base * factor)
        return lrs

    def gradients(self) -> list[torch.Tensor]:
        return [gradient for parameter in self._parameters if (gradient := parameter.grad) is not None]

    def gradient_norm(self) -> torch.Tensor:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(self.gradients())))

    def clip(self, norm: torch.Tensor) -> None:
        mode, threshold, p = self._clipping.mode, self._clipping.threshold, self._clipping.p
        if mode == "norm" and p == 2:
            nn.utils.clip_grads_with_norm_(self._parameters, threshold, norm)
        elif mode == "norm":
            nn.utils.clip_grad_norm_(self._parameters, threshold, p)
        elif mode == "norm_per_param":
            for parameter in self._parameters:
                nn.utils.clip_grad_norm_(parameter, threshold, p)
        elif mode == "value":
            nn.utils.clip_grad_value_(self._parameters, threshold)

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return self.state.save() | ({"own_lrs": dict(self._own_lrs)} if self._own_lrs else {})

    def load_state_dict(self, saved: dict[str, Any], changed: Collection[str] | None) -> None:
        """`changed` names the hyperparameters that keep their present values. None means the same groups as saved."""
        self.state.restore(saved, changed)
        self._own_lrs = dict(saved.get("own_lrs", {}))


def _as_held_by(inner: torch.optim.Optimizer, groups: list[Group]) -> list[Group]:
    """Returns a group for each of the optimizer's. It may have split ours, as by the parameters' shapes."""
    homes = {parameter: (name, group) for group in groups for name, parameter in group.parameters.items()}
    held = [own["params"] for own in inner.param_groups]
    if {parameter for parameters in held for parameter in parameters} != homes.keys():
        if len(held) == len(groups):  # It steps copies of the parameters.
            return groups
        raise UserError(f"{type(inner).__name__} must hold all the parameters that it is given, and no others.")
    result: list[Group] = []
    for parameters in held:
        sources = [homes[parameter][1] for parameter in parameters] or groups[:1]
        if len({source.lr_factor for source in sources}) > 1:
            raise UserError(
                f"{type(inner).__name__} merges parameter groups whose lrs differ. Let it keep the groups that it is "
                "given, or remove the lr factors under param_groups."
            )
        name = sources[0].name
        if any(group.name == name for group in result):
            name = f"{name}_{len(result)}"
        result.append(replace(sources[0], name=name, parameters={homes[p][0]: p for p in parameters}))
    return result
