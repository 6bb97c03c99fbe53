"""What every format of boxes shares: each builds COCO's records, so that all get COCO's checks, repairs and scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.coco.json_file import collector_paused
from runner.coco.reading import parse_coco
from runner.coco.scoring import check_sigmas
from runner.data.images import UnreadableImage, upright_size
from runner.data.objects import ObjectSplit, mirrored_keypoints
from runner.data.splits import Source, sorted_classes
from runner.data.stores import DiskStore, ImageFile, Store
from runner.errors import Problem, UserError, some
from runner.formats.class_names import near_twin_notes, refuse_near_twins
from runner.formats.split_finding import placed

Record = dict[str, Any]

ROTATED = "rotated box(es) are read as their upright hulls"
NO_IMAGE = "label file(s) have no image, and are left out"
NO_LABELS = "image(s) have no label file, and are left out"


@dataclass
class Labelled:
    """It holds plain data, so that it can be cached. An object is a COCO annotation with a `label` and no ids."""

    images: dict[str, list[Record]] = field(default_factory=dict)  # by split: file_name, width, height and objects
    notes: dict[str, list[str]] = field(default_factory=dict)  # what was repaired, and where

    def add(self, split: str | None, file: str, size: Sequence[float], objects: list[Record]) -> None:
        image = {"file_name": file, "width": size[0], "height": size[1], "objects": objects}
        self.images.setdefault(split or "", []).append(image)

    def note(self, what: str, *places: object) -> None:
        if places:
            self.notes.setdefault(what, []).extend(map(str, places))


def an_object(place: str, label: str, box: Sequence[float], **more: Any) -> Record:
    """`place` is its file and line, for messages."""
    return {"_place": place, "label": label, "bbox": list(box), **more}


def hull(points: Sequence[float]) -> list[float]:
    """Returns the upright box around the points, which are given as x and y in turn."""
    xs, ys = points[0::2], points[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def turned_corners(x: float, y: float, width: float, height: float, radians: float) -> list[float]:
    """Returns the corners of a box that is turned about its centre (x, y)."""
    cos, sin = math.cos(radians), math.sin(radians)
    halves = [(a * width / 2, b * height / 2) for a, b in [(-1, -1), (1, -1), (1, 1), (-1, 1)]]
    return [value for u, v in halves for value in (x + u * cos - v * sin, y + u * sin + v * cos)]


def number(text: object, place: str, what: str) -> float:
    """Reads a finite number, which may have a decimal comma."""
    try:
        value = float(str(text).replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UserError(
            f"{place}: {what} is {'missing' if text in (None, '') else f'{str(text)[:40]!r}, not a number'}."
        )
    return value


def measured(file: ImageFile) -> tuple[int, int]:
    try:
        return upright_size(file)
    except UnreadableImage:
        return 0, 0  # the checks report it


def as_source(
    found: Labelled,
    root: Path,
    iou_type: str,
    drop_repeats: bool,
    classes: Sequence[str] | None = None,
    keypoints: Sequence[str] = (),
    twins: list[int] | None = None,
    sigmas: Sequence[float] | None = None,
    stores: Callable[[str], Store] | None = None,
) -> Source:
    """Makes the splits. `classes` defaults to the sorted labels, and `stores` gives images that are not files."""
    if drop_repeats:
        _drop_repeats(found)
    notes = [Problem("warning", f"{len(where):,} {what}: {some(where)}.") for what, where in found.notes.items()]
    source = Source({}, [*notes, *near_twin_notes(classes or ())])
    splits = _splits(found.images, root, source.problems)
    if iou_type == "keypoints" and not keypoints:
        raise UserError(f"The labels in {root} have no keypoints. Choose a model for boxes or masks.")
    first_id = 1 if classes is None else 0  # a file that lists its classes counts them from 0
    if not classes:
        used = {one["label"]: one["_place"] for images in splits.values() for i in images for one in i["objects"]}
        refuse_near_twins((label, f"{root}/{place}") for label, place in used.items())
        classes = sorted_classes(used)
    ids = {name: place for place, name in enumerate(classes, first_id)}
    categories = [{"id": place, "name": name, "keypoints": list(keypoints)} for name, place in ids.items()]
    for name, images in splits.items():
        images = images if stores else sorted(images, key=lambda image: image["file_name"])
        with collector_paused():
            annotations = []
            for index, image in enumerate(images):
                image["id"] = index
                for one in image["objects"]:  # in place, since there may be millions
                    one["image_id"], one["category_id"] = index, ids[one["label"]]
                annotations += image["objects"]
            document = {"images": images, "annotations": annotations, "categories": categories}
            read = parse_coco(document, f"{root} ({name})", iou_type, lambda file: measured(root / file))
        source.problems += read.problems
        if name == "test" and not read.counts["annotations"]:
            source.problems.append(Problem("warning", "The test images have no labels, so they are not scored."))
            continue
        store = stores(name) if stores else DiskStore(root, read.annotations.files)
        source.splits[name], source.counts[name] = ObjectSplit(read.annotations, store, sigmas, twins), read.counts
    if iou_type == "keypoints":
        source.problems += keypoint_notes(keypoints, sigmas, twins)
    return source


def _drop_repeats(found: Labelled) -> None:
    """An object that is written twice is one object. A second, equal box could never be found."""
    repeats: dict[str, None] = {}
    for image in (image for own in found.images.values() for image in own):
        objects = image["objects"]
        if len({tuple(one["bbox"]) for one in objects}) < len(objects):
            kept: dict[str, Record] = {}
            for one in objects:
                content = repr([one.get(key) for key in ("label", "bbox", "iscrowd", "segmentation", "keypoints")])
                if kept.setdefault(content, one) is not one:
                    repeats[one["_place"]] = None
            image["objects"] = list(kept.values())
    found.note("object(s) repeat an earlier one of their image, and are left out", *repeats)


def keypoint_notes(
    names: Sequence[str], sigmas: Sequence[float] | None, twins: list[int] | None = None
) -> list[Problem]:
    notes = [check_sigmas(sigmas, len(names), "data.keypoint_sigmas")] if names else []
    if names and twins is None and mirrored_keypoints(names) is None:
        notes.append("The keypoints' names do not pair up as left and right, so images are never flipped.")
    return [Problem("warning", note) for note in notes if note]


def _splits(images: dict[str, list[Record]], root: Path, problems: list[Problem]) -> dict[str, list[Record]]:
    splits = placed(images, root, problems, lambda own: (image["file_name"] for image in own))
    if not splits:
        raise UserError("\n".join([f"{root} has no image with labels.", *(problem.message for problem in problems)]))
    files = {name: {image["file_name"] for image in own} for name, own in splits.items()}
    for name, earlier in [("val", "train"), ("test", "train"), ("test", "val")]:
        if name in splits and earlier in splits and files[name] == files[earlier]:
            del splits[name]
            problems.append(Problem("warning", f"The {name} split is the same as {earlier}, so it is not used."))
    return splits
