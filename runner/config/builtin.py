"""Reads the built-in YAML files, which give each key its default."""

import copy
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from runner.config import catalog
from runner.config.entries import Entry
from runner.config.keys import Trait
from runner.config.tree import Settings, merged

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the folders inside the package; a checkout holds them beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
SWEEPS = CONF.parent / "sweeps"

COMPONENT_GROUPS = ("task", "model", "data", "optimizer", "sampler")
LIST_GROUPS = ("watch", "logger")  # These take several options at once, and none changes what a run learns.
GROUPS = (*COMPONENT_GROUPS, "scheduler", "trainer", *LIST_GROUPS)
OPEN_MAPPINGS = catalog.keys_with(Trait.ANY_KEYS)


def load_yaml(text: str) -> Any:
    return yaml.load(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def root() -> Settings:
    """Returns the top-level keys that belong to no group, with their defaults."""
    return {k: copy.deepcopy(v) for k, v in _file(CONF / "config.yaml").items() if k not in ("defaults", "hydra")}


@cache
def option(group: str, name: str) -> Settings:
    """Returns the settings of one option of a group, merged over the files of that group that it builds on."""
    return option_from(lambda path: _file(CONF / f"{path}.yaml"), group, name)


def option_from(read: Callable[[str], Settings], group: str, name: str) -> Settings:
    """Does the same for other files. `read` returns a file's content, given a name such as data/coco."""
    content = read(f"{group}/{name}")
    result: Settings = {}
    for parent in content.get("defaults", []):
        if isinstance(parent, str) and parent != "_self_":
            result = merged(result, option_from(read, group, parent.partition("@")[0]))
    # A file that also chooses other groups is global, and nests its own keys under its group.
    own = content[group] if group in content else {k: v for k, v in content.items() if k != "defaults"}
    return merged(result, own)


@cache
def options(group: str) -> dict[str, Settings]:
    names = sorted(path.stem for path in (CONF / group).glob("[!_]*.yaml"))
    return {name: option(group, name) for name in names}


def defaults_of(entry: Entry) -> Settings:
    found = option(entry.group, entry.file) if entry.file else {}
    return copy.deepcopy(found[entry.file] if entry.group in LIST_GROUPS else found)


def known_keys() -> Collection[str]:
    """Returns every dotted key that the runner or a built-in component has."""
    return catalog.KEYS.keys()


@cache
def _file(path: Path) -> Settings:
    return load_yaml(path.read_text(encoding="utf-8"))
