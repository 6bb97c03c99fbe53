"""Composes configs with Hydra, and turns its errors into messages that name the fix."""

import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner import extras
from runner.config import builtin, catalog
from runner.config.hydra_internals import new_hydra
from runner.config.overrides import key_of
from runner.config.sections import GLOBAL_GROUPS, no_package_line, unknown_key
from runner.config.source import FolderSource
from runner.config.tree import Settings, flatten, under, without
from runner.errors import UserError, nearest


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
        self._referred: dict[tuple[str, ...], set[str]] = {}
        version.setbase("1.3")
        Plugins.instance().register(FolderSource)
        if absent := [folder for folder in self.config_dirs if not folder.is_dir()]:
            raise UserError(f"The config folder {absent[0]} does not exist.")
        places = [("command-line", folder) for folder in self.config_dirs]
        places += [("main", folder) for folder in (*former, builtin.CONF)]
        self.hydra = new_hydra([(provider, f"runner://{folder}") for provider, folder in places])
        schemas: Any = self.hydra.config_loader.get_sources()[-1]
        schemas.store = _Schemas.of(schemas.store)

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with self.explaining(overrides):
            return self.hydra.config_loader.load_configuration(self.config_name, list(overrides), mode)

    def job_settings(self, composed: DictConfig, settings: Settings) -> Settings:
        """Returns the resolved `settings` of a composed config, ready to be validated.

        It drops the unknown keys that others interpolate, such as a file's own base_lr, which have done their work.
        """
        unknown = [key for key in flatten(settings) if not _may_be_known(key, settings)]
        if not unknown:
            return settings
        # A value on the command line may have replaced the only interpolation, so the bare files are searched too.
        loader = self.hydra.config_loader
        choices = [line for line in overrides_in(composed) if loader.get_group_options(key_of(line))]
        if (key := tuple(choices)) not in self._referred:
            self._referred[key] = set(_references(self.compose(choices)))
        referred = {*_references(composed), *self._referred[key]}
        return without(settings, [name for name in unknown if under(name, *referred)])

    @contextmanager
    def explaining(self, overrides: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException) as error:
            raise self._explain(error, overrides) from error

    def _explain(self, error: Exception, overrides: Sequence[str]) -> UserError:
        text = str(error)
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            if error.missing_cfg_file.startswith("hydra/launcher/submitit"):
                extras.ensure("hydra_plugins.hydra_submitit_launcher", "submitit", error.missing_cfg_file)
            group, _, name = error.missing_cfg_file.rpartition("/")
            if (outer := group.partition("/"))[0] in GLOBAL_GROUPS and outer[2]:
                return UserError(f"Your {outer[0]} file chooses an option with `override /{outer[2]}: {name}`.")
            if group:
                options = self.hydra.config_loader.get_group_options(group)
                return UserError(
                    f"There is no {group}={name}.{nearest(name, options)} Choose from: {', '.join(options)}."
                )
        if "'hydra/sweeper/optuna' is validated" in text:  # hydra.searchpath brings back the hidden plugin.
            return UserError("Hydra's Optuna plugin is in the way. Remove it with: pip uninstall hydra-optuna-sweeper")
        if match := re.search(r"Could not override '([^']+)'", text):
            key = match.group(1)
            if (package := key.partition("@")[2].partition(".")[0]) in GLOBAL_GROUPS:
                return no_package_line(package)
            group = key.partition(".")[0]
            chosen = [o.partition("=")[2] for o in overrides if key_of(o) == group]
            if chosen and group in builtin.GROUPS and chosen[-1] not in builtin.options(group):
                return UserError(
                    f"{group}={chosen[-1]} has no key {key}. If its _target_ takes that argument, write +{key}=..."
                )
            return unknown_key(key)
        cause = f" {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        return UserError(f"{text.partition('Config search path')[0].strip()}{cause}".strip())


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
    choices = {k: str(v) for k, v in config.hydra.runtime.choices.items() if v and not k.startswith("hydra")}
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
