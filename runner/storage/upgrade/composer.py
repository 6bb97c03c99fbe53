"""Composes a command as it was composed when its run or sweep was made."""

from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from runner.config.compose import Composer
from runner.config.tree import Settings
from runner.storage.upgrade import format_1
from runner.storage.upgrade.defaults import REVISION, completed, former_folders


def composer_at(revision: int, config_dirs: Sequence[str | Path], config_name: str) -> Composer:
    if revision == REVISION:
        return Composer(config_dirs, config_name)
    return _FormerComposer(revision, config_dirs, config_name)


class _FormerComposer(Composer):
    def __init__(self, revision: int, config_dirs: Sequence[str | Path], config_name: str) -> None:
        super().__init__(config_dirs, config_name, former_folders(revision))
        self.revision: int = revision

    def job_settings(self, composed: DictConfig, settings: Settings) -> Settings:
        settings = completed(super().job_settings(composed, settings), self.revision)
        return format_1.with_own_components_settled(settings, self.revision)
