"""Matches the classes of several runs by name, so that `compare --on` scores those that they all know."""

import itertools
import logging
import shlex
from collections.abc import Collection
from pathlib import Path

from runner.config.class_map import ClassMap, as_text
from runner.data.listing import composed
from runner.data.renaming import (
    account_of_spellings,
    for_trained_classes,
    new_name,
    other_spellings,
    respelled,
)
from runner.errors import UserError, some
from runner.setup.data import renames_of
from runner.storage.records import Checkpoint

log = logging.getLogger(__name__)


def names_of(header: Checkpoint, renames: ClassMap) -> dict[str, str | None]:
    """Returns what each of a model's classes is called, once every run's data.classes has been applied."""
    further = for_trained_classes(renames, renames_of(header.config))
    return {composed(name): new_name(name, further) for name in header.classes}


def spelled_alike(names: dict[Path, dict[str, str | None]]) -> dict[Path, dict[str, str | None]]:
    """Gives each class the spelling of the last run that knows it."""
    known: list[str] = []
    alike = {}
    for path, own in reversed(names.items()):
        if spellings := other_spellings(filter(None, own.values()), known):
            log.info(f"{path.name}: {account_of_spellings(spellings)}")
        alike[path] = {old: None if new is None else spellings.get(new, new) for old, new in own.items()}
        known += filter(None, alike[path].values())
    return {path: alike[path] for path in names}


def refuse_respelled(new: Collection[str], gone: Collection[str]) -> None:
    """Asks what `eval` asks, since leaving out both names could leave the main class unscored."""
    if pair := respelled(new, gone):
        same, different = (shlex.quote(str(as_text({pair[0]: name}))) for name in (pair[1], None))
        raise UserError(
            f"The class {pair[0]!r} may be {pair[1]!r}, and would not be scored. If it is, add --classes {same}. If "
            f"it is not, add --classes {different}."
        )


def shared_classes(names: dict[Path, dict[str, str | None]]) -> tuple[list[str], list[str]]:
    """Returns the classes that every run knows, and those that only some do."""
    known = list(dict.fromkeys(frozenset(filter(None, own.values())) for own in names.values()))
    for earlier, later in itertools.combinations(known, 2):
        refuse_respelled(sorted(earlier - later), sorted(later - earlier))
    every = list(dict.fromkeys(name for own in names.values() for name in own.values() if name is not None))
    if not (shared := [name for name in every if all(name in own for own in known)]):
        raise UserError(f"The runs share no class, so no score compares them. Among them they know {some(every, 10)}.")
    return shared, [name for name in every if name not in shared]
