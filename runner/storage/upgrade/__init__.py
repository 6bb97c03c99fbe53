"""Turns whatever an earlier release stored into what this one would have stored. No other code knows of the past.

Each file is upgraded in memory when it is read, and carries its own format. So reading changes nothing on disk, and a
run whose files are partly rewritten is still whole.
"""

from pathlib import Path
from typing import Any, Literal

from runner.errors import UserError
from runner.storage.upgrade import format_1
from runner.storage.upgrade.defaults import REVISION, completed
from runner.storage.upgrade.past import with_past

FORMAT_VERSION = 2

Kind = Literal["Settings", "Meta", "Summary", "Ingredients", "Checkpoint", "Sweep"]


def upgrade(kind: Kind, document: Any, path: Path) -> dict[str, Any]:
    """Returns the document, which was read from `path`, in today's format and with today's config keys."""
    if kind == "Settings":
        return completed(format_1.settings(document, path))
    if _format_of(kind, document, path) == 1:
        document = format_1.UPGRADES[kind](document, path)
    if document.get("defaults_revision", 0) not in range(REVISION + 1):
        raise UserError(f"{path} names defaults that this version lacks, as a newer vision-runner would. Upgrade it.")
    if kind == "Checkpoint":
        return document | {"config": completed(document["config"])}
    return with_past(document) if kind == "Meta" else document


def _format_of(kind: Kind, document: Any, path: Path) -> int:
    unmarked = 1 if kind == "Summary" else None  # Format 1 marked every file but summary.json.
    version = document.get("format_version", unmarked) if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by vision-runner: it has no format version.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, from a newer vision-runner. This one reads up to format "
            f"{FORMAT_VERSION}: upgrade it."
        )
    return version
