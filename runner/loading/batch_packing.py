"""Packs the many tensors of a batch into one buffer, for a worker to send.

Each tensor in shared memory takes a file descriptor, and a few batches of detection data would use them all up.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

_FEW = 4  # A batch with no more tensors than this is sent as it is.
_ALIGNMENT = 64  # in bytes


@dataclass(frozen=True)
class _Slot:
    """Gives the place of one tensor in the buffer."""

    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view_of(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.start :].view(self.dtype).as_strided(self.shape, self.strides)


class _PackedBatch(NamedTuple):
    buffer: torch.Tensor
    outline: "_Outline"


class _Outline:
    """Holds the batch's containers, with a slot in place of each tensor.

    This class is opaque to the DataLoader, which therefore pins the buffer and leaves the containers alone.
    """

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
        # The tensor keeps its memory layout, because a layout can change how a model rounds.
        slot = _Slot(end, leaf.dtype, tuple(leaf.shape), torch.empty_like(leaf, device="meta").stride())
        end += -(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT
        placed.append((slot, leaf))
        return slot

    outline = _Outline(tree_map(place, batch))
    buffer = torch.empty(end + _ALIGNMENT, dtype=torch.uint8)
    for slot, tensor in placed:
        slot.view_of(buffer).copy_(tensor)
    return _PackedBatch(buffer, outline)


def unpack(sent: Any) -> Any:
    if not isinstance(sent, _PackedBatch):
        return sent
    return tree_map(lambda leaf: leaf.view_of(sent.buffer) if isinstance(leaf, _Slot) else leaf, sent.outline.tree)


def _is_plain(leaf: Any) -> bool:
    return type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.requires_grad
