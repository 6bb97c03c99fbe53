"""Reads a COCO annotation file once, as labelling tools and scripts really write it."""

import marshal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.coco import masks
from runner.coco.annotations import Annotations
from runner.coco.json_file import RecordList, collector_paused, id_key, load_json
from runner.errors import Problem, UserError, are_many, some
from runner.packed import Names, Packed
from runner.text import class_name

_Measure = Callable[[str], tuple[int, int]]  # It returns the size of an image whose record has none.

_WANTED = "COCO boxes are [x, y, width, height] in pixels."
_MAX_SIDE = 10**6
_FLAGS = {"": 0, "none": 0, "false": 0, "0": 0, "0.0": 0, "true": 1, "1": 1, "1.0": 1}


@dataclass(frozen=True)
class CocoFile:
    annotations: Annotations
    problems: list[Problem]
    counts: dict[str, int]  # of the file, before any repair
    images: list[dict[str, Any]]  # the records as they are written, in the order of the annotations' images


def read_coco(path: Path, iou_type: str = "bbox", measure: _Measure | None = None) -> CocoFile:
    with collector_paused():
        return parse_coco(load_json(path, masks=iou_type == "segm"), path, iou_type, measure)


def parse_coco(document: Any, origin: object, iou_type: str = "bbox", measure: _Measure | None = None) -> CocoFile:
    images, categories, objects = record_lists(document, origin)
    problems: list[Problem] = []

    def note(chosen: Any, what: str, level: str = "info", advice: str = "") -> None:
        if chosen.any():
            names = [objects.label(index) for index in np.flatnonzero(chosen)[:20]] + [""] * max(0, chosen.sum() - 20)
            problems.append(Problem(level, f"{origin}: {chosen.sum()} {what}: {some(names, 20)}.{advice}"))

    image_rows, image_places = _unique(images, ("file_name", "width", "height"))
    category_rows, category_places = _unique(categories, ("name",))
    files, sizes = _files_and_sizes(images, image_rows, measure)
    image = objects.references("image_id", image_places, "images' ids")
    labels = objects.references("category_id", category_places, "categories' ids")
    crowd = _crowd_flags(objects)
    kept_categories = [categories.items[row] for row in category_rows]
    category_ids = [category["id"] for category in kept_categories]

    names, skeleton, keypoints, shapes = list[str](), list[list[int]](), None, None
    if iou_type == "keypoints":
        names, skeleton, keypoints = _keypoints(objects, kept_categories, origin)
    if iou_type == "segm":
        shapes = [_mask(objects, index, sizes[place], bool(crowd[index])) for index, place in enumerate(image)]
    boxes, derived = _boxes(objects, sizes[image], shapes)
    areas = objects.numbers("area", [area or 0 for area in objects.column("area")])
    problems += _doubt_box_format(boxes[~derived], areas[~derived], sizes[image][~derived], origin)
    _refuse_fractions(boxes, shapes, keypoints, origin)
    _fill_areas(areas, boxes, sizes[image], shapes)

    empty = (boxes[:, 2:] <= 0).any(axis=1)
    if shapes is not None:
        empty |= np.array([not shape for shape in shapes], dtype=bool)
    # Half a pixel is rounding, and not worth a report.
    too_far = (boxes[:, :2] + boxes[:, 2:] > sizes[image] + 0.5) & (sizes[image] > 0)
    outside = ((boxes[:, :2] < -0.5) | too_far).any(axis=1)
    note(derived, "annotation(s) have no box, so it is taken from the mask or keypoints")
    advice = " Export the labels as Pascal VOC, from which their upright hulls are read."
    note(_rotated(objects), "box(es) have a rotation, which COCO lacks, and are read without it", "warning", advice)
    # A stray click makes a few such boxes. Many are real objects, which the model would be taught to overlook.
    level = "warning" if are_many(int(empty.sum()), len(boxes)) else "info"
    note(empty, "annotation(s) have a zero or negative size, and are dropped", level)
    note(outside & ~empty, "box(es) pass the image's edge, and are clipped for training")

    rows = np.flatnonzero(~empty)
    rows = rows[np.argsort(image[rows], kind="stable")]
    annotations = Annotations(
        classes=distinct_names(list(map(_class_name, kept_categories)), category_ids),
        category_ids=category_ids,
        keypoint_names=names,
        skeleton=skeleton,
        files=Names(files),
        image_ids=Packed(marshal.dumps(images.items[row]["id"]) for row in image_rows),
        sizes=sizes,
        starts=np.searchsorted(image[rows], np.arange(len(sizes) + 1)),
        labels=labels[rows],
        boxes=boxes[rows],
        areas=areas[rows],
        crowd=crowd[rows],
        masks=None if shapes is None else Packed(marshal.dumps(shapes[row], 2) for row in rows),
        keypoints=None if keypoints is None else keypoints[rows],
    )
    counts = {"images": len(images), "annotations": len(objects)}
    return CocoFile(annotations, problems, counts, [images.items[row] for row in image_rows])


def record_lists(document: Any, origin: object) -> tuple[RecordList, RecordList, RecordList]:
    """Returns the images, categories and annotations."""
    is_dict = isinstance(document, dict)
    if missing := [key for key in ("images", "categories") if not is_dict or key not in document]:
        found = f"has the keys {some(list(document))}" if is_dict else "is a list, as a results file is"
        raise UserError(f"{origin} is not a COCO annotation file: it has no {' and no '.join(missing)}, and {found}.")
    alike = [key for key in document if str(key).strip().lower().startswith("annot")]
    if alike and "annotations" not in document:
        raise UserError(f'{origin} has {alike[0]!r} where COCO has "annotations". Rename it.')
    images = RecordList(document["images"], "image", origin)
    categories = RecordList(document["categories"], "category", origin)
    objects = RecordList(document.get("annotations") or [], "annotation", origin)
    if objects.items and "segments_info" in objects.items[0]:
        raise UserError(f"{origin} is a panoptic file. Use the instances file.")
    return images, categories, objects


def _unique(records: RecordList, must_agree: tuple[str, ...]) -> tuple[list[int], dict[Any, int]]:
    """Returns the records' rows in order of id, as pycocotools takes them, and each id's place in that order."""
    first: dict[Any, int] = {}
    for row, item in enumerate(records.items):
        key = id_key(item.get("id"))
        if key is None:
            raise records.refuse(row, "has no usable id")
        twin = first.setdefault(key, row)
        if twin != row and any(item.get(name) != records.items[twin].get(name) for name in must_agree):
            reason = f"has the id of number {twin + 1}, so an annotation could mean either. Renumber them"
            raise records.refuse(row, reason)
    keys = sorted(first, key=lambda key: (isinstance(key, str), key))
    return [first[key] for key in keys], {key: place for place, key in enumerate(keys)}


def _files_and_sizes(images: RecordList, rows: list[int], measure: _Measure | None) -> tuple[list[str], np.ndarray]:
    written = [[item.get("width") or 0, item.get("height") or 0] for item in images.items]
    sizes = images.numbers("width and height", written, 2)
    if len(wrong := np.flatnonzero(((sizes < 0) | (sizes > _MAX_SIDE) | (sizes % 1 != 0)).any(axis=1))):
        raise images.refuse(wrong[0], f"has the impossible size {sizes[wrong[0]].tolist()}")
    # LVIS names its images by address only.
    files = [
        str(item.get("file_name") or item.get("filename") or item.get("coco_url") or "").strip()
        for item in images.items
    ]
    if measure:
        if "" in files:
            raise images.refuse(files.index(""), "has no file_name")
        for row in np.flatnonzero((sizes == 0).any(axis=1)):
            sizes[row] = measure(files[row])
    return [files[row].encode(errors="replace").decode() for row in rows], sizes[rows].astype(np.int64)


def distinct_names(names: list[str], ids: Sequence[object]) -> list[str]:
    """Adds its id to each name that occurs again later.

    Roboflow's unused parent category often has the name of a real one, and comes first.
    """
    last = {name: place for place, name in enumerate(names)}
    return [name if last[name] == place else f"{name} ({ids[place]})" for place, name in enumerate(names)]


def _class_name(category: dict[str, Any]) -> str:
    return class_name(str(category["id"] if category.get("name") in (None, "") else category["name"]))


def _crowd_flags(objects: RecordList) -> np.ndarray:
    values = objects.column("iscrowd")
    if not set(map(type, values)) <= {int, bool} or not set(values) <= {0, 1}:
        written, values = values, [_FLAGS.get(str(value).strip().lower()) for value in values]
        if None in values:
            raise objects.refuse(values.index(None), f"has iscrowd {written[values.index(None)]!r}, not 0 or 1")
    return np.array(values, dtype=bool)


def _mask(objects: RecordList, index: int, size: np.ndarray, is_crowd: bool = False) -> Any:
    width, height = size.tolist()
    item = objects.items[index]
    if not width or not height:
        raise objects.refuse(index, "is on an image with no width and height, which a mask needs")
    if is_crowd and not item.get("segmentation"):
        return []
    try:
        return masks.checked(item.get("segmentation"), width, height)
    except ValueError as error:
        hint = ". Masks need one for every object: label it, or use boxes only" if str(error) == "no mask" else ""
        raise objects.refuse(index, f"has {error}{hint}") from None


def _boxes(objects: RecordList, sizes: np.ndarray, shapes: list[Any] | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the boxes, and which of them had to be derived from a mask or keypoints."""
    values = objects.column("bbox")
    derived = np.array([not value for value in values], dtype=bool)
    for index in np.flatnonzero(derived).tolist():
        item = objects.items[index]
        if item.get("segmentation"):
            values[index] = masks.box(shapes[index] if shapes else _mask(objects, index, sizes[index]))
        elif item.get("keypoints"):
            try:
                points = np.array(item["keypoints"], dtype=np.float64).reshape(-1, 3)
            except (TypeError, ValueError):
                reason = "has no bbox, and keypoints that are not x, y, visibility triples"
                raise objects.refuse(index, reason) from None
            values[index] = masks.box_around(points[points[:, 2] > 0, :2])
        else:
            raise objects.refuse(index, "has no bbox, and no mask or keypoints to take one from")
    return objects.numbers("bbox", values, 4), derived


def _doubt_box_format(boxes: np.ndarray, areas: np.ndarray, sizes: np.ndarray, origin: object) -> list[Problem]:
    """Refuses boxes in another convention, which would train and score without complaint.

    `areas` are the file's own, and `sizes` those of each box's image.
    """
    if len(boxes) and 0 < np.abs(boxes).max() <= 1.01 and sizes.max() > 4:
        raise UserError(f"{origin}: every box lies between 0 and 1, so they are fractions of the image. {_WANTED}")
    could_be_corners = (boxes[:, 2:] >= boxes[:, :2]).all() and (boxes[:, 2:] <= sizes + 1).all()
    far_outside = (boxes[:, :2] + boxes[:, 2:] > 1.1 * sizes).any(axis=1)
    if not could_be_corners or far_outside.sum() < max(3, 0.2 * len(boxes)):
        return []
    message = f"{origin}: {far_outside.sum()} boxes lie far outside their images, and all fit as [x1, y1, x2, y2]."
    if np.allclose(areas, boxes[:, 2] * boxes[:, 3], rtol=0.01):
        return [
            Problem("info", f"{message} Their areas say width and height, so they are read so. See `check --draw`.")
        ]
    raise UserError(f"{message} {_WANTED}")


def _refuse_fractions(
    boxes: np.ndarray, shapes: list[Any] | None, keypoints: np.ndarray | None, origin: object
) -> None:
    """Refuses polygons or keypoints from 0 to 1. Converters from YOLO sometimes scale only the boxes to pixels."""
    if not len(boxes) or (boxes[:, :2] + boxes[:, 2:]).max() <= 4:
        return
    polygons = [polygon for shape in shapes or () if isinstance(shape, list) for polygon in shape]
    if polygons and all(max(polygon) <= 1.01 for polygon in polygons):
        raise UserError(f"{origin}: every polygon lies between 0 and 1, in fractions of the image, not pixels.")
    if keypoints is not None and 0 < keypoints[..., :2].max() <= 1.01:
        raise UserError(f"{origin}: every keypoint lies between 0 and 1, in fractions of the image, not pixels.")


def _rotated(objects: RecordList) -> np.ndarray:
    """Returns which boxes are rotated. CVAT writes such a box as the upright one and an angle."""
    details = objects.column("attributes")
    return np.array([type(one) is dict and one.get("rotation") not in (None, 0, 360) for one in details], dtype=bool)


def _fill_areas(areas: np.ndarray, boxes: np.ndarray, sizes: np.ndarray, shapes: list[Any] | None) -> None:
    for index in np.flatnonzero(areas <= 0).tolist():
        if shapes and shapes[index]:
            areas[index] = masks.area(masks.to_rle(shapes[index], *sizes[index].tolist()))
        else:
            areas[index] = boxes[index, 2] * boxes[index, 3]


def _keypoints(
    objects: RecordList, categories: list[dict[str, Any]], origin: object
) -> tuple[list[str], list[list[int]], np.ndarray]:
    """Returns the keypoints' names, the skeleton, and each object's keypoints."""
    named = [one for one in categories if isinstance(one.get("keypoints"), list) and one["keypoints"]]
    values = objects.column("keypoints")
    labelled = next((value for value in values if isinstance(value, list) and value), None)
    if labelled is None:
        raise UserError(
            f"{origin} has no keypoints. Use a file that has them, such as person_keypoints_train2017.json."
        )
    skeletons = {tuple(map(str, category["keypoints"])) for category in named}
    labelled_count = len(labelled) if isinstance(labelled[0], list) else len(labelled) // 3
    counts = {len(names) for names in skeletons} or {labelled_count}
    if len(counts) > 1:
        raise UserError(
            f"{origin}: its categories have {some(sorted(counts))} keypoints, but a model has one number of them."
        )
    count = counts.pop()
    names = list(skeletons.pop()) if len(skeletons) == 1 else [str(index) for index in range(count)]

    for index, value in enumerate(values):
        if not value:
            values[index] = [0] * (3 * count)
        elif isinstance(value, list) and any(part is None or part != part for part in value):
            # An unlabelled point is often written as null or NaN.
            triples = [value[start : start + 3] for start in range(0, len(value), 3)]
            values[index] = [part for triple in triples for part in (triple if triple[-1] else [0] * len(triple))]
    keypoints = objects.numbers(f"keypoints (x, y, visibility for each of {count})", values, 3 * count)
    return names, _skeleton(named[0].get("skeleton") if named else None, count), keypoints.reshape(-1, count, 3)


def _skeleton(links: Any, count: int) -> list[list[int]]:
    if not isinstance(links, list):
        return []
    pairs = [pair for pair in links if isinstance(pair, list) and list(map(type, pair)) == [int, int]]
    base = 0 if any(0 in pair for pair in pairs) else 1  # COCO counts from 1, and some tools from 0.
    return [[a - base, b - base] for a, b in pairs if 0 <= min(a, b) - base <= max(a, b) - base < count]
