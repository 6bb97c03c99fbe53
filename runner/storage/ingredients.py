"""ingredients.json: the data, the weight files and the user's own code that made a run."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.config.tree import get
from runner.storage.files import Damaged, read_json, write_json
from runner.storage.format import FORMAT_VERSION, check_format

log = logging.getLogger(__name__)

_FILE = "ingredients.json"


@dataclass(frozen=True)
class Sources:
    """Digests of what a run takes from the user's files, besides its data."""

    weights: dict[str, str] = field(default_factory=dict)  # by the key that names the file or folder
    code: dict[str, str] = field(default_factory=dict)  # by the module's name


@dataclass(frozen=True)
class Fingerprints:
    """Digests of a run's data, by the split's name."""

    splits: dict[str, str] = field(default_factory=dict)
    closer: dict[str, str] = field(default_factory=dict)  # of what those only sample

    def differences(self, other: "Fingerprints") -> list[str]:
        splits = differing(self.splits, other.splits, {*self.splits, *other.splits})
        return sorted({*splits, *differing(self.closer, other.closer)})

    def of(self, split: str) -> str | None:
        return self.splits[split] + self.closer.get(split, "") if split in self.splits else None


@dataclass(frozen=True)
class Ingredients:
    data: Fingerprints = field(default_factory=Fingerprints)
    made_with: Sources | None = None  # None if the run was made before these were recorded
    allowed: list[Sources] = field(default_factory=list)  # later edits that were declared not to matter
    earlier_data: list[str] = field(default_factory=list)  # training splits that were replaced in mid-run
    import_folders: list[str] = field(default_factory=list)  # where the code may point sys.path

    @property
    def accepted(self) -> list[Sources]:
        """Every state of the weights and the code that the run's result stands for."""
        return [self.made_with, *self.allowed] if self.made_with else []

    def accepting(self, sources: Sources) -> "Ingredients":
        if self.made_with is None:
            return replace(self, made_with=sources)
        # A weight file that has since been deleted is still the one that the run began with.
        sources = replace(sources, weights=self.accepted[-1].weights | sources.weights)
        return self if sources in self.accepted else replace(self, allowed=[*self.allowed, sources])


def differing(first: Mapping[str, str], second: Mapping[str, str], names: Collection[str] | None = None) -> list[str]:
    """Returns the names whose digests differ. By default it looks only at the names that both have."""
    names = first.keys() & second.keys() if names is None else names
    return sorted(name for name in names if first.get(name) != second.get(name))


def read_ingredients(run: Path, meta: dict[str, Any]) -> Ingredients:
    """If the run has no readable record, the fingerprints in its `meta` are all that is known."""
    try:
        if saved := read_json(run / _FILE):
            check_format(saved.get("format_version"), run / _FILE)
            return _parsed(saved, run / _FILE)
    except Damaged as error:
        log.warning(f"{error} The run's data is still known, but its code and weight files are not.")
    return Ingredients(Fingerprints(get(meta, "data.fingerprint") or {}))


def write_ingredients(run: Path, ingredients: Ingredients) -> None:
    write_json(run / _FILE, {"format_version": FORMAT_VERSION} | asdict(ingredients))


def _parsed(saved: dict[str, Any], file: Path) -> Ingredients:
    try:
        made_with, *allowed = (
            Sources(dict(one["weights"]), dict(one["code"])) for one in [saved["made_with"], *saved["allowed"]]
        )
        folders = list(map(str, saved["import_folders"]))
        data = Fingerprints(dict(saved["data"]["splits"]), dict(saved["data"]["closer"]))
        return Ingredients(data, made_with, allowed, list(saved["earlier_data"]), folders)
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{file} is damaged ({error!r}).") from error
