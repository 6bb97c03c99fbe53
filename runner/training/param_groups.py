"""Sorts a model's parameters into a few named groups of equal settings."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from runner.errors import UserError, nearest, some
from runner.models.blocks import depths_of

log = logging.getLogger(__name__)

# _NormBase is every BatchNorm, SyncBatchNorm and InstanceNorm.
_NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


@dataclass
class Group:
    name: str
    lr_factor: float
    weight_decay: float | None  # None stands for the optimizer's own.
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)


def matches(name: str, pattern: str) -> bool:
    """A pattern is a glob over whole dotted parts, anywhere in the name; `^` ties it to the start."""
    start = "." if pattern.startswith("^") else "*."
    return fnmatchcase(f".{name}.", f"{start}{pattern.removeprefix('^').strip('.')}.*")


def _matched(pattern: str, names: list[str], model: nn.Module, head: Callable[[], Collection[str]]) -> set[str]:
    """Returns the names that the pattern matches. Three words stand for parts that each model names in its own way."""
    found = {name for name in names if matches(name, pattern)}
    if found:
        return found
    if pattern == "model_no_decay":
        modules = [(f"{place}.".lstrip("."), part) for place, part in model.named_modules()]
        listed = [place + own for place, part in modules for own in getattr(part, "no_weight_decay", tuple)()]
        return {name for name in names if any(matches(name, f"^{own}") for own in listed)}
    if pattern in ("task_head", "all_but_head"):
        own = set(names).intersection(head())
        return own if pattern == "task_head" or not own else set(names) - own
    return set()


def group_parameters(
    model: nn.Module,
    weight_decay: float | None,
    *,
    norm_weight_decay: float | None,
    bias_weight_decay: float | None,
    bias_lr_factor: float | None,
    no_decay: Sequence[str],
    lr_factors: Mapping[str, float],
    freeze: Sequence[str],
    freeze_blocks: float | None = None,
    layer_decay: float | None = None,
    head: Callable[[], Collection[str]] = tuple,
) -> list[Group]:
    """Freezes what `freeze` matches and the first `freeze_blocks` blocks, and groups the rest.

    `weight_decay` is the optimizer's own, and `head` gives the names whose shapes depend on the classes.
    """
    aliases: dict[nn.Parameter, list[str]] = {}  # A shared parameter counts once, and matches by any name.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    every_name = [name for names in aliases.values() for name in names]
    matched = {pattern: _matched(pattern, every_name, model, head) for pattern in (*no_decay, *lr_factors, *freeze)}
    depths = depths_of(model) if layer_decay or freeze_blocks else {}
    top = max(depths.values(), default=0)
    first_trained = _first_trained_depth(freeze_blocks or 0, top)
    has_blocks = len(set(depths.values())) > 1
    if layer_decay and not has_blocks:
        log.info("param_groups.layer_decay has no effect: this model has no list of blocks. Use lr_factors.")
    if freeze_blocks and not has_blocks:
        log.info("param_groups.freeze_blocks has no effect: this model has no list of blocks. Use freeze.")
    for key, patterns in [("no_decay", no_decay), ("lr_factors", lr_factors), ("freeze", freeze)]:
        for pattern in patterns:
            if not matched[pattern] and pattern != "model_no_decay":
                parts = {part for name in every_name for part in name.split(".")}
                raise UserError(
                    f"param_groups.{key}: {pattern!r} matches no parameter.{nearest(pattern, parts)} "
                    f"The model has {some(every_name, 8)}."
                )

    in_norm = {p for module in model.modules() if _is_norm(module) for p in module.parameters(recurse=False)}
    groups: dict[tuple[float, float | None], Group] = {}
    for parameter, names in aliases.items():
        hits = {pattern for pattern, found in matched.items() if found.intersection(names)}
        if hits.intersection(freeze) or depths.get(names[0], top) < first_trained:
            parameter.requires_grad_(False)
        if not parameter.requires_grad:
            continue
        kind, factor, decay = "", 1.0, weight_decay
        if parameter in in_norm and norm_weight_decay is not None:
            kind, decay = "norm", norm_weight_decay
        elif names[0].rpartition(".")[2] == "bias":
            factor = 1.0 if bias_lr_factor is None else bias_lr_factor
            decay = decay if bias_weight_decay is None else bias_weight_decay
            kind = "bias" if (factor, decay) != (1.0, weight_decay) else ""
        if hits.intersection(no_decay):
            kind, decay = "no_decay", 0.0
        pattern = max(sorted(hits.intersection(lr_factors)), key=len, default="")  # The most specific one wins.
        factor *= lr_factors.get(pattern, 1.0)
        layer = ""
        if layer_decay and (depth := depths.get(names[0], top)) < top:
            factor, layer = factor * layer_decay ** (top - depth), f"layer_{depth:02}"

        if (factor, decay) not in groups:
            is_default = (factor, decay) == (1.0, weight_decay)
            label = "default" if is_default else "_".join(filter(None, [layer, pattern, kind]))
            taken = any(group.name == label for group in groups.values())
            groups[factor, decay] = Group(f"{label}_{len(groups)}" if taken else label, factor, decay)
        groups[factor, decay].parameters[names[0]] = parameter
    if not groups:
        raise UserError("The model has nothing to train: every parameter is frozen. Check param_groups.freeze.")
    return sorted(groups.values(), key=lambda group: group.name != "default")


def _first_trained_depth(freeze_blocks: float, top: int) -> float:
    """The stem, at depth 0, counts as a block. What follows the last block, at depth `top`, always trains."""
    return freeze_blocks * top if freeze_blocks < 1 else min(freeze_blocks, top)


def _is_norm(module: nn.Module) -> bool:
    # timm and others define norm layers that inherit from none of torch's.
    return isinstance(module, _NORM_LAYERS) or type(module).__name__.lower().startswith(("layernorm", "rmsnorm"))
