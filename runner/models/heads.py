"""Carries the rows of a trained head over to a model with other classes.

A head is whatever grows when the model is built with one class more, and that growth shows where each class lies. So
the same code serves a classifier's last layer, a detector's scores, boxes and masks, and an embedding of the classes.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

from runner.config.class_map import ClassMap
from runner.data.listing import composed
from runner.data.renaming import other_spellings
from runner.models.weights import State

Sources = list[list[int]]  # for each class, the trained classes that it starts from; none if it is new

_ODDS = 100  # A new class starts with odds of at most one to this many against the trained classes.


def sources_of(
    trained: Sequence[str], classes: Sequence[str], renames: ClassMap | None = None, then: ClassMap | None = None
) -> Sources:
    """Matches the classes to the trained ones by name, or else by the names that `data.classes` has replaced.

    `renames` is today's mapping, and `then` the one with which the weights were trained.
    """
    renames, then = renames or {}, then or {}
    rows = {composed(name): row for row, name in enumerate(trained)}
    wanted = list(map(composed, classes))
    former: dict[str, list[str]] = {}  # the names under which each of the other classes may have been trained
    for name in wanted:
        if name not in rows:
            written = [name, *(old for old, new in renames.items() if new == name)]
            former[name] = [one for old in written if (one := then.get(old, old)) is not None]
    free = rows.keys() - set(wanted)
    alike = other_spellings(itertools.chain(*former.values()), free) | other_spellings(wanted, rows)

    def rows_of(name: str) -> list[int]:
        names = (alike.get(one, one) for one in former.get(name, [name]))
        return sorted({rows[one] for one in names if one in rows})

    return list(map(rows_of, wanted))


@dataclass(frozen=True)
class _Layout:
    """Where the classes lie in a tensor. One axis runs over the anchors, then the rows, then the values of a row."""

    axis: int
    anchors: int
    width: int
    before: int  # the rows before the first class, as for the background
    after: int  # the rows after the last, as for no object or for padding


def carried_head(
    model: nn.Module,
    larger: Mapping[str, torch.Size],
    state: State,
    trained: int,
    sources: Sources,
    cautious: bool = True,
) -> State | None:
    """Returns the model's head, filled from a `state` with that many `trained` classes, or None if it cannot be.

    `larger` gives the shapes with one class more. A new class starts from the mean of the trained rows, whose score is
    never the highest, and which has learned what the classes share. If `cautious`, its bias is lowered too.
    """
    # The mean of n logits gives at most 1/n of their odds, so many classes need no further margin.
    margin = max(0.0, math.log(_ODDS / trained)) if cautious else 0.0
    head = {}
    for name, own in model.state_dict().items():
        if larger.get(name) == own.shape:
            continue
        layout = _layout(model, name, own.shape, larger.get(name), len(sources))
        if layout is None or name not in state:
            return None
        shape = list(own.shape)
        shape[layout.axis] += layout.anchors * layout.width * (trained - len(sources))
        if list(state[name].shape) != shape:
            return None
        is_score = name.endswith("bias") and layout.width == 1 and "mask_predictor" not in name
        head[name] = _rearranged(state[name], layout, trained, sources, margin if is_score else 0.0)
    return head


def _layout(model: nn.Module, name: str, shape: torch.Size, larger: torch.Size | None, classes: int) -> _Layout | None:
    """Returns None where the shapes allow several orders, and no library's convention settles it."""
    if larger is None or len(larger) != len(shape):
        return None
    axis, *others = (axis for axis in range(len(shape)) if shape[axis] != larger[axis])
    step = larger[axis] - shape[axis]
    if others or step < 1 or shape[axis] not in (step * classes, step * (classes + 1)):
        return None
    extra, owners = shape[axis] // step - classes, list(_owners(model, name))

    def is_from(package: str) -> bool:
        return any(kind.__module__.startswith(f"{package}.") for kind in owners)

    if step == 1:  # transformers counts its classes from 0. Any other detector has the background as label 0.
        return _Layout(axis, 1, 1, 0, extra) if is_from("transformers") else _Layout(axis, 1, 1, extra, 0)
    if FastRCNNPredictor in owners:
        return _Layout(axis, 1, step, extra, 0)
    return _Layout(axis, step, 1, extra, 0) if is_from("torchvision.models.detection") else None


def _owners(model: nn.Module, name: str) -> Iterator[type]:
    """Yields the class, and the bases, of the innermost module around the entry that is not one of torch's layers."""
    parts = name.split(".")[:-1]
    for depth in range(len(parts), -1, -1):
        kind = type(model.get_submodule(".".join(parts[:depth])))
        if not kind.__module__.startswith("torch."):
            yield from kind.__mro__
            return


def _rearranged(value: torch.Tensor, layout: _Layout, trained: int, sources: Sources, margin: float) -> torch.Tensor:
    rows = value.movedim(layout.axis, 0).unflatten(0, (layout.anchors, -1, layout.width)).transpose(0, 1)
    before, known, after = rows.split([layout.before, trained, layout.after])
    new = known.mean(dim=0) - margin
    own = torch.stack([known[former].mean(dim=0) if former else new for former in sources])
    return torch.cat([before, own, after]).transpose(0, 1).flatten(0, 2).movedim(0, layout.axis).contiguous()
