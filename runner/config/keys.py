"""How a key is declared: as a field of a `Section`, whose type gives its rule and its role.

A key's default and its comment are in the YAML. A key that has no role changes the run's result.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from runner.config.tree import Settings
from runner.config.values import AbsolutePath, Text

if TYPE_CHECKING:
    from runner.config.schema import Config

T = TypeVar("T")

# Each case gives whether it applies, the keys that then do nothing, and the words after "KEY has no effect".
IneffectiveKeys = list[tuple[object, str, str]]


class Role(Enum):
    """What it means for a run when the key's value changes."""

    ONE_TIME = auto()  # It holds for one invocation, and is never carried into the next.
    HARMLESS = auto()  # It changes where or how fast the run goes, not what it learns.
    HARDWARE = auto()  # The experiment is the same, perhaps with other rounding.
    PLACE = auto()  # It says where the data lies. The data's fingerprint says whether it is the same.
    RESULT = auto()  # The experiment is another one, so resuming needs allow_changes.
    SCORING = auto()  # The same holds, and the scores so far no longer compare with those to come.
    FIXED = auto()  # A checkpoint's position or state would lose its meaning.


class Spelling(Enum):
    """How the command line reads a value. Without one, Hydra's grammar applies."""

    TEXT = auto()  # It is taken as typed, whatever punctuation it holds.
    FREE_TEXT = auto()  # It is taken as typed, and is neither a list nor an interpolation.
    MAPPING = auto()  # It is taken as typed if it has braces, so that the names in it stay text.
    INPUT_PATH = auto()  # It is taken as typed, and made absolute.
    OUTPUT_PATH = auto()  # It is taken as typed, and is never a list.


class Trait(Enum):
    """Further facts, from which lists of keys are derived."""

    SELECTS_DATA = auto()  # It decides which images and labels the splits hold.
    SPLITS = auto()  # It only deals the same images into training and validation.
    BY_FINGERPRINT = auto()  # Runs that differ in it are alike if their splits came out the same.
    BUDGET = auto()  # It decides how much a run trains.
    ANY_READER = auto()  # A run keeps its value when it is opened with another `data` option.
    DERIVED = auto()  # Its value follows from other settings, so it does not tell runs apart.
    ANY_KEYS = auto()  # It is a mapping whose keys the user chooses.


@dataclass(frozen=True)
class Open:
    """Marks the value that leaves the choice to the run, which saves what it chose."""

    value: Any


OneTime = Annotated[T, Role.ONE_TIME]
Harmless = Annotated[T, Role.HARMLESS]
Hardware = Annotated[T, Role.HARDWARE]
Scoring = Annotated[T, Role.SCORING]
Fixed = Annotated[T, Role.FIXED]
SelectsData = Annotated[T, Trait.SELECTS_DATA]
Splits = Annotated[T, Trait.SELECTS_DATA, Trait.SPLITS]
Budget = Annotated[T, Trait.BUDGET]
AnyReader = Annotated[T, Trait.ANY_READER]
Place = Annotated[AbsolutePath | None, Role.PLACE, Spelling.INPUT_PATH]
Name = Annotated[Text | None, Spelling.TEXT]


class Section(BaseModel):
    """The keys of one part of the config."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())

    @classmethod
    def view(cls, values: Settings) -> Self:
        """Returns values that were validated before, as a struct. A key that they lack is None."""
        fields = {name: values.get(name) for name in cls.model_fields}
        fields |= {name: inner.view(values[name]) for name, inner in cls.subsections().items()}
        return cls.model_construct(**fields)

    @classmethod
    def subsections(cls) -> dict[str, type["Section"]]:
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)}

    @classmethod
    def marks(cls, prefix: str = "") -> dict[str, list[Any]]:
        """Returns the role, spelling and traits of each key, by its dotted name."""
        found: dict[str, list[Any]] = {}
        subsections = cls.subsections()
        for name, field in cls.model_fields.items():
            if name in subsections:
                found |= subsections[name].marks(f"{prefix}{name}.")
            else:
                has_role = any(isinstance(mark, Role) for mark in field.metadata)
                found[f"{prefix}{name}"] = field.metadata if has_role else [*field.metadata, Role.RESULT]
        return found

    def implied(self, config: "Config") -> Settings:
        """Returns the values that follow from the other settings, by dotted key."""
        return {}

    def check(self, config: "Config") -> None:
        """Raises UserError if these keys do not go with each other, or with the rest of the config."""

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        return []
