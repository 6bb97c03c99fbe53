"""Applies overrides to a saved run's settings."""

import copy
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import builtin
from runner.config.changes import ONE_TIME
from runner.config.compose import Composer, resolve
from runner.config.overrides import key_of, prepare
from runner.config.schema import Config
from runner.config.secrets import HIDDEN, is_label
from runner.config.tree import Settings, flatten, get, put
from runner.config.trust import foreign_code, require_trust  # noqa: F401  # TRANSITION: require_trust
from runner.config.validate import validate
from runner.errors import UserError, some

_KEPT_WITH_OTHER_DATA = (
    "batch_size",
    "eval_batch_size",
    "image_size",
    "max_size",
    "resize",
    "pixel_max",
    "split_by",
    "group_copies",
)


def reopen(
    saved: Settings,
    overrides: Sequence[str],
    config_dirs: Sequence[str] = (),
    **_: object,  # TRANSITION: **_
) -> tuple[Config, list[str]]:
    """Returns the saved settings with the overrides applied, validated. They must have passed `require_trust`."""
    foreign = list(foreign_code(saved))
    settings = copy.deepcopy(saved)
    for key in ONE_TIME:
        put(settings, key, get({**builtin.root(), "trainer": builtin.option("trainer", "default")}, key))
    prepared = prepare(overrides, sweeping=False)
    choices = [override for override in prepared if key_of(override) in builtin.GROUPS]
    if choices:
        fresh = resolve(Composer(config_dirs).compose(choices))
        for group in map(key_of, choices):
            if group == "trainer":  # its options are presets, so only what they set over the default is taken
                plain = flatten(builtin.option("trainer", "default"))
                for key, value in flatten(fresh[group]).items():
                    if value != plain.get(key) or key == "amp":
                        put(settings[group], key, value)
                continue
            kept = _KEPT_WITH_OTHER_DATA if group == "data" else ()
            settings[group] = fresh[group] | {
                k: v for k, v in settings[group].items() if k in kept and k in fresh[group]
            }
    try:
        for override in OverridesParser.create().parse_overrides([o for o in prepared if o not in choices]):
            if override.is_sweep_override() or override.is_delete():
                raise UserError(f"{override.input_line}: a saved run takes one value for each key.")
            put(settings, override.key_or_group, override.value())
        if any("${" in text for text in [*foreign, *overrides]):
            settings = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)  # type: ignore[assignment]
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(str(error).splitlines()[0]) from error
    return validate(settings, {key_of(override) for override in overrides})


def require_secrets(settings: Settings, *groups: str) -> None:
    hidden = [
        key for group in groups for key, value in flatten(settings[group], f"{group}.").items() if HIDDEN in str(value)
    ]
    refuse_hidden(hidden)


def refuse_hidden(keys: Sequence[str]) -> None:
    if needed := [key for key in keys if not is_label(key)]:
        raise UserError(f"Credentials are never saved, so give these again as key=value: {some(needed)}.")
