"""Reads LabelMe's JSON files."""

import base64
import hashlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from runner.coco import masks
from runner.coco.json_file import load_json
from runner.data.images import read_image
from runner.data.listing import Listing
from runner.data.splits import Source, sorted_classes
from runner.data.stores import Blob
from runner.errors import UserError, using_cache
from runner.formats.boxes.box_builder import NO_IMAGE, ROTATED, Annotation, LabelledImage, annotation
from runner.formats.boxes.geometry import as_polygon, hull
from runner.formats.boxes.sidecars import Sidecars
from runner.formats.downloads import download_folder
from runner.formats.foreign_formats import files_with
from runner.formats.split_finding import split_of
from runner.storage.files import write_atomically
from runner.text import class_name, finite_number

_SHAPES = "polygon rectangle circle mask rotation oriented_rectangle point points line linestrip".split()  # noqa: SIM905
_NO_OBJECTS = ("__ignore__", "_background_")
_NO_AREA = "shape(s) have no area, such as points and lines, and are left out"
_CIRCLE_POINTS = 32  # It is a multiple of four, so that the hull is exact.


def recognises(listing: Listing) -> bool:
    """Looks for a file with shapes. Those may lie behind a long picture, but an empty list of them does not count."""
    mark = rb'"shapes"\s*:\s*\[\s*\{|\A(?s:(?!.*"shapes").*)"imageData"\s*:'
    return any(files_with(listing, listing.ending_in(".json"), mark))


def labelme(root: str, iou_type: str, drop_repeats: bool = True, unlabelled: str | None = None) -> Source:
    files = LabelMeFiles(root)
    files.read([str(_copies().absolute())])
    _settle_points(files, are_keypoints=iou_type == "keypoints")
    return files.parsed(iou_type, drop_repeats, unlabelled)


class LabelMeFiles(Sidecars):
    def __init__(self, root: str) -> None:
        super().__init__(root, ".json")

    def read_labels(self) -> None:
        for label in self.labels:
            document = load_json(path := self.root / label)
            if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
                self.note("JSON file(s) are not LabelMe's, and are left out", label)
            elif image := self.image_of(label, str(document.get("imagePath") or "")) or _embedded(document, label):
                size = [finite_number(document.get(key) or 0, str(path), key) for key in ("imageWidth", "imageHeight")]
                size = size if all(size) else list(self.size_of(image))
                split = split_of(label) or (None if os.path.isabs(image) else split_of(image))
                self.labelled.append(LabelledImage(image, split, size, _objects(self, label, document, size)))
            else:
                self.note(NO_IMAGE, label)
        self.add_unlabelled(lambda image: [split_of(image)])


def _decoded(text: Any, place: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (ValueError, TypeError) as error:
        raise UserError(f"{place}: its embedded picture is not base64 ({error}).") from error


def _copies() -> Path:
    return download_folder() / "indexes/embedded"


def _embedded(document: dict[str, Any], label: str) -> str | None:
    """Puts the image that the file holds into the cache, and returns a path that keeps the files' order."""
    if not document.get("imageData"):
        return None
    content = _decoded(document["imageData"], label)
    file = _copies() / f"{os.path.splitext(label)[0]}-{hashlib.sha256(content).hexdigest()[:16]}"
    if not file.exists():
        with using_cache(download_folder(), "XDG_CACHE_HOME"):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content)
    return str(file)


def _objects(files: Sidecars, file: str, document: dict[str, Any], size: list[float]) -> list[Annotation]:
    """Returns a file's objects. The shapes of one label and group are one object, which has the group's points."""
    objects: dict[object, Annotation] = {}
    grouped_points: dict[str, list[tuple[str, str, list[float]]]] = {}
    for index, shape in enumerate(document["shapes"], 1):
        place = f"{file}, shape {index}"
        where = files.path(place)
        points = shape.get("points") if isinstance(shape, dict) else None
        if not isinstance(points, list) or not all(isinstance(point, list) and len(point) == 2 for point in points):
            raise UserError(f"{where} has no list of points, each an x and a y.")
        if shape.get("label") is None or not (label := class_name(str(shape["label"]))):
            raise UserError(f"{where} has no label.")
        kind = shape.get("shape_type") or "polygon"
        flat = [finite_number(value, where, "a point") for point in points for value in point]
        if kind not in _SHAPES:
            raise UserError(f"{where} has the shape_type {str(kind)[:40]!r}, which is none of {', '.join(_SHAPES)}.")
        if label in _NO_OBJECTS:
            files.note(f"shape(s) are labelled {' or '.join(_NO_OBJECTS)}, and are left out", place)
            continue
        if kind == "point" and len(flat) == 2 and shape.get("group_id") is not None:
            grouped_points.setdefault(str(shape["group_id"]), []).append((place, label, flat))
            continue
        if not (outline := _outline(kind, flat)):
            files.note(_NO_AREA, place)
            continue
        if kind in ("rotation", "oriented_rectangle"):
            files.note(ROTATED, place)
        one = annotation(place, label, hull(outline), segmentation=[outline], iscrowd=shape.get("difficult") is True)
        if kind == "mask" and shape.get("mask") and all(size):
            one["segmentation"] = _painted(_decoded(shape["mask"], where), where, one["bbox"], size)
        is_part = shape.get("group_id") is not None and kind != "mask"
        whole = objects.setdefault((label, str(shape["group_id"])) if is_part else index, one)
        if whole is not one:
            whole["segmentation"].append(outline)
            whole["bbox"] = hull([value for part in whole["segmentation"] for value in part])
    listed = list(map(str, document["keypoints"])) if isinstance(document.get("keypoints"), list) else []
    for key, one in objects.items():
        if isinstance(key, tuple) and key[1] in grouped_points:
            one |= {"_points": grouped_points.pop(key[1]), "_listed": listed}
    files.note(_NO_AREA, *(place for own in grouped_points.values() for place, _, _ in own))
    return list(objects.values())


def _settle_points(files: Sidecars, are_keypoints: bool) -> None:
    """Makes keypoints of the objects' points: first those that a file lists, as `predict`'s do, then others by name."""
    objects = [one for one in files.objects() if "_points" in one]
    if not are_keypoints:
        files.note(_NO_AREA, *(place for one in objects for place, _, _ in one["_points"]))
        return
    names = sorted_classes({name for one in objects for _, name, _ in one["_points"]})
    files.keypoints = list(dict.fromkeys([*(name for one in objects for name in one["_listed"]), *names]))
    for one in objects:
        places: dict[str, list[float]] = {}
        for place, name, point in one["_points"]:
            if places.setdefault(name, point) != point:
                raise UserError(f"{files.path(place)} is its group's second {name!r}. Give each object its own group.")
        triples = ([*places[name], 2] if name in places else [0, 0, 0] for name in files.keypoints)
        one["keypoints"] = [value for triple in triples for value in triple]


def _outline(kind: str, points: list[float]) -> list[float]:
    if kind in ("rectangle", "mask") and len(points) in (4, 8):
        return as_polygon(hull(points))
    if kind == "circle" and len(points) == 4:  # The two points are its centre and one on its edge.
        radius, angles = math.dist(points[:2], points[2:]), np.linspace(0, 2 * np.pi, _CIRCLE_POINTS, endpoint=False)
        return (points[:2] + radius * np.column_stack([np.cos(angles), np.sin(angles)])).ravel().tolist()
    return points if kind in ("polygon", "rotation", "oriented_rectangle") and len(points) >= 6 else []


def _painted(picture: bytes, place: str, box: list[float], size: list[float]) -> dict[str, Any]:
    """Returns the RLE of a mask shape, which holds a picture of its box."""
    patch, (width, height) = read_image(Blob(place, picture), 1)[0].numpy() > 0, map(int, size)
    rows, columns = np.nonzero(patch)
    rows, columns = rows + int(box[1]), columns + int(box[0])
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    whole = np.zeros((height, width), dtype=bool)
    whole[rows[inside], columns[inside]] = True
    return masks.encode(whole)
