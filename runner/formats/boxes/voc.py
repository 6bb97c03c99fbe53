"""Reads Pascal VOC's XML files. Corners are taken as written, with no shift by one pixel."""

import math
import posixpath
import re
from pathlib import Path
from xml.etree import ElementTree

from runner.data.listing import Listing, composed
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
    number,
    turned_corners,
)
from runner.formats.boxes.sidecars import MAX_SIDECAR_BYTES, Sidecars
from runner.formats.foreign_formats import files_with
from runner.formats.split_finding import SPLIT_NAMES, split_of
from runner.text import class_name, read_text

_LIST = re.compile(r"(?i)(.*?)imagesets/(?:main/)?(train|val|valid|validation|test|trainval)\.txt")


def recognises(listing: Listing) -> bool:
    return any(files_with(listing, listing.ending_in(".xml"), rb"<annotation[\s>]"))


def voc(root: str, iou_type: str, drop_repeats: bool = True) -> Source:
    files = Sidecars(Path(root), ".xml")
    lists = [match for name in files.listing.ending_in(".txt") if (match := _LIST.fullmatch(name))]

    def read(found: Labelled) -> None:
        listed = _listed(files.root, lists, set(map(_name_in_lists, files.labels)))
        for label in files.labels:
            annotation = _parsed(f"{files.root}/{label}")
            if annotation.tag != "annotation":
                found.note("XML file(s) are not VOC's, and are left out", label)
            elif image := files.image_of(label, annotation.findtext("filename") or ""):
                where = f"{root}/{label}"
                size = [number(annotation.findtext(f"size/{side}") or 0, where, side) for side in ("width", "height")]
                objects = [
                    _object(one, f"{label}, object {index}", root, found)
                    for index, one in enumerate(annotation.findall("object"), 1)
                ]
                home = max((home for home in listed if label.startswith(home)), key=len, default=None)
                name, splits = _name_in_lists(label), [split_of(label) or split_of(image) or ""]
                if home is not None:
                    splits = listed[home].pop(name if name in listed[home] else posixpath.basename(name), [""])
                for split in splits:
                    found.add(split, image, size, list(map(dict, objects)))
            else:
                found.note(NO_IMAGE, label)
        found.note(
            "listed image(s) have no labels or no file, and are left out", *(n for own in listed.values() for n in own)
        )

    names = [match.string for match in lists]
    source = as_source(files.read("voc", read, names), files.root, iou_type, drop_repeats)
    source.label_files += files.paths(names)
    return source


def _name_in_lists(label: str) -> str:
    return re.sub(r"(?i)(.*/)?annotations/", "", composed(posixpath.splitext(label)[0]))


def _listed(root: Path, lists: list[re.Match[str]], known: set[str]) -> dict[str, dict[str, list[str]]]:
    """Returns each name's splits, by the folder of its ImageSets. trainval counts where train and val lack it."""
    listed: dict[str, dict[str, list[str]]] = {}
    for match in sorted(lists, key=lambda match: match.group(2).lower() == "trainval"):
        own, split = listed.setdefault(match.group(1), {}), SPLIT_NAMES.get(match.group(2).lower())
        for line in filter(None, map(str.strip, read_text(root / match.string, MAX_SIDECAR_BYTES).splitlines())):
            name = re.sub(r"(?i)\.(jpe?g|png|bmp|xml)$|\s+-?[01]$", "", composed(line).replace("\\", "/"))
            name = name if name in known else name.rpartition("/")[2]
            splits = own.setdefault(name, [])
            if (split or "train") not in splits and (split or "val" not in splits):
                splits.append(split or "train")
    return {home: own for home, own in listed.items() if own}


def _parsed(file: str) -> ElementTree.Element:
    text = read_text(file, MAX_SIDECAR_BYTES)
    if "<!ENTITY" in text:
        raise UserError(f"{file} defines XML entities, which are never expanded. Write their values out.")
    try:
        return ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", text))
    except ElementTree.ParseError as error:
        raise UserError(f"{file} is not valid XML: {error}.") from error


def _object(element: ElementTree.Element, place: str, root: str, found: Labelled) -> Record:
    def values(box: str, names: str) -> list[float]:
        return [
            number((element.findtext(f"{box}/{n}") or "").strip(), f"{root}/{place}", f"<{n}>") for n in names.split()
        ]

    if not (label := class_name(element.findtext("name") or "")):
        raise UserError(f"{root}/{place} has no <name>.")
    more: Record = {"iscrowd": (element.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")}
    if (polygon := element.find("polygon")) is not None and polygon.find("x1") is not None:  # Roboflow's
        more["segmentation"] = [values("polygon", " ".join(f"x{n} y{n}" for n in range(1, len(polygon) // 2 + 1)))]
    if element.find("robndbox") is not None:  # roLabelImg's
        found.note(ROTATED, place)
        return an_object(place, label, hull(turned_corners(*values("robndbox", "cx cy w h angle"))), **more)
    corners = values("bndbox", "xmin ymin xmax ymax")
    if corners[0] > corners[2] or corners[1] > corners[3]:
        found.note("box(es) have their corners swapped, which is undone", place)
    x, y, width, height = box = hull(corners)
    if degrees := number(element.findtext("attributes/attribute[name='rotation']/value") or 0, place, "rotation") % 360:
        found.note(ROTATED, place)  # CVAT's
        box = hull(turned_corners(x + width / 2, y + height / 2, width, height, math.radians(degrees)))
    return an_object(place, label, box, **more)
