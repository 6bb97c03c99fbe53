"""Turns composed settings into a `Config`: it fills their gaps, refuses mistakes, and warns of keys that do nothing."""

import copy
from collections import ChainMap
from collections.abc import Collection, Mapping

from runner import extras
from runner.config import builtin, catalog, targets
from runner.config.catalog.schedulers import SCHEDULERS
from runner.config.entries import Entry
from runner.config.keys import Section
from runner.config.root_keys import RootKeys
from runner.config.schema import Config
from runner.config.sections import GLOBAL_GROUPS, checked, no_package_line, plain_values, unknown_key
from runner.config.tree import Settings, merged
from runner.errors import UserError


def validate(raw: Settings, typed: Collection[str] = ()) -> tuple[Config, list[str]]:
    """Returns the config, with each value in its plain form, and warnings. `typed` are the keys that the user set."""
    settings = _with_root_checked(copy.deepcopy(raw))
    warnings = _check_scheduler(settings)
    for group in builtin.LIST_GROUPS:
        warnings += _check_list(settings, group)
    given, settings["data"] = settings["data"], targets.runners_data_keys(settings["data"])
    readers = {f"data.{name}": value for name, value in given.items() if value is not settings["data"][name]}
    for entry in vars(catalog.Entries.of(settings)).values():
        if entry.is_builtin:
            warnings += _check_builtin(settings, entry)
        else:
            _check_own(settings, entry)
    config = Config.of(settings)
    if config.entries.task.is_builtin:  # A subclass may take more, and is asked once it is built.
        _require_fit(config)
    # Some values follow from the others, and the first section to give one wins. The checks then see them.
    config = config.with_values(ChainMap(*(section.implied(config) for section in _sections(config))))
    sections = _sections(config)
    for section in sections:
        section.check(config)
    cases = [case for section in sections for case in section.ineffective(config)]
    ineffective = {key: why for applies, keys, why in cases if applies for key in keys.split()}
    warnings += [f"{key} has no effect {why}." for key, why in ineffective.items() if key in typed]
    return config.with_values(readers) if readers else config, warnings


def _sections(config: Config) -> list[Section]:
    """Returns the sections that have rules of their own. A subclass of a built-in task behaves as its parent."""
    task = config.task
    if not config.entries.task.is_builtin and (parent := targets.builtin_parent(config.node("task"), "task")):
        task = parent.keys.view(config.node("task"))
    return [config.data, task, config.model, config.optimizer, config.sampler, config.scheduler, config.trainer]


def _with_root_checked(settings: Settings) -> Settings:
    for group in GLOBAL_GROUPS:
        if isinstance(settings.get(group), dict):
            raise no_package_line(group)
    for group in builtin.COMPONENT_GROUPS:
        if not isinstance(settings.get(group), dict) or "_target_" not in settings[group]:
            hint = " A data file of your own starts with `defaults: [custom, _self_]`." if group == "data" else ""
            if isinstance(option := settings.get(group), str):
                hint = f" A file chooses one with `defaults: [override /{group}: {option}]`."
            raise UserError(f"{group} needs a _target_, or one of: {', '.join(builtin.options(group))}.{hint}")
    defaults = builtin.root() | {"trainer": copy.deepcopy(builtin.option("trainer", "default"))}
    settings |= merged(defaults, settings)
    root = {key: value for key, value in settings.items() if key == "trainer" or key not in builtin.GROUPS}
    return plain_values(checked(RootKeys, root), settings)


def _check_scheduler(settings: Settings) -> list[str]:
    section = settings.get("scheduler")
    if isinstance(section, dict) and "_target_" in section:
        return _check_own_schedule(section)
    name = str(section.get("name")) if isinstance(section, dict) else None
    if name not in SCHEDULERS:
        raise UserError(
            f"scheduler must build on one of: {', '.join(SCHEDULERS)}. Start your file with "
            "`defaults: [cosine, _self_]`, or give it a `_target_`: a function of `step` and `total_steps`."
        )
    warnings = _drop_keys_of_other_options(settings, "scheduler", SCHEDULERS[name], SCHEDULERS)
    values = merged(builtin.option("scheduler", name), settings["scheduler"])
    settings["scheduler"] = plain_values(checked(SCHEDULERS[name], values, "scheduler."), values)
    return warnings


def _check_own_schedule(section: Settings) -> list[str]:
    """A recipe may set keys of the built-in schedulers. The user's function gets only those that it names."""
    ours = [key for key in section if f"scheduler.{key}" in builtin.known_keys()]
    dropped = [key for key in ours if not targets.accepts(section, "scheduler", key)]
    values = {key: section.pop(key) for key in dropped}
    unused = ", ".join(f"scheduler.{key}" for key, value in values.items() if value is not None)
    return [f"{section['_target_']} is the whole schedule, so these have no effect: {unused}."] if unused else []


def _check_list(settings: Settings, group: str) -> list[str]:
    nodes = settings[group] = settings.get(group) or {}
    if not isinstance(nodes, dict):
        raise UserError(f"A file chooses the options of {group} with `defaults: [override /{group}: {nodes}]`.")
    warnings = []
    for name, node in list(nodes.items()):
        if not isinstance(node, dict) or ("_target_" not in node and name not in builtin.options(group)):
            if not isinstance(node, dict) and (
                others := [one for one in nodes if one not in (name, "wandb", "blocks")]
            ):
                raise UserError(
                    f"The keys of {group}={others[0]} lie under its name. Write +{group}.{others[0]}.{name}=..."
                )
            raise unknown_key(f"{group}.{name}")
        if "_target_" not in node:
            warnings.append(f"{group}.{name}.* has no effect without {group}={name}.")
            del nodes[name]
        elif (entry := catalog.entry_of(group, node)) and entry.file == name:
            nodes[name] = _completed(entry, node)
    return warnings


def _check_builtin(settings: Settings, entry: Entry) -> list[str]:
    group = entry.group
    options = {name: catalog.ENTRIES[node["_target_"]].keys for name, node in builtin.options(group).items()}
    warnings = _drop_keys_of_other_options(settings, group, entry.keys, options)
    settings[group] = _completed(entry, settings[group])
    return warnings


def _check_own(settings: Settings, entry: Entry) -> None:
    """Fills in and checks the runner's keys. The others are held against the signature when the component is built."""
    group, section = entry.group, settings[entry.group]
    ours: Collection[str] = entry.keys.model_fields
    if group == "task" and (parent := targets.builtin_parent(section, group)):
        entry, ours = parent, parent.keys.model_fields.keys() & targets.required_arguments(section, group)
    settings[group] = _completed(entry, section, ours)


def _completed(entry: Entry, section: Settings, ours: Collection[str] | None = None) -> Settings:
    """Returns the section with its keys, or only the `ours` among them, filled in and in their plain form."""
    defaults = builtin.defaults_of(entry)
    if entry.group != "optimizer":  # A user's file for a torch optimizer gets torch's defaults, not ours.
        section = merged({name: value for name, value in defaults.items() if ours is None or name in ours}, section)
    given = {name: value for name, value in section.items() if ours is None or name in ours}
    # A key that the section leaves out stands in with any built-in value, so that the struct is whole.
    stand_ins = ChainMap(defaults, *builtin.options(entry.group).values())
    values = {name: stand_ins[name] for name in entry.keys.model_fields if name in stand_ins} | given
    values.pop("_target_", None)
    section = section | plain_values(checked(entry.keys, values, f"{entry.place}."), given)
    if entry.extra:
        extras.ensure(*entry.extra, f"{entry.group}={entry.file}")
    return section


def _drop_keys_of_other_options(
    settings: Settings, group: str, struct: type[Section], options: Mapping[str, type[Section]]
) -> list[str]:
    """Drops the keys that only other options of the group have, and returns a warning for each."""
    warnings = []
    for key in [key for key in settings[group] if key not in struct.model_fields]:
        if owners := [name for name, other in options.items() if key in other.model_fields]:
            warnings.append(f"{group}.{key} has no effect here: it belongs to {group}={' or '.join(owners)}.")
            del settings[group][key]
    return warnings


def _require_fit(config: Config) -> None:
    """The data, the task and the model must agree on the kind of label."""
    task = config.entries.task
    if not isinstance(config.data, task.readers):
        fitting = " or ".join(f"data={name}" for name in _options_with("data", task.readers))
        raise UserError(f"task={task.file} does not fit this data. It goes with {fitting}.")
    if config.entries.model.is_builtin and not isinstance(config.model, task.models):
        raise UserError(
            f"The model does not fit this data, which is for {task.file}. "
            f"Choose model= from: {', '.join(_options_with('model', task.models))}."
        )


def _options_with(group: str, keys: type[Section]) -> list[str]:
    options = builtin.options(group).items()
    return [name for name, node in options if issubclass(catalog.ENTRIES[node["_target_"]].keys, keys)]
