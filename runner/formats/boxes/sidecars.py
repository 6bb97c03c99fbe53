"""Formats with one label file for each image, which it names: Pascal VOC and LabelMe."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from pathlib import Path

from runner.data.listing import Listing, folded, path_of, stem_of
from runner.errors import UserError
from runner.formats.boxes.records import NO_LABELS, Labelled
from runner.formats.finder import AmbiguousName, Finder
from runner.formats.index_cache import remembered
from runner.formats.split_finding import split_of

MAX_SIDECAR_BYTES = 2**28
_LABEL_FOLDER = re.compile(r"(?i)(^|/)(annotations?|annots?|labels?|xmls?|jsons?)(?=/|$)")


class Sidecars:
    def __init__(self, root: Path, suffix: str) -> None:
        if not root.is_dir():
            raise UserError(f"data.root={root} must be the folder that holds the images and their {suffix} files.")
        self.root, self.listing, self._finder = root, Listing(root), Finder(root)
        self.labels = self.listing.ending_in(suffix)
        self._images: dict[str, list[str]] = {}  # by folded path without the extension
        for name in self.listing.images:
            self._images.setdefault(folded(posixpath.splitext(name)[0]), []).append(name)
        self._owners: dict[str, str] = {}
        self._looked_outside = False  # where a new image would go unnoticed by a cached reading

    def image_of(self, label: str, written: str) -> str | None:
        """The image with the label file's own name comes first: files get renamed, and their content stays."""
        written, twins = written.strip().replace("\\", "/"), self._twins(label)
        if len(twins) > 1:
            twins = [name for name in twins if name.endswith(posixpath.splitext(written)[1])]
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(label), written))
        if len(twins) == 1:
            image = twins[0]
        elif written and beside in self._images.get(folded(posixpath.splitext(beside)[0]), ()):
            image = beside
        else:
            self._looked_outside |= os.path.isabs(written) or beside.startswith("..")
            image = self._searched(label, written)
        if image and (owner := self._owners.setdefault(image, label)) != label:
            raise UserError(f"In {self.root}, {owner} and {label} are both for {image}. Remove one, or add its image.")
        return image or None

    def _twins(self, label: str) -> list[str]:
        """Returns the images of its name that lie beside it, or in the folder of images that mirrors its own."""
        stem = folded(posixpath.splitext(label)[0])
        mirrors = (
            _LABEL_FOLDER.sub(rf"\1{folder}", stem)
            for folder in ("jpegimages", "images", "image", "imgs", "img", "data")
        )
        return next(filter(None, map(self._images.get, chain([stem], mirrors))), [])

    @cached_property
    def _paired_folders(self) -> dict[str, set[str]]:
        """Returns, for each folder of images, the folders of labels that have twins in it."""
        paired: dict[str, set[str]] = {}
        for label in self.labels:
            for image in self._twins(label):
                paired.setdefault(posixpath.dirname(image), set()).add(posixpath.dirname(label))
        return paired

    @cached_property
    def _paired_label_folders(self) -> set[str]:
        return set().union(*self._paired_folders.values())

    def _searched(self, label: str, written: str) -> str:
        """Looks anywhere in the set, but never takes a namesake that belongs to another split or folder of labels."""
        try:
            image = self._finder.find(stem_of(label)) or (written and self._finder.find(written)) or ""
        except AmbiguousName:  # gt/clip_7/1.xml is for frames/clip_7/1.jpg
            image = self._finder.find(f"~/{posixpath.splitext(label)[0]}", split_of(label)) or ""
        folder, owners = posixpath.dirname(label), self._paired_folders.get(posixpath.dirname(image), set())
        is_paired = bool(owners) or folder in self._paired_label_folders
        if (is_paired and folder not in owners) or len({split_of(label), split_of(image)} - {None}) > 1:
            return ""
        return image

    def paths(self, also: Iterable[str] = ()) -> list[str]:
        return [path_of(self.root, name) for name in (*self.labels, *also)]

    def read(self, kind: object, read: Callable[[Labelled], None], also: Iterable[str] = ()) -> Labelled:
        """Returns what `read` fills in, from the cache if no label file and none of the files `also` has changed."""

        def reading() -> object:
            read(found := Labelled())
            folders = {posixpath.dirname(image) for image in self._owners}
            images = (name for name in self.listing.images if name not in self._owners)
            found.note(NO_LABELS, *(name for name in images if posixpath.dirname(name) in folders))
            return vars(found)

        name, files = (kind, str(self.root)), repr(self.listing.files)
        return Labelled(**remembered(name, self.paths(also), reading, files, lambda: not self._looked_outside))
