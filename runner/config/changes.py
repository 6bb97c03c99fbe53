"""Which settings decide a run's result, and how two runs' settings differ."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from runner.config.secrets import HIDDEN, redact
from runner.config.tree import Settings, flatten, get, under

# These hold for one invocation and are never carried into the next.
ONE_TIME = ("allow_changes", "restart", "trainer.stop_after_steps", "trainer.stop_after_minutes")
DATA_PATHS = (
    "data.root",
    "data.images",
    "data.train_annotations",
    "data.val_annotations",
    "data.test_annotations",
)
# These change where and how fast a run goes, not what it learns.
HARMLESS = (
    *ONE_TIME,
    "name",
    "output_root",
    "logger",
    "data.workers",
    "data.cache_mb",
    "task.evaluator",
    "task.pictures",
    "trainer.log_every_steps",
    "trainer.checkpoint_every_steps",
    "trainer.checkpoint_every_minutes",
    "trainer.profile",
)
# These keep the experiment the same, but may change its rounding.
HARDWARE = ("trainer.device", "trainer.processes", "trainer.threads")
# A checkpoint's position and state only mean something while these stay as they were.
FIXED = (
    "model",
    "sampler",
    "data.batch_size",
    "trainer.steps_per_epoch",
    "optimizer._target_",
    "optimizer.amsgrad",
    "task._target_",
)
# A run saves what it resolved these to. Asking for the open value again is no change.
RESOLVED = {"model.pretrained": True, "trainer.threads": None, "monitor.metric": None, "monitor.mode": None}


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {json.dumps(self.old, ensure_ascii=False)} -> {json.dumps(self.new, ensure_ascii=False)}"


def significant(settings: Settings) -> Settings:
    """The flat settings that define the experiment."""
    return {k: v for k, v in flatten(settings).items() if not under(k, *HARMLESS, *HARDWARE)}


def identity(settings: Settings) -> str:
    """Equal for two jobs exactly when they are the same experiment, wherever their data lies."""
    return _hashed({key: value for key, value in significant(redact(settings)).items() if key not in DATA_PATHS})


def data_place(settings: Settings) -> str:
    return _hashed([get(settings, key) for key in DATA_PATHS])


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def differences(old: Settings, new: Settings) -> list[Change]:
    before, after = flatten(old), flatten(redact(new))
    return [
        Change(key, before.get(key), after.get(key))
        for key in dict.fromkeys([*before, *after])
        if before.get(key) != after.get(key) and not under(key, *HARMLESS) and after.get(key) != HIDDEN
    ]
