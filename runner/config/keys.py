"""What the runner knows about one config key. Its default and its comment are in the YAML."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from runner.config.rules import Rule


class Role(Enum):
    """What it means for a run when the key's value changes."""

    ONE_TIME = auto()  # it holds for one invocation, and is never carried into the next
    HARMLESS = auto()  # it changes where or how fast the run goes, not what it learns
    HARDWARE = auto()  # the same experiment, perhaps with other rounding
    PLACE = auto()  # where the data lies; its fingerprint says whether it is the same
    RESULT = auto()  # another experiment: resuming needs allow_changes
    SCORING = auto()  # as RESULT, and the scores so far no longer compare with those to come
    FIXED = auto()  # a checkpoint's position or state would lose its meaning


class Spelling(Enum):
    """How the command line reads a value."""

    HYDRA = auto()
    TEXT = auto()  # as typed, whatever punctuation it holds
    FREE_TEXT = auto()  # as typed, and neither a list nor an interpolation
    INPUT_PATH = auto()  # as typed, and made absolute
    OUTPUT_PATH = auto()  # as typed, and never a list


class Unset(Enum):
    UNSET = auto()


UNSET = Unset.UNSET


@dataclass(frozen=True)
class Key:
    rule: Rule
    role: Role = Role.RESULT
    spelling: Spelling = Spelling.HYDRA
    open_value: Any = UNSET  # it leaves the choice to the run, which saves what it chose
    released: Any = UNSET  # of a key added after a release: the value that behaves as the runner did without it
