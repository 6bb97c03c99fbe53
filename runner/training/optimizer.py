"""A torch optimizer with its named groups, base lrs and gradient clipping."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from runner.config.trainer_keys import ClipKeys
from runner.training.param_groups import Group

_KERNEL_CHOICES = ("fused", "foreach", "capturable")


def torch_groups(groups: list[Group]) -> list[dict[str, Any]]:
    return [
        {"params": list(group.parameters.values())}
        | ({} if group.weight_decay is None else {"weight_decay": group.weight_decay})
        for group in groups
    ]


class Optimizer:
    def __init__(self, inner: torch.optim.Optimizer, groups: list[Group], lr_scale: float, clipping: ClipKeys) -> None:
        self.inner = inner
        self.groups = groups
        self.base_lrs = [
            float(own["lr"]) * lr_scale * group.lr_factor for own, group in zip(inner.param_groups, groups, strict=True)
        ]
        self.kernels: Callable[[], AbstractContextManager[Any]] = nullcontext  # Each step runs in this context.
        self._clipping = clipping
        self._named = {name: p for group in groups for name, p in group.parameters.items()}
        self._parameters = list(self._named.values())
        # A schedule-free optimizer trains at one point, and has the weights to evaluate at another.
        self.has_eval_weights = all(callable(getattr(inner, mode, None)) for mode in ("train", "eval"))
        if self.has_eval_weights:
            inner.train()  # type: ignore[attr-defined]
        self._prepare_state()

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

    def set_lr_factor(self, factor: float) -> None:
        for own, base in zip(self.inner.param_groups, self.base_lrs, strict=True):
            own["lr"] = base * factor

    def lrs(self, factor: float) -> dict[str, float]:
        return {f"lr/{group.name}": base * factor for group, base in zip(self.groups, self.base_lrs, strict=True)}

    def gradient_norm(self) -> torch.Tensor:
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))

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
        return self.inner.state_dict() | {"names": list(self._named)}

    def load_state_dict(self, saved: dict[str, Any], changed: Collection[str] | None) -> None:
        """`changed` names the hyperparameters that keep their present values. None means the same groups as saved."""
        groups = self.inner.state_dict()["param_groups"]
        if changed is None:
            groups = [
                old | {key: new[key] for key in _KERNEL_CHOICES if key in new}
                for old, new in zip(saved["param_groups"], groups, strict=True)
            ]
        else:  # Some optimizers keep running values in their groups, such as the count of steps.
            ours = {"params", "lr", "weight_decay", *_KERNEL_CHOICES, *changed}
            groups = [new | {k: v for k, v in saved["param_groups"][0].items() if k not in ours} for new in groups]
        place = {name: index for index, name in enumerate(self._named)}
        state = {}
        for key, value in saved["state"].items():
            if not isinstance(key, int):
                state[key] = value
            elif saved["names"][key] in place:
                state[place[saved["names"][key]]] = value
        self.inner.load_state_dict({"state": state, "param_groups": groups})
        self._prepare_state()

    def _prepare_state(self) -> None:
        for own in self.inner.param_groups:
            for parameter in own["params"]:
                state = self.inner.state.get(parameter, {})
                # Fused kernels walk raw memory, and go silently wrong on state of another layout.
                for key, value in state.items():
                    is_elementwise = torch.is_tensor(value) and value.shape == parameter.shape
                    if is_elementwise and value.stride() != parameter.stride():
                        state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                # Fused SGD leaves its buffer uninitialised if the very first step is skipped.
                if isinstance(self.inner, torch.optim.SGD) and own.get("fused") and own["momentum"]:
                    self.inner.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
