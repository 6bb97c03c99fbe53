"""Finds the image or folder that a path in a label file means, when it was written on another machine."""

import os
import posixpath
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from runner.data.listing import Listing, contents, folded, grouped, name_in, unicode_forms
from runner.errors import UserError, some
from runner.formats.split_finding import SPLIT_NAMES, split_of

_GENERAL_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "data", "default"}
_FOREIGN = re.compile(r"/|~|\.\./|\w+:")


class AmbiguousName(UserError):
    """Several images fit a name."""


def parts_of_path(written: str) -> list[str]:
    return [part for part in written.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def tidied(path: Path) -> Path:
    return Path(posixpath.normpath(path.as_posix()))


def located(written: str, near: Sequence[Path], far: Sequence[Path] = ()) -> Path | None:
    """Returns the longest end of the path that exists in a `near` folder, or else all of it from a `far` one.

    In a copy of a set, the path as written would lead to the original.
    """
    parts = parts_of_path(written)
    whole = [(base, os.path.expanduser(written.replace("\\", "/"))) for base in far]
    ends = [(base, "/".join(parts[start:])) for start in range(max(1, len(parts))) for base in near]
    options = (base / spelling for base, end in [*ends, *whole] for spelling in unicode_forms(end))
    return next((tidied(place) for place in options if os.path.exists(place)), None)


class Finder:
    """Bridges backslashes, a foreign absolute path, URL escapes, letter case, Unicode forms and a missing extension.

    A finder never chooses between two images that fit equally well.
    """

    def __init__(self, root: Path) -> None:
        self.root, self._prefix = root, f"{root}/"
        self._folder_names: set[str] = set()
        self._groups: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def find(self, written: str, split: str | None = None) -> str | None:
        """Returns the image's name relative to the root, its absolute path if it lies elsewhere, or None.

        If the label belongs to a `split`, an image in that split's folder comes before its namesakes.
        """
        name = written.replace("\\", "/")
        for folder in self._split_folders.get(split or "", ()):
            if os.path.isfile(f"{self._prefix}{folder}/{name}"):
                return posixpath.normpath(f"{folder}/{name}")
        for spelling in dict.fromkeys([written, name]):
            if os.path.isfile(self._prefix + spelling):
                # A backslash is part of the name only where the file is not found without it.
                found = name if spelling == name or os.path.isfile(self._prefix + name) else spelling
                return posixpath.normpath(found.lstrip("/"))
            if os.path.isabs(spelling) and os.path.isfile(spelling):
                return name_in(self.root, Path(spelling))
        best = self._search(name) or self._search(unquote(re.sub(r"^.*\?d=", "", name).partition("?")[0]))
        if len(best) > 1 and split:
            best = [image for image in best if split_of(image) == split] or best
        if len(best) > 1:
            raise AmbiguousName(
                f"{written!r} could be any of {some(best)} in {self.root}. Give its folder, or set data.images."
            )
        return best[0] if best else None

    def _search(self, name: str) -> list[str]:
        """Returns the images of that name that share the longest end of its path, if what differs may be ignored."""
        parts = tuple(reversed(parts_of_path(folded(name))))
        if not parts:
            return []
        matching, best = self._by_name.get(parts[0], []), list[str]()
        for depth in range(1, len(parts)):
            groups = self._by_next_folder(parts[:depth], matching)
            matching, fitting = groups.get(parts[depth], []), groups.get("", [])
            # cats/1.jpg is not dogs/1.jpg, but C:/photos/1.jpg may well be images/1.jpg.
            if parts[depth] not in self._folder_names:
                folders = (one for one in groups if one and (_FOREIGN.match(name) or one in _GENERAL_FOLDERS))
                fitting = [*fitting, *(image for folder in folders for image in groups[folder])]
            best = fitting or best
        return matching or best

    def _by_next_folder(self, end: tuple[str, ...], images: list[str]) -> dict[str, list[str]]:
        """Groups the images that share an `end` by the folder above it. Thousands of clips may each hold 0001.jpg."""
        if end in self._groups:
            return self._groups[end]
        groups = grouped(images, lambda image: ["", *folded(image).split("/")][-len(end) - 1])
        if len(images) > 1:
            self._groups[end] = groups
        return groups

    @cached_property
    def _split_folders(self) -> dict[str, list[str]]:
        folders = contents(self.root).folders if self.root.is_dir() else []
        return grouped(folders, lambda name: SPLIT_NAMES.get(name.lower(), "other"))

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """Returns the images by their folded names, both with and without the extension."""
        found: dict[str, list[str]] = {}
        for image in Listing(self.root).images:
            *folders, base = folded(image).split("/")
            self._folder_names.update(folders)
            found.setdefault(base, []).append(image)
            found.setdefault(base.rpartition(".")[0], []).append(image)
        return found
