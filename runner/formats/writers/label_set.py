"""What the writers of all formats share: a folder of images, of which some have labels that must stay as they are."""

import logging
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.catalog import entries, task_for
from runner.config.class_map import ClassMap
from runner.config.entries import Reader
from runner.data.images import upright_size
from runner.data.listing import Listing, folded, grouped
from runner.data.renaming import account_of_spellings, other_spellings
from runner.errors import UserError, some
from runner.formats.recognition import formats_at
from runner.formats.split_finding import split_named_in
from runner.storage.authorship import Authorship, real_place
from runner.storage.files import numbered_names, write_atomically
from runner.storage.outputs import Outputs, writing

log = logging.getLogger(__name__)

Found = dict[str, Any]  # one of the `detections` of `predict`
Size = tuple[int, int]
_MIN_SIDE = 0.1  # A thinner box could be rounded to nothing, which every tool refuses or drops.


@dataclass(frozen=True)
class Vocabulary:
    """What a run can predict."""

    classes: list[str]
    category_ids: list[Any]
    keypoints: list[str]
    skeleton: list[list[int]]
    renames: ClassMap  # its data.classes


class LabelSet(ABC):
    format: str  # It is the option of `data` that reads the set.

    def __init__(self, folder: Path, run: Vocabulary, given: Sequence[Path], outputs: Outputs) -> None:
        """Refuses, before any file is written, a folder that cannot take labels for the `given` image files."""
        self.folder, self._run, self._outputs = folder, run, outputs
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self.written = self.kept = self.copied = self.objects = 0
        self._images = [folder / name for name in Listing(folder).images]
        self._stems = Counter(map(stem_key, self._images))
        self._by_name = grouped(self._images, lambda image: image.name)
        # It says, for the real place of each image that has labels, whether those are an unedited prediction.
        self._labelled: dict[Path, bool] = {}
        self._copies = training_folder(self._images, folder) or folder / "images"
        self._names: dict[str, str] = {}  # what the set calls a class of the run, if that is another name
        self._refuse_other_formats()
        self._open(given)

    @abstractmethod
    def _open(self, given: Sequence[Path]) -> None:
        """Reads what the folder holds, and fills `_labelled`."""

    @abstractmethod
    def _write(self, image: Path, size: Size, objects: list[Found]) -> bool:
        """Adds an image's labels. Returns False if it turns out to have some already."""

    def finish(self) -> None:  # noqa: B027
        """Makes the set whole. It is also called after a failure."""

    def _require_changeable(self) -> None:  # noqa: B027
        """Refuses a set that may not grow. It is asked only before an addition, so repeating a command is no error."""

    def own(self, file: Path) -> Path | None:
        """Returns the file's path if it belongs to the set, and None if the set needs a copy."""
        path, real, home = Path(os.path.abspath(file)), real_place(file), Path(os.path.realpath(self.folder))
        if path.is_relative_to(self.folder):
            return path
        if real.is_relative_to(home):
            return self.folder / real.relative_to(home)
        return path if real in self._labelled else None

    def place_for(self, name: Path) -> Path:
        """Returns the path for a copy of that relative name. YOLO would mirror a further images/ in it."""
        return self._copies.joinpath(*(part for part in name.parent.parts if part.lower() != "images"), name.name)

    def save(self, wanted: Path, content: bytes) -> Path:
        """Saves an image under that path or a numbered one, and returns where. An image that is there is used again."""
        for path in numbered_names(wanted):
            if _holds(path, content):
                return path
            if stem_key(path) not in self._stems and not os.path.lexists(path):
                break
        if earlier := next((image for image in self._by_name.get(wanted.name, ()) if _holds(image, content)), None):
            return earlier
        self._require_changeable()
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        self._stems[stem_key(path)] += 1
        self.copied += 1
        return path

    def add(self, image: Path, objects: list[Found]) -> bool:
        """Labels an image of the set, unless it has labels. Returns whether its labels are an unedited prediction."""
        place = real_place(image)
        if place not in self._labelled:
            self._require_changeable()
            size = upright_size(image)
            inside = [one | {"label": self._names.get(one["label"], one["label"])} for one in _clipped(objects, size)]
            self._labelled[place] = self._write(image, size, inside)
            if self._labelled[place]:
                self.written += 1
                self.objects += len(inside)
                return True
        self.kept += 1
        return self._labelled[place]

    def _follow_spellings(self, classes: Iterable[str]) -> None:
        """Takes the set's spelling of each class, so that the new labels do not split a class in two."""
        if spellings := other_spellings(self._run.classes, classes):
            log.info(account_of_spellings(spellings))
            self._rename(spellings)

    def _rename(self, names: dict[str, str]) -> None:
        self._names = names
        self._run = replace(self._run, classes=[names.get(name, name) for name in self._run.classes])

    def _refuse_other_formats(self) -> None:
        """A second format would hide the folder's labels from training, or be hidden by them."""
        task = task_for(next(reader for reader in entries(Reader) if reader.file == self.format))
        found = {reader.file: str(reader.format) for reader in formats_at(self.folder) if task_for(reader) is task}
        if found and self.format not in found:
            raise UserError(
                f"{self.folder} holds {some(list(found.values()))}, and a set can have only one format. Choose that "
                "with --format, or another folder with --out."
            )

    def _require_keypoints(self, names: Sequence[str], file: Path) -> None:
        """Refuses unless the run's keypoints are those of the set. Keypoints that are only numbered go by position."""
        ours = self._run.keypoints
        if ours and not names:
            log.info(f"{file} has no keypoints, so only the boxes are written.")
        elif ours and (len(ours) != len(names) or (ours != list(names) and not _are_numbers(ours, names))):
            raise UserError(
                f"The keypoints of {file} ({some(names)}) are not the run's ({some(ours)}), or are in another order. "
                "Choose another folder with --out."
            )


class SidecarSet(LabelSet):
    """A set in a format that has one label file for each image."""

    def _note_labels(self, labels: dict[Path, Path]) -> None:
        """Takes each labelled image's label file."""
        authorship = Authorship("predict")
        self._labelled = {real_place(image): authorship.is_ours(label) for image, label in labels.items()}

    def _unlabelled(self, given: Sequence[Path]) -> list[Path]:
        """Returns the given images that will be labelled where they are. It refuses two that would share a file."""
        images = [image for image in map(self.own, given) if image and real_place(image) not in self._labelled]
        namesakes = grouped(dict.fromkeys([*self._images, *images]), stem_key)
        for image in images:
            if len(twins := namesakes[stem_key(image)]) > 1:
                raise UserError(
                    f"{twins[0]} and {twins[1]} would have the same label file. Rename one, or use --format coco, or "
                    "choose another folder with --out."
                )
        return images

    def _write_new(self, label: Path, content: str) -> bool:
        if os.path.lexists(label):  # Someone may be labelling while the command runs.
            return False
        self._outputs.write({label: content.encode(errors="backslashreplace")})
        return True


def stem_key(image: Path) -> str:
    return folded(os.path.splitext(image)[0])


def split_folder(image: Path, root: Path) -> Path:
    """Returns the innermost folder above the image that is named images or for a split, or else the root."""
    below = (parent for parent in image.parents if not root.is_relative_to(parent))
    return next((one for one in below if one.name.lower() == "images" or split_named_in(one.name)), root)


def training_folder(images: Sequence[Path], root: Path) -> Path | None:
    """Returns the folder in which a set with these images keeps those for training, or None if it has none."""
    for folder in dict.fromkeys(split_folder(image, root) for image in images):
        if {"val", "test"}.isdisjoint(map(split_named_in, Path(os.path.relpath(folder, root)).parts)):
            return folder
    return None


def keypoints_of(found: Found, count: int) -> list[tuple[float, float] | None]:
    """Returns the place of each of a set's `count` keypoints, or None for one that the model has not seen."""
    if not count or "keypoints" not in found:
        return [None] * count
    return [(x, y) if seen else None for x, y, seen in np.reshape(found["keypoints"], (-1, 3)).tolist()]


def _are_numbers(*lists: Sequence[str]) -> bool:
    return any(all(name.isdecimal() for name in names) for names in lists)


def _holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.stat().st_size == len(content) and file.read_bytes() == content


def _clipped(objects: list[Found], size: Size) -> Iterator[Found]:
    """Yields the objects with their boxes inside the image, the most confident first."""
    for found in sorted(objects, key=lambda found: -found["score"]):
        corner, extent = np.reshape(found["bbox"], (2, 2))
        start, end = np.clip([corner, corner + extent], 0, size)
        if min(end - start) >= _MIN_SIDE:
            yield found | {"bbox": [*start.tolist(), *(end - start).tolist()]}
