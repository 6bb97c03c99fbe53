"""Composes configs with Hydra."""

import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.config import builtin, catalog
from runner.config.hydra_errors import explain
from runner.config.hydra_internals import new_hydra
from runner.config.overrides import key_of
from runner.config.source import BUILTIN, SAVED, ConfigFile, ConfigFiles, FolderSource, HeldSource
from runner.config.tree import Settings, flatten, under, without
from runner.errors import UserError


class Composer:
    """Composes configs from the user's folders and then the built-in one, without Hydra's global instance.

    Files in the `former` folders take the place of built-in ones.
    """

    revision: int | None = None  # of the built-in files, if they are not today's

    def __init__(
        self, config_dirs: Sequence[str | Path] = (), config_name: str = "config", former: Sequence[Path] = ()
    ) -> None:
        self.config_dirs = [Path(folder).expanduser().absolute() for folder in config_dirs]
        self.config_name = config_name
        self.files = ConfigFiles()
        # A command that is read back from a stored run or sweep has the folder that it was first given in, and a
        # check for the settings of each job.
        self.home = os.getcwd()
        self.vet: Callable[[Settings], Settings] = lambda settings: settings
        self._referred: dict[tuple[str, ...], set[str]] = {}
        version.setbase("1.3")
        if absent := [folder for folder in self.config_dirs if not folder.is_dir()]:
            raise UserError(f"The config folder {absent[0]} does not exist.")
        places = [("command-line", folder) for folder in self.config_dirs]
        places += [(BUILTIN, folder) for folder in (*former, builtin.CONF)]
        self.hydra = new_hydra(places, partial(_our_sources, self.files))

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with self.explaining(overrides):
            return self.hydra.config_loader.load_configuration(self.config_name, list(overrides), mode)

    def file(self, name: str) -> ConfigFile | None:
        """Returns the file that a name such as optimizer/sgd means, if there is one."""
        sources = (source for source in self.hydra.config_loader.get_sources() if isinstance(source, HeldSource))
        return next((source.read(name) for source in sources if source.is_config(name)), None)

    def job_settings(self, composed: DictConfig, settings: Settings) -> Settings:
        """Returns the resolved `settings` of a composed config, ready to be validated."""
        helpers = self.helper_keys(composed, settings)
        return self.vet(without(settings, helpers) if helpers else settings)

    def helper_keys(self, composed: DictConfig, settings: Settings) -> list[str]:
        """Returns the unknown keys that others interpolate, such as a file's own base_lr."""
        unknown = [key for key in flatten(settings) if not _may_be_known(key, settings)]
        if not unknown:
            return []
        # A typed or saved value may have replaced the only interpolation, so the bare files are searched too.
        loader = self.hydra.config_loader
        lines = [line for line in overrides_in(composed) if key_of(line) != SAVED]
        choices = [line for line in lines if loader.get_group_options(key_of(line))]
        if (key := tuple(choices)) not in self._referred:
            self._referred[key] = set(_references(self.compose(choices)))
        referred = {*_references(composed), *self._referred[key]}
        return [name for name in unknown if under(name, *referred)]

    @contextmanager
    def explaining(self, overrides: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException, ValueError, RecursionError) as error:
            raise explain(error, overrides, self.hydra.config_loader.get_group_options) from error


def _our_sources(files: ConfigFiles, hydras: list[ConfigSource]) -> list[ConfigSource]:
    """Has each folder read by a source that notes its files in `files`, and puts the files in memory before them."""
    sources = [FolderSource(files, one.provider, one.path) if one.scheme() == "file" else one for one in hydras]
    sources.insert([type(one) for one in sources].index(FolderSource), HeldSource(files))
    schemas: Any = sources[-1]
    schemas.store = _Schemas.of(schemas.store)
    return sources


class _Schemas(ConfigStore):
    """A read-only view of Hydra's global store of schemas, which other programs in this process may need as it is."""

    @classmethod
    def of(cls, store: ConfigStore) -> "_Schemas":
        """Hides the configs of hydra-optuna-sweeper, because Hydra refuses our files that have the same names."""
        sweepers = {k: v for k, v in store.repo["hydra"]["sweeper"].items() if k not in ("optuna.yaml", "sampler")}
        view = object.__new__(cls)  # Calling the class would give a singleton.
        view.repo = store.repo | {"hydra": store.repo["hydra"] | {"sweeper": sweepers}}
        return view

    def __deepcopy__(self, memo: object) -> "_Schemas":
        """Hydra copies its sources for every composition, although a store hands out only copies of its configs."""
        return self


def _may_be_known(key: str, settings: Settings) -> bool:
    group, _, rest = key.partition(".")
    is_own = group in builtin.COMPONENT_GROUPS and not (rest and catalog.entry_of(group, settings[group]))
    is_own |= group == "scheduler" and "_target_" in settings[group]
    return is_own or group in builtin.LIST_GROUPS or key.endswith("_target_") or under(key, *builtin.known_keys())


def _references(composed: DictConfig) -> Iterator[str]:
    """Yields the keys that interpolations name."""
    for place, value in flatten(OmegaConf.to_container(composed)).items():  # type: ignore[arg-type]
        for dots, key in re.findall(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.-]+)", str(value)):
            yield ".".join([*place.split(".")[: -len(dots)], key]) if dots else key


def name_output(config: DictConfig, kind: str) -> Path:
    """Gives the run or sweep (`kind`) its name if it has none, and returns its folder."""
    raw = OmegaConf.to_container(config.hydra[kind])
    assert isinstance(raw, dict)
    with _resolving(config):
        unnamed = config.name is None
        if unnamed:
            config.name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
        if not str(config.name).strip() or config.output_root is None:
            raise UserError("name and output_root cannot be empty.")
        folder = Path(os.path.abspath(os.path.expanduser(str(config.hydra[kind].dir))))
        if unnamed and "${name}" not in str(raw["dir"]):
            config.name = folder.name
        if OmegaConf.is_interpolation(config, "name"):  # A sweep's jobs read it where its resolvers cannot run.
            config.name = str(config.name).replace("${", r"\${")
    config.hydra[kind].dir = str(folder).replace("${", r"\${")
    return folder


def resolve(config: DictConfig, folder: Path | None = None) -> Settings:
    """Returns the job's settings as plain containers, with interpolations resolved."""
    if folder is not None:
        with open_dict(config.hydra.runtime):
            config.hydra.runtime.output_dir = str(folder)
    settings: Settings = {}
    with _resolving(config):
        for key in config:
            if key != "hydra":
                value = config[key]
                is_node = OmegaConf.is_config(value)
                settings[str(key)] = (
                    OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_node else value
                )
    return settings


def overrides_in(config: DictConfig, kind: str = "task") -> list[str]:
    """Returns them as typed. Reading the list itself would resolve a `${seed}` before a sweep has set the seed."""
    return list(map(str, OmegaConf.to_container(config.hydra.overrides[kind]) or ()))


def chosen_options(config: DictConfig) -> dict[str, str]:
    """Returns the option that each group ended up with."""
    choices = {k: str(v) for k, v in config.hydra.runtime.choices.items() if v and not k.startswith(("hydra", SAVED))}
    choices |= {group: ",".join(config.get(group) or ["none"]) for group in builtin.LIST_GROUPS}
    return choices


@contextmanager
def _resolving(config: DictConfig) -> Iterator[None]:
    # This backs the ${hydra:...} resolver. HydraConfig.set_config would make the node read-only.
    holder = HydraConfig.instance()
    before, holder.cfg = holder.cfg, config  # type: ignore[assignment]
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"{getattr(error, 'full_key', None) or 'Config'}: {str(error).splitlines()[0]}") from error
    finally:
        holder.cfg = before
