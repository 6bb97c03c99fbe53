"""Reads a sweep's axes, and lists the combinations of their values."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig, OmegaConf

from runner.config.compose import Composer, overrides_in
from runner.config.overrides import key_of, prepare
from runner.errors import UserError

MAX_JOBS = 10_000


@dataclass(frozen=True)
class Axes:
    overrides: dict[str, Override]  # by key, including those that have a single value

    @classmethod
    def read(cls, composer: Composer, config: DictConfig) -> "Axes":
        """Returns the overrides of the sweep's file and of the command line, which wins."""
        params, typed = config.hydra.sweeper.get("params") or {}, overrides_in(config)
        with composer.explaining(typed):
            listed = prepare([f"{key}={_text(value)}" for key, value in params.items()], sweeping=True)
            lines = {key_of(line): line for line in [*listed, *typed]}
            parsed = OverridesParser.create(composer.hydra.config_loader).parse_overrides(list(lines.values()))
        return cls(dict(zip(lines, parsed, strict=True)))

    @property
    def varied(self) -> dict[str, Override]:
        return {key: override for key, override in self.overrides.items() if override.is_sweep_override()}

    def grid(self) -> Iterator[Sequence[str]]:
        """Returns the overrides of every combination."""
        for override in self.overrides.values():
            if override.is_interval_sweep():
                raise UserError(
                    f"{override.input_line} is a range to search, not a list. Add sweeps=search, or list the values."
                )
        return itertools.product(*map(_values, self.overrides.values()))

    def probes(self) -> list[list[str]]:
        """Returns combinations that try each choice and each end of a range once, to validate a search's space."""
        axes = list(map(_extremes, self.overrides.values()))
        firsts = [values[0] for values in axes]
        others = [[*firsts[:i], value, *firsts[i + 1 :]] for i, values in enumerate(axes) for value in values[1:]]
        return [firsts, *others]


def _text(value: Any) -> str:
    if OmegaConf.is_list(value):
        return ",".join(map(str, value))
    return "null" if value is None else str(value)


def _values(override: Override) -> list[str]:
    """Returns the override once for each of its values."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    if not values:
        raise UserError(f"{override.input_line} gives no values.")
    return [f"{override.get_key_element()}={value}" for value in values]


def _extremes(override: Override) -> list[str]:
    """Returns the override once for each of its choices, or for each end of its range."""
    if isinstance(span := override.value(), IntervalSweep):
        if (span.start or 0) >= (span.end or 0) or ("log" in span.tags and (span.start or 0) <= 0):
            raise UserError(f"{override.input_line}: an interval runs from low to high, and a log one starts above 0.")
        return [f"{override.get_key_element()}={end}" for end in (span.start, span.end)]
    values = _values(override)
    return [values[0], values[-1]] if override.is_range_sweep() and len(values) > 2 else values
