"""Finds the overrides that compose a saved run's settings again, with changes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runner.config import builtin
from runner.config.catalog import keys_with
from runner.config.changes import ONE_TIME
from runner.config.compose import Composer, chosen_options, resolve
from runner.config.keys import Trait
from runner.config.overrides import key_of, quoted
from runner.config.saved import ANY_READER, FOLLOWING
from runner.config.tree import Settings, flatten, get, under

# A new run may also have other hardware. Of the trainer's options, which are presets, only the precision must win.
_FOLLOWING = (
    FOLLOWING | {"trainer": "trainer.amp"} | dict.fromkeys(["trainer.processes", "hydra/launcher"], "trainer.threads")
)


def overrides_for(
    saved: Settings, choices: Mapping[str, str], resolved: Collection[str], typed: Sequence[str], composer: Composer
) -> list[str]:
    """Returns the run's options, each value that differs from theirs, and then what is `typed`.

    A group that is typed anew brings its own values, and the options that it chooses for other groups. `resolved` names
    the keys that the run was left to settle.
    """
    changed = {key_of(line) for line in typed}
    options = _deliberate(dict(choices), composer)
    plain = flatten(resolve(composer.compose(choosing(options))))
    dropped = [*ONE_TIME, "name", "output_root", "notes", *(changed - {"trainer"})]
    dropped += [_FOLLOWING[key] for key in changed & _FOLLOWING.keys()]
    dropped += [key for key in resolved if under(key, "monitor")]  # The new run's task may have other metrics.
    if changed & {"model", "data"}:
        dropped += [key for key in keys_with(Trait.DERIVED) if under(key, "task")]
    sizes = {key for key in ANY_READER if key.endswith("_size")} - changed
    values = [
        f"++{key}={_literal(value)}"
        for key, value in flatten(saved).items()
        if plain.get(key, ...) != value and (key in sizes or not under(key, *dropped))
    ]
    removed = [f"~{key}" for key in plain if get(saved, key, ...) is ... and not under(key, *dropped)]
    kept = {group: option for group, option in options.items() if group not in changed}
    return [*choosing(kept), *removed, *values, *typed]


def _deliberate(options: dict[str, str], composer: Composer) -> dict[str, str]:
    """Returns the options without those that follow from the others, as a detection set's task and default model do."""
    for group in ("task", "model", "scheduler"):
        others = {name: option for name, option in options.items() if name != group}
        if chosen_options(composer.compose(choosing(others))).get(group) == options.get(group):
            options = others
    return options


def choosing(options: Mapping[str, str]) -> list[str]:
    """Returns the overrides that choose these options of the built-in groups."""
    known = {group: option for group, option in options.items() if group in (*builtin.GROUPS, "experiment")}
    return [
        f"{group}=[{option}]" if group in builtin.LIST_GROUPS else f"{group}={option}"
        for group, option in known.items()
    ]


def _literal(value: Any) -> str:
    """Returns the value in Hydra's override grammar."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_literal(inner)}' for key, inner in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    return quoted(value) if isinstance(value, str) else "null" if value is None else repr(value)
