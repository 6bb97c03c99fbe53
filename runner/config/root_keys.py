"""The keys that belong to no component."""

from typing import Annotated, Literal

from runner.config.keys import Budget, Harmless, OneTime, Open, Scoring, Section, Spelling, Trait
from runner.config.trainer_keys import TrainerKeys
from runner.config.values import (
    AbsolutePath,
    BelowOne,
    Count,
    Factors,
    Fraction,
    ListOf,
    Metric,
    Number,
    Positive,
    Text,
    Whole,
    Word,
    described,
)


class MonitorKeys(Section):
    metric: Scoring[Annotated[Metric | None, Open(None)]]
    mode: Scoring[Annotated[Word[Literal["max", "min"]] | None, Open(None), Trait.DERIVED]]
    patience: Budget[Count | None]


class ParamGroupKeys(Section):
    norm_weight_decay: Number | None
    bias_weight_decay: Number | None
    bias_lr_factor: Number | None
    no_decay: ListOf[Text]
    lr_factors: Annotated[Factors, Trait.ANY_KEYS]
    freeze: ListOf[Text]
    freeze_blocks: Annotated[Whole | BelowOne | None, described("a number of blocks, a fraction below 1, or null")]
    layer_decay: Fraction | None


class RootKeys(Section):
    name: Harmless[Annotated[Text | None, Spelling.OUTPUT_PATH]]
    output_root: Harmless[Annotated[AbsolutePath, Spelling.OUTPUT_PATH]]
    notes: Harmless[Annotated[Text | None, Spelling.FREE_TEXT]]
    seed: Whole
    lr_scale: Positive
    init_from: Annotated[AbsolutePath | None, Spelling.INPUT_PATH]
    keep_classes: bool
    allow_changes: OneTime[bool]
    allow_doubts: Harmless[bool]
    restart: OneTime[bool]
    redo_stale: OneTime[bool]
    trainer: TrainerKeys
    monitor: MonitorKeys
    param_groups: ParamGroupKeys
