"""The defaults that stored runs and sweeps were made with.

A run or sweep records only a revision, which counts the changes to the built-in config files. The files themselves stay
in this package, so a stranger's folder cannot supply any: `former_conf/N` holds those that changed after revision N.
"""

import copy
from functools import cache
from pathlib import Path

from runner.config import builtin, catalog
from runner.config.tree import Settings, get, merged, put

_HERE = Path(__file__).parent
_FORMER = sorted(_HERE.glob("former_conf/[0-9]*"), key=lambda folder: int(folder.name))
REVISION = len(_FORMER)
ADDED_KEYS: Settings = builtin.load_yaml((_HERE / "added_keys.yaml").read_text(encoding="utf-8"))

# In revision 0, these files gave a detector the keys that its config left out.
_FIRST_DETECTOR_FILES = {
    "timm_detector": "fasterrcnn_resnet18",
    "torchvision_detector": "fasterrcnn_mobilenet_v3_large_320_fpn",
}


def former_folders(revision: int) -> list[Path]:
    """Returns the config folders to search before today's, to find the built-in files of a revision."""
    return _FORMER[revision:]


def completed(settings: Settings, revision: int | None = None) -> Settings:
    """Returns the settings with the keys that were added since they were made. Nothing is checked or imported.

    Settings that were just composed from a former `revision` also take its defaults for the keys that they leave out.
    """
    defaults = _defaults_for(settings, REVISION)
    for key, value in ADDED_KEYS.items():
        if "." not in key or get(defaults, key, ...) is not ...:  # Only some components have the key.
            put(defaults, key, copy.deepcopy(value))
    if catalog.entry_of("optimizer", settings.get("optimizer") or {}):  # Its fork to an own optimizer needs a closure.
        put(defaults, "trainer.plain_steps", False)
    if revision is not None:
        defaults = merged(defaults, _defaults_for(settings, revision))
    return merged(merged(settings, defaults), settings)  # This keeps the order of the settings' own keys.


def _defaults_for(settings: Settings, revision: int) -> Settings:
    """Returns the revision's defaults for the keys of these settings' components."""
    defaults = {key: value for key, value in _file("config", revision).items() if key not in ("defaults", "hydra")}
    for group, name in _default_files(settings):
        if revision == 0:
            name = _FIRST_DETECTOR_FILES.get(name, name)
        values = _option(group, name, revision)
        if group == "optimizer":  # What a user's file for an optimizer leaves out has torch's default, not ours.
            values = {key: value for key, value in values.items() if f"optimizer.{key}" in ADDED_KEYS}
        defaults = merged(defaults, {group: values})
    return copy.deepcopy(defaults)


def _default_files(settings: Settings) -> list[tuple[str, str]]:
    """Returns the group and the name of each built-in file that gives the defaults of a section."""
    files = [("trainer", "default"), *((entry.group, entry.file) for entry in catalog.entries_in(settings))]
    if (scheduler := str(get(settings, "scheduler.name"))) in builtin.options("scheduler"):
        files.append(("scheduler", scheduler))
    if get(settings, "data._target_") and get(settings, "task._target_"):  # The reader may be the user's own.
        files.append(("data", catalog.reader_of(settings).file))
    return list(dict.fromkeys(files))


@cache
def _option(group: str, name: str, revision: int) -> Settings:
    return builtin.option_from(lambda path: _file(path, revision), group, name)


@cache
def _file(name: str, revision: int) -> Settings:
    files = (folder / f"{name}.yaml" for folder in [*former_folders(revision), builtin.CONF])
    return builtin.load_yaml(next(filter(Path.is_file, files)).read_text(encoding="utf-8"))
