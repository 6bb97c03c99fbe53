"""config.yaml, as plain YAML, so that nothing in it is resolved or run."""

from pathlib import Path
from typing import Any

import yaml

from runner.config.builtin import load_yaml
from runner.config.tree import Settings
from runner.storage.files import Damaged, write_atomically
from runner.text import read_text

_MAX_BYTES = 2**20
# Every run has saved these sections. The last is written last, so that a cut shows.
_SECTIONS = ("task", "model", "data", "optimizer", "sampler", "scheduler", "trainer", "logger")


def read_settings(path: Path) -> Settings:
    text = read_text(path, _MAX_BYTES)
    try:
        if "*" in text and any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise yaml.YAMLError("a saved config has no aliases")
        settings = load_yaml(text)
    except yaml.YAMLError as error:
        raise Damaged(f"{path} is damaged: {error}") from error
    if not isinstance(settings, dict):
        raise Damaged(f"{path} is damaged: it holds no settings.")
    # A cut file is still YAML, but it lacks a section or its last line's end.
    if not text.startswith("{") and not (settings.keys() >= set(_SECTIONS) and text.endswith("\n")):
        raise Damaged(f"{path} is cut short.")
    return settings


def write_settings(path: Path, settings: Settings) -> None:
    settings = dict(sorted(settings.items(), key=lambda item: item[0] == _SECTIONS[-1]))
    write_atomically(path, yaml.dump(settings, Dumper=_PlainDumper, sort_keys=False, allow_unicode=True).encode())


class _PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True
