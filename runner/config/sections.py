"""Refuses unknown keys, and fills in the keys that a config leaves out."""

import copy

from runner.config import builtin, catalog
from runner.config.keys import UNSET
from runner.config.tree import Settings, flatten, merged
from runner.errors import UserError, nearest

GLOBAL_GROUPS = ("experiment", "sweeps")  # their files set keys anywhere


def no_package_line(group: str) -> UserError:
    return UserError(
        f"Your {group} file must start with the line `# @package _global_`, or its keys land under {group}."
    )


def unknown_key(key: str) -> UserError:
    known = [*builtin.known_keys(), *builtin.GROUPS, *GLOBAL_GROUPS]
    namesakes = sorted(name for name in known if name.endswith(f".{key.rpartition('.')[2]}") and name != key)
    hint = f" Did you mean {' or '.join(namesakes)}?" if namesakes else nearest(key, known)
    return UserError(f"Unknown setting {key}.{hint} `--cfg job` lists the settings in effect.")


def defaults_for(group: str, section: Settings) -> Settings | None:
    """The shipped file that a section is an instance of, or None for the user's own component."""
    if group in ("trainer", "scheduler"):
        return copy.deepcopy(builtin.options(group).get("default" if group == "trainer" else str(section.get("name"))))
    entry = catalog.entry_of(group, section)
    return builtin.defaults_of(entry) if entry else None


def fillers(group: str, defaults: Settings) -> Settings:
    """The defaults that fill a section's gaps. A user's file for a torch optimizer gets torch's, not ours."""
    entry = catalog.entry_of(group, defaults) if group == "optimizer" else None
    return {name: key.released for name, key in entry.keys.items() if key.released is not UNSET} if entry else defaults


def fill_sections(settings: Settings) -> list[str]:
    """Returns a warning for each key that belongs to another option of its group, which it drops."""
    root = builtin.root()
    for group in GLOBAL_GROUPS:
        if isinstance(settings.get(group), dict):
            raise no_package_line(group)
    _refuse_unknown({k: v for k, v in settings.items() if k not in builtin.GROUPS}, root, "")
    settings.update(merged(root, settings))
    warnings = []
    for group in (*builtin.COMPONENT_GROUPS, "scheduler", "trainer"):
        section = settings.get(group)
        if not isinstance(section, dict) or (group in builtin.COMPONENT_GROUPS and "_target_" not in section):
            hint = " A data file of your own starts with `defaults: [custom, _self_]`." if group == "data" else ""
            raise UserError(f"{group} needs a _target_, or one of: {', '.join(builtin.options(group))}.{hint}")
        defaults = defaults_for(group, section)
        if defaults is None and group == "scheduler":
            raise UserError(
                f"scheduler must build on one of: {', '.join(builtin.options(group))}. "
                "Start your file with `defaults: [cosine, _self_]`."
            )
        if defaults is None and group == "data":
            settings[group] = merged(builtin.defaults_of(catalog.reader_of(settings)), section)
        if defaults is None:
            continue  # the user's own component is checked against its signature once it is imported
        for key in [key for key in section if key not in builtin.keys_of(group, defaults)]:
            owners = [name for name, found in builtin.options(group).items() if key in builtin.keys_of(group, found)]
            if not owners:
                raise unknown_key(f"{group}.{key}")
            warnings.append(f"{group}.{key} has no effect here: it belongs to {group}={' or '.join(owners)}.")
            del section[key]
        _refuse_unknown({k: v for k, v in section.items() if k in defaults}, defaults, f"{group}.")
        settings[group] = merged(fillers(group, defaults), section)
    return warnings + _fill_loggers(settings)


def _fill_loggers(settings: Settings) -> list[str]:
    loggers = settings["logger"] = settings.get("logger") or {}
    warnings = []
    for name, node in list(loggers.items()):
        defaults = builtin.options("logger").get(name, {}).get(name)
        if not isinstance(node, dict) or ("_target_" not in node and not defaults):
            raise unknown_key(f"logger.{name}")
        if "_target_" not in node:
            warnings.append(f"logger.{name}.* has no effect without logger={name}.")
            del loggers[name]
        elif defaults and node["_target_"] == defaults["_target_"]:
            _refuse_unknown(node, defaults, f"logger.{name}.")
            loggers[name] = merged(defaults, node)
    return warnings


def _refuse_unknown(section: Settings, defaults: Settings, prefix: str) -> None:
    for key, value in section.items():
        if key not in defaults:
            inner = next(iter(flatten(value)), None) if isinstance(value, dict) else None
            raise unknown_key(f"{prefix}{key}.{inner}" if inner else f"{prefix}{key}")
        if isinstance(defaults[key], dict) and f"{prefix}{key}" not in builtin.OPEN_MAPPINGS:
            if not isinstance(value, dict):
                keys = ", ".join(f"{prefix}{key}.{inner}" for inner in defaults[key])
                raise UserError(f"{prefix}{key} is a section, not a value. Set {keys}.")
            _refuse_unknown(value, defaults[key], f"{prefix}{key}.")
