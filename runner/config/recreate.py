"""The overrides that compose a saved run's settings again, with changes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from runner.config import builtin
from runner.config.changes import ONE_TIME
from runner.config.compose import Composer, chosen_options, resolve
from runner.config.keys import UNSET
from runner.config.overrides import key_of, quoted
from runner.config.tree import Settings, flatten, get, under

_NOT_CARRIED = (*ONE_TIME, "name", "output_root", "notes")
# What a run worked out from a group or key, and works out anew when that changes.
_FOLLOWING = {
    "model": ("task.iou_type",),
    "data": ("task.iou_type",),
    "model.name": ("model.revision",),
    "monitor.metric": ("monitor.mode",),
    "trainer": ("trainer.amp",),  # its options are presets, so its other values stay
    "trainer.processes": ("trainer.threads",),
    "hydra/launcher": ("trainer.threads",),
}
_ACROSS_OPTIONS = ("data.batch_size", "data.eval_batch_size", "data.image_size", "data.max_size")


def overrides_for(saved: Settings, choices: Mapping[str, str], typed: Sequence[str], composer: Composer) -> list[str]:
    """The run's options, each value that differs from theirs, and then what is `typed`.

    A group that is typed anew brings its own values, and the options that it chooses for other groups.
    """
    changed = {key_of(line) for line in typed}
    options = _deliberate(dict(choices), composer)
    plain = flatten(resolve(composer.compose(choosing(options))))
    dropped = [
        *_NOT_CARRIED,
        *(changed - {"trainer"}),
        *(key for cause in changed for key in _FOLLOWING.get(cause, ())),
    ]
    if changed & {"model", "data", "task"} and not _is_chosen(saved):
        dropped += ["monitor.metric", "monitor.mode"]
    values = [
        f"++{key}={_literal(value)}"
        for key, value in flatten(saved).items()
        if plain.get(key, UNSET) != value and (not under(key, *dropped) or key in set(_ACROSS_OPTIONS) - changed)
    ]
    removed = [f"~{key}" for key in plain if get(saved, key, UNSET) is UNSET and not under(key, *dropped)]
    kept = {group: option for group, option in options.items() if group not in changed}
    return [*choosing(kept), *removed, *values, *typed]


def _deliberate(options: dict[str, str], composer: Composer) -> dict[str, str]:
    """Without the options that follow from the others, as a detection set's task and default model do."""
    for group in ("task", "model", "scheduler"):
        others = {name: option for name, option in options.items() if name != group}
        if chosen_options(composer.compose(choosing(others))).get(group) == options.get(group):
            options = others
    return options


def _is_chosen(saved: Settings) -> bool:
    """Whether the monitored metric is one that no task takes by default."""
    return not re.fullmatch(r"val/(top1|mAP|\w+_AP)", str(get(saved, "monitor.metric")))


def choosing(options: Mapping[str, str]) -> list[str]:
    """Returns the overrides that choose these options of the built-in groups."""
    known = {group: option for group, option in options.items() if group in (*builtin.GROUPS, "experiment")}
    return [f"{group}=[{option}]" if group == "logger" else f"{group}={option}" for group, option in known.items()]


def _literal(value: Any) -> str:
    """The value in Hydra's override grammar."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_literal(inner)}' for key, inner in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    return quoted(value) if isinstance(value, str) else "null" if value is None else repr(value)
