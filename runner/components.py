"""Everything that a shipped config names as a `_target_`, imported from its home on first use.

Saved configs outlive refactors, so these names and their arguments never change.
"""

from pkgutil import resolve_name
from typing import Any

from runner.config.catalog import ENTRIES

_HOMES = {entry.name: entry.home for entry in ENTRIES.values() if entry.target != entry.home}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner.components' has no attribute {name!r}")
    return resolve_name(":".join(_HOMES[name].rsplit(".", 1)))


def __dir__() -> list[str]:
    return __all__
