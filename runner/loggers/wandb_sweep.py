"""Keeps a sweep's wandb.json, which tells its runs from those of any other sweep, and remembers its workspace."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock
from msgspec import Struct

from runner.loggers.wandb_identity import home_of, is_elsewhere, new_id
from runner.storage.files import Damaged, read_json, write_json

UNREACHABLE_MARK = ".wandb-unreachable"  # It lies in a sweep's folder, so that only one of its jobs waits.
_FILE = "wandb.json"


class SweepOnWandb(Struct, omit_defaults=True):
    id: str  # the `sweep_id` in its runs' configs
    home: str  # the folder that owns the id
    entity: str | None = None
    project: str | None = None
    group: str | None = None  # of the jobs that have yet to start
    view: str = ""  # the workspace's id in its address
    parts: list[str] = []  # the ids of what was last saved there, so that what the user removes stays away
    marks: list[str] = []  # those that this folder may have left on the workspace
    runs: list[str] = []  # the id of each run that has ever counted
    due: float | None = None  # when a job that ends should next update the workspace; None while none should


def read_sweep(folder: Path) -> SweepOnWandb | None:
    """Returns None if there is no readable record, or if it came with a copy of a folder that still exists."""
    record = _read(folder)
    if record and is_elsewhere(record.home, folder):
        original = _read(Path(record.home))
        return None if original and original.id == record.id else record
    return record


@contextmanager
def editing_sweep(folder: Path, seconds: float = 60) -> Iterator[SweepOnWandb]:
    """Gives the folder's record, or a new one, and saves it however the block ends. Jobs side by side take turns."""
    with FileLock(folder / ".wandb-lock", timeout=seconds):
        record = read_sweep(folder) or SweepOnWandb(new_id(), "")
        record.home = home_of(folder)
        try:
            yield record
        finally:
            write_json(folder / _FILE, msgspec.to_builtins(record))


def sweep_id(folder: Path) -> str:
    if record := read_sweep(folder):
        return record.id
    with editing_sweep(folder) as record:
        return record.id


def _read(folder: Path) -> SweepOnWandb | None:
    try:
        return msgspec.convert(read_json(folder / _FILE), SweepOnWandb)
    except (Damaged, OSError, msgspec.ValidationError):
        return None
