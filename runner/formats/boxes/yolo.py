"""Reads YOLO and Darknet labels: a text file for each image, with boxes, polygons or poses relative to its size."""

import os
import re
from collections.abc import Sequence
from math import isfinite
from pathlib import Path

from runner.data.listing import Listing, composed, contents, unicode_forms
from runner.data.splits import Source
from runner.errors import UserError
from runner.formats.boxes.records import (
    NO_IMAGE,
    ROTATED,
    Labelled,
    Record,
    an_object,
    as_source,
    hull,
    measured,
    number,
)
from runner.formats.boxes.yolo_layout import NAME_FILES, Layout, descriptions_in, layout_of
from runner.formats.foreign_formats import files_with
from runner.formats.index_cache import remembered
from runner.text import class_name, read_text

MAX_LABEL_BYTES = 2**26
_LINE = rb"(?m)^\W{0,3}\d+(\.0*(e\+0+)?)?([ \t]+-?([01]([.,]\d*)?|[.,]\d+|\d(\.\d+)?e-\d+|[01]\.0+e\+0+)){4}(\s|$)"


def recognises(listing: Listing) -> bool:
    return bool(descriptions_in(listing)) or any(files_with(listing, _text_files_of_images(listing), _LINE, 400))


def _text_files_of_images(listing: Listing) -> list[str]:
    """Leaves out notes and logs, in which some line may well look like a box."""
    return [
        name for name in listing.ending_in(".txt") if listing.is_named_after_an_image(name) or "label" in name.lower()
    ]


def yolo(root: str, keypoint_sigmas: Sequence[float] | None, iou_type: str, drop_repeats: bool = True) -> Source:
    found = Labelled()
    layout = layout_of(Path(root), found)
    images = dict.fromkeys(image for own in layout.images.values() for image in own)
    labels = _label_files(layout, list(images), found)
    if images and not labels:
        raise UserError(f"No image of {root} has a label file, beside it or in a labels/ folder beside images/.")

    def read() -> Record:
        own, by_image, names = Labelled(), {}, dict[str, str]()
        for image in images:
            size = measured(Path(layout.path(image)))
            by_image[image] = size, _objects(layout, labels[image], size, names, own) if image in labels else []
        lengths = {len(one.get("segmentation", [[]])[0]) for _, objects in by_image.values() for one in objects}
        if lengths == {8}:  # nothing else tells them from polygons of four points
            own.note(ROTATED, *(one["_place"] for _, objects in by_image.values() for one in objects))
        for split, listed in layout.images.items():
            for image in dict.fromkeys(listed):
                own.add(split, image, *by_image[image])
        return vars(own)

    files = map(layout.path, (*images, *labels.values()))
    result = Labelled(**remembered(("yolo", root), files, read, repr(layout)))
    result.notes |= found.notes
    result.note("image(s) have no label file, and count as having no objects", *(i for i in images if i not in labels))
    classes = layout.classes
    if classes is None:
        result.note("set(s) have no YAML or classes.txt with names, so the classes are numbers", root)
        used = {one["label"] for own in result.images.values() for image in own for one in image["objects"]}
        classes = list(map(str, range(max(map(int, used), default=0) + 1)))
    source = as_source(
        result, layout.root, iou_type, drop_repeats, classes, layout.keypoints, layout.twins, keypoint_sigmas
    )
    source.label_files += [*layout.files, *map(layout.path, labels.values())]
    return source


def _label_files(layout: Layout, images: list[str], found: Labelled) -> dict[str, str]:
    """Returns each image's label file: in the labels/ that mirrors the last images/ of its path, or else beside it."""
    by_stem: dict[str, dict[str, str]] = {}  # the text files of each folder of labels
    of_folder: dict[str, list[str]] = {}
    labels = {}
    for image in images:
        folder, _, name = image.rpartition("/")
        if folder not in of_folder:
            of_folder[folder] = _label_folders(layout, folder)
            for one in set(of_folder[folder]) - by_stem.keys():
                texts = (text for text in contents(layout.path(one)).files if text.lower().endswith(".txt"))
                by_stem[one] = {composed(text[:-4]): f"{one}/{text}" if one else text for text in texts}
        name = composed(name)
        for one in of_folder[folder]:
            if label := by_stem[one].get(os.path.splitext(name)[0]) or by_stem[one].get(name):
                labels[image] = label
                break
    used = set(labels.values())
    if len(used) < len(labels):
        first: dict[str, str] = {}
        twin = next(image for image, label in labels.items() if first.setdefault(label, image) != image)
        raise UserError(
            f"{layout.root}: {labels[twin]} could be for {first[labels[twin]]} or {twin}. Rename or remove one."
        )
    spare = [
        f for _, own in sorted(by_stem.items()) for f in own.values() if f not in used and not f.endswith(NAME_FILES)
    ]
    found.note(NO_IMAGE, *files_with(Listing(layout.root), spare, _LINE, 400))
    return labels


def _label_folders(layout: Layout, folder: str) -> list[str]:
    mirrors = (
        re.sub(r"(?i)(.*)(^|/)(images|jpegimages)(?=/|$)", rf"\1\2{name}", folder) for name in ("labels", "Labels")
    )
    options = [*mirrors, f"{folder}/labels" if folder else "labels", folder]
    spellings = (spelling for one in options for spelling in unicode_forms(one))
    return [one for one in dict.fromkeys(spellings) if os.path.isdir(layout.path(one))]


def _objects(layout: Layout, name: str, size: tuple[int, int], names: dict[str, str], found: Labelled) -> list[Record]:
    """`names` remembers the class that each first word stands for."""
    objects = []
    for line_number, line in enumerate(read_text(layout.path(name), MAX_LABEL_BYTES).splitlines(), 1):
        words = _words(line)
        if not words or words[0].startswith("#"):
            continue
        place = f"{name}, line {line_number}"
        if words[0] not in names:
            names[words[0]] = _label(words[0], layout.classes, layout.path(place))
        try:
            values = list(map(float, words[1:]))
        except ValueError:
            values = []
        if not values or not isfinite(sum(values)):  # a decimal comma, or a mistake to name
            values = [number(word, layout.path(place), "a coordinate") for word in words[1:]]
        objects.append(_object(place, names[words[0]], values, layout, size, found))
    return objects if size[0] else []


def _words(line: str) -> list[str]:
    if "," not in line and ";" not in line:
        return line.split()
    words = re.sub(r"[,;](?=\s)", " ", line).split()
    return re.split(";" if ";" in line else ",", words[0]) if len(words) == 1 else words


def _label(word: str, classes: list[str] | None, place: str) -> str:
    if not re.fullmatch(r"\d{1,5}([.,]0*(e\+0+)?)?|\d\.\d+e\+0\d", word):
        if classes and class_name(word) in classes:
            return class_name(word)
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
    count, step = len(layout.keypoints), layout.values_a_point
    more: Record = {}
    if count and len(values) == 4 + count * step:
        points = [values[start : start + step] for start in range(4, len(values), step)]
        shares = [*values[:4], *(value for point in points for value in point[:2])]
        seen = [point[2] if step == 3 else 2 * (min(point) >= 0 and any(point)) for point in points]
        more["keypoints"] = [v for p, s in zip(points, seen, strict=True) for v in (p[0] * size[0], p[1] * size[1], s)]
    elif len(values) in (4, 5):
        shares = values[:4]
        if len(values) == 5:
            found.note("line(s) have a sixth value, such as a score, which is not used", place)
    elif len(values) >= 6 and not len(values) % 2 and not count:
        shares = values
        more["segmentation"] = [[value * size[index % 2] for index, value in enumerate(values)]]
    else:
        wanted = f"4, or {4 + count * step} with keypoints" if count else "4 for a box, or the pairs of a polygon"
        raise UserError(
            f"{layout.path(place)}: it has {len(values)} value(s) after the class, where YOLO has {wanted}."
        )
    if not -1.01 <= min(shares) <= max(shares) <= 1.5:
        hint = " For keypoints, the YAML needs kpt_shape." if "segmentation" in more and max(shares) == 2 else ""
        raise UserError(
            f"{layout.path(place)}: it has {max(shares, key=abs):g}, but YOLO's values are shares from 0 to 1.{hint}"
        )
    if "segmentation" in more:
        return an_object(place, label, hull(more["segmentation"][0]), **more)
    x, y, width, height = shares[:4]
    return an_object(
        place, label, [(x - width / 2) * size[0], (y - height / 2) * size[1], width * size[0], height * size[1]], **more
    )
