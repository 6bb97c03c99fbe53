"""Pretrained weights: what they are called, what input they expect, and loading them into another head."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner import extras
from runner.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from runner.errors import UserError, explained, some
from runner.storage.checkpoints import read_file

State = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Normalisation:
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    interpolation: str = "bilinear"


@dataclass(frozen=True)
class Weights:
    id: str
    fetch: Callable[[], State]
    normalisation: Normalisation | None
    scope: str = ""  # the prefix of the model's entries that they must fill

    def download(self) -> State:
        try:
            return self.fetch()
        except UserError:
            raise
        except Exception as error:  # each hub client has its own error types
            if explained(error) is not error:
                raise
            raise UserError(
                f"Could not fetch the weights {self.id} ({str(error).partition(chr(10))[0]}). Without a connection, "
                "give a file as model.pretrained=PATH, or set model.pretrained=false."
            ) from error


def with_weights(model: nn.Module, weights: Weights | None) -> nn.Module:
    """Builders hand the weights' description to the experiment on the model itself."""
    model.__dict__["_runner_weights"] = weights
    return model


def take_weights(model: nn.Module) -> Weights | None:
    return model.__dict__.pop("_runner_weights", None)


def own_normalisation(model: nn.Module) -> Normalisation | None:
    """torchvision's detectors normalise their input themselves."""
    transform: Any = getattr(model, "transform", None)
    if not hasattr(transform, "image_mean"):
        return None
    return Normalisation(tuple(map(float, transform.image_mean)), tuple(map(float, transform.image_std)))


def normalise_as(model: Any, recorded: Preprocessing) -> None:
    if recorded.kind == "detection" and own_normalisation(model):
        model.transform.image_mean, model.transform.image_std = list(recorded.mean), list(recorded.std)


def file_weights(pretrained: bool | str, normalised: bool = True) -> Weights | None:
    """The config's rules make a file's path absolute, which tells it from an id."""
    if not isinstance(pretrained, str) or not os.path.isabs(pretrained):
        return None
    return Weights(pretrained, lambda: _read_state(Path(pretrained)), Normalisation() if normalised else None)


def _read_state(path: Path) -> State:
    state: Any
    if path.suffix == ".safetensors" and path.is_file():
        extras.ensure("safetensors", "timm", "Reading a .safetensors file")
        from safetensors.torch import load_file

        state = load_file(path)
    else:
        state = read_file(path)
    for key in ("state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise UserError(f"{path} holds no state dict.")
    return {name.removeprefix("_orig_mod.").removeprefix("module."): value for name, value in state.items()}


def head_entries(model: nn.Module, with_other_classes: nn.Module) -> set[str]:
    """The entries whose shape depends on the classes: the one definition of "head" that fits any model."""
    other = with_other_classes.state_dict()
    return {name for name, value in model.state_dict().items() if name not in other or other[name].shape != value.shape}


def load_weights(model: nn.Module, state: State, origin: str, keep: Collection[str] = (), scope: str = "") -> None:
    """Loads every entry in `scope` except those to `keep`, or refuses. Colour filters are summed for grey input."""
    own = model.state_dict()
    fitted, problems = {}, []
    for name, target in own.items():
        value = state.get(name)
        if name in keep or not name.startswith(scope) or (value is None and name.endswith("num_batches_tracked")):
            continue
        if (
            value is not None
            and value.ndim == 4
            and value.shape[1] != target.shape[1]
            and {value.shape[1], target.shape[1]} == {1, 3}
        ):
            value = value.sum(1, keepdim=True).expand(-1, target.shape[1], -1, -1) / target.shape[1]
        if value is None:
            problems.append(f"{name} is missing")
        elif value.shape != target.shape:
            problems.append(f"{name} has shape {tuple(value.shape)}, not {tuple(target.shape)}")
        else:
            fitted[name] = value
    if problems:
        raise UserError(
            f"{origin} does not fit this model: {some(problems, 3)}. Use the model settings and image size that it "
            "was made with."
        )
    model.load_state_dict(own | fitted)
