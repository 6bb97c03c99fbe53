"""An Optuna study that takes and gives its trials as Hydra overrides. Importing this module imports Optuna."""

import math
from collections.abc import Mapping
from typing import Any

import optuna
from hydra.core.override_parser.types import Override
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from runner.config.secrets import redact_argument
from runner.errors import UserError
from runner.seeds import derive

# Other samplers keep state of their own, which the saved trials could not restore.
_SAMPLERS = {
    "optuna.samplers.TPESampler": optuna.samplers.TPESampler,
    "optuna.samplers.RandomSampler": optuna.samplers.RandomSampler,
}

Values = dict[str, str]  # a trial's value of each searched key, as an override spells it and without credentials


class OptunaStudy:
    def __init__(self, axes: Mapping[str, Override], sampler: Mapping[str, Any], minimize: bool) -> None:
        self._axes = axes
        self._space = {key: _distribution(axis) for key, axis in axes.items()}
        self._arguments = {name: value for name, value in sampler.items() if value is not None}
        self._target, self._seed = self._arguments.pop("_target_", None), self._arguments.pop("seed", 0)
        if words := [name for name, value in self._arguments.items() if not isinstance(value, int | float)]:
            raise UserError(f"hydra.sweeper.sampler.{words[0]} must be a number, true, false or null.")
        self.sampler_name = str(self._target).rpartition(".")[2]
        self._sign = -1 if minimize else 1
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=self._sampler(0), direction="minimize" if minimize else "maximize")

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        if self._target not in _SAMPLERS:
            raise UserError(
                f"A search cannot use the sampler {self._target}. Set hydra/sweeper/sampler=tpe or "
                "hydra/sweeper/sampler=random."
            )
        try:
            return _SAMPLERS[self._target](**self._arguments, seed=derive("search", self._seed, number))
        except (TypeError, ValueError) as error:
            raise UserError(f"hydra.sweeper.sampler: {error}") from error

    def covers(self, values: Values) -> bool:
        """Returns whether the trial has exactly the searched keys, each with a value that could be proposed."""
        try:
            optuna.trial.create_trial(params=values, distributions=self._space, value=0)
        except ValueError:
            return False
        return True

    def ask(self, number: int) -> tuple[optuna.Trial, Values]:
        """Starts a new trial. Its sampler is seeded by `number`, so it does not matter who proposed the others."""
        self._study.sampler = self._sampler(number)
        trial = self._study.ask(self._space)
        return trial, {key: str(value) for key, value in trial.params.items()}

    def repeat(self, values: Values) -> optuna.Trial:
        """Starts a trial with these saved values."""
        self._study.enqueue_trial(
            {key: axis.to_external_repr(axis.to_internal_repr(values[key])) for key, axis in self._space.items()}
        )
        return self._study.ask(self._space)

    def tell(self, trial: optuna.Trial, signed_score: float | None) -> None:
        """Ends the trial. One without a score gets the worst, because the sampler ignores a trial that has failed."""
        self._study.tell(trial, self._sign * (-math.inf if signed_score is None else signed_score))

    def overrides(self, values: Values) -> list[str]:
        lines = []
        for key, axis in self._axes.items():
            is_choice = isinstance(self._space[key], CategoricalDistribution)
            lines.append(f"{axis.get_key_element()}={_choices(axis)[values[key]] if is_choice else values[key]}")
        return lines

    def best(self) -> dict[str, Any]:
        """Returns the best trial's values and score."""
        trial = self._study.best_trial
        return {"best_params": trial.params, "best_value": trial.value}


def _distribution(axis: Override) -> BaseDistribution:
    span: Any = axis.value()
    if axis.is_interval_sweep():
        if isinstance(span.start, int) and isinstance(span.end, int):
            return IntDistribution(span.start, span.end, log="log" in span.tags)
        return FloatDistribution(span.start, span.end, log="log" in span.tags)
    if axis.is_range_sweep() and not span.shuffle and span.step > 0:
        if all(isinstance(number, int) for number in (span.start, span.stop, span.step)):
            return IntDistribution(span.start, span.stop, step=span.step)
        return FloatDistribution(span.start, span.stop, step=span.step)
    return CategoricalDistribution(sorted(_choices(axis)))  # shuffle() gives another order each time


def _choices(axis: Override) -> dict[str, str]:
    """Maps each choice as it is saved, without credentials, to the choice as it was typed."""
    key = axis.get_key_element()
    return {redact_argument(f"{key}={text}").partition("=")[2]: text for text in axis.sweep_string_iterator()}
