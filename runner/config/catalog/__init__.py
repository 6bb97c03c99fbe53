"""Every shipped component. A new one is its module, its YAML and an entry in its group's file here."""

from runner.config.catalog import data, loggers, models, optimizers, samplers, tasks
from runner.config.catalog.entry import Entry
from runner.config.keys import Key, Role, Spelling
from runner.config.schema import SHARED_KEYS
from runner.config.tree import Settings, get

ENTRIES = {
    entry.target: entry for group in (data, models, tasks, optimizers, samplers, loggers) for entry in group.ENTRIES
}


def place_of(entry: Entry) -> str:
    """The dotted key of the entry's node."""
    return f"logger.{entry.file}" if entry.group == "logger" else entry.group


def keys_of(entry: Entry) -> dict[str, Key]:
    return {f"{place_of(entry)}.{name}": key for name, key in entry.keys.items()}


# A name has one meaning, whichever component has it.
KEYS = {name: key for entry in ENTRIES.values() for name, key in keys_of(entry).items()} | SHARED_KEYS


def entry_of(group: str, node: Settings) -> Entry | None:
    """None for a component of the user's own."""
    entry = ENTRIES.get(str(node.get("_target_")))
    return entry if entry and entry.group == group else None


def reader_of(settings: Settings) -> Entry:
    """The data's entry, or what stands for it if the reader is the user's own."""
    task = entry_of("task", settings["task"])
    for_objects = "max_size" in settings["data"] or (task and task.labels == "objects")
    return entry_of("data", settings["data"]) or data.OWN_READERS["objects" if for_objects else "class"]


def entries_in(settings: Settings) -> list[Entry]:
    return [entry for target, entry in ENTRIES.items() if get(settings, f"{place_of(entry)}._target_") == target]


def keys_in(settings: Settings) -> dict[str, Key]:
    """The keys of these settings' own components."""
    return SHARED_KEYS | {name: key for entry in entries_in(settings) for name, key in keys_of(entry).items()}


def keys_with(*marks: Role | Spelling) -> tuple[str, ...]:
    return tuple(name for name, key in KEYS.items() if key.role in marks or key.spelling in marks)
