"""Tells whose files a folder holds. A run or sweep moves only into a folder that is free or already its own."""

import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from runner.errors import UserError, some
from runner.storage.files import Damaged, read_json, write_json

SWEEP_FILE = "sweep.json"
LOCK_FILE = ".lock"
REPLAYS = ".replays"

_FAILED_START = ".failed-start.json"
_RECORDS = ("meta.json", "ingredients.json", SWEEP_FILE)
_LEFTOVERS = (
    # The runner writes these before the records that make a folder a run or a sweep.
    *(LOCK_FILE, REPLAYS, _FAILED_START, ".written", ".*.part", "trained-images.bin", "trained-signatures.bin"),
    # Hydra, its launchers, Slurm and a shell's redirection write these before the runner starts.
    *(".hydra", ".submitit", "multirun.yaml", "*.out", "*.err", "*.log"),
    # File managers and file systems leave these anywhere.
    *(".DS_Store", "._*", "Thumbs.db", "desktop.ini", ".directory", ".ipynb_checkpoints", ".nfs*"),
)


def occupant(folder: Path) -> str | None:
    """Returns "run" or "sweep" if the runner has made one in the folder, even if its records are damaged."""
    if _is_record(folder / SWEEP_FILE):
        return "sweep"
    meta = _record_in(folder / "meta.json")
    if (folder / "config.yaml").is_file():
        is_damaged_run = meta is None and (folder / "summary.json").is_file()
        if is_damaged_run or _is_record(folder / "meta.json"):
            return "run"
    # If sweep.json is lost, each job still knows that it belongs to a sweep.
    jobs = (_record_in(file) or {} for file in folder.glob("*/meta.json"))
    return "sweep" if any("format_version" in job and job.get("sweep") for job in jobs) else None


def require_room(folder: Path, kind: str, restart: bool = False) -> None:
    """Refuses a folder in which a "run" or a "sweep", as `kind` says, would mix with other files."""
    found = occupant(folder)
    if found is None and (foreign := _foreign_files(folder)):
        raise UserError(
            f"{folder} holds no {kind}, but other files that could be overwritten: {some(foreign)}. Choose another "
            "name, or move them away."
        )
    if found not in (None, kind) and not restart:
        raise UserError(f"{folder} holds a {found}, not a {kind}. Repeat its command, or choose another name.")


def note_failed_start(folder: Path) -> None:
    """Lists what a start has left in a folder that was free, such as a callback's files, so that it stays free."""
    if occupant(folder) is None and (left := _foreign_files(folder)):
        write_json(folder / _FAILED_START, {"files": [*_noted_files(folder), *left]})


def _foreign_files(folder: Path) -> list[str]:
    if not folder.is_dir():
        return []
    noted = _noted_files(folder)
    return sorted(entry.name for entry in folder.iterdir() if entry.name not in noted and not _is_leftover(entry))


def _noted_files(folder: Path) -> list[str]:
    return (_record_in(folder / _FAILED_START) or {}).get("files", [])


def _is_leftover(entry: Path) -> bool:
    if entry.name in _RECORDS:
        return _is_record(entry) or _is_empty(entry)
    if entry.name == "train.log":  # The run would append to it.
        return _is_empty(entry)
    if any(fnmatch(entry.name, pattern) for pattern in _LEFTOVERS):
        return True
    # Slurm does not make the folder for its logs, so users do.
    is_for_logs = entry.is_dir() and ("log" in entry.name or "slurm" in entry.name)
    return is_for_logs and not _foreign_files(entry)


def _is_empty(file: Path) -> bool:
    return file.is_file() and os.path.getsize(file) == 0


def _is_record(file: Path) -> bool:
    return "format_version" in (_record_in(file) or {})


def _record_in(file: Path) -> dict[str, Any] | None:
    """Returns an empty record if there is no file, and None if it cannot be read."""
    with suppress(Damaged, OSError):
        return read_json(file)
    return None
