"""Checks a run's image sizes against its model, and against those that its weights were published with."""

import logging

import torch
from torch import nn

from runner.config.data_keys import PhotoKeys
from runner.config.schema import Config
from runner.data.preprocessing import Preprocessing
from runner.errors import UserError, explained
from runner.models.weights import Normalisation

log = logging.getLogger(__name__)


def point_out_sizes(config: Config, used: Preprocessing, expected: Normalisation | None) -> None:
    """Logs the size settings that the weights were published with, where the run uses others."""
    data = config.data
    if expected is None or not expected.image_size or not isinstance(data, PhotoKeys):
        return
    ours: dict[str, object] = {"image_size": used.size}
    if data.resize == "crop":  # A run that keeps the whole image does so whatever was published.
        ours |= {"resize": data.resize} if expected.resize == "squash" else {"eval_crop": data.eval_crop}
    other = {name: theirs for name, value in ours.items() if (theirs := getattr(expected, name)) not in (None, value)}
    if other:
        own, published = _as_overrides({name: ours[name] for name in other}), _as_overrides(other)
        message = f"The run uses {own}. The weights were published for {published}, which the value auto would choose."
        log.info(message, extra={"wrap": True})


def _as_overrides(sizes: dict[str, object]) -> str:
    return " ".join(
        f"data.{name}={value:.3g}" if name == "eval_crop" else f"data.{name}={value}" for name, value in sizes.items()
    )


def require_eval_size(config: Config, model: nn.Module, used: Preprocessing, built_for: int | None) -> None:
    """Raises UserError if a built-in classifier cannot take images of the evaluation size.

    A transformer is built for one size, and would otherwise fail only at its first evaluation.
    """
    side = used.eval_size
    if side in (None, built_for) or not config.entries.model.is_builtin:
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
