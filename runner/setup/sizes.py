"""Resolves a run's image sizes, and checks them against those that its weights were published with."""

import logging

import torch
from torch import nn

from runner.config.catalog import entry_of
from runner.config.schema import Config
from runner.data.preprocessing import Preprocessing, Sizes
from runner.data.splits import Split
from runner.errors import UserError, explained
from runner.models.weights import Normalisation
from runner.setup.data import data_keys

log = logging.getLogger(__name__)


def sized_for(config: Config, train: Split, expected: Normalisation | None) -> Config:
    """Returns the config with each `auto` size key set to the weights' published value, or else to the usual one."""
    keys = data_keys(config)
    usual = {
        "image_size": lambda: train.preprocessing(Sizes()).size,
        "eval_crop": lambda: 0.875,
        "resize": lambda: "crop",
    }
    open_keys = [name for name in usual if keys.get(name) == "auto"]
    return config.with_values({f"data.{name}": getattr(expected, name, None) or usual[name]() for name in open_keys})


def point_out_sizes(config: Config, used: Preprocessing, expected: Normalisation | None) -> None:
    """Logs the size settings that the weights were published with, where the run uses others."""
    keys = data_keys(config)
    if expected is None or not expected.image_size or "eval_crop" not in keys:
        return
    ours = {"image_size": used.size, "resize": keys["resize"]}
    if keys["resize"] == "crop" and expected.resize != "squash":
        ours["eval_crop"] = keys["eval_crop"]
    other = {name: theirs for name, value in ours.items() if (theirs := getattr(expected, name)) not in (None, value)}
    if other:
        published = " ".join(
            f"data.{name}={value:.3g}" if name == "eval_crop" else f"data.{name}={value}"
            for name, value in other.items()
        )
        log.info(f"The weights were published for {published}. The value auto follows them.", extra={"wrap": True})


def require_eval_size(config: Config, model: nn.Module, used: Preprocessing, built_for: int | None) -> None:
    """Raises UserError if a built-in classifier cannot take images of the evaluation size.

    A transformer is built for one size, and would otherwise fail only at its first evaluation.
    """
    side = used.eval_size
    if used.kind != "classification" or side in (None, built_for) or not entry_of("model", config.node("model")):
        return
    assert side and used.channels
    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, used.channels, side, side, device=next(model.parameters()).device))
    except (AssertionError, RuntimeError, ValueError) as error:
        if explained(error) is not error:
            raise
        is_timm = "timm" in config.node("model")["_target_"]
        hint = " For timm's ViTs, model.options.dynamic_img_size=true allows others." if is_timm else ""
        raise UserError(
            f"This model takes images of {built_for} px only, so it cannot be evaluated at {side} px. Leave "
            f"data.eval_size null.{hint}"
        ) from error
    model.train(was_training)
