"""ingredients.json: the data, the weight files and the user's own code that made a run."""

from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace


class Sources(Struct, frozen=True):
    """Digests of what a run takes from the user's files, besides its data."""

    weights: dict[str, str] = {}  # by the key that names the file or folder
    code: dict[str, str] = {}  # by the module's name


class Fingerprints(Struct, frozen=True):
    """Digests of a run's data, by the split's name."""

    splits: dict[str, str] = {}
    closer: dict[str, str] = {}  # of what those only sample

    def differences(self, other: "Fingerprints") -> list[str]:
        splits = differing(self.splits, other.splits, {*self.splits, *other.splits})
        return sorted({*splits, *differing(self.closer, other.closer)})

    def of(self, split: str) -> str | None:
        return self.splits[split] + self.closer.get(split, "") if split in self.splits else None


class Ingredients(Struct, frozen=True):
    data: Fingerprints = Fingerprints()
    made_with: Sources | None = None  # None if that is not known
    allowed: list[Sources] = []  # later edits that were declared not to matter
    earlier_data: list[str] = []  # training splits that were replaced in mid-run
    import_folders: list[str] = []  # where the code may point sys.path

    @property
    def accepted(self) -> list[Sources]:
        """Returns every state of the weights and the code that the run's result stands for."""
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
