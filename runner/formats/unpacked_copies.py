"""Keeps one whole, unpacked copy of each archive in the cache."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from runner.data.listing import is_litter
from runner.errors import UserError, using_cache
from runner.formats.downloads import download_folder
from runner.formats.index_cache import cached
from runner.storage.files import hash_of, replace_path, write_atomically

log = logging.getLogger(__name__)


def unpacked_copy(archive: Path, name: str, unpack: Callable[[Path], None]) -> Path:
    """Returns the file or folder that `unpack` writes for the archive.

    A copy belongs to the archive's content, so touching or moving the archive makes no second one. It is written again
    if any of its files is gone or changed, and removed once the archive at that path has other content.
    """
    home, real = download_folder() / "unpacked", os.path.realpath(archive)
    folder = home / cached(("archive", real), [archive], lambda: _content_hash(archive), str)
    if not _is_whole(folder, name):
        with using_cache(download_folder(), "XDG_CACHE_HOME"):
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):  # Ranks and parallel jobs arrive together.
                if not _is_whole(folder, name):
                    why = "again, since that copy is no longer whole" if (folder / name).exists() else "once"
                    log.info(f"Unpacking {archive} to {folder / name}, {why}.")
                    _write(folder, name, unpack)
    with suppress(OSError):  # A whole copy serves even in a read-only cache.
        _remove_the_former_copy(home / f"{hashlib.sha256(os.fsencode(real)).hexdigest()[:16]}.latest", folder)
    return folder / name


def _content_hash(archive: Path) -> str:
    try:
        return hash_of(archive).hex()[:16]
    except OSError as error:
        raise UserError(f"Cannot read {archive}: {error.strerror}.") from error


def _write(folder: Path, name: str, unpack: Callable[[Path], None]) -> None:
    draft = Path(f"{folder}.part")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir()
        unpack(draft / name)
        (draft / "stamp").write_bytes(_stamp(draft / name))
        shutil.rmtree(folder, ignore_errors=True)
        replace_path(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_whole(folder: Path, name: str) -> bool:
    try:
        return (folder / "stamp").read_bytes() == _stamp(folder / name)
    except OSError:
        return False


def _stamp(copy: Path) -> bytes:
    """Returns a hash of the name, size and time of every file. What a file browser leaves there does not count."""
    inside = (f"{folder}/{name}" for folder, _, names in os.walk(copy) for name in names if not is_litter(name))
    files = sorted(inside) if copy.is_dir() else [str(copy)]
    hashed, start = hashlib.sha256(), len(str(copy))
    for file in files:
        status = os.stat(file)
        hashed.update(ascii((file[start:], status.st_size, status.st_mtime_ns)).encode())
    return hashed.digest()


def _remove_the_former_copy(note: Path, folder: Path) -> None:
    """Removes the copy that the `note` names as the last one for an archive's path, unless that is this folder."""
    former = note.read_text() if note.exists() else ""
    if former != folder.name:
        write_atomically(note, folder.name.encode())
        if former.isalnum():
            shutil.rmtree(folder.with_name(former), ignore_errors=True)
