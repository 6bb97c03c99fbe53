"""Reads the built-in YAML files, which are the one list of keys and their defaults."""

import copy
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from runner.config import catalog
from runner.config.catalog import Entry
from runner.config.tree import Settings, flatten, merged, under

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the folders inside the package; a checkout holds them beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
SWEEPS = CONF.parent / "sweeps"

COMPONENT_GROUPS = ("task", "model", "data", "optimizer", "sampler")
GROUPS = (*COMPONENT_GROUPS, "scheduler", "trainer", "logger")
OPEN_MAPPINGS = ("param_groups.lr_factors", "model.options", "task.class_weights")  # These take any key.


def load_yaml(text: str) -> Any:
    return yaml.load(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def root() -> Settings:
    """Returns the top-level keys that belong to no group, with their defaults."""
    return {k: copy.deepcopy(v) for k, v in _file(CONF / "config.yaml").items() if k not in ("defaults", "hydra")}


@cache
def option(group: str, name: str) -> Settings:
    """Returns the settings of one option of a group, merged over the files of that group that it builds on."""
    content = _file(CONF / group / f"{name}.yaml")
    result: Settings = {}
    for parent in content.get("defaults", []):
        if isinstance(parent, str) and parent != "_self_":
            result = merged(result, option(group, parent.partition("@")[0]))
    # A file that also chooses other groups is global, and nests its own keys under its group.
    own = content[group] if group in content else {k: v for k, v in content.items() if k != "defaults"}
    return merged(result, own)


@cache
def options(group: str) -> dict[str, Settings]:
    names = sorted(path.stem for path in (CONF / group).glob("[!_]*.yaml"))
    return {name: option(group, name) for name in names}


def defaults_of(entry: Entry) -> Settings:
    found = option(entry.group, entry.file)
    return copy.deepcopy(found[entry.file] if entry.group == "logger" else found)


def keys_of(group: str, defaults: Settings) -> set[str]:
    """Returns the keys that a section with these defaults may have."""
    entry = catalog.entry_of(group, defaults)
    return {*defaults, *(entry.keys if entry else ())}


@cache
def known_keys() -> frozenset[str]:
    """Returns every dotted key that a built-in file or component has."""
    keys = {*flatten(root()), *catalog.KEYS}
    for group in GROUPS:
        for found in options(group).values():
            keys |= set(flatten(found, f"{group}."))
    closed = (key for key in keys if not key.endswith("_target_") and not under(key, *OPEN_MAPPINGS))
    return frozenset([*closed, *OPEN_MAPPINGS])


@cache
def _file(path: Path) -> Settings:
    return load_yaml(path.read_text(encoding="utf-8"))
