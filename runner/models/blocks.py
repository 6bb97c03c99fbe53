"""Finds a model's blocks, for layer-wise lr decay and for the norms of each."""

import sys
from collections.abc import Iterator
from functools import cache

from torch import nn

_LISTS = (nn.Sequential, nn.ModuleList)


def depths_of(model: nn.Module) -> dict[str, int]:
    """Returns 0 for the stem or the embeddings, one more for each block, and the most for what follows the last."""
    if hasattr(model, "parameter_depths") and (own := model.parameter_depths()):  # type: ignore[operator]
        return own
    timm = sys.modules.get("timm.models")
    if timm and hasattr(model, "group_matcher"):  # timm's models say it themselves.
        return timm.group_parameters(model, model.group_matcher(coarse=False), reverse=True)  # type: ignore[operator]
    blocks = {name: number for number, name in enumerate(_blocks(model, "", False), 1)}
    depths, depth = {}, 0
    for name, _ in model.named_parameters():
        parts = name.split(".")
        inside = [blocks[prefix] for end in range(len(parts)) if (prefix := ".".join(parts[:end])) in blocks]
        depth = inside[0] if inside else depth
        depths[name] = depth + (not inside and depth == len(blocks))
    return depths


def block_of_each(model: nn.Module) -> dict[str, str]:
    """Returns the block of each parameter: a module that its name starts with, or else the parameter itself.

    A block is the outermost member of a list of layers, or a module that holds no such list. Stages, and modules that
    hold most of the model's layers, are split further.
    """
    half = _layers_in(model) / 2

    @cache
    def is_block(module: nn.Module, listed: bool) -> bool:
        holds_a_list = any(isinstance(inner, _LISTS) for inner in module.modules())
        return not _is_stage(module) and (listed or not holds_a_list) and _layers_in(module) <= max(1, half)

    def block_of(name: str) -> str:
        parts, parent = name.split("."), model
        for end, part in enumerate(parts[:-1], 1):
            module = parent.get_submodule(part)
            if is_block(module, isinstance(parent, _LISTS)):
                return ".".join(parts[:end])
            parent = module
        return name

    return {name: block_of(name) for name, _ in model.named_parameters()}


def _layers_in(module: nn.Module) -> int:
    return len({name.rpartition(".")[0] for name, _ in module.named_parameters()})


def _is_stage(module: nn.Module) -> bool:
    return type(module) in _LISTS or type(module).__name__.endswith("Stage")


def _blocks(module: nn.Module, name: str, listed: bool) -> Iterator[str]:
    """Yields the outermost members of lists that have weights, and are no list or stage themselves."""
    if listed and not _is_stage(module):
        if any(parameter.ndim > 1 for parameter in module.parameters()):
            yield name
        return
    for part, child in module.named_children():
        yield from _blocks(child, f"{name}.{part}".lstrip("."), isinstance(module, _LISTS))
