"""Writes YOLO labels, with the numbers of the set's own list of classes, or else with a new data.yaml."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from runner.data.listing import Listing, contents, name_in
from runner.data.renaming import new_name
from runner.data.splits import numbered
from runner.errors import UserError, some
from runner.formats.boxes.yolo import LINE, MAX_LABEL_BYTES, label_files
from runner.formats.boxes.yolo_layout import NAME_FILES, Layout, descriptions_in, layout_of
from runner.formats.foreign_formats import files_with
from runner.formats.split_finding import SPLIT_NAMES
from runner.formats.writers.label_set import Found, SidecarSet, Size, keypoints_of, split_folder, training_folder
from runner.formats.writers.outlines import joined, outlines
from runner.storage.authorship import real_place
from runner.storage.files import numbered_names
from runner.tasks.detection.split import mirrored_keypoints
from runner.text import read_lines

log = logging.getLogger(__name__)


class YoloSet(SidecarSet):
    format = "yolo"

    def own(self, file: Path) -> Path | None:
        """An image of set/images also belongs to the folder set/labels."""
        path = Path(os.path.abspath(file))
        mirror = _mirror(path.parent)
        return super().own(file) or (path if mirror and mirror.is_relative_to(self.folder) else None)

    def _open(self, given: Sequence[Path]) -> None:
        in_place = list(filter(None, map(self.own, given)))
        self._layout = layout = self._find_layout(is_in_use=bool(self._images or in_place))
        images = list(map(Path.as_posix, dict.fromkeys([*self._images, *in_place])))
        labels = {Path(image): Path(label) for image, label in label_files(layout, images).items()}
        self._note_labels(labels)
        self._label_folders = {image.parent: label.parent for image, label in labels.items()}
        self._in_place, self._new = self._unlabelled(given), set[Path]()
        listing = Listing(self.folder)
        texts = [self.folder / name for name in files_with(listing, listing.ending_in(".txt"), LINE, 400)]

        train = [Path(layout.path(name)) for name in layout.by_split.get("train", [])]
        inside = [image for image in train if image.is_relative_to(self.folder)]
        if folder := training_folder(inside if self._images else train, self.folder):
            self._copies = folder
        elif not self._images and any(text.parent == self.folder for text in texts):
            self._copies = self.folder  # Its label files may be for the very images that it gets.

        self._needs_list = layout.classes is None
        if self._needs_list:
            self._require_known_numbers(list(dict.fromkeys([*texts, *labels.values()])))
            layout.classes, layout.keypoints = self._run.classes, self._run.keypoints
        else:
            self._follow_spellings(layout.classes or ())
            self._require_classes()
        self._numbers = {name: number for number, name in enumerate(layout.classes or ())}

    def _find_layout(self, is_in_use: bool) -> Layout:
        """Returns the folder's layout, or that of the set whose images/, labels/ or train/ it is."""
        layout = layout_of(str(self.folder))
        if layout.classes is not None or not (is_in_use or layout.files):
            return layout
        for parent in self.folder.parents[:3]:
            is_part = self.folder.relative_to(parent).parts[0].lower() in ("images", "labels", *SPLIT_NAMES)
            if is_part and any(_lists_classes(parent / name) for name in contents(parent).files):
                log.info(f"{self.folder} is a part of the YOLO set {parent}, which is the data.root that reads it.")
                return layout_of(str(parent))
        return layout

    def _require_classes(self) -> None:
        layout = self._layout
        file = next(
            Path(one) for one in layout.source.label_files if str(one).endswith((".yaml", ".yml", ".data", *NAME_FILES))
        )
        if missing := [name for name in self._run.classes if name not in (layout.classes or ())]:
            raise UserError(
                f"The list of classes in {file} lacks {some(missing, 20)}, which the run predicts. Add them at its "
                "end, so that the labels keep their numbers, or choose another folder with --out."
            )
        self._require_keypoints(layout.keypoints, file)

    def _require_known_numbers(self, labels: list[Path]) -> None:
        """With no list of classes, refuses labels that are there already, unless the run has learned their numbers."""
        classes, renames, used = self._run.classes, self._run.renames, dict[str, Path]()
        for label in labels:
            used |= {line.split()[0]: label for line in read_lines(label, MAX_LABEL_BYTES) if not line.startswith("#")}
        if not used:
            return
        numbers = numbered(len(classes))
        remedy = (
            f"First write their names into {self.folder / 'classes.txt'}, one on a line, or choose another folder with "
            "--out."
        )
        if unknown := [number for number in used if number not in numbers]:
            raise UserError(
                f"{used[unknown[0]]} has the class {unknown[0][:40]!r}, but the run's go from 0 to {len(classes) - 1}, "
                f"and no list says what the numbers mean. {remedy}"
            )
        if [new_name(number, renames) for number in numbers] == classes:
            # The run was trained on bare numbers. They stay the set's names, since its data.classes refers to them.
            self._rename(dict(zip(classes, numbers, strict=True)))
        elif renames or not self._outputs.are_read(list(used.values())):
            raise UserError(
                f"The labels in {self.folder} have no list of classes, so their numbers may mean other classes than "
                f"the run's: {some([f'{number} {name}' for number, name in enumerate(classes)], 10)}. {remedy}"
            )

    def _write(self, image: Path, size: Size, objects: list[Found]) -> bool:
        if self._needs_list:  # It comes first, so that no label is ever without it.
            self._write_description()
        lines = [" ".join([str(self._numbers[found["label"]]), *self._values(found, size)]) for found in objects]
        self._new.add(image)
        label = self._label_folder(image.parent) / f"{image.stem}.txt"
        return self._write_new(label, "".join(f"{line}\n" for line in lines))

    def _label_folder(self, folder: Path) -> Path:
        """Returns where the folder's other images have their labels, or else where Ultralytics looks inside the set."""
        mirror = _mirror(folder)
        is_inside = mirror is not None and mirror.is_relative_to(self._layout.folder)
        return self._label_folders.get(folder) or (mirror if mirror and is_inside else folder)

    def _values(self, found: Found, size: Size) -> list[str]:
        def fractions(points: Any) -> list[str]:
            return [f"{value:.6f}" for value in np.clip(np.divide(points, size), 0, 1).ravel()]

        layout, (corner, extent) = self._layout, np.reshape(found["bbox"], (2, 2))
        if "segmentation" in found and not layout.keypoints:
            return fractions(joined(outlines(found)))
        values, has_flag = fractions([corner + extent / 2, extent]), layout.values_a_point == 3
        for point in keypoints_of(found, len(layout.keypoints)):
            if has_flag:
                values += [*fractions(point), "2"] if point else ["0", "0", "0"]
            else:  # Ultralytics then takes a point below 0 as hidden, and refuses one below -0.01.
                values += fractions(point) if point else ["-0.001", "-0.001"]
        return values

    def _write_description(self) -> None:
        """Writes Ultralytics' YAML. It needs a val split, and the runner holds one out if that is the same as train."""
        layout, run = self._layout, self._run

        def folders(images: Sequence[Path]) -> list[str]:
            found = (os.path.relpath(split_folder(image, self.folder), self.folder) for image in images)
            return sorted({Path(folder).as_posix() for folder in found})

        splits = {name: folders([self.folder / one for one in own]) for name, own in layout.by_split.items() if name}
        if lists := [name_in(self.folder, Path(one)) for one in layout.source.label_files]:
            splits = {split: own for split in splits if (own := [one for one in lists if split in one.lower()])}
        if "train" not in splits:
            outside = [image for image in self._in_place if not image.is_relative_to(self.folder)]
            splits = {"train": folders(outside) or ["."]}
        splits.setdefault("val", splits["train"])
        settings: dict[str, Any] = {name: own[0] if len(own) == 1 else list(own) for name, own in splits.items()}
        settings["names"] = dict(enumerate(run.classes))
        if run.keypoints:
            settings["kpt_shape"] = [len(run.keypoints), 3]
            settings["kpt_names"] = {number: list(run.keypoints) for number in settings["names"]}
            if twins := mirrored_keypoints(run.keypoints):
                settings["flip_idx"] = twins
        file = next(path for path in numbered_names(self.folder / "data.yaml") if not os.path.lexists(path))
        self._write_new(file, yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))
        self._needs_list = False

    def finish(self) -> None:
        """Says if the labels are not where the user would look, or where training would."""
        if not self._new:
            return
        layout = layout_of(str(self._layout.folder))
        listed = {real_place(Path(layout.path(name))) for own in layout.by_split.values() for name in own}
        if unlisted := sorted(image for image in self._new if real_place(image) not in listed):
            log.warning(
                f"{len(unlisted):,} of the images are in no split of {layout.folder}: {some(unlisted, 3)}. To train on "
                "them, add them to its train split."
            )
        folders = {self._label_folder(one.parent): _mirror(one.parent) or one.parent for one in sorted(self._new)}
        if outside := [ours for ours in folders if not ours.is_relative_to(self.folder)]:
            log.info(f"The labels are in {some(outside, 3)}, where the set keeps its others.")
        if unusual := [ours for ours, theirs in folders.items() if ours != theirs]:
            log.info(f"The labels are in {unusual[0]}, but Ultralytics would look in {folders[unusual[0]]}.")


def _mirror(folder: Path) -> Path | None:
    """Returns the folder with labels in place of its last images, or None if no part of it has that name."""
    before, found, after = f"{folder.as_posix()}/".rpartition("/images/")
    return Path(f"{before}/labels/{after}") if found else None


def _lists_classes(file: Path) -> bool:
    return file.name.endswith(NAME_FILES) or bool(descriptions_in(Layout(str(file))))
