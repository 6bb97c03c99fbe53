"""Which settings decide a run's result, and how two runs' settings differ."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from runner.config.builtin import LIST_GROUPS
from runner.config.catalog import KEYS, keys_with
from runner.config.keys import Open, Role
from runner.config.schema import Config
from runner.config.secrets import HIDDEN, redact
from runner.config.tree import Settings, flatten, get, under

ONE_TIME = keys_with(Role.ONE_TIME)
DATA_PATHS = keys_with(Role.PLACE)
HARMLESS = (*keys_with(Role.ONE_TIME, Role.HARMLESS), *LIST_GROUPS)
HARDWARE = keys_with(Role.HARDWARE)
GROUPING = ("data.group_copies", "data.near_copies")  # Each stays off after init_from, so that the split stays too.
# A run saves what it resolved these to. Asking for the open value again is no change.
RESOLVED = {name: mark.value for name, marks in KEYS.items() for mark in marks if isinstance(mark, Open)}


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {json.dumps(self.old, ensure_ascii=False)} -> {json.dumps(self.new, ensure_ascii=False)}"


def fixed_keys(settings: Settings) -> list[str]:
    """Returns the keys without which a checkpoint's position and state would lose their meaning."""
    own = Config.of(settings).keys_with(Role.FIXED)
    return [*own, "model", "sampler", "optimizer._target_", "optimizer.amsgrad", "task._target_"]


def significant(settings: Settings) -> Settings:
    """Returns the flat settings that define the experiment."""
    return {k: v for k, v in flatten(settings).items() if not under(k, *HARMLESS, *HARDWARE)}


def identity(settings: Settings, without: Collection[str] = ()) -> str:
    """Returns a digest that two jobs share exactly when they are the same experiment, wherever their data lies."""
    flat = significant(redact(settings))
    return _hashed({key: value for key, value in flat.items() if key not in DATA_PATHS and key not in without})


def data_place(settings: Settings) -> str:
    """Returns a digest of the paths from which the data is read."""
    return _hashed({key: path for key in DATA_PATHS if (path := get(settings, key))})


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def is_open(value: Any, open_value: Any) -> bool:
    return value == open_value and type(value) is type(open_value)


def chosen_before(requested: Settings, saved: Settings) -> Settings:
    """Returns what a saved run chose for the keys that the request leaves open."""
    chosen = {
        key: get(saved, key)
        for key, open_value in RESOLVED.items()
        if is_open(get(requested, key, ""), open_value) and get(saved, key, False) is not False
    }
    config = Config.of(requested).with_values(chosen)
    chosen |= config.task.implied(config)
    if (
        get(requested, "init_from")
        and get(saved, "model.pretrained") is not None
        and "pretrained" in requested["model"]
    ):
        chosen["model.pretrained"] = saved["model"]["pretrained"]  # It may have come from that run.
    if get(requested, "init_from"):  # So may these.
        chosen |= {key: False for key in GROUPING if get(saved, key) is False and get(requested, key) is True}
    if get(requested, "monitor.metric") not in (None, get(saved, "monitor.metric")):
        chosen.pop("monitor.mode", None)  # It belonged to the other metric.
    return chosen


def differences(old: Settings, new: Settings) -> list[Change]:
    before, after = flatten(redact(old)), flatten(redact(new))
    return [
        Change(key, before.get(key), after.get(key))
        for key in dict.fromkeys([*before, *after])
        if before.get(key) != after.get(key) and not under(key, *HARMLESS) and after.get(key) != HIDDEN
    ]
