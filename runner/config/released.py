"""Keeps runs and sweeps as they were made, when keys are added or defaults change.

A key that a saved config lacks takes its `released` value, or else its default. And a run or sweep records, as
`new_defaults`, the changes of default that it was made with: repeating its command undoes the others.
"""

from collections.abc import Collection

from runner.config import builtin, catalog
from runner.config.keys import UNSET
from runner.config.schema import Config
from runner.config.sections import defaults_for, fillers
from runner.config.tree import Settings, flatten, get, merged, put
from runner.config.validate import validate

# The changes that added no key.
_MODEL_FILES, _SUBCLASSES, SIDE_BY_SIDE = "model files", "task subclasses", "side by side"

NEW_DEFAULTS = [
    _MODEL_FILES,
    _SUBCLASSES,
    SIDE_BY_SIDE,
    *(name for name, key in catalog.KEYS.items() if key.released is not UNSET),
]


def completed(saved: Settings) -> Settings:
    """Saved settings with the keys that were added since. Nothing is checked or imported."""
    defaults = _defaults(saved)
    for name, key in catalog.KEYS.items():
        if key.released is not UNSET and get(defaults, name, UNSET) is not UNSET:
            put(defaults, name, key.released)
    return merged(merged(saved, defaults), saved)  # in the saved order of keys


def validate_as_made(
    raw: Settings, typed: Collection[str], new_defaults: Collection[str], saved: Settings | None = None
) -> tuple[Config, list[str]]:
    """Validates freshly composed settings, as they were for a folder that has recorded `new_defaults`.

    Given a run's `saved` settings, a former value returns only if the run still has it.
    """
    former: Settings = {}
    for change, values in _former_values(raw, typed).items():
        if change in new_defaults:
            continue
        for name, value in values.items():
            if saved is None or get(saved, name, UNSET) == value:
                put(former, name, value)
    # A rebuilt meta.json has lost its list, but only a settled subclass of Detection has saved auto as norm.
    was_settled = _SUBCLASSES in new_defaults or (
        saved is not None and get(saved, "trainer.clip.mode") == "norm" != get(raw, "trainer.clip.mode")
    )
    return validate(merged(raw, former), typed, settle_subclass=was_settled)


def _former_values(raw: Settings, typed: Collection[str]) -> dict[str, Settings]:
    """For each change of default, the earlier values of the keys that the user has left alone."""
    found, defaults = {}, _defaults(raw)
    for name, key in catalog.KEYS.items():
        default = get(defaults, name, UNSET)
        if UNSET not in (key.released, default) and name not in typed and get(raw, name, default) == default:
            found[name] = {name: key.released}
    model = catalog.entry_of("model", _section(raw, "model"))
    if model and model.released_file:
        filled = flatten(builtin.option("model", model.released_file), "model.")
        found[_MODEL_FILES] = {name: value for name, value in filled.items() if get(raw, name, UNSET) is UNSET}
    return found


def _defaults(settings: Settings) -> Settings:
    """Today's defaults for the keys of these settings' components."""
    defaults = builtin.root()
    for group in (*builtin.COMPONENT_GROUPS, "scheduler", "trainer"):
        if found := defaults_for(group, _section(settings, group)):
            defaults[group] = found if group != "optimizer" else {n: found[n] for n in fillers(group, found)}
    if "data" not in defaults and "_target_" in _section(settings, "data") and _section(settings, "task"):
        defaults["data"] = builtin.defaults_of(catalog.reader_of(settings))
    return defaults


def _section(settings: Settings, group: str) -> Settings:
    return settings[group] if isinstance(settings.get(group), dict) else {}
