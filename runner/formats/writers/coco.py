"""Writes a COCO file in CVAT's layout, or adds images to the file that a set has."""

import json
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from runner.coco import masks
from runner.coco.json_file import id_key, load_json
from runner.coco.reading import parse_coco, record_lists
from runner.errors import UserError
from runner.formats.boxes.coco import PREDICTED, Locator, label_files, recognises
from runner.formats.boxes.geometry import as_polygon
from runner.formats.builder import SourceBuilder
from runner.formats.writers.label_set import Found, LabelSet, Size, keypoints_of, training_folder
from runner.storage.authorship import real_place
from runner.storage.files import write_atomically
from runner.storage.outputs import writing


class CocoSet(LabelSet):
    """The file is written once, at the end."""

    format = "coco"

    def _open(self, given: Sequence[Path]) -> None:
        builder, has_points = SourceBuilder(self.folder), bool(self._run.keypoints)
        files = label_files(builder, {}, "keypoints" if has_points else "bbox") if recognises(builder) else {}
        name = "person_keypoints_default.json" if has_points else "instances_default.json"
        self._file = files.get("train") or self.folder / "annotations" / name
        self._added: list[tuple[Path, Size, list[Found]]] = []
        classes: list[str] = []
        for split, file in files.items():
            labels = _CocoFile(file, split, self.folder)
            classes += labels.category_ids
            self._labelled |= labels.labelled
            if file == self._file and labels.base:
                self._copies = (
                    training_folder([one for one in labels.images if one.exists()], labels.base) or labels.base
                )
            if file == self._file and labels.document["categories"]:
                self._require_keypoints(labels.keypoints, file)
        self._follow_spellings(classes)
        self._is_checked = False

    def _write(self, image: Path, size: Size, objects: list[Found]) -> bool:
        self._added.append((image, size, objects))
        return True

    def _require_changeable(self) -> None:
        if self._is_checked or not self._file.exists():
            return
        try:
            self._outputs.check([self._file])
        except UserError as error:
            reason = f"{self._file} holds the labels that a run was trained or scored on, so it is never changed."
            raise UserError(f"{reason} Choose another folder with --out, such as a copy of this one.") from error
        if not self._file.stat().st_mode & stat.S_IWUSR:
            raise UserError(f"{self._file} is read-only. Change that, or choose another folder with --out.")
        self._is_checked = True

    def finish(self) -> None:
        if not self._added:
            return
        labels = _CocoFile(self._file, "train", self.folder)  # Someone may have saved it since the start.
        added = [one for one in self._added if real_place(one[0]) not in labels.labelled]
        are_together = all(image.is_relative_to(self.folder / "images") for image, _, _ in added)
        base = labels.base or (self.folder / "images" if are_together else self.folder)
        document = labels.document
        keypoints = labels.keypoints if document["categories"] else self._run.keypoints
        category_ids = self._add_categories(labels, {found["label"] for *_, own in added for found in own}, keypoints)
        annotation_id = _next_id(document["annotations"])
        for image_id, (image, (width, height), objects) in enumerate(added, _next_id(document["images"])):
            name = Path(os.path.relpath(image, base)).as_posix()
            record = {"id": image_id, "file_name": name, "width": width, "height": height, PREDICTED: True}
            document["images"].append(record)
            for found in objects:
                ids = {"id": annotation_id, "image_id": image_id, "category_id": category_ids[found["label"]]}
                document["annotations"].append(ids | _annotation(found, len(keypoints), (width, height)))
                annotation_id += 1
        # It may hold people's labels, so it is not recorded as a file that `predict` may replace.
        with writing(self._file):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._file, json.dumps(document).encode())

    def _add_categories(self, labels: "_CocoFile", used: set[str], keypoints: list[str]) -> dict[str, Any]:
        """Returns each class's id in the file. A new file gets all classes, and another one those that are `used`."""
        categories, ids, run = labels.document["categories"], dict(labels.category_ids), self._run
        is_new = not categories
        # CVAT takes whole numbers only, and reads the category 0 as none.
        keeps_ids = is_new and all(type(one) is int and one > 0 for one in run.category_ids)
        skeleton = [[start + 1, end + 1] for start, end in run.skeleton]
        points = {"keypoints": keypoints, "skeleton": skeleton} if keypoints else {}
        for name, own_id in zip(run.classes, run.category_ids, strict=True):
            if name not in ids and (is_new or name in used):
                ids[name] = own_id if keeps_ids else _next_id(categories)
                categories.append({"id": ids[name], "name": name, "supercategory": ""} | points)
        return ids


class _CocoFile:
    """A COCO file as it is written, and where its images are. A file that does not exist is empty."""

    def __init__(self, file: Path, split: str, root: Path) -> None:
        empty: dict[str, Any] = {"info": {}, "licenses": [], "images": [], "annotations": [], "categories": []}
        self.document = load_json(file) if file.exists() else empty
        read = parse_coco(self.document, file)
        images, categories, objects = (records.items for records in record_lists(self.document, file))
        self.document |= {"images": images, "annotations": objects, "categories": categories}
        self.category_ids = dict(zip(read.annotations.classes, read.annotations.category_ids, strict=True))
        self.keypoints = next((list(map(str, one["keypoints"])) for one in categories if one.get("keypoints")), [])
        store = Locator(file, split, root, None).locate(read.annotations.files) if images else None
        self.base = store.root if store else None  # The names of its images are relative to this folder.
        self.images = [store.file(index) for index in range(len(store))] if store else []
        marks = (record.get(PREDICTED) is True for record in read.images)
        self.labelled = dict(zip(map(real_place, self.images), marks, strict=True))


def _next_id(records: Iterable[dict[str, Any]]) -> int:
    keys = (id_key(record.get("id")) for record in records)
    return 1 + max([0, *(key for key in keys if isinstance(key, int))])


def _annotation(found: Found, keypoints: int, size: Size) -> dict[str, Any]:
    box = [round(value, 2) for value in found["bbox"]]
    annotation = {"bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0, "segmentation": []}
    if mask := found.get("segmentation"):
        if not masks.area(mask):  # A mask model cannot train on an object with no mask.
            mask = masks.to_rle([as_polygon(box)], *size)
        annotation |= {"segmentation": mask, "area": masks.area(mask)}
    if points := keypoints_of(found, keypoints):
        triples = [(round(point[0], 2), round(point[1], 2), 2) if point else (0, 0, 0) for point in points]
        annotation["keypoints"] = [value for triple in triples for value in triple]
        annotation["num_keypoints"] = len(points) - points.count(None)
    return annotation | {"score": round(found["score"], 4)}
