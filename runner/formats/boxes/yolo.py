"""Reads YOLO and Darknet labels: a text file for each image, with boxes, polygons or poses relative to its size."""

import os
import re
from collections.abc import Sequence
from math import isfinite

from runner.data.listing import Listing, composed, contents, unicode_forms
from runner.data.splits import Source, numbered
from runner.errors import UserError
from runner.formats.boxes.box_builder import NO_IMAGE, ROTATED, Annotation, LabelledImage, annotation, check_keypoints
from runner.formats.boxes.geometry import hull, in_pixels
from runner.formats.boxes.yolo_layout import NAME_FILES, Layout, descriptions_in, layout_of
from runner.formats.foreign_formats import files_with
from runner.text import class_name, finite_number, read_text

MAX_LABEL_BYTES = 2**26
LINE = rb"(?m)^\W{0,3}\d+(\.0*(e\+0+)?)?([ \t]+-?([01]([.,]\d*)?|[.,]\d+|\d(\.\d+)?e-\d+|[01]\.0+e\+0+)){4}(\s|$)"


def recognises(listing: Listing) -> bool:
    # Notes and logs are left out, since some line in them may well look like a box.
    names = listing.ending_in(".txt")
    texts = (name for name in names if listing.is_named_after_an_image(name) or "label" in name.lower())
    return bool(descriptions_in(listing)) or any(files_with(listing, texts, LINE, 400))


def yolo(
    root: str,
    keypoint_sigmas: Sequence[float] | None,
    iou_type: str,
    drop_repeats: bool = True,
    unlabelled: str | None = None,
    flip: bool = False,
) -> Source:
    layout = layout_of(root)
    images = list(dict.fromkeys(image for own in layout.by_split.values() for image in own))
    labels = label_files(layout, images)
    if images and not labels:
        raise UserError(f"No image of {root} has a label file, beside it or in a labels/ folder beside images/.")
    layout.source.label_files += map(layout.path, labels.values())
    files = map(layout.path, (*images, *labels.values()))
    options = layout.by_split, layout.classes, layout.keypoints, layout.values_a_point
    layout.read_once(lambda: _read_labels(layout, images, labels), files, options)
    for image in layout.labelled:
        image.usual = None if image.file in labels else "empty"
    if layout.classes is None:
        layout.note("set(s) have no YAML or classes.txt with names, so the classes are numbers", root)
        layout.classes = numbered(1 + max(map(int, {one["label"] for one in layout.objects()}), default=0))
    source = layout.parsed(iou_type, drop_repeats, unlabelled, keypoint_sigmas)
    check_keypoints(layout, next(iter(source.splits.values())), flip)
    return source


def _read_labels(layout: Layout, images: list[str], labels: dict[str, str]) -> None:
    read, names = {}, dict[str, str]()
    for image in images:
        size = layout.size_of(image)
        read[image] = size, _objects(layout, labels[image], size, names) if image in labels else []
    objects = [one for _, own in read.values() for one in own]
    # Nothing but their number of points tells rotated boxes from polygons.
    if all(len(one.get("segmentation", [[]])[0]) == 8 for one in objects):
        layout.note(ROTATED, *(one["_place"] for one in objects))
    for split, listed in layout.by_split.items():
        layout.labelled += [LabelledImage(image, split, *read[image]) for image in dict.fromkeys(listed)]


def label_files(layout: Layout, images: list[str]) -> dict[str, str]:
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
        text = labels[twin]
        raise UserError(f"{layout.folder}: {text} could be for {first[text]} or {twin}. Rename or remove one.")
    unlisted = {composed(image.rpartition("/")[2]) for image in set(layout.images).difference(images)}
    unlisted |= {os.path.splitext(name)[0] for name in unlisted}
    every = (text for _, own in sorted(by_stem.items()) for stem, text in own.items() if stem not in unlisted)
    spare = [text for text in every if text not in used and not text.endswith(NAME_FILES)]
    layout.note(NO_IMAGE, *files_with(layout, spare, LINE, 400))
    return labels


def _label_folders(layout: Layout, folder: str) -> list[str]:
    mirrors = (
        re.sub(r"(?i)(.*)(^|/)(images|jpegimages)(?=/|$)", rf"\1\2{name}", folder) for name in ("labels", "Labels")
    )
    options = [*mirrors, f"{folder}/labels" if folder else "labels", folder]
    spellings = (spelling for one in options for spelling in unicode_forms(one))
    return [one for one in dict.fromkeys(spellings) if os.path.isdir(layout.path(one))]


def _objects(layout: Layout, name: str, size: tuple[int, int], names: dict[str, str]) -> list[Annotation]:
    """Returns the objects of a label file. `names` remembers the class that each first word stands for."""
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
        if not values or not isfinite(sum(values)):  # There is a decimal comma, or a mistake to name.
            values = [finite_number(word, layout.path(place), "a coordinate") for word in words[1:]]
        objects.append(_object(layout, place, names[words[0]], values, size))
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


def _object(layout: Layout, place: str, label: str, values: list[float], size: tuple[int, int]) -> Annotation:
    count, step = len(layout.keypoints), layout.values_a_point
    more: Annotation = {}
    if count and len(values) == 4 + count * step:
        points = [values[start : start + step] for start in range(4, len(values), step)]
        fractions = [*values[:4], *(value for point in points for value in point[:2])]
        seen = [point[2] if step == 3 else 2 * (min(point) >= 0 and any(point)) for point in points]
        more["keypoints"] = [v for p, s in zip(points, seen, strict=True) for v in (p[0] * size[0], p[1] * size[1], s)]
    elif len(values) in (4, 5):
        fractions = values[:4]
        if len(values) == 5:
            layout.note("line(s) have a sixth value, such as a score, which is not used", place)
    elif len(values) >= 6 and not len(values) % 2 and not count:
        fractions = values
        more["segmentation"] = [in_pixels(values, size)]
    else:
        wanted = f"4, or {4 + count * step} with keypoints" if count else "4 for a box, or the pairs of a polygon"
        raise UserError(
            f"{layout.path(place)}: it has {len(values)} value(s) after the class, where YOLO has {wanted}."
        )
    if not -1.01 <= min(fractions) <= max(fractions) <= 1.5:
        hint = " For keypoints, the YAML needs kpt_shape." if "segmentation" in more and max(fractions) == 2 else ""
        extreme = max(fractions, key=abs)
        raise UserError(f"{layout.path(place)}: it has {extreme:g}, but YOLO's values are fractions from 0 to 1.{hint}")
    if "segmentation" in more:
        return annotation(place, label, hull(more["segmentation"][0]), **more)
    x, y, width, height = fractions[:4]
    box = [(x - width / 2) * size[0], (y - height / 2) * size[1], width * size[0], height * size[1]]
    return annotation(place, label, box, **more)
