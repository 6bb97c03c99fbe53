"""Unpacks a zip or a tar into the cache, once."""

import bz2
import gzip
import logging
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from runner.data.listing import contents, is_litter
from runner.errors import UserError, disk_failure
from runner.formats.unpacked_copies import unpacked_copy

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
            log.warning(f"{links} symbolic link(s) in {archive} are left out.")

    return unpacked_copy(archive, "files", unpack)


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

    return unpacked_copy(archive, "plain.tar", unpack) if opener else archive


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
