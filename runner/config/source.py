"""A Hydra config source for the built-in folders and the user's `--config-dir`."""

import pickle
import re
from functools import lru_cache
from pathlib import Path

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.builtin import CONF, LIST_GROUPS, SWEEPS
from runner.config.hydra_internals import file_header
from runner.errors import UserError
from runner.text import read_text

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_ALIASES = 25  # Each YAML alias can double the size of the tree.


def refuse_many_aliases(text: str, path: Path) -> None:
    if "*" in text and sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > MAX_CONFIG_ALIASES:
        raise UserError(f"{path} has more than {MAX_CONFIG_ALIASES} YAML aliases, the limit. Write their values out.")


def parse_yaml(text: str, path: Path) -> DictConfig:
    """Returns the mapping in a YAML file, or raises an error that names the file and line."""
    try:
        refuse_many_aliases(text, path)
        for number, line in enumerate(text.splitlines(), 1):
            if re.match(r"\s*[\u00a0\u200b\u3000]|[^#'\"]*:\u00a0", line):
                raise UserError(f"{path}, line {number}: a no-break or invisible space. Type plain spaces.")
        config = OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        line = "".join(text.splitlines()[number - 1 : number])
        hint = ""
        if "\t" in line:
            hint = " Use spaces, not tabs."
        elif "\\" in line:
            hint = " Put a Windows path in single quotes."
        began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise UserError(f"{path}, line {number}: {error.problem}{began}.{hint}") from error
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise UserError(f"{path} is not a YAML file of settings: {error}") from error
    if not isinstance(config, DictConfig):
        raise UserError(f"{path} must hold `key: value` lines, not a list.")
    return config


@lru_cache(maxsize=256)
def _pickled(text: str, path: Path) -> bytes:
    """Every composition needs its own copy of each file, and unpickling is much faster than parsing."""
    return pickle.dumps(parse_yaml(text, path))


class FolderSource(ConfigSource):
    """Unlike Hydra's file source, it reads any encoding and mounts `sweeps/` as a group of `conf/`."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider=provider, path=path)

    @staticmethod
    def scheme() -> str:
        return "runner"

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        if not file.is_file():
            raise ConfigLoadError(f"Config not found: {file}")
        text = read_text(file, MAX_CONFIG_BYTES)
        config = pickle.loads(_pickled(text, file))
        if config_path.partition("/")[0] in LIST_GROUPS and "_target_" in config:
            # Flat files in a group that takes a list would merge into one component.
            config = OmegaConf.create({file.stem: config})
        header = file_header(text.lstrip().removeprefix("---").expandtabs())
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return self._locate(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = list(self._locate(config_path).iterdir())
        if not config_path and Path(self.path) == CONF:
            entries.append(SWEEPS)
        names = set()
        for entry in entries:
            kind = ObjectType.GROUP if entry.is_dir() else ObjectType.CONFIG
            wanted = results_filter in (None, kind) and (entry.is_dir() or entry.suffix in (".yaml", ".yml"))
            if wanted and not entry.name.startswith(("_", ".")):
                names.add(entry.name if entry.is_dir() else entry.stem)
        return sorted(names)

    def _locate(self, config_path: str) -> Path:
        mounted = Path(self.path) == CONF and config_path.partition("/")[0] == "sweeps"
        return (SWEEPS.parent if mounted else Path(self.path)) / config_path

    def _file(self, config_path: str) -> Path:
        stem = config_path.removesuffix(".yaml").replace("+amsgrad", "_amsgrad")
        short = self._locate(f"{stem}.yml")
        return short if short.is_file() else self._locate(f"{stem}.yaml")
