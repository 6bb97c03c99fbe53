"""The keys with which a sweep's file names and sets up its strategy. No job has them."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from runner.config.keys import Section
from runner.config.sections import checked
from runner.config.tree import Settings, flatten
from runner.config.values import Count, ListOf, Numeric, Pair, Positive, Several, Text, Whole, described
from runner.errors import UserError


def _without_nulls(space: Any) -> Any:
    """Flattens `tune.space.optimizer.momentum` into one key. A null takes a key out."""
    return {key: pair for key, pair in flatten(space).items() if pair is not None} if isinstance(space, dict) else space


def _rising(space: dict[str, list[float]]) -> dict[str, list[float]]:
    if not space or any(low >= high for low, high in space.values()):
        raise ValueError
    return space


def _ending_at_one(fractions: list[float]) -> list[float]:
    if len(set(fractions)) < 2 or max(fractions) != 1:
        raise ValueError
    return fractions


Space = Annotated[
    dict[str, Pair[Positive]],
    BeforeValidator(_without_nulls),
    AfterValidator(_rising),
    described("a mapping of keys to their lowest and highest factor, such as {lr_scale: [0.1, 10]}"),
]
Budgets = Annotated[
    list[Positive],
    AfterValidator(_ending_at_one),
    described("two or more fractions of trainer.max_steps or trainer.epochs that end at 1, such as [0.25,0.5,1]"),
]
# Such a space could not be checked before the search starts.
NoSpace = Annotated[None, described("null. Give each range as an override, as in 'lr_scale=interval(0.5,2)'")]


class DecideSection(Section):
    """sweeps/decide.yaml explains these."""

    margin: Positive | None = None
    seeds: Annotated[ListOf[Several], Field(min_length=1)]
    equivalence_seeds: Several | None = None
    baseline: Text | None = None
    across: ListOf[Text] = Field(default_factory=list)


class TuneSection(Section):
    """sweeps/study.yaml explains the first two, and sweeps/fair_optimizers.yaml the others."""

    trials: Numeric[Annotated[int, Field(ge=3)]] = 0
    space: Space = Field(default_factory=dict)
    lr_factors: Annotated[ListOf[Positive], Field(min_length=2)] = Field(default_factory=list)
    seeds: Several = 0
    widenings: Whole = 0

    @model_validator(mode="after")
    def _has_one_source_of_points(self) -> Self:
        if self.model_fields_set - {"seeds", "widenings"} not in ({"trials", "space"}, {"lr_factors"}):
            raise UserError("A study takes either tune.trials and tune.space, or tune.lr_factors.")
        if self.widenings and self.space:
            raise UserError("tune.widenings goes with tune.lr_factors. A range of tune.space grows at most twice.")
        return self


class SpeedupSection(Section):
    """sweeps/speedup.yaml explains this."""

    budgets: Budgets


@dataclass(frozen=True)
class SweepSections:
    strategy: str
    tune: TuneSection | None
    decide: DecideSection | None
    speedup: SpeedupSection | None
    equal_steps: bool

    @classmethod
    def of(cls, values: Settings) -> Self:
        """Validates the sweep's own keys among these values. A sweep that names no strategy is a grid."""
        tune, decide, speedup, equal_steps = map(values.get, ("tune", "decide", "speedup", "equal_steps"))
        if not isinstance(equal_steps, bool | None):
            raise UserError(f"equal_steps={equal_steps} must be true or false.")
        return cls(
            str(values.get("strategy") or "grid"),
            None if tune is None else checked(TuneSection, tune, "tune."),
            None if decide is None else checked(DecideSection, decide, "decide."),
            None if speedup is None else checked(SpeedupSection, speedup, "speedup."),
            bool(equal_steps),
        )

    @property
    def across(self) -> list[str]:
        return self.decide.across if self.decide else []

    @property
    def given(self) -> set[str]:
        """The names of the sections that the sweep has."""
        return {name for name, value in vars(self).items() if isinstance(value, Section)}


class SearchSection(Section):
    """The keys of `hydra.sweeper`, apart from `params`. conf/hydra/sweeper/optuna.yaml explains them."""

    strategy: str
    n_trials: Count
    n_jobs: Count
    sampler: dict[str, Any]
    widen: ListOf[Text] = Field(default_factory=list)
    direction: Any = None
    study_name: Any = None
    max_failure_rate: Any = None
    storage: Annotated[None, described("null, since a search keeps its trials in its own folder")] = None
    search_space: NoSpace = None
    custom_search_space: NoSpace = None


SWEEP_KEYS = tuple(field.name for field in fields(SweepSections))
