"""A model's parameters by depth, for layer-wise lr decay."""

import sys
from collections.abc import Iterator

from torch import nn

_LISTS = (nn.Sequential, nn.ModuleList)


def depths_of(model: nn.Module) -> dict[str, int]:
    """Returns 0 for the stem or the embeddings, one more for each block, and the most for what follows the last."""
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


def _blocks(module: nn.Module, name: str, listed: bool) -> Iterator[str]:
    """Yields the outermost members of lists that have weights, and are no list or stage themselves."""
    is_stage = type(module) in _LISTS or type(module).__name__.endswith("Stage")
    if listed and not is_stage:
        if any(parameter.ndim > 1 for parameter in module.parameters()):
            yield name
        return
    for part, child in module.named_children():
        yield from _blocks(child, f"{name}.{part}".lstrip("."), isinstance(module, _LISTS))
