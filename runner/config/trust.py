"""Decides whether what a run or sweep has stored is safe to open without --trust."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from runner.config import builtin, catalog
from runner.config.overrides import key_of
from runner.config.source import SAVED, ConfigFile
from runner.config.sweep_sections import SWEEP_KEYS
from runner.config.tree import Settings, flatten, get
from runner.errors import UserError, some

# Hydra's other settings can name code or shell commands.
_PLAIN_HYDRA = re.compile(
    r"hydra/launcher=(basic|joblib|submitit_local)|hydra/sweeper=(basic|optuna)|hydra\.mode=MULTIRUN"
    r"|hydra/sweeper/sampler=(tpe|random)"
    r"|hydra\.(launcher\.(n_jobs|timeout_min)|sweeper\.(n_trials|n_jobs|sampler\.(seed|n_startup_trials)))=-?\d+"
)


def require_trust(found: Iterable[str], origin: object, trust: bool = False, cwd: str | None = None) -> None:
    """Refuses what was `found` in `origin`, unless the user has given --trust.

    A trusted run or sweep may import its own modules from `cwd`, the folder where it started.
    """
    if trust:
        if cwd and os.path.isdir(cwd) and cwd not in sys.path:
            sys.path.append(cwd)
    elif places := list(dict.fromkeys(found)):
        raise UserError(
            f"{origin} names code or resolvers from outside the runner: {some(places)}. "
            "Opening it would run them. If you trust its author, add --trust."
        )


def refuse_links(folder: Path) -> None:
    """A link in a stranger's run could turn its log into a write to any of the user's files."""
    for entry in folder.iterdir():
        if entry.is_symlink():
            raise UserError(
                f"{entry} is a link, so the run could write outside its folder. If you made it, add --trust."
            )


def foreign_code(value: Any, key: str = "") -> Iterator[str]:
    """Yields each place in the settings that would run or fetch something other than the built-in components."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from foreign_code(inner, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list):
        for inner in value:
            yield from foreign_code(inner, key)
    elif (
        (key.endswith("_target_") and not _is_builtin_target(key, value))
        or "_args_" in key
        or (isinstance(value, str) and key != "notes" and re.search(r"\$\{[^}]*[:$]", value))
        # timm reads a model's definition from the hub or a folder when its name has a source prefix.
        or (key in ("model.name", "model.backbone") and ":" in str(value))
        # A detector's bbox_reg_weights are numbers that scale its targets.
        or (key.startswith("model.options.") and re.search(r"pretrained|checkpoint|(?<!_reg_)weights|cache_dir", key))
    ):
        yield f"{key}: {value}"


def _is_builtin_target(key: str, value: Any) -> bool:
    if key.startswith("data.transforms."):  # These classes change images, and can reach nothing else.
        return bool(re.fullmatch(r"torchvision\.transforms\.(v2\.)?[A-Z][A-Za-z0-9]*", str(value)))
    place = re.fullmatch(r"(task|model|data|optimizer|sampler|(logger|watch)\.[^.]+)\._target_", key)
    return bool(place and catalog.entry_of(place.group(1).partition(".")[0], {"_target_": value}))


def trust_option(*settings: Settings) -> list[str]:
    """Returns the --trust that a suggested command needs to open runs with these settings, or nothing."""
    return ["--trust"] if any(any(foreign_code(one)) for one in settings) else []


def foreign_in_file(name: str, file: ConfigFile) -> Iterator[str]:
    """Yields each place in a config file that names code or a resolver, or that could reach Hydra's own settings."""
    content, primary = dict(file.content), ConfigFile.at(builtin.CONF / "config.yaml").content
    if name.startswith("hydra") or file.package not in (None, "_global_", *builtin.GROUPS):
        yield "settings of Hydra"
    defaults = content.pop("defaults", [])
    for entry in defaults if isinstance(defaults, list) else [None]:
        if entry not in primary["defaults"] and not _is_plain_default(entry):
            yield f"the default {entry}"
    for key, value in flatten({"hydra": content.pop("hydra", {})}).items():
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        if value != get(primary, key, ...) and not _is_plain(f"{key.removeprefix('hydra.sweeper.params.')}={text}"):
            yield f"{key}: {value}"
    yield from foreign_code(content.pop("notes", None), "the notes")  # In a file they are resolved like any value.
    group = file.package or name.rpartition("/")[0].partition("/")[0]
    yield from foreign_code(content, "" if group == "_global_" else group)


def _is_plain_default(entry: object) -> bool:
    groups = "|".join((*builtin.GROUPS, "experiment", "sweeps"))
    if isinstance(entry, str):
        return bool(re.fullmatch(rf"(/({groups})/)?[\w+-]+(\.yaml)?(@({groups}))?", entry))
    if not isinstance(entry, dict) or len(entry) != 1:
        return False
    ((key, option),) = entry.items()
    group = re.fullmatch(rf"(?:override |optional )*/?({groups}|hydra/[a-z/]+)", str(key))
    return bool(group and _is_plain(f"{group[1]}={','.join(map(str, option)) if isinstance(option, list) else option}"))


def foreign_overrides(overrides: Iterable[str]) -> list[str]:
    """Returns the overrides that could compose foreign code into a config."""
    return [line for line in overrides if not _is_plain(line)]


def _is_plain(override: str) -> bool:
    key, text = key_of(override), override.partition("=")[2]
    if key.startswith("hydra"):
        return bool(_PLAIN_HYDRA.fullmatch(override))
    if key in (*builtin.GROUPS, "experiment", "sweeps", SAVED):  # A path could name a file that came with the folder.
        return bool(re.fullmatch(r"[\w,+\[\]()* -]*", text))
    sections = {*builtin.GROUPS, *builtin.root(), *SWEEP_KEYS}
    if key.partition(".")[0] not in sections or re.search("[/@]", key):  # Those two signs choose files.
        return False
    # Even a plain interpolation could carry a value to a key where it is not safe. Only notes may hold an escaped one.
    if "${" in (re.sub(r"\\.", "", text) if key == "notes" else text):
        return False
    try:
        (parsed,) = OverridesParser.create().parse_overrides([override])
        values = list(parsed.sweep_iterator()) if parsed.is_choice_sweep() else parsed.value()
    except HydraException:
        return False
    return not any(foreign_code(values, key))
