"""Checks one section of the config against its struct, and explains what pydantic refuses."""

import json
from collections.abc import Collection
from typing import Any, TypeVar

from pydantic import ValidationError

from runner.config import builtin
from runner.config.keys import Section
from runner.config.tree import Settings, flatten, get, under
from runner.errors import UserError, nearest

S = TypeVar("S", bound=Section)

GLOBAL_GROUPS = ("experiment", "sweeps")  # Their files set keys anywhere.

_PLAINER = {
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "should be a whole number"),
    **dict.fromkeys(["float_type", "float_parsing"], "should be a number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "should be true or false"),
    "too_short": "should have at least {min_length} item(s)",
    "too_long": "should have at most {max_length} item(s)",
    "dict_type": "should be a mapping, such as {{key: value}}",
}


def no_package_line(group: str) -> UserError:
    return UserError(
        f"Your {group} file must start with the line `# @package _global_`, or its keys land under {group}."
    )


def unknown_key(key: str, also_known: Collection[str] = ()) -> UserError:
    known = {*builtin.known_keys(), *builtin.GROUPS, *GLOBAL_GROUPS, *also_known}
    if key in known:
        return UserError(f"A YAML file cannot have the dotted key {key}. Nest each part under the one before it.")
    section = key.partition(".")[0]
    if section in ("strategy", "decide", "tune") and not any(under(name, section) for name in also_known):
        return UserError(f"{key} is a setting of a sweep. Add sweeps=decide or sweeps=study, whichever has it.")
    namesakes = sorted(name for name in known if name.endswith(f".{key.rpartition('.')[2]}") and name != key)
    namesakes.sort(key=lambda name: name.count("."))  # The least nested key is the likeliest.
    hint = f" Did you mean {' or '.join(namesakes)}?" if namesakes else nearest(key, sorted(known))
    if f"{section}.options" in also_known and "." in key:
        hint += f" Other arguments go under options, as in +{key.replace('.', '.options.', 1)}=VALUE."
    return UserError(f"Unknown setting {key}.{hint} `--cfg job` lists the settings in effect.")


def checked(struct: type[S], values: Any, prefix: str = "") -> S:
    """Returns the values as the struct, or raises a UserError that names the key. `prefix` ends in a dot."""
    try:
        return struct.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    problem = next((one for one in problems if one["type"] == "extra_forbidden"), problems[0])
    location, keys = prefix + ".".join(map(str, problem["loc"])), struct.marks(prefix)
    if problem["type"] == "extra_forbidden":
        raise unknown_key(next(iter(flatten({location: problem["input"]})), location), keys)
    if problem["type"] == "missing":
        raise UserError(f"{location} is missing.")
    if problem["type"] == "model_type":
        section = location.removesuffix(".")
        inner = ", ".join(key for key in keys if key.startswith(f"{section}."))
        raise UserError(f"{section} is a section, not a value. Set {inner}.")
    key = next(key for key in keys if f"{location}.".startswith(f"{key}."))
    message = problem["msg"]
    if problem["type"] in _PLAINER:
        message = _PLAINER[problem["type"]].format(**problem.get("ctx", {}))
    subject = "each item" if isinstance(problem["loc"][-1], int) else "it"
    reason = f"{subject} should{message.partition('should')[2]}" if "should" in message else message
    value = _as_typed(get(values, key.removeprefix(prefix)))
    hint = " No value is written null." if value == "None" else ""
    raise UserError(f"{key}={value} is not valid: {reason}.{hint}")


def plain_values(section: Section, values: Settings) -> Settings:
    """Returns `values`, in their order, with each that the section has checked in its plain form."""
    plain = dict(values)
    for name, value in section:
        if name in values:
            plain[name] = plain_values(value, values[name]) if isinstance(value, Section) else value
    return plain


def _as_typed(value: Any) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
