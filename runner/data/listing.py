"""Lists every file of a data set. Names are relative, and have forward slashes on every system."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from runner.data.eval_files import EvalFile
from runner.errors import UserError

T = TypeVar("T")

# HEIC is listed although it cannot be read, so that such photographs are reported and not passed over.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff",
    ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif",
)  # fmt: skip
DRAWN = ".predicted.jpg"  # With this ending, a drawn picture can never overwrite an input, or become one.
SHEET = ".drawn.jpg"
_LITTER = {
    "__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "system volume information", "lost+found",
    "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r",
}  # fmt: skip
# With data.root=. a run, a sweep or a virtual environment may lie inside the data. These files mark such a folder.
_NOT_DATA = (("meta.json", "summary.json", "config.yaml"), ("sweep.json", ".lock"), ("pyvenv.cfg",))


def grouped(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    """Returns the items under their keys. Both keep the order in which they first occur."""
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def is_litter(name: str) -> bool:
    return (
        name.startswith((".", "~$")) or name.endswith(("~", "Zone.Identifier", DRAWN, SHEET)) or name.lower() in _LITTER
    )


def is_no_data(folder: str | Path) -> bool:
    return any(all(os.path.exists(f"{folder}/{name}") for name in marks) for marks in _NOT_DATA)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def composed(name: str) -> str:
    """Returns one spelling for names that look the same. macOS stores accented letters in two parts."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """Returns one spelling for names that differ only in case or in their Unicode form."""
    return composed(name).casefold()


def unicode_forms(name: str) -> list[str]:
    """Returns the spellings under which a file of that name may lie on the disk."""
    return list(dict.fromkeys([name, composed(name), unicodedata.normalize("NFD", name)]))


def stem_of(name: str) -> str:
    """Returns the last part of a name without its extension."""
    base = name.rpartition("/")[2]
    return base.rpartition(".")[0] or base


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def name_in(root: Path, file: Path) -> str:
    """Returns the file's name relative to the root, or its absolute path if it lies elsewhere."""
    return (file.relative_to(root) if file.is_relative_to(root) else file.absolute()).as_posix()


def prefix_in(root: Path, folder: Path) -> str:
    """Returns what `name_in` puts before the names of the folder's files."""
    return "" if folder == root else f"{name_in(root, folder)}/"


@dataclass(frozen=True)
class Contents:
    """Holds a folder's entries without litter, in an order that does not depend on the file system."""

    names: list[str]
    folders: list[str]
    broken_links: list[str]

    @cached_property
    def files(self) -> list[str]:
        folders = set(self.folders)
        return [name for name in self.names if name not in folders]


_listed: ContextVar[dict[str, Contents]] = ContextVar("listed")


@contextmanager
def listing_once() -> Iterator[None]:
    """Lists each folder once within the block, however many readers ask for it."""
    token = _listed.set(_listed.get({}))
    try:
        yield
    finally:
        _listed.reset(token)


def contents(folder: str | Path) -> Contents:
    listed, key = _listed.get({}), os.fspath(Path(folder))
    if key not in listed:
        listed[key] = _scan(key)
    return listed[key]


def _scan(folder: str) -> Contents:
    names, folders, broken = [], [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                if entry.is_symlink() and not os.path.exists(entry.path):
                    broken.append(entry.name)
                elif entry.is_dir():
                    if is_no_data(entry.path):
                        continue
                    folders.append(entry.name)
                names.append(entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    if EvalFile.PAGE in names and EvalFile.PER_CLASS in names:  # `eval --out` has written its files into the data.
        names = [name for name in names if name not in set(EvalFile)]
    return Contents(sorted(names, key=composed), sorted(folders, key=composed), sorted(broken))


def walk_files(folder: str | Path, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yields the relative name of every file below the folder. Links are followed, but never to a folder above."""
    real = os.path.realpath(folder)
    above = above or frozenset(map(str, Path(real).parents))
    if real in above:
        return
    inside = contents(folder)
    folders = set(inside.folders)
    for name in inside.names:
        if name in folders:
            yield from walk_files(f"{folder}/{name}", f"{prefix}{name}/", above | {real})
        else:
            yield prefix + name


class Listing:
    """Lists every file below a folder, or else the one file that was given."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root if root.is_dir() else root.parent  # The names are relative to it.

    @cached_property
    def files(self) -> list[str]:
        if self.root.is_dir():
            return list(walk_files(self.root))
        return [self.root.name] if self.root.is_file() else []

    @cached_property
    def _by_extension(self) -> dict[str, list[str]]:
        return grouped(self.files, lambda name: name[name.rfind(".") :].lower())

    @cached_property
    def images(self) -> list[str]:
        return list(filter(is_image_name, self.files))

    @cached_property
    def _image_stems(self) -> set[str]:
        return {composed(stem_of(name)) for name in self.images}

    def is_named_after_an_image(self, name: str) -> bool:
        """Returns true for a.txt and for a.jpg.txt, if there is an a.jpg anywhere."""
        stem = composed(stem_of(name))
        return (stem_of(stem) if is_image_name(stem) else stem) in self._image_stems

    def ending_in(self, *endings: str) -> list[str]:
        """Returns the files whose names end so, in any letter case."""
        extensions = dict.fromkeys(ending[ending.rfind(".") :] for ending in endings)
        alike = (name for extension in extensions for name in self._by_extension.get(extension, ()))
        return [name for name in alike if name.lower().endswith(endings)]

    def standalone(self, *endings: str) -> list[str]:
        """Returns such files, but for the many that each have an image's name and so describe only that image."""
        names = self.ending_in(*endings)
        alone = [name for name in names if not self.is_named_after_an_image(name)]
        # train.json, val.json and test.json may each have a preview beside them.
        return alone if len(names) - len(alone) > 3 else names

    def path(self, name: str) -> str:
        """Undoes `name_in`. It returns text, because making a Path takes longer than reading a small file."""
        return name if os.path.isabs(name) else f"{self.folder}/{name}"

    def start_of(self, name: str, size: int = 2**14) -> bytes:
        """Returns a file's first bytes, to tell its format by. They have no NULs or carriage returns."""
        try:
            with open(self.path(name), "rb") as stream:
                return stream.read(size).replace(b"\0", b"").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        except OSError:
            return b""
