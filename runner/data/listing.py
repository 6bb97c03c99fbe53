"""Finds image files: in a folder tree, and from the names that a label file gives them."""

import operator
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from runner.errors import UserError, some

# HEIC is listed although it cannot be read, so that such photographs are reported and not passed over.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff",
    ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif",
)  # fmt: skip
DRAWN = ".predicted.jpg"  # so that a drawn picture can never overwrite an input, or become one
SHEET = ".drawn.jpg"
_GENERAL_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "data", "default"}
_LITTER = {
    "__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "system volume information", "lost+found",
    "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r",
}  # fmt: skip


def is_litter(name: str) -> bool:
    return (
        name.startswith((".", "~$")) or name.endswith(("~", "Zone.Identifier", DRAWN, SHEET)) or name.lower() in _LITTER
    )


def _is_run(entry: os.DirEntry[str]) -> bool:
    """With data.root=. the outputs lie inside the data, and their pictures and JSON files are not part of it."""
    marks = ("meta.json", "summary.json", "config.yaml")
    return entry.is_dir(follow_symlinks=False) and all(os.path.exists(f"{entry.path}/{name}") for name in marks)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Without litter and runs, in an order that does not depend on the file system."""
    try:
        with os.scandir(folder) as found:
            return sorted(
                (e for e in found if not is_litter(e.name) and not _is_run(e)),
                key=lambda e: unicodedata.normalize("NFC", e.name),
            )
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error


def walk_files(folder: str | Path, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The relative name of every file below the folder. Links are followed, but never to a folder above."""
    real = os.path.realpath(folder)
    above = above or frozenset(map(str, Path(real).parents))
    if real in above:
        return
    for entry in entries(folder):
        if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
            yield from walk_files(entry.path, f"{prefix}{entry.name}/", above | {real})
        else:
            yield f"{prefix}{entry.name}"


class Finder:
    """Finds the file that a label means, when it was written on another machine.

    It bridges backslashes, a foreign absolute path, URL escapes, letter case, composed accents and a
    missing extension. It never chooses between two candidates.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_name: dict[str, list[str]] | None = None
        self._folders: set[str] = set()

    def find(self, written: str) -> str | None:
        """The name relative to the root (absolute if it lies elsewhere), or None."""
        name = written.replace("\\", "/")
        for spelling in dict.fromkeys([written, name]):
            if os.path.isfile(f"{self.root}/{spelling}"):
                return os.path.normpath(spelling.lstrip("/"))
            if os.path.isabs(spelling) and os.path.isfile(spelling):
                return (
                    str(Path(spelling).relative_to(self.root)) if Path(spelling).is_relative_to(self.root) else spelling
                )
        url_path = unquote(re.sub(r"^.*\?d=", "", name).partition("?")[0])
        return self._search(name, written) or self._search(url_path, written)

    def _search(self, name: str, written: str) -> str | None:
        parts = [part for part in _folded(name).split("/") if part not in ("", ".", "..")]
        if not parts:
            return None
        foreign = bool(re.match(r"/|~|\.\./|\w+:", name))
        shared: dict[int, list[str]] = {}
        for candidate in self._index().get(parts[-1], []):
            theirs, ours = _folded(candidate).split("/")[:-1], parts[:-1]
            depth = sum(takewhile(bool, map(operator.eq, theirs[::-1], ours[::-1])))
            # cats/1.jpg is not dogs/1.jpg, but C:/photos/1.jpg may well be images/1.jpg.
            if depth == min(len(theirs), len(ours)) or (
                ours[-depth - 1] not in self._folders and (foreign or theirs[-depth - 1] in _GENERAL_FOLDERS)
            ):
                shared.setdefault(depth, []).append(candidate)
        best = shared[max(shared)] if shared else [None]
        if len(best) > 1:
            raise UserError(
                f"{written!r} could be any of {some(best)} in {self.root}. Give its folder, or set data.images."
            )
        return best[0]

    def _index(self) -> dict[str, list[str]]:
        if self._by_name is None:
            self._by_name = {}
            for file in filter(is_image_name, walk_files(self.root)) if self.root.is_dir() else ():
                *folders, base = _folded(file).split("/")
                self._folders.update(folders)
                self._by_name.setdefault(base, []).append(file)
                self._by_name.setdefault(base.rpartition(".")[0], []).append(file)
        return self._by_name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
