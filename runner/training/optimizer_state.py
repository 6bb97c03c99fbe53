"""Saves and restores all that an optimizer knows, which can be more than its own `state_dict` holds."""

import copy
from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

_KERNEL_CHOICES = ("fused", "foreach", "capturable")
_TORCHS_ATTRIBUTES = ("defaults", "state", "param_groups", "found_inf", "grad_scale")


class OptimizerState:
    """The state of an optimizer and of those that it wraps.

    SAM, for one, leaves its base optimizer's momentum out of its `state_dict`. Others count steps in an attribute.
    """

    def __init__(self, optimizer: Optimizer, names: Mapping[torch.Tensor, str]) -> None:
        self._optimizers = _with_wrapped(optimizer)
        self._names = names
        self._settings = [copy.deepcopy(_without_tensors(_plain_attributes(one))) for one in self._optimizers]
        self._defaults = {
            one: copy.deepcopy(_without_tensors(_plain(getattr(one, "defaults", {})))) for one in self._optimizers
        }
        self._prepare()

    def save(self) -> dict[str, Any]:
        outer, *wrapped = map(self._save_one, self._optimizers, self._settings)
        return outer | ({"wrapped": wrapped} if wrapped else {})

    def restore(self, saved: dict[str, Any], changed: Collection[str] | None) -> None:
        """`changed` names the hyperparameters that keep their present values. None means the same groups as saved."""
        held = [(optimizer, optimizer.param_groups, optimizer.state) for optimizer in self._optimizers]
        for optimizer, own in zip(self._optimizers, [saved, *saved.get("wrapped", ())], strict=False):
            self._restore_one(optimizer, own, changed)
        # Loading makes new containers, but a wrapper and its base often share theirs.
        for optimizer, groups, state in held:
            for group, loaded in zip(groups, optimizer.param_groups, strict=True):
                group.update(loaded)
            state.update(optimizer.state)
            optimizer.param_groups, optimizer.state = groups, state
        self._prepare()

    def of(self, parameter: torch.Tensor) -> dict[str, Any]:
        """Returns what all the optimizers keep for one parameter."""
        return dict(ChainMap(*(optimizer.state.get(parameter, {}) for optimizer in self._optimizers)))

    def unsaved(self) -> list[dict[str, Any]]:
        """Returns the attributes that no checkpoint holds, for each of the optimizers."""
        held = (vars(one).items() for one in self._optimizers)
        return [{k: v for k, v in own if k not in _TORCHS_ATTRIBUTES and not _is_plain(v)} for own in held]

    def _names_in(self, optimizer: Optimizer) -> list[str]:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return [self._names.get(parameter, str(index)) for index, parameter in enumerate(parameters)]

    def _save_one(self, optimizer: Optimizer, settings: dict[str, Any]) -> dict[str, Any]:
        # An attribute that still has its first value is a setting, which a resume may change.
        now = _plain_attributes(optimizer)
        unchanged = {name for name, value in _without_tensors(now).items() if settings.get(name, ...) == value}
        attributes = {name: value for name, value in now.items() if name not in unchanged}
        saved = optimizer.state_dict() | {"names": self._names_in(optimizer), "defaults": self._defaults[optimizer]}
        saved |= {"attributes": attributes} if attributes else {}
        return tree_map_only(np.generic, np.generic.item, saved)  # weights_only refuses NumPy's numbers.

    def _restore_one(self, optimizer: Optimizer, saved: dict[str, Any], changed: Collection[str] | None) -> None:
        groups, state = optimizer.state_dict()["param_groups"], saved["state"]
        if changed is None:
            groups = [
                old | {key: new[key] for key in _KERNEL_CHOICES if key in new}
                for old, new in zip(saved["param_groups"], groups, strict=True)
            ]
        else:  # Some optimizers keep running values in their groups, such as the count of steps.
            ours = {"params", "lr", "weight_decay", *_KERNEL_CHOICES, *changed}
            # A value that never moved is a setting, and may follow from a changed one, as L-BFGS's max_eval does.
            plain = _without_tensors(first := saved["param_groups"][0])
            ours |= {k for k, v in saved.get("defaults", {}).items() if k in plain and plain[k] == v}
            groups = [new | {k: v for k, v in first.items() if k not in ours} for new in groups]
            place = {name: index for index, name in enumerate(self._names_in(optimizer))}
            moved = {index: place.get(name) for index, name in enumerate(saved["names"])}
            state = {moved.get(key, key): value for key, value in state.items()}
            state.pop(None, None)  # That parameter is no longer trained.
        optimizer.load_state_dict(saved | {"state": state, "param_groups": groups})
        device = next(iter(self._names)).device
        for name, value in saved.get("attributes", {}).items():
            setattr(optimizer, name, _restored(getattr(optimizer, name, None), value, device))

    def _prepare(self) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    _match_layout(optimizer.state.get(parameter, {}), parameter)
                    # Fused SGD leaves its buffer uninitialised if the very first step is skipped.
                    if isinstance(optimizer, torch.optim.SGD) and group.get("fused") and group["momentum"]:
                        optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


def _with_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    found = [optimizer]
    for outer in found:  # The list grows as it is read.
        for value in tree_leaves({k: v for k, v in vars(outer).items() if k not in _TORCHS_ATTRIBUTES}):
            if isinstance(value, Optimizer) and value not in found:
                found.append(value)
    return found


def _plain_attributes(optimizer: Optimizer) -> dict[str, Any]:
    return _plain({k: v for k, v in vars(optimizer).items() if k not in _TORCHS_ATTRIBUTES})


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(isinstance(key, str | int) and _is_plain(inner) for key, inner in value.items())
    is_tensor = isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number) or is_tensor


def _without_tensors(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not any(map(torch.is_tensor, tree_leaves(value)))}


def _restored(present: Any, saved: Any, device: torch.device) -> Any:
    """Returns the saved value. A tensor that exists already is filled in place, because others may hold it too."""
    if torch.is_tensor(present) and torch.is_tensor(saved) and present.shape == saved.shape:
        present.detach().copy_(saved)
        return present
    if isinstance(saved, list | tuple) and type(present) is type(saved) and len(present) == len(saved):
        return type(saved)(_restored(one, other, device) for one, other in zip(present, saved, strict=True))
    if isinstance(saved, dict) and isinstance(present, dict):
        return {key: _restored(present.get(key), value, device) for key, value in saved.items()}
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), saved)


def _match_layout(state: dict[str, Any], parameter: torch.Tensor) -> None:
    """Fused kernels walk raw memory, and go silently wrong on state of another layout."""
    for key, value in state.items():
        if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
            state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
