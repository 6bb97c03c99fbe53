"""The options of `compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runner.errors import UserError
from runner.metrics import is_finite


@dataclass(frozen=True)
class Question:
    """An option that is left unset is inferred from the runs."""

    by: Sequence[str] = ()
    metric: str | None = None
    mode: str | None = None
    at: str | None = None
    baseline: str | None = None
    margin: float | None = None
    across: Sequence[str] = ()
    label: Mapping[str, str] | Sequence[str] = ()  # new names by their old ones, or each as OLD=NEW

    def __post_init__(self) -> None:
        if self.margin is not None and not (is_finite(self.margin) and self.margin > 0):
            raise UserError(f"The margin must be a number above 0, such as 0.01 for one point, not {self.margin!r}.")
        if self.at not in (None, "last", "best") or self.mode not in (None, "max", "min"):
            raise UserError("`at` is last or best, and `mode` is max or min.")

    @property
    def split(self) -> str:
        return "test" if str(self.metric).startswith("test/") else "val"

    @property
    def arm_keys(self) -> list[str]:
        return _keys(self.by)

    @property
    def block_keys(self) -> list[str]:
        return _keys(self.across)

    @property
    def labels(self) -> Mapping[str, str] | Sequence[str]:
        if isinstance(self.label, Mapping):
            return {str(old): str(new) for old, new in self.label.items()}
        return [self.label] if isinstance(self.label, str) else self.label


def _keys(given: Sequence[str]) -> list[str]:
    return [key for keys in ([given] if isinstance(given, str) else given) for key in keys.split(",")]
