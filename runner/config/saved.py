"""Reopens a run's saved settings with overrides, for `resume`, `fork`, `eval` and `rerun`.

There is one rule. What is typed brings its own values, and every other key keeps its saved one, whatever the config
files say today.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from runner.config import builtin
from runner.config.catalog import entry_of, keys_with
from runner.config.changes import ONE_TIME
from runner.config.compose import Composer, chosen_options, resolve
from runner.config.keys import Trait
from runner.config.overrides import key_of, prepare
from runner.config.schema import Config
from runner.config.secrets import HIDDEN, is_label, redact
from runner.config.sections import GLOBAL_GROUPS, unknown_key
from runner.config.source import SAVED, ConfigFile
from runner.config.tree import Settings, flatten, get, put, under, without
from runner.config.trust import foreign_code
from runner.config.validate import validate
from runner.errors import UserError, nearest, some

_ANY_READER = keys_with(Trait.ANY_READER)
_TASKS_DERIVED = [key for key in keys_with(Trait.DERIVED) if under(key, "task")]
# A run works these values out from a key, so they are worked out anew when that key is typed.
_FOLLOWING = {
    "model.name": "model.revision",
    "monitor.metric": "monitor.mode",
    "trainer.processes": "trainer.threads",
    "hydra/launcher": "trainer.threads",
}


def reopen(saved: Settings, overrides: Sequence[str], config_dirs: Sequence[str] = ()) -> tuple[Config, list[str]]:
    """Returns the saved settings with the overrides applied, validated. They must have passed `require_trust`."""
    lines, typed = prepare(overrides, sweeping=False), set(map(key_of, overrides))
    settings, composer = saved, Composer(config_dirs)
    if choices := [line for line in lines if key_of(line) in builtin.GROUPS]:
        name = get(saved, "scheduler.name")  # An optimizer may choose another.
        known = {"scheduler": name} if name in list(builtin.options("scheduler")) else {}
        chosen = resolve(composer.compose(overrides_for(saved, known, choices, composer)))
        for key in set(_ANY_READER) & flatten(chosen).keys() & flatten(saved).keys():  # The weights depend on these.
            put(chosen, key, get(saved, key))
        settings = saved | {group: chosen[group] for group in builtin.GROUPS}
    settings = _escaped(without(settings, _set_anew(typed)))  # Validation gives the missing keys their defaults.
    with composer.explaining(lines):
        for override in OverridesParser.create().parse_overrides([line for line in lines if line not in choices]):
            if override.is_sweep_override() or override.is_delete():
                raise UserError(f"{override.input_line}: a saved run takes one value for each key.")
            if not (override.is_add() or override.is_force_add()):
                _require_key(settings, override.key_or_group)
            put(settings, override.key_or_group, override.value())
        settings = resolve(OmegaConf.create(settings))
    return validate(settings, typed)


def _require_key(settings: Settings, key: str) -> None:
    """The runner's own keys have got a ++ by now, so any other must be one that the run has."""
    group = key.partition(".")[0]
    if group in GLOBAL_GROUPS:
        raise UserError(f"A saved run cannot take another {group} file. `rerun` starts a new one with it.")
    if get(settings, key, ...) is not ...:
        return
    if get(settings, f"{group}._target_") and not entry_of(group, settings[group]):
        hint = nearest(key, flatten(settings[group], f"{group}."))
        raise UserError(f"The run has no key {key}.{hint} If its _target_ takes that argument, write +{key}=...")
    raise unknown_key(key)


def overrides_for(
    saved: Settings, choices: Mapping[str, str], typed: Sequence[str], composer: Composer, anew: Collection[str] = ()
) -> list[str]:
    """Returns the overrides with which this composer gives the saved settings, with the `typed` ones on top.

    They choose the run's options, and then a file in memory that holds each saved value that differs from theirs. The
    keys in `anew` are left to the options.
    """
    known = (*builtin.root(), *builtin.GROUPS)  # In a file, a stranger's other keys could set Hydra's own.
    saved = {group: {} for group in builtin.LIST_GROUPS} | {key: saved[key] for key in known if key in saved}
    options = _options(saved, choices, composer)
    composed = composer.compose(choosing(options))
    plain: Any = OmegaConf.to_container(composed)
    del plain["hydra"]

    changed, helpers = _keys_set_by(typed, composer), composer.helper_keys(composed, plain)
    if used_up := sorted(changed.intersection(helpers)):
        raise UserError(f"A run saves the values that follow from {used_up[0]}, and not that key. Set those instead.")
    dropped = [*anew, *_set_anew(changed), *(changed - {"trainer"}), "name", "output_root", "notes"]
    if changed & {"model", "data"}:
        dropped += _TASKS_DERIVED
    values = _differing(without(saved, dropped), redact(plain))
    for key in {key for key in _ANY_READER if key.endswith("_size")} - changed:  # These hold for other data too.
        if get(saved, key) != get(plain, key):
            put(values, key, get(saved, key))
    surplus = [key for key in _surplus(saved, without(plain, helpers)) if not under(key, *dropped)]
    for key in surplus:
        put(values, key, 0)  # Hydra cannot delete a key that is null.
    composer.files.own[f"{SAVED}/run"] = ConfigFile.of(_escaped(values))
    kept = {group: option for group, option in options.items() if group not in changed}
    return [*choosing(kept), f"+{SAVED}=run", *(f"~{key}" for key in surplus), *typed]


def choosing(options: Mapping[str, str]) -> list[str]:
    """Returns the overrides that choose these options of the built-in groups."""
    known = {group: options[group] for group in (*builtin.GROUPS, "experiment") if group in options}
    return [f"{group}=[{name}]" if group in builtin.LIST_GROUPS else f"{group}={name}" for group, name in known.items()]


def stand_ins(saved: Settings, options: Mapping[str, str]) -> dict[str, Settings]:
    """Returns the content of a global file that can replace each of these options of a run, by the file's name."""
    files = {f"experiment/{options['experiment']}": {}} if "experiment" in options else dict[str, Settings]()
    for group in options.keys() & builtin.GROUPS:
        if group in builtin.LIST_GROUPS:
            for name in set(options[group].split(",")).intersection(saved.get(group, ())):
                files[f"{group}/{name}"] = {group: {name: saved[group][name]}}
        else:
            files[f"{group}/{options[group]}"] = {group: saved[group]}
    return {name: _escaped(content) for name, content in files.items()}


def _options(saved: Settings, choices: Mapping[str, str], composer: Composer) -> dict[str, str]:
    """Returns the run's options without those that follow from the others, as a detection set's task and model do.

    The composer gets a stand-in for each option whose file it cannot find.
    """
    options = dict.fromkeys(builtin.GROUPS, SAVED) | {"trainer": "default"} | dict(choices)
    primary = composer.file(composer.config_name)
    for group in builtin.LIST_GROUPS:
        options[group] = ",".join(filter(str.isidentifier, saved[group])) or "none"
        if primary and not any(group in entry for entry in primary.content.get("defaults", ())):
            del options[group]  # The composer's files are older than this group.
    for name, content in stand_ins(saved, options).items():
        if composer.file(name) is None:
            composer.files.own[name] = ConfigFile.of(content)
    for group in ("task", "model", "scheduler"):
        others = {name: option for name, option in options.items() if name != group}
        if group in choices and chosen_options(composer.compose(choosing(others))).get(group) == options[group]:
            options = others
    return options


def _keys_set_by(typed: Sequence[str], composer: Composer) -> set[str]:
    """Returns the typed keys, the axes of a typed sweep file, and the keys that a typed preset of the trainer sets."""
    keys = set(map(key_of, typed))
    for line in typed:
        if key_of(line) == "sweeps":
            keys.update(map(key_of, composer.compose([line]).hydra.sweeper.get("params") or ()))
        elif key_of(line) == "trainer":
            for preset in filter(None, (composer.file(f"trainer/{name}") for name in re.split("[=,]", line)[1:])):
                keys.update(flatten(_differing(preset.content, builtin.option("trainer", "default")), "trainer."))
            keys.add("trainer.amp")  # trainer=default leads back to fp32.
    return keys


def _set_anew(typed: Collection[str]) -> list[str]:
    return [*ONE_TIME, *(_FOLLOWING[key] for key in typed if key in _FOLLOWING)]


def _differing(values: Settings, plain: Settings) -> Settings:
    differing = {}
    for key, value in values.items():
        if key not in plain or plain[key] != value:
            are_sections = isinstance(value, dict) and isinstance(plain.get(key), dict)
            differing[key] = _differing(value, plain[key]) if are_sections else value
    return differing


def _surplus(saved: Settings, plain: Settings, prefix: str = "") -> Iterator[str]:
    """Yields the keys that the files have and the run had not."""
    for key, value in plain.items():
        if key not in saved:
            yield f"{prefix}{key}"
        elif isinstance(value, dict) and isinstance(saved[key], dict):
            yield from _surplus(saved[key], value, f"{prefix}{key}.")


def _escaped(value: Any, key: str = "") -> Any:
    """Returns a copy in which `${` is text, since saved values are resolved already. A trusted resolver still runs."""
    if isinstance(value, dict):
        return {name: _escaped(inner, f"{key}.{name}" if key else str(name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner, key) for inner in value]
    is_text = isinstance(value, str) and "${" in value and not any(foreign_code(value, key))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if is_text else value


def require_secrets(settings: Settings, *groups: str) -> None:
    needed = flatten({group: settings[group] for group in groups})
    refuse_hidden([key for key, value in needed.items() if HIDDEN in str(value)])


def refuse_hidden(keys: Sequence[str]) -> None:
    if needed := [key for key in keys if not is_label(key)]:
        raise UserError(f"Credentials are never saved, so give these again as key=value: {some(needed)}.")
