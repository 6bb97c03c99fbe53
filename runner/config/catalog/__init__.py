"""Every built-in component, and the lists of keys that are derived from their structs.

Each package of `runner.tasks` gives its task, readers and model families as the `ENTRIES` of its own catalog.py.
"""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from runner.config.catalog import loggers, optimizers, samplers, watchers
from runner.config.catalog.schedulers import SCHEDULERS
from runner.config.entries import Entry, ModelFamily, OptimizerEntry, Reader, SamplerEntry, TaskEntry
from runner.config.keys import Role, Spelling, Trait
from runner.config.root_keys import RootKeys
from runner.config.tree import Settings, get

E = TypeVar("E", bound=Entry)

_TASKS = sorted(file.parent.name for file in Path(__file__).parents[2].glob("tasks/*/catalog.py"))
_CATALOGS = [import_module(f"runner.tasks.{name}.catalog") for name in _TASKS]
_CATALOGS += [optimizers, samplers, loggers, watchers]
_ALL: list[Entry] = [ModelFamily(), TaskEntry(), *(entry for catalog in _CATALOGS for entry in catalog.ENTRIES)]

ENTRIES = {entry.target: entry for entry in _ALL if entry.is_builtin}


def _all_keys() -> dict[str, list[Any]]:
    found = RootKeys.marks()
    sections = [(entry.place, entry.keys) for entry in _ALL] + [("scheduler", keys) for keys in SCHEDULERS.values()]
    for place, keys in sections:
        for name, marks in keys.marks(f"{place}.").items():
            found[name] = [*found.get(name, ()), *marks]
    return found


KEYS = _all_keys()  # This gives each dotted key the marks that it has in any component.


def keys_with(*wanted: Role | Spelling | Trait) -> tuple[str, ...]:
    return tuple(name for name, marks in KEYS.items() if any(mark in wanted for mark in marks))


def entries(kind: type[E]) -> list[E]:
    """Returns the built-in components of one group."""
    return [entry for entry in ENTRIES.values() if isinstance(entry, kind)]


def entry_of(group: str, node: Settings) -> Entry | None:
    """Returns the entry of a built-in component, and None for one of the user's own."""
    entry = ENTRIES.get(str(node.get("_target_")))
    return entry if entry and entry.group == group else None


def task_for(reader: Reader) -> TaskEntry:
    """Returns the task that goes with a reader's kind of label."""
    return next(task for task in entries(TaskEntry) if issubclass(reader.keys, task.readers))


def reader_of(settings: Settings) -> Reader:
    """Returns the data's entry. A user's own reader takes the keys that present its kind of label.

    That kind is the usual one, unless the task or a data key belongs to another.
    """
    data, task = settings["data"], _entry(TaskEntry, settings["task"])
    if isinstance(entry := entry_of("data", data), Reader):
        return entry
    usual, *others = (entry for entry in _ALL if isinstance(entry, Reader) and not entry.is_builtin)
    for reader in others:
        own_keys = reader.keys.model_fields.keys() - usual.keys.model_fields.keys()
        own_keys -= {"tile"}  # A reader of slides for a classifier may well have an argument of that name.
        if own_keys & data.keys() or (task.is_builtin and issubclass(reader.keys, task.readers)):
            return reader
    return usual


@dataclass(frozen=True)
class Entries:
    """The entries of a config's components."""

    data: Reader
    task: TaskEntry
    model: ModelFamily
    optimizer: OptimizerEntry
    sampler: SamplerEntry

    @staticmethod
    def of(settings: Settings) -> "Entries":
        return Entries(
            reader_of(settings),
            _entry(TaskEntry, settings["task"]),
            _entry(ModelFamily, settings["model"]),
            _entry(OptimizerEntry, settings["optimizer"]),
            _entry(SamplerEntry, settings["sampler"]),
        )


def _entry(kind: type[E], node: Settings) -> E:
    entry = ENTRIES.get(str(node.get("_target_")))
    if isinstance(entry, kind):
        return entry
    return next(entry for entry in _ALL if isinstance(entry, kind) and not entry.is_builtin)


def entries_in(settings: Settings) -> list[Entry]:
    """Returns the entries of the built-in components that the settings name."""
    return [entry for target, entry in ENTRIES.items() if get(settings, f"{entry.place}._target_") == target]
