"""Hydra's config sources for the built-in folders, the user's `--config-dir`, and files that are held in memory."""

import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.builtin import CONF, LIST_GROUPS, SWEEPS
from runner.config.hydra_internals import file_header
from runner.config.tree import Settings
from runner.errors import UserError
from runner.text import read_text

BUILTIN = "main"  # This is Hydra's name for the provider of an application's own folders.
SAVED = "saved"  # The one file of this group holds the values of the stored run that a command starts from.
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


class ConfigFile:
    """A config file's content, and the package that its header names."""

    def __init__(self, config: DictConfig, package: str | None) -> None:
        self.package = package
        self._pickled = pickle.dumps(config)  # Each composition needs a copy, and unpickling is the fastest way to one.

    @staticmethod
    def of(content: Settings, package: str | None = "_global_") -> "ConfigFile":
        return ConfigFile(OmegaConf.create(content), package)

    @staticmethod
    def at(path: Path) -> "ConfigFile":
        return _parsed(read_text(path, MAX_CONFIG_BYTES), path)

    def config(self) -> DictConfig:
        return pickle.loads(self._pickled)

    @cached_property
    def content(self) -> Settings:
        """The plain values, with no interpolation resolved."""
        return OmegaConf.to_container(self.config())  # type: ignore[return-value]

    @cached_property
    def text(self) -> str:
        """The file as YAML, without its comments."""
        header = f"# @package {self.package}\n" if self.package else ""
        return header + OmegaConf.to_yaml(self.config())


@lru_cache(maxsize=256)
def _parsed(text: str, path: Path) -> ConfigFile:
    try:
        header = file_header(text.lstrip().removeprefix("---").expandtabs())
    except ValueError as error:
        raise UserError(f"{path}: a first comment that starts with @ must read like `# @package _global_`.") from error
    return ConfigFile(parse_yaml(text, path), header["package"])


@dataclass
class ConfigFiles:
    """The files that one command composes from, by names such as optimizer/mine.

    A name keeps the meaning that it first had, so an edit does not reach the later jobs of a sweep that is running.
    """

    own: dict[str, ConfigFile] = field(default_factory=dict)
    builtin: set[str] = field(default_factory=set)  # No file of the user's can replace these any more.

    def __deepcopy__(self, memo: object) -> "ConfigFiles":
        """Hydra copies its sources for every composition, and all of them must share this record."""
        return self


class HeldSource(ConfigSource):
    """Serves the user's files from memory: those that were read before, and those that a stored run or sweep gives."""

    def __init__(self, files: ConfigFiles, provider: str = "memory", path: str = "") -> None:
        super().__init__(provider=provider, path=f"{self.scheme()}://{path}")
        self.files = files

    @staticmethod
    def scheme() -> str:
        return "runner"

    def load_config(self, config_path: str) -> ConfigResult:
        group, _, option = _name(config_path).rpartition("/")
        file = self.read(config_path)
        config = file.config()
        if group.partition("/")[0] in LIST_GROUPS and "_target_" in config:
            # Flat files in a group that takes a list would merge into one component.
            config = OmegaConf.create({option: config})
        return ConfigResult(self.provider, self.full_path(), config, {"package": file.package})

    def read(self, config_path: str) -> ConfigFile:
        return self.files.own[_name(config_path)]

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return bool(self.list(config_path, None))

    def is_config(self, config_path: str) -> bool:
        return _name(config_path) in self.files.own

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        kinds = self.entries(config_path)
        return sorted({name for name, kind in kinds if results_filter in (None, kind) and name[0] not in "_."})

    def entries(self, group: str) -> Iterator[tuple[str, ObjectType]]:
        prefix = f"{group}/" if group else ""
        for name in self.files.own:
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and first:
                yield first, ObjectType.GROUP if slash else ObjectType.CONFIG


class FolderSource(HeldSource):
    """Unlike Hydra's file source, it reads any encoding, notes what it has read, and mounts `sweeps/` in `conf/`."""

    def read(self, config_path: str) -> ConfigFile:
        name = _name(config_path)
        file = ConfigFile.at(self._file(name))
        if self.provider == BUILTIN:
            self.files.builtin.add(name)
        else:
            self.files.own[name] = file
        return file

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return self._locate(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        name = _name(config_path)
        return (self.provider == BUILTIN or name not in self.files.builtin) and self._file(name).is_file()

    def entries(self, group: str) -> Iterator[tuple[str, ObjectType]]:
        if not group and Path(self.path) == CONF:
            yield SWEEPS.name, ObjectType.GROUP
        for entry in self._locate(group).iterdir():
            if entry.is_dir():
                yield entry.name, ObjectType.GROUP
            elif entry.suffix in (".yaml", ".yml"):
                yield entry.stem, ObjectType.CONFIG

    def _locate(self, config_path: str) -> Path:
        mounted = Path(self.path) == CONF and config_path.partition("/")[0] == "sweeps"
        return (SWEEPS.parent if mounted else Path(self.path)) / config_path

    def _file(self, name: str) -> Path:
        short = self._locate(f"{name}.yml")
        return short if short.is_file() else self._locate(f"{name}.yaml")


def _name(config_path: str) -> str:
    return config_path.removesuffix(".yaml").replace("+amsgrad", "_amsgrad")
