"""Applies overrides to a saved run's settings."""

import copy
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import builtin
from runner.config.catalog import keys_with
from runner.config.changes import ONE_TIME
from runner.config.compose import Composer, resolve
from runner.config.keys import Trait
from runner.config.overrides import key_of, prepare
from runner.config.schema import Config
from runner.config.secrets import HIDDEN, is_label
from runner.config.tree import Settings, flatten, merged, put, without
from runner.config.trust import foreign_code
from runner.config.validate import validate
from runner.errors import UserError, some

ANY_READER = keys_with(Trait.ANY_READER)
# A run works these values out from a key, so they are worked out anew when that key is typed.
FOLLOWING = {"model.name": "model.revision", "monitor.metric": "monitor.mode"}


def reopen(saved: Settings, overrides: Sequence[str], config_dirs: Sequence[str] = ()) -> tuple[Config, list[str]]:
    """Returns the saved settings with the overrides applied, validated. They must have passed `require_trust`."""
    lines, typed = prepare(overrides, sweeping=False), set(map(key_of, overrides))
    # Validation gives the keys that are taken out their defaults.
    settings = without(copy.deepcopy(saved), [*ONE_TIME, *(FOLLOWING[key] for key in typed & FOLLOWING.keys())])
    if choices := [line for line in lines if key_of(line) in builtin.GROUPS]:
        fresh = resolve(Composer(config_dirs).compose(choices))
        for group in map(key_of, choices):
            settings[group] = _with_option(group, settings[group], fresh[group])
    try:
        for override in OverridesParser.create().parse_overrides([line for line in lines if line not in choices]):
            if override.is_sweep_override() or override.is_delete():
                raise UserError(f"{override.input_line}: a saved run takes one value for each key.")
            put(settings, override.key_or_group, override.value())
        if any("${" in text for text in [*foreign_code(saved), *overrides]):
            settings = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)  # type: ignore[assignment]
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(str(error).splitlines()[0]) from error
    return validate(settings, typed)


def _with_option(group: str, saved: Settings, option: Settings) -> Settings:
    """Returns a group's settings once the user has chosen another option for it."""
    if group == "trainer":  # Its options are presets, so only what they set over the default is taken.
        plain = flatten(builtin.option("trainer", "default"))
        return merged(
            saved, without(option, [k for k, v in flatten(option).items() if v == plain.get(k) and k != "amp"])
        )
    return option | {key: value for key, value in saved.items() if key in option and f"{group}.{key}" in ANY_READER}


def require_secrets(settings: Settings, *groups: str) -> None:
    needed = flatten({group: settings[group] for group in groups})
    refuse_hidden([key for key, value in needed.items() if HIDDEN in str(value)])


def refuse_hidden(keys: Sequence[str]) -> None:
    if needed := [key for key in keys if not is_label(key)]:
        raise UserError(f"Credentials are never saved, so give these again as key=value: {some(needed)}.")
