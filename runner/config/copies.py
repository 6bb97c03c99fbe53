"""Hides the credentials in the user's config files, for the copies that a sweep keeps."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from runner.config.secrets import HIDDEN, redact
from runner.config.source import ConfigFile
from runner.config.tree import Settings, flatten

_REFERENCE = r"\$\{(?:[\w.-]*\.)?([\w-]+)\}"  # Its group is the last part of the key.
_VARIABLE = r"\$\{oc\.env:\w+\}"


def without_secrets(files: Mapping[str, ConfigFile]) -> dict[str, ConfigFile]:
    """Returns the files with each credential hidden, also if a key such as `api_key` takes it from another key."""
    sources: set[str] = set()
    while found := {name for file in files.values() for name in _sources_in(file.content, sources)} - sources:
        sources |= found
    return {name: ConfigFile.of(_hidden(file.content, sources), file.package) for name, file in files.items()}


def _sources_in(content: Settings, known: set[str]) -> Iterator[str]:
    """Yields the names of the keys that credentials are interpolated from. `known` are such names too."""
    redacted = flatten(redact(content))
    for key, value in flatten(content).items():
        if key != "defaults" and (redacted[key] != value or known.intersection(key.split("."))):
            yield from re.findall(_REFERENCE, str(value))


def _hidden(content: Settings, sources: set[str]) -> Settings:
    def choose(path: tuple[str, ...], value: Any, redacted: Any) -> Any:
        if isinstance(value, dict):
            return {name: choose((*path, name), inner, redacted[name]) for name, inner in value.items()}
        if path == ("defaults",) or re.fullmatch(f"{_REFERENCE}|{_VARIABLE}", str(value)):
            return value  # It only says where a value comes from.
        return HIDDEN if sources.intersection(path) else redacted

    return choose((), content, redact(content))
