"""Builds any of timm's optimizers by its name."""

from typing import Any

import timm.optim
import torch

from runner.errors import UserError, nearest


def timm_optimizer(
    groups: list[dict[str, Any]], name: str, lr: float, weight_decay: float, options: dict[str, Any], **usual: Any
) -> torch.optim.Optimizer:
    """`usual` are momentum, betas and eps, each None for the optimizer's own default."""
    names, base = list(map(str, timm.optim.list_optimizers())), name.removeprefix("lookahead_")
    if base not in names:
        raise UserError(f"timm has no optimizer {name}.{nearest(base, names)} It has: {', '.join(names)}.")
    given = {key: value for key, value in usual.items() if value is not None}
    for key in given:  # timm would drop these unsaid.
        if not getattr(timm.optim.get_optimizer_info(base), f"has_{key}"):
            raise UserError(f"timm's {name} has no optimizer.{key}. Its other arguments go under optimizer.options.")
    arguments: Any = {
        key: tuple(value) if isinstance(value, list) else value for key, value in (given | options).items()
    }
    try:
        return timm.optim.create_optimizer_v2(groups, name, lr, weight_decay, **arguments)
    except (AssertionError, ImportError, TypeError) as error:  # Some need CUDA, or a library of their own.
        raise UserError(f"timm could not make the optimizer {name}: {error}") from error
