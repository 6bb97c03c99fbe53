"""Composes a sweep's jobs quickly: the files once for each choice of groups, and then each job's values."""

import pickle
from collections.abc import Sequence

from omegaconf import DictConfig, OmegaConf, open_dict

from runner.config.compose import Composer
from runner.config.hydra_internals import apply_values
from runner.config.overrides import key_of


class JobConfigs:
    def __init__(self, composer: Composer, sweep: DictConfig) -> None:
        self._loader, self._sweep = composer.hydra.config_loader, sweep
        self._is_group: dict[str, bool] = {}
        self._bases: dict[tuple[str, ...], bytes | None] = {}

    def of(self, overrides: Sequence[str]) -> DictConfig:
        """Returns the config that Hydra would compose. Its `hydra` node may hold only the choices and overrides."""
        groups = tuple(filter(self._chooses_a_group, overrides))
        values = [line for line in overrides if line not in groups]
        # A mapping that is given for a group is a value, whose place among the others matters.
        is_plain = not any("={" in line for line in groups) and not any(map(_needs_hydra, values))
        if is_plain and groups not in self._bases:
            self._bases[groups] = self._base(groups)
        if not (is_plain and (base := self._bases[groups])):
            return self._loader.load_sweep_config(self._sweep, list(overrides))
        config = pickle.loads(base)  # This is several times as fast as a deep copy.
        apply_values(values, config)
        config.hydra.overrides.task = list(overrides)
        OmegaConf.copy_cache(self._sweep, config)
        return config

    def _chooses_a_group(self, override: str) -> bool:
        key = key_of(override)
        if key not in self._is_group:
            self._is_group[key] = "@" in override.partition("=")[0] or bool(self._loader.get_group_options(key))
        return self._is_group[key]

    def _base(self, groups: Sequence[str]) -> bytes | None:
        config = self._loader.load_sweep_config(self._sweep, list(groups))
        choices = OmegaConf.to_container(config.hydra.runtime.choices)
        with open_dict(config):
            del config["hydra"]
            if _needs_hydra(OmegaConf.to_yaml(config)):
                return None
            config.hydra = {"runtime": {"choices": choices}, "overrides": {"task": []}}
        return pickle.dumps(config)


def _needs_hydra(text: str) -> bool:
    return "hydra" in text
