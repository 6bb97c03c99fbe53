"""Every private name of Hydra and OmegaConf that the runner uses. The pin below Hydra 1.4 holds them in place."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobReturn
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig

__all__ = ["Callbacks"]  # Launchers and run_job take one, and there is no public way to make it.

Adapt = Callable[[list[ConfigSource]], list[ConfigSource]]


def new_hydra(folders: Sequence[tuple[str, Path]], adapt: Adapt) -> Hydra:
    """Returns a Hydra that searches these (provider, folder) pairs in order. `initialize` would set a global one.

    It reads from the sources that `adapt` returns for Hydra's own, also once hydra.searchpath has added some.
    """
    path = create_config_search_path(None)
    for provider, folder in folders:
        path.prepend(provider, f"file://{folder}", SearchPathQuery(provider="schema"))
    loader = ConfigLoaderImpl(path)
    loader.repository = _AdaptedRepository(path, adapt)
    return Hydra(task_name="runner", config_loader=loader)


class _AdaptedRepository(ConfigRepository):
    def __init__(self, path: ConfigSearchPath, adapt: Adapt) -> None:
        self._adapt = adapt
        super().__init__(path)

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = self._adapt(self.sources)


def argument_parser() -> argparse.ArgumentParser:
    """Returns the parser of Hydra's flags. Only @hydra.main has a public one, and it would take over the process."""
    with lenient_argparse():
        return get_args_parser()


def lenient_argparse() -> AbstractContextManager[Any]:
    """From Python 3.14 on, argparse checks each help text as it is added, and one of Hydra's is no string."""
    if not hasattr(argparse.ArgumentParser, "_check_help"):
        return nullcontext()
    from unittest.mock import patch

    return patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None)


def apply_values(overrides: Sequence[str], config: DictConfig) -> None:
    """Takes the last step of composing, for overrides that choose no group."""
    ConfigLoaderImpl._apply_overrides_to_config(list(map(_parsed, overrides)), config)


@cache
def _parsed(override: str) -> Override:
    return OverridesParser.create().parse_overrides([override])[0]


def file_header(text: str) -> dict[str, str | None]:
    """Returns the `# @package` line of a config file, which a config source must hand to Hydra."""
    return ConfigSource._get_header_dict(text)


def result_of(job: JobReturn) -> Any:
    """Returns what the job returned or raised. Reading `return_value` would print Hydra's own report of a failure."""
    return job._return_value
