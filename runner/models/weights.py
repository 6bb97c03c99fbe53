"""Pretrained weights: what they are called, what input they expect, and loading them into another head."""

import argparse
import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner import extras
from runner.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from runner.errors import RunError, UserError, explained, some
from runner.models.sides import Sides
from runner.storage.checkpoints import read_file

log = logging.getLogger(__name__)

State = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Normalisation:
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    interpolation: str = "bilinear"
    # The rest says how the weights were evaluated, where that is published.
    image_size: int | None = None
    eval_crop: float | None = None
    resize: str | None = None


@dataclass(frozen=True)
class Weights:
    id: str
    fetch: Callable[[], State]
    normalisation: Normalisation | None
    scope: str = ""  # They must fill the model's entries that have this prefix.
    classes: Sequence[str] = ()  # These are the names of their head's classes, where those are published.
    with_head: Callable[[], State] | None = None  # This fetches them with that head, if `fetch` replaces it.

    def download(self, with_head: bool = False) -> State:
        log.info(f"Loading the weights {self.id}.")
        try:
            return self.with_head() if with_head and self.with_head else self.fetch()
        except (UserError, RunError):
            raise
        except Exception as error:  # Each hub client has its own error types.
            if explained(error) is not error:
                raise
            raise UserError(
                f"Could not fetch the weights {self.id} ({str(error).partition(chr(10))[0]}). Without a connection, "
                "give a file as model.pretrained=PATH, or set model.pretrained=false."
            ) from error


@dataclass(frozen=True)
class Description:
    """What is known of a model before it is built."""

    normalisation: Normalisation | None = None  # This is the input that it expects, if that is published.
    settings: dict[str, Any] = field(default_factory=dict)  # These values pin the model keys that were left open.
    definition: dict[str, Any] | None = None  # This is what its builder needs besides the config.
    sides: Sides | None = None  # These are the image sizes that it can take, if it cannot take all.

    @staticmethod
    def of(weights: Weights | None) -> "Description":
        return Description(weights.normalisation, {"pretrained": weights.id}) if weights else Description()


@dataclass(frozen=True)
class Origin:
    """What a built-in builder knows about the model that it has built."""

    weights: Weights | None = None
    convert: Callable[[State], State] | None = None  # This adapts a state with older names or for another image size.
    normalisation: Normalisation | None = None  # This is the input that the model expects.
    head: Callable[[], set[str]] | None = None  # This finds the head's entries more quickly than another build would.


def with_weights(model: nn.Module, weights: Weights | None, **more: Any) -> nn.Module:
    """Returns the model with its `Origin` attached, because a builder returns nothing but a module."""
    more.setdefault("normalisation", weights and weights.normalisation)
    model.__dict__["_runner_origin"] = Origin(weights, **more)
    return model


def take_origin(model: nn.Module) -> Origin:
    return model.__dict__.pop("_runner_origin", Origin())


def own_normalisation(model: nn.Module) -> Normalisation | None:
    """Returns the normalisation of a model that applies its own, as torchvision's detectors do."""
    transform: Any = getattr(model, "transform", None)
    if not hasattr(transform, "image_mean"):
        return None
    return Normalisation(tuple(map(float, transform.image_mean)), tuple(map(float, transform.image_std)))


def normalise_as(model: Any, recorded: Preprocessing) -> None:
    if recorded.model_normalises and own_normalisation(model):
        model.transform.image_mean, model.transform.image_std = list(recorded.mean), list(recorded.std)


def file_weights(pretrained: bool | str, normalised: bool = True) -> Weights | None:
    """Returns the weights in a file, or None for an id. Validation has made a file's path absolute."""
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
        with torch.serialization.safe_globals([argparse.Namespace]):  # Training scripts save their arguments.
            state = read_file(path)
    for key in ("state_dict", "model", "state_dict_ema", "model_ema"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise UserError(f"{path} holds no state dict.")
    return {re.sub(r"^(_orig_mod\.|module\.)+", "", name): value for name, value in state.items()}


def shapes_of(model: nn.Module) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in model.state_dict().items()}


def head_entries(model: nn.Module, larger: Mapping[str, torch.Size]) -> set[str]:
    """Returns the entries that have other shapes in the `larger` model with more classes. That defines any head."""
    return {name for name, shape in shapes_of(model).items() if larger.get(name) != shape}


def fits(model: nn.Module, state: State, names: Collection[str] | None = None) -> bool:
    """Returns whether the state has the named entries of the model, or all of them, in the right shapes."""
    own = model.state_dict()
    return all(name in state and state[name].shape == own[name].shape for name in (own if names is None else names))


def load_weights(
    model: nn.Module,
    state: State,
    origin: str,
    keep: Collection[str] = (),
    scope: str = "",
    convert: Callable[[State], State] | None = None,
) -> None:
    """Loads every entry in `scope` except those to `keep`, or refuses."""
    own = model.state_dict()  # This is edited in place, because it carries the version of each module's format.
    wanted = {name: value for name, value in own.items() if name not in keep and name.startswith(scope)}
    fitted, problems = _fitted(wanted, state)
    if problems and convert:
        with suppress(RuntimeError, ValueError, KeyError, AssertionError, IndexError):  # The first problems stand.
            fitted, problems = _fitted(wanted, state | convert(state))
    own.update(fitted)
    model.load_state_dict(own)
    if problems:  # Given no versions, modules such as an FPN and an RPN accept their older names.
        with suppress(RuntimeError, ValueError):
            unknown = {name: value for name, value in state.items() if name not in own}
            missing = set(model.load_state_dict(unknown, strict=False).missing_keys)
            problems = {name: problem for name, problem in problems.items() if name in missing}
    if problems:
        raise UserError(
            f"{origin} does not fit this model: {some(list(problems.values()), 3)}. Use the model settings and image "
            "size that it was made with."
        )


def _fitted(wanted: State, state: State) -> tuple[State, dict[str, str]]:
    """Returns the entries that fit, and what is wrong with the others. Colour filters are summed for grey input."""
    fitted, problems = {}, {}
    for name, target in wanted.items():
        value = state.get(name)
        if value is not None and value.ndim == target.ndim == 4 and {value.shape[1], target.shape[1]} == {1, 3}:
            value = value.sum(1, keepdim=True).expand(-1, target.shape[1], -1, -1) / target.shape[1]
        if value is not None and value.shape == target.shape:
            fitted[name] = value
        elif value is not None:
            problems[name] = f"{name} has shape {tuple(value.shape)}, not {tuple(target.shape)}"
        elif not name.endswith("num_batches_tracked"):
            problems[name] = f"{name} is missing"
    return fitted, problems
