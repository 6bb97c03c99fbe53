"""Formats with one label file for each image, which it names: Pascal VOC and LabelMe."""

import os
import re
from collections.abc import Callable, Iterable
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

    def image_of(self, label: str, written: str) -> str | None:
        """The image with the label file's own name comes first: files get renamed, and their content stays."""
        stem, written = os.path.splitext(label)[0], written.strip().replace("\\", "/")
        mirrors = (
            _LABEL_FOLDER.sub(rf"\1{folder}", stem)
            for folder in ("jpegimages", "images", "image", "imgs", "img", "data")
        )
        twins = next(filter(None, (self._images.get(one.casefold()) for one in (stem, *mirrors))), [])
        if len(twins) > 1:
            twins = [name for name in twins if name.endswith(os.path.splitext(written)[1])]
        beside = os.path.normpath(os.path.join(os.path.dirname(label), written))
        if len(twins) == 1:
            image = twins[0]
        elif written and beside in self._images.get(os.path.splitext(beside)[0].casefold(), ()):
            image = beside
        else:
            image = self._finder.find(os.path.basename(stem)) or (written and self._finder.find(written)) or ""
            image = "" if len({split_of(label), split_of(image)} - {None}) > 1 else image  # another split's namesake
        if image and (owner := self._owners.setdefault(image, label)) != label:
            raise UserError(f"In {self.root}, {owner} and {label} are both for {image}. Remove one, or add its image.")
        return image or None

    def read(self, kind: object, read: Callable[[Labelled], None], also: Iterable[str] = ()) -> Labelled:
        def reading() -> object:
            read(found := Labelled())
            folders = {os.path.dirname(image) for image in self._owners}
            images = (name for twins in self._images.values() for name in twins)
            found.note(NO_LABELS, *(n for n in images if n not in self._owners and os.path.dirname(n) in folders))
            return vars(found)

        watched = (os.path.join(self.root, name) for name in (*self.labels, *also))
        return Labelled(**remembered((kind, str(self.root)), watched, reading, repr(self.files)))
