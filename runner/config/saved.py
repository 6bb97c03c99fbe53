"""A saved run's settings: whether they are safe to build, and overrides on top of them."""

import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import builtin, catalog
from runner.config.changes import ONE_TIME
from runner.config.compose import Composer, resolve
from runner.config.overrides import key_of, prepare
from runner.config.released import completed
from runner.config.schema import Config
from runner.config.secrets import HIDDEN, is_label
from runner.config.tree import Settings, flatten, get, put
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


def foreign_code(value: Any, key: str = "") -> Iterator[str]:
    """Each place in a saved config that would run or fetch something other than the shipped components."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from foreign_code(inner, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list):
        for inner in value:
            yield from foreign_code(inner, key)
    elif (
        (key.endswith("_target_") and not _is_shipped_target(key, value))
        or key.endswith("_args_")
        or (isinstance(value, str) and key != "notes" and re.search(r"\$\{[^}]*[:$]", value))
        # timm reads a model's definition from the hub or a folder when its name has a source prefix.
        or (key in ("model.name", "model.backbone") and ":" in str(value))
        or (key.startswith("model.options.") and re.search(r"pretrained|checkpoint|weights|cache_dir", key))
    ):
        yield f"{key}: {value}"


def _is_shipped_target(key: str, value: Any) -> bool:
    if key.startswith("data.transforms."):  # classes that change images, and can reach nothing else
        return bool(re.fullmatch(r"torchvision\.transforms\.(v2\.)?[A-Z][A-Za-z0-9]*", str(value)))
    place = re.fullmatch(r"(task|model|data|optimizer|sampler|logger\.[^.]+)\._target_", key)
    return bool(place and catalog.entry_of(place.group(1).partition(".")[0], {"_target_": value}))


def require_trust(found: Sequence[str], origin: object) -> None:
    if found:
        raise UserError(
            f"{origin} names code or resolvers from outside the runner: {some(found)}. "
            "Opening it would run them. If you trust its author, add --trust."
        )


def reopen(
    saved: Settings, overrides: Sequence[str], *, trust: bool, origin: object, config_dirs: Sequence[str] = ()
) -> tuple[Config, list[str]]:
    """The saved settings with the user's overrides applied, validated."""
    foreign = list(foreign_code(saved))
    if not trust:
        require_trust(foreign, origin)
    settings = completed(copy.deepcopy(saved))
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
    return validate(settings, {key_of(override) for override in overrides}, settle_subclass=False)


def require_secrets(settings: Settings, *groups: str) -> None:
    hidden = [
        key for group in groups for key, value in flatten(settings[group], f"{group}.").items() if HIDDEN in str(value)
    ]
    refuse_hidden(hidden)


def refuse_hidden(keys: Sequence[str]) -> None:
    if needed := [key for key in keys if not is_label(key)]:
        raise UserError(f"Credentials are never saved, so give these again as key=value: {some(needed)}.")
