"""Reads YOLO and Darknet labels: a text file for each image, with boxes, polygons or poses in shares of its size."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from runner.data.listing import entries
from runner.data.readers.boxes import NO_IMAGE, ROTATED, Labelled, Record, an_object, as_source, hull, measured, number
from runner.data.readers.memo import remembered
from runner.data.readers.survey import Survey, start_of
from runner.data.readers.yolo_layout import NAME_FILES, Layout, descriptions_in, layout_of
from runner.data.splits import Source
from runner.errors import UserError
from runner.text import read_text

MAX_LABEL_BYTES = 2**26
_LINE = re.compile(rb"^\W{0,3}\d+(\.0)?([ \t]+-?[01]?([.,]\d+)?(e-\d+)?){4}(\s|$)", re.MULTILINE)


def recognises(survey: Survey) -> bool:
    return bool(descriptions_in(survey)) or any(
        _LINE.match(start_of(file, 400).lstrip()) for file in survey.files(".txt")
    )


def yolo(root: str, keypoint_sigmas: Sequence[float] | None, iou_type: str) -> Source:
    found = Labelled()
    layout = layout_of(Path(root), found)
    images = dict.fromkeys(image for own in layout.images.values() for image in own)
    labels = _label_files(layout.root, list(images), found)
    if images and not labels:
        raise UserError(f"No image of {root} has a label file, beside it or in a labels/ folder beside images/.")

    def read() -> Record:
        own, by_image = Labelled(), {}
        for image in images:
            size = measured(layout.root / image)
            by_image[image] = size, _objects(layout, labels[image], size, own) if image in labels else []
        lengths = {len(one.get("segmentation", [[]])[0]) for _, objects in by_image.values() for one in objects}
        if lengths == {8}:  # nothing else tells them from polygons of four points
            own.note(ROTATED, *(one["_place"] for _, objects in by_image.values() for one in objects))
        for split, listed in layout.images.items():
            for image in dict.fromkeys(listed):
                own.add(split, image, *by_image[image])
        return vars(own)

    files = (os.path.join(layout.root, name) for name in (*images, *labels.values()))
    result = Labelled(**remembered(("yolo", root), files, read, repr(layout)))
    result.notes |= found.notes
    result.note("image(s) have no label file, and count as having no objects", *(i for i in images if i not in labels))
    classes = layout.classes
    if classes is None:
        result.note("set(s) have no YAML or classes.txt with names, so the classes are numbers", root)
        used = {int(one["label"]) for own in result.images.values() for image in own for one in image["objects"]}
        classes = list(map(str, range(max(used, default=0) + 1)))
    return as_source(result, layout.root, iou_type, classes, layout.keypoints, layout.twins, keypoint_sigmas)


def _label_files(root: Path, images: list[str], found: Labelled) -> dict[str, str]:
    """In the labels/ that mirrors the last images/ of the path, or else beside the image."""
    stems: dict[str, dict[str, str]] = {}  # of each folder of labels
    of_folder: dict[str, list[str]] = {}
    labels = {}
    for image in images:
        folder, name = os.path.split(image)
        if folder not in of_folder:
            mirror = re.sub(r"(?i)(.*)(^|/)(images|jpegimages)(?=/|$)", r"\1\2labels", folder)
            options = [
                mirror,
                re.sub(r"(^|/)labels(?=/|$)", r"\1Labels", mirror),
                os.path.join(folder, "labels"),
                folder,
            ]
            of_folder[folder] = [one for one in dict.fromkeys(options) if (root / one).is_dir()]
            for one in set(of_folder[folder]) - stems.keys():
                stems[one] = {e.name[:-4]: e.name for e in entries(root / one) if e.name.lower().endswith(".txt")}
        for one in of_folder[folder]:
            if label := stems[one].get(os.path.splitext(name)[0]) or stems[one].get(name):
                labels[image] = os.path.join(one, label)
                break
    used = set(labels.values())
    if len(used) < len(labels):
        first: dict[str, str] = {}
        twin = next(image for image, label in labels.items() if first.setdefault(label, image) != image)
        raise UserError(f"{root}: {labels[twin]} could be for {first[labels[twin]]} or {twin}. Rename or remove one.")
    spare = (os.path.join(folder, name) for folder, own in sorted(stems.items()) for name in own.values())
    found.note(
        NO_IMAGE,
        *(f for f in spare if f not in used and not f.endswith(NAME_FILES) and _LINE.search(start_of(root / f, 400))),
    )
    return labels


def _objects(layout: Layout, name: str, size: tuple[int, int], found: Labelled) -> list[Record]:
    objects = []
    for line_number, line in enumerate(read_text(layout.root / name, MAX_LABEL_BYTES).splitlines(), 1):
        words = re.sub(r"[,;](?=\s)", " ", line).split()
        words = re.split("[,;]" if ";" not in line else ";", words[0]) if len(words) == 1 else words
        if not words or words[0].startswith("#"):
            continue
        place = f"{name}, line {line_number}"
        label = _label(words[0], layout.classes, f"{layout.root}/{place}")
        values = [number(word, f"{layout.root}/{place}", "a coordinate") for word in words[1:]]
        objects.append(_object(place, label, values, layout, size, found))
    return objects if size[0] else []


def _label(word: str, classes: list[str] | None, place: str) -> str:
    if not re.fullmatch(r"\d{1,5}([.,]0*(e\+0+)?)?|\d\.\d+e\+0\d", word):
        if classes and word in classes:
            return word
        raise UserError(f"{place}: it starts with {word[:40]!r}, not with the number of a class.")
    index = round(float(word.replace(",", ".")))
    if classes and index >= len(classes):
        raise UserError(
            f"{place}: it has the class {index}, but the names go from 0 to {len(classes) - 1}. Add the missing name, "
            "or count from 0."
        )
    return classes[index] if classes else str(index)


def _object(
    place: str, label: str, values: list[float], layout: Layout, size: tuple[int, int], found: Labelled
) -> Record:
    count, step, where = len(layout.keypoints), layout.values_a_point, f"{layout.root}/{place}"
    more: Record = {}
    if count and len(values) == 4 + count * step:
        points = [values[start : start + step] for start in range(4, len(values), step)]
        shares = [*values[:4], *(value for point in points for value in point[:2])]
        seen = [point[2] if step == 3 else 2 * (min(point) >= 0 and any(point)) for point in points]
        more["keypoints"] = [v for p, s in zip(points, seen, strict=True) for v in (p[0] * size[0], p[1] * size[1], s)]
    elif len(values) in (4, 5):
        shares = values[:4]
        found.note("line(s) have a sixth value, such as a score, which is not used", *[place] * (len(values) - 4))
    elif len(values) >= 6 and not len(values) % 2 and not count:
        shares = values
        more["segmentation"] = [[value * size[index % 2] for index, value in enumerate(values)]]
    else:
        wanted = f"4, or {4 + count * step} with keypoints" if count else "4 for a box, or the pairs of a polygon"
        raise UserError(f"{where}: it has {len(values)} value(s) after the class, where YOLO has {wanted}.")
    if not -1.01 <= min(shares) <= max(shares) <= 1.5:
        hint = " For keypoints, the YAML needs kpt_shape." * ("segmentation" in more and max(shares) == 2)
        raise UserError(f"{where}: it has {max(shares, key=abs):g}, but YOLO's values are shares from 0 to 1.{hint}")
    if "segmentation" in more:
        return an_object(place, label, hull(more["segmentation"][0]), **more)
    x, y, width, height = shares[:4]
    return an_object(
        place, label, [(x - width / 2) * size[0], (y - height / 2) * size[1], width * size[0], height * size[1]], **more
    )
