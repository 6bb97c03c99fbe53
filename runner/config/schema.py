"""The keys that belong to no component, as frozen dataclasses. A `Config` is a typed view of validated settings."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from runner.config import rules
from runner.config.keys import Key, Role, Spelling
from runner.config.rules import boolean, list_of, number, one_of, optional, positive, whole
from runner.config.tree import Settings, put

POLICIES = ("randaugment", "trivialaugment", "augmix")


def key(*arguments: Any, **options: Any) -> Any:
    """A field that is described by a `Key`."""
    return field(metadata={"key": Key(*arguments, **options)})


@dataclass(frozen=True)
class MonitorSection:
    metric: str | None = key(optional(rules.metric), Role.SCORING, open_value=None)
    mode: str | None = key(optional(one_of("max", "min")), Role.SCORING, open_value=None)
    patience: int | None = key(optional(whole()))


@dataclass(frozen=True)
class ParamGroupsSection:
    norm_weight_decay: float | None = key(optional(number()))
    bias_weight_decay: float | None = key(optional(number()))
    bias_lr_factor: float | None = key(optional(number()))
    no_decay: list[str] = key(list_of(rules.text))
    lr_factors: dict[str, float] = key(rules.factors)
    freeze: list[str] = key(list_of(rules.text))
    layer_decay: float | None = key(optional(rules.share), released=None)


@dataclass(frozen=True)
class SchedulerSection:
    name: str = key(rules.anything)
    warmup_fraction: float = key(number(0, 1, "[]"))
    warmup_epochs: float | None = key(optional(number()))
    warmup_steps: int | None = key(optional(whole(0)))
    warmup_start: float = key(number(0, 1, "[]"))
    # None for a scheduler that does not have the key.
    final_factor: float | None = key(number(0, 1, "[]"))
    milestones: list[float] | None = key(optional(list_of(positive)))
    gamma: float | None = key(positive)


@dataclass(frozen=True)
class ClipSection:
    mode: str = key(one_of("none", "norm", "norm_per_param", "value", "auto"))
    threshold: float = key(positive)
    p: float = key(number(0, math.inf, "(]"))


@dataclass(frozen=True)
class TrainerSection:
    clip: ClipSection
    epochs: int = key(whole())
    max_steps: int | None = key(optional(whole()))
    steps_per_epoch: int | None = key(optional(whole()), Role.FIXED)
    accumulate: int = key(whole())
    stop_after_steps: int | None = key(optional(whole()), Role.ONE_TIME)
    stop_after_minutes: float | None = key(optional(positive), Role.ONE_TIME)
    amp: str = key(rules.precision)
    eval_amp: str = key(rules.precision, Role.SCORING)
    initial_loss_scale: float = key(positive)
    ema_decay: float | None = key(optional(number(0, 1)))
    freeze_bn: str = key(one_of("none", "stats", "all"))
    sync_bn: bool = key(boolean)
    probe: bool = key(boolean, Role.FIXED, released=False)
    feature_cache_mb: int = key(whole(0), Role.HARMLESS)
    device: str = key(rules.device, Role.HARDWARE)
    processes: int = key(whole(), Role.HARDWARE)
    timeout_minutes: float = key(positive, Role.HARMLESS)
    find_unused_parameters: bool | None = key(optional(boolean), Role.HARDWARE, released=None)
    threads: int | None = key(optional(whole()), Role.HARDWARE, open_value=None)
    channels_last: bool | None = key(optional(boolean))
    compile: bool = key(boolean)
    deterministic: bool = key(boolean)
    tf32: bool | None = key(optional(boolean), released=None)
    cudnn_benchmark: bool | None = key(optional(boolean), released=None)
    profile: bool = key(boolean, Role.HARMLESS)
    log_every_steps: int = key(whole(), Role.HARMLESS)
    eval_every_epochs: int = key(whole())
    keep: str = key(one_of("all", "last", "best", "none"), Role.HARMLESS, released="all")
    checkpoint_every_steps: int | None = key(optional(whole()), Role.HARMLESS)
    checkpoint_every_minutes: float | None = key(optional(positive), Role.HARMLESS)


@dataclass(frozen=True)
class DataSection:
    """The keys that every reader has. The others are in its catalog entry."""

    root: str | None = key(optional(rules.path), Role.PLACE, Spelling.INPUT_PATH)
    batch_size: int = key(whole(), Role.FIXED)
    eval_batch_size: int | None = key(optional(whole()))
    workers: int | None = key(optional(whole(0)), Role.HARMLESS)
    image_size: int | str | None = key(rules.or_auto(optional(whole())), Role.SCORING, open_value="auto")
    augment: str = key(one_of("none", "basic", "strong", *POLICIES))
    val_fraction: float = key(number(0, 1, "()"))
    eval_subset: float | None = key(optional(rules.count_or_fraction))


@dataclass(frozen=True)
class SamplerSection:
    group_by_aspect: bool | None = key(boolean)  # None where a user's file leaves it out


@dataclass(frozen=True)
class Config:
    settings: Settings  # the saved form, which also holds the components' own keys
    monitor: MonitorSection
    param_groups: ParamGroupsSection
    scheduler: SchedulerSection
    trainer: TrainerSection
    data: DataSection
    sampler: SamplerSection
    name: str | None = key(optional(rules.text), Role.HARMLESS, Spelling.OUTPUT_PATH)
    output_root: str = key(rules.path, Role.HARMLESS, Spelling.OUTPUT_PATH)
    notes: str | None = key(optional(rules.text), Role.HARMLESS, Spelling.FREE_TEXT)
    seed: int = key(whole(0))
    lr_scale: float = key(positive)
    init_from: str | None = key(optional(rules.path), spelling=Spelling.INPUT_PATH)
    allow_changes: bool = key(boolean, Role.ONE_TIME)
    restart: bool = key(boolean, Role.ONE_TIME)
    redo_stale: bool = key(boolean, Role.ONE_TIME, released=False)

    @staticmethod
    def of(settings: Settings) -> "Config":
        return _view(Config, settings | {"settings": settings})

    def node(self, group: str) -> Settings:
        """A component's `_target_` and arguments."""
        return dict(self.settings[group])

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """A copy in which these dotted keys have these values."""
        settings = copy.deepcopy(self.settings)
        for name, value in values.items():
            put(settings, name, value)
        return Config.of(settings)


def _view(kind: Any, section: Settings) -> Any:
    return kind(
        **{
            f.name: _view(f.type, section[f.name]) if is_dataclass(f.type) else section.get(f.name)
            for f in fields(kind)
        }
    )


def _keys(kind: Any, prefix: str = "") -> dict[str, Key]:
    found: dict[str, Key] = {}
    for one in fields(kind):
        if is_dataclass(one.type):
            found |= _keys(one.type, f"{prefix}{one.name}.")
        elif "key" in one.metadata:
            found[f"{prefix}{one.name}"] = one.metadata["key"]
    return found


SHARED_KEYS = _keys(Config)
