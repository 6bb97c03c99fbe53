"""Keeps one whole, unpacked copy of each zip or tar in the cache."""

import bz2
import gzip
import hashlib
import logging
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from runner.data.listing import contents, is_litter
from runner.errors import UserError, disk_failure, using_cache
from runner.formats.downloads import download_folder
from runner.formats.index_cache import cached
from runner.storage.files import hash_of, replace_path, write_atomically

log = logging.getLogger(__name__)

MAX_EXPANSION, FREE_BYTES = 100, 2**28  # An archive may unpack to that many times its size, or to this much.
MAX_MEMBERS = 20_000_000
_COMPRESSED = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, KeyError)
TARS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


def lone_archive(root: Path) -> Path | None:
    """Returns the archive that `root` is, or that is all the data in it."""
    inside = [root]
    if root.is_dir():
        inside = [root / name for name in contents(root).names if not name.lower().endswith((".txt", ".md"))]
    is_one = len(inside) == 1 and inside[0].is_file()
    if is_one and inside[0].name.lower().endswith((".7z", ".rar")):
        raise UserError(f"{inside[0]} is not a zip or tar file. Unpack it first.")
    return inside[0] if is_one and inside[0].name.lower().endswith((".zip", *TARS)) else None


def unpacked(archive: Path) -> Path:
    """Returns the folder in the cache that holds the archive's files."""

    def unpack(folder: Path) -> None:
        budget, links = _Budget(archive), 0
        members = _zip_members(archive) if archive.suffix.lower() == ".zip" else _tar_members(archive)
        folder.mkdir()
        with naming_damage(archive):
            for name, size, source in members:
                if source is None:
                    links += 1
                    continue
                budget.take(size)
                parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
                if ".." in parts or any(re.match(r"[A-Za-z]:", part) for part in parts):
                    raise UserError(f"{archive} has the member {name!r}, which would land outside its folder.")
                if parts and not any(map(is_litter, parts)):
                    file = folder.joinpath(*parts)
                    file.parent.mkdir(parents=True, exist_ok=True)
                    with source, file.open("wb") as target:
                        shutil.copyfileobj(source, target)
        if links:
            log.info(f"{links} symbolic link(s) in {archive} are left out.")

    return _cached_copy(archive, "files", unpack)


def plain_tar(archive: Path) -> Path:
    """Returns the tar itself, or its copy without compression."""
    with archive.open("rb") as stream:
        opener: Any = _COMPRESSED.get(stream.read(2))
        if stream.read(260)[-5:] == b"ustar":  # It is a plain tar whose first member's name starts like a mark.
            opener = None

    def unpack(file: Path) -> None:
        budget = _Budget(archive)
        with naming_damage(archive), opener(archive) as source, file.open("wb") as target:
            while piece := source.read(2**22):
                budget.take(len(piece))
                target.write(piece)

    return _cached_copy(archive, "plain.tar", unpack) if opener else archive


@contextmanager
def naming_damage(archive: Path) -> Iterator[None]:
    """Turns whatever the libraries raise for a damaged archive into a message that names it."""
    try:
        yield
    except _DAMAGE as error:
        if disk_failure(error):
            raise
        why = "It has a password" if "password" in str(error) else f"It is damaged or cut short ({error})"
        raise UserError(f"Cannot unpack {archive}. {why}.") from error


class _Budget:
    def __init__(self, archive: Path) -> None:
        self._archive, self._members = archive, 0
        self._left = max(FREE_BYTES, MAX_EXPANSION * archive.stat().st_size)

    def take(self, size: int) -> None:
        self._left, self._members = self._left - size, self._members + 1
        if self._left < 0 or self._members > MAX_MEMBERS:
            raise UserError(
                f"{self._archive} unpacks to over {MAX_EXPANSION} times its size, or has over {MAX_MEMBERS:,} files, "
                "which is the limit. If you trust it, unpack it yourself."
            )


_Member = tuple[str, int, IO[bytes] | None]  # a name, a size, and the content unless it is a symbolic link


def _zip_members(archive: Path) -> Iterator[_Member]:
    try:
        opened = zipfile.ZipFile(archive, metadata_encoding="utf-8")  # macOS and Linux write it without saying so.
    except UnicodeDecodeError:
        raise UserError(
            f"{archive} does not say in which encoding its files' names are written, and it is not UTF-8. Unpack it by "
            "hand, on a system of the language that it was made in or with `unzip -O ENCODING`, and give the folder as "
            "data.root."
        ) from None
    with opened:
        _Budget(archive).take(sum(member.file_size for member in opened.infolist()))  # None gives more than it states.
        for member in opened.infolist():
            if stat.S_ISLNK(member.external_attr >> 16):
                yield member.filename, 0, None
            elif not member.filename.endswith(("/", "\\")):
                yield member.filename, member.file_size, opened.open(member)


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as opened:
        for member in opened:
            if member.issym():
                yield member.name, 0, None
            elif member.isfile() or member.islnk():
                size = opened.getmember(member.linkname).size if member.islnk() else member.size
                yield member.name, size, opened.extractfile(member)


def _cached_copy(archive: Path, name: str, unpack: Callable[[Path], None]) -> Path:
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
