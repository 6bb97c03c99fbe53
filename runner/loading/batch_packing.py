"""Sends a batch of many tensors from a worker as one.

Each tensor in shared memory takes a file descriptor, and a few batches of detection data would use them all up.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

_FEW = 4
_ALIGNMENT = 64


@dataclass(frozen=True)
class _Slot:
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def in_(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.start :].view(self.dtype).as_strided(self.shape, self.strides)


class _Parcel(NamedTuple):
    buffer: torch.Tensor
    outline: "_Outline"


class _Outline:
    """Opaque, so that the DataLoader pins the buffer and leaves the batch's own containers alone."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree


def pack(batch: Any) -> Any:
    if sum(map(_is_plain, tree_leaves(batch))) <= _FEW:
        return batch
    placed: list[tuple[_Slot, torch.Tensor]] = []
    end = 0

    def place(leaf: Any) -> Any:
        nonlocal end
        if not _is_plain(leaf):
            return leaf
        # In its own order of dimensions, because a layout can change how a model rounds.
        slot = _Slot(end, leaf.dtype, tuple(leaf.shape), torch.empty_like(leaf, device="meta").stride())
        end += -(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT
        placed.append((slot, leaf))
        return slot

    outline = _Outline(tree_map(place, batch))
    buffer = torch.empty(end + _ALIGNMENT, dtype=torch.uint8)
    for slot, tensor in placed:
        slot.in_(buffer).copy_(tensor)
    return _Parcel(buffer, outline)


def unpack(sent: Any) -> Any:
    if not isinstance(sent, _Parcel):
        return sent
    return tree_map(lambda leaf: leaf.in_(sent.buffer) if isinstance(leaf, _Slot) else leaf, sent.outline.tree)


def _is_plain(leaf: Any) -> bool:
    return type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.requires_grad
