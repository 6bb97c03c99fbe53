"""Gives a new model the trained rows of each class that its starting weights know, and says which those are."""

import logging
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from runner.data.renaming import respelled
from runner.errors import some
from runner.models.heads import Sources, carried_head, sources_of
from runner.models.init_from import InitialRun
from runner.models.probe import Probe
from runner.models.weights import State, Weights
from runner.setup.data import renames_of
from runner.setup.resolve import Resolved

log = logging.getLogger(__name__)

# This returns the shapes of the model's entries with that many more classes and keypoints.
Grown = Callable[[int, int], Mapping[str, torch.Size]]


def head_from_run(model: nn.Module, grown: Grown, state: State, initial: InitialRun, resolved: Resolved) -> State:
    """Returns the entries of the head that can be filled from the `state` of a run with other classes or keypoints."""
    config, trained, classes = resolved.config, initial.checkpoint.classes, resolved.data.classes
    sources = sources_of(trained, classes, renames_of(config.settings), initial.renames)
    gets_a_probe = config.trainer.probe and not isinstance(model, Probe)
    if gets_a_probe or not config.keep_classes:
        log.info(f"The classes differ from those of {initial.path}, and the head starts anew.")
        return {}
    head = _carried(model, grown(1, 0), state, trained, classes, sources, str(initial.path))
    then = initial.checkpoint.class_details.get("keypoints", [])
    now = resolved.data.splits["train"].details().get("keypoints", [])
    if any(points := sources_of(then, now)):
        head |= carried_head(model, grown(0, 1), state, len(then), points) or {}
    return head


def published_with_head(model: nn.Module, grown: Grown, weights: Weights, resolved: Resolved) -> tuple[State, State]:
    """Returns the downloaded weights, and the entries of the head that they fill if they know a class by name."""
    config, classes = resolved.config, resolved.data.classes
    sources = sources_of(weights.classes, classes, renames_of(config.settings))
    if not (config.keep_classes and any(sources)) or config.trainer.probe:
        return weights.download(), {}
    state = weights.download(with_head=True)
    return state, _carried(model, grown(1, 0), state, weights.classes, classes, sources, weights.id)


def _carried(
    model: nn.Module,
    larger: Mapping[str, torch.Size],
    state: State,
    trained: Sequence[str],
    classes: Sequence[str],
    sources: Sources,
    origin: str,
) -> State:
    new = [name for name, own in zip(classes, sources, strict=True) if not own]
    used = {row for own in sources for row in own}
    pair = respelled(new, [name for row, name in enumerate(trained) if row not in used])
    hint = f" If {pair[0]} is its {pair[1]}, add data.classes={{{pair[1]}: {pair[0]}}}, in quotes." if pair else ""
    if not used:
        log.info(f"{origin} knows none of the classes by name, so the head starts anew.{hint}")
        return {}
    if not (head := carried_head(model, larger, state, len(trained), sources)):
        log.warning(f"{origin} has other classes. None is matched by name: the model's shapes do not show their rows.")
        return {}
    known = f"{origin} knows {len(classes) - len(new):,} of the {len(classes):,} classes by name"
    log.info(f"{known}, and those keep their head." + (f" New: {some(new)}.{hint}" if new else ""))
    return head
