"""Which settings decide a run's result, and how two runs' settings differ."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from runner.config.catalog import KEYS, keys_in, keys_with
from runner.config.catalog.tasks import as_multilabel
from runner.config.keys import UNSET, Role
from runner.config.secrets import HIDDEN, redact
from runner.config.tree import Settings, flatten, get, under

ONE_TIME = keys_with(Role.ONE_TIME)
DATA_PATHS = keys_with(Role.PLACE)
HARMLESS = (*keys_with(Role.ONE_TIME, Role.HARMLESS), "logger")
HARDWARE = keys_with(Role.HARDWARE)
# A run saves what it resolved these to. Asking for the open value again is no change.
RESOLVED = {name: key.open_value for name, key in KEYS.items() if key.open_value is not UNSET}
# Released sweeps hold a hash of these, in this order.
_FIRST_PATHS = ("data.root", "data.images", "data.train_annotations", "data.val_annotations", "data.test_annotations")


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {json.dumps(self.old, ensure_ascii=False)} -> {json.dumps(self.new, ensure_ascii=False)}"


def fixed_keys(settings: Settings) -> list[str]:
    """A checkpoint's position and state only mean something while these stay as they were."""
    own = [name for name, key in keys_in(settings).items() if key.role is Role.FIXED]
    return [*own, "model", "sampler", "optimizer._target_", "optimizer.amsgrad", "data.channels", "task._target_"]


def significant(settings: Settings) -> Settings:
    """The flat settings that define the experiment."""
    return {k: v for k, v in flatten(settings).items() if not under(k, *HARMLESS, *HARDWARE)}


def identity(settings: Settings, without: Collection[str] = ()) -> str:
    """Equal for two jobs exactly when they are the same experiment, wherever their data lies."""
    flat = significant(redact(settings))
    return _hashed({key: value for key, value in flat.items() if key not in DATA_PATHS and key not in without})


def data_place(settings: Settings) -> str:
    later = [value for key in DATA_PATHS if key not in _FIRST_PATHS and (value := get(settings, key))]
    return _hashed([*(get(settings, key) for key in _FIRST_PATHS), *later])


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def is_open(value: Any, open_value: Any) -> bool:
    return value == open_value and type(value) is type(open_value)


def chosen_before(requested: Settings, saved: Settings) -> Settings:
    """What a saved run chose for the keys that the request leaves open."""
    chosen = {
        key: get(saved, key)
        for key, open_value in RESOLVED.items()
        if is_open(get(requested, key, ""), open_value) and get(saved, key)
    }
    chosen |= as_multilabel(requested, chosen.get("data.labels"))
    if (
        get(requested, "init_from")
        and get(saved, "model.pretrained") is not None
        and "pretrained" in requested["model"]
    ):
        chosen["model.pretrained"] = saved["model"]["pretrained"]  # it may have come from that run
    if get(requested, "monitor.metric") not in (None, get(saved, "monitor.metric")):
        chosen.pop("monitor.mode", None)  # it belonged to the other metric
    return chosen


def differences(old: Settings, new: Settings) -> list[Change]:
    before, after = flatten(redact(old)), flatten(redact(new))
    return [
        Change(key, before.get(key), after.get(key))
        for key in dict.fromkeys([*before, *after])
        if before.get(key) != after.get(key) and not under(key, *HARMLESS) and after.get(key) != HIDDEN
    ]
