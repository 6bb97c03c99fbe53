"""Something that was noticed in the data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    level: str  # error, warning or info
    message: str
