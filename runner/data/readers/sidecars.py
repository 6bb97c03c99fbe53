"""Formats with one label file for each image, which it names: Pascal VOC and LabelMe."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from runner.data.listing import Finder, is_image_name, walk_files
from runner.data.readers.boxes import NO_LABELS, Labelled
from runner.data.readers.memo import remembered
from runner.data.readers.survey import split_of
from runner.errors import UserError

MAX_SIDECAR_BYTES = 2**28
_LABEL_FOLDER = re.compile(r"(?i)(^|/)(annotations?|annots?|labels?|xmls?|jsons?)(?=/|$)")


class Sidecars:
    def __init__(self, root: Path, suffix: str) -> None:
        if not root.is_dir():
            raise UserError(f"data.root={root} must be the folder that holds the images and their {suffix} files.")
        self.root, self._suffix, self._finder = root, suffix, Finder(root)
        self.files = list(walk_files(root))
        self.labels = [name for name in self.files if name.lower().endswith(suffix)]
        self._images: dict[str, list[str]] = {}  # by path without the extension
        for name in filter(is_image_name, self.files):
            self._images.setdefault(os.path.splitext(name)[0].casefold(), []).append(name)
        self._owners: dict[str, str] = {}
        self._looked_outside = False  # where a new image would go unnoticed by a cached reading

    def image_of(self, label: str, written: str) -> str | None:
        """The image with the label file's own name comes first: files get renamed, and their content stays."""
        written, twins = written.strip().replace("\\", "/"), self._twins(label)
        if len(twins) > 1:
            twins = [name for name in twins if name.endswith(os.path.splitext(written)[1])]
        beside = os.path.normpath(os.path.join(os.path.dirname(label), written))
        if len(twins) == 1:
            image = twins[0]
        elif written and beside in self._images.get(os.path.splitext(beside)[0].casefold(), ()):
            image = beside
        else:
            self._looked_outside |= os.path.isabs(written) or beside.startswith("..")
            image = self._searched(label, written)
        if image and (owner := self._owners.setdefault(image, label)) != label:
            raise UserError(f"In {self.root}, {owner} and {label} are both for {image}. Remove one, or add its image.")
        return image or None

    def _twins(self, label: str) -> list[str]:
        """The images of its name that lie beside it, or in the folder of images that mirrors its own."""
        stem = os.path.splitext(label)[0]
        mirrors = (
            _LABEL_FOLDER.sub(rf"\1{folder}", stem)
            for folder in ("jpegimages", "images", "image", "imgs", "img", "data")
        )
        return next(filter(None, (self._images.get(one.casefold()) for one in (stem, *mirrors))), [])

    @cached_property
    def _paired_folders(self) -> dict[str, set[str]]:
        """For each folder of images, the folders of labels that have twins in it."""
        paired: dict[str, set[str]] = {}
        for label in self.labels:
            for image in self._twins(label):
                paired.setdefault(os.path.dirname(image), set()).add(os.path.dirname(label))
        return paired

    def _searched(self, label: str, written: str) -> str:
        """Anywhere in the set, but never a namesake that belongs to another split or another folder of labels."""
        stem, folder = os.path.splitext(os.path.basename(label))[0], os.path.dirname(label)
        image = self._finder.find(stem) or (written and self._finder.find(written)) or ""
        owners = self._paired_folders.get(os.path.dirname(image), set())
        is_paired = bool(owners) or any(folder in own for own in self._paired_folders.values())
        if (is_paired and folder not in owners) or len({split_of(label), split_of(image)} - {None}) > 1:
            return ""
        return image

    def read(self, kind: object, read: Callable[[Labelled], None], also: Iterable[str] = ()) -> Labelled:
        def reading() -> object:
            read(found := Labelled())
            folders = {os.path.dirname(image) for image in self._owners}
            images = (name for twins in self._images.values() for name in twins)
            found.note(NO_LABELS, *(n for n in images if n not in self._owners and os.path.dirname(n) in folders))
            return vars(found)

        watched = (os.path.join(self.root, name) for name in (*self.labels, *also))
        return Labelled(
            **remembered((kind, str(self.root)), watched, reading, repr(self.files), lambda: not self._looked_outside)
        )
