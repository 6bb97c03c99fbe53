"""Pairs images with label files in the formats that have one such file for each image: Pascal VOC and LabelMe."""

import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain

from runner.data.listing import folded, folder_of, grouped, stem_of
from runner.errors import UserError
from runner.formats.boxes.box_builder import BoxBuilder, unlabelled_image
from runner.formats.finder import AmbiguousName, Finder
from runner.formats.split_finding import split_of

_IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "data")
_LABEL_FOLDER = re.compile(r"(?i)(^|/)(annotations?|annots?|labels?|xmls?|jsons?)(?=/|$)")


class Sidecars(BoxBuilder, ABC):
    def __init__(self, root: str, suffix: str) -> None:
        super().__init__(root)
        if not self.root.is_dir():
            raise UserError(f"data.root={root} must be the folder that holds the images and their {suffix} files.")
        self.labels, self._finder = self.ending_in(suffix), Finder(self.root)
        self._by_stem = grouped(self.images, _folded_stem)
        self.owners: dict[str, str] = {}  # each image's label file

    @abstractmethod
    def read_labels(self) -> None:
        """Adds the image of each label file with its objects, and then calls `add_unlabelled`."""

    def read(self, other_files: Iterable[str]) -> None:
        """Reads the labels, or takes them from the cache if neither they nor the `other_files` have changed."""
        paths = list(map(self.path, self.labels))
        self.source.label_files += paths
        self.read_once(self.read_labels, [*paths, *other_files], self.files)

    def add_unlabelled(self, splits_of: Callable[[str], Iterable[str | None]]) -> None:
        """Adds the images that have no label file, but lie among those that have."""
        folders = set(map(folder_of, self.owners))
        for name in self.images:
            if name not in self.owners and folder_of(name) in folders:
                self.labelled += [unlabelled_image(name, split, "skip") for split in splits_of(name)]

    def image_of(self, label: str, written: str) -> str | None:
        """Returns a label file's image. Files get renamed, so its own name counts before the one `written` in it."""
        written, twins = written.strip().replace("\\", "/"), self._twins(label)
        if len(twins) > 1:
            twins = [name for name in twins if name.endswith(posixpath.splitext(written)[1])]
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(label), written))
        if len(twins) == 1:
            image = twins[0]
        elif written and beside in self._by_stem.get(_folded_stem(beside), ()):
            image = beside
        else:
            if os.path.isabs(written) or beside.startswith(".."):
                self.may_be_cached = False  # The cache would not notice a new image outside the set.
            image = self._searched(label, written)
        if image and (owner := self.owners.setdefault(image, label)) != label:
            raise UserError(f"In {self.root}, {owner} and {label} are both for {image}. Remove one, or add its image.")
        return image or None

    def _twins(self, label: str) -> list[str]:
        """Returns the images of its name that lie beside it, or in the folder of images that mirrors its own."""
        stem = _folded_stem(label)
        mirrors = (_LABEL_FOLDER.sub(rf"\1{folder}", stem) for folder in _IMAGE_FOLDERS)
        return next(filter(None, map(self._by_stem.get, chain([stem], mirrors))), [])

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
        except AmbiguousName:  # Then gt/clip_7/1.xml is for frames/clip_7/1.jpg.
            image = self._finder.find(f"~/{posixpath.splitext(label)[0]}", split_of(label)) or ""
        folder, owners = posixpath.dirname(label), self._paired_folders.get(posixpath.dirname(image), set())
        is_paired = bool(owners) or folder in self._paired_label_folders
        if (is_paired and folder not in owners) or len({split_of(label), split_of(image)} - {None}) > 1:
            return ""
        return image


def _folded_stem(name: str) -> str:
    """Returns the folded path without its extension."""
    return folded(posixpath.splitext(name)[0])
