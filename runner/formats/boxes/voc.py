"""Reads Pascal VOC's XML files. Corners are taken as written, with no shift by one pixel."""

import math
import posixpath
import re
from xml.etree import ElementTree

from runner.data.listing import Listing, composed
from runner.data.splits import Source
from runner.errors import UserError
from runner.formats.boxes.box_builder import NO_IMAGE, ROTATED, Annotation, LabelledImage, annotation
from runner.formats.boxes.geometry import hull, turned_hull
from runner.formats.boxes.sidecars import Sidecars
from runner.formats.foreign_formats import files_with
from runner.formats.split_finding import SPLIT_NAMES, split_of
from runner.text import class_name, finite_number, read_lines, read_text

_MAX_BYTES = 2**28
_LIST = re.compile(r"(?i)(.*?)imagesets/(?:main/)?(train|val|valid|validation|test|trainval)\.txt")


def recognises(listing: Listing) -> bool:
    return any(files_with(listing, listing.ending_in(".xml"), rb"<annotation[\s>]"))


def voc(root: str, iou_type: str, drop_repeats: bool = True, unlabelled: str | None = None) -> Source:
    files = _VocFiles(root, ".xml")
    lists = [files.path(match.string) for match in _lists_in(files)]
    files.source.label_files += lists
    files.read(lists)
    return files.parsed(iou_type, drop_repeats, unlabelled)


class _VocFiles(Sidecars):
    def read_labels(self) -> None:
        listed = _listed(self, set(map(_name_in_lists, self.labels)))

        def splits_of(file: str, image: str) -> list[str]:
            """Returns the splits that list a label file or an image, and strikes it off. With no lists, folders say."""
            if not (homes := [home for home in listed if file.startswith(home)]):
                return [split_of(file) or split_of(image) or ""]
            own, name = listed[max(homes, key=len)], _name_in_lists(file)
            return own.pop(name if name in own else posixpath.basename(name), [""])

        for label in self.labels:
            document = _parsed(path := self.path(label))
            if document.tag != "annotation":
                self.note("XML file(s) are not VOC's, and are left out", label)
                continue
            if not (image := self.image_of(label, document.findtext("filename") or "")):
                self.note(NO_IMAGE, label)
                continue
            size = [finite_number(document.findtext(f"size/{side}") or 0, path, side) for side in ("width", "height")]
            elements = enumerate(document.findall("object"), 1)
            objects = [self._object(element, f"{label}, object {index}") for index, element in elements]
            self.labelled += [LabelledImage(image, split, size, objects) for split in splits_of(label, image)]
        self.add_unlabelled(lambda image: splits_of(image, image))
        unread = (name for own in listed.values() for name in own)
        self.note("listed image(s) have no labels or no file, and are left out", *unread)

    def _object(self, element: ElementTree.Element, place: str) -> Annotation:
        def values(box: str, names: str) -> list[float]:
            texts = ((name, element.findtext(f"{box}/{name}") or "") for name in names.split())
            return [finite_number(text.strip(), full_place, f"<{name}>") for name, text in texts]

        full_place = self.path(place)
        if not (label := class_name(element.findtext("name") or "")):
            raise UserError(f"{full_place} has no <name>.")
        more: Annotation = {"iscrowd": (element.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")}
        if (polygon := element.find("polygon")) is not None and polygon.find("x1") is not None:  # Roboflow adds it.
            more["segmentation"] = [values("polygon", " ".join(f"x{n} y{n}" for n in range(1, len(polygon) // 2 + 1)))]
        if element.find("robndbox") is not None:  # roLabelImg writes it.
            self.note(ROTATED, place)
            return annotation(place, label, turned_hull(*values("robndbox", "cx cy w h angle")), **more)
        corners = values("bndbox", "xmin ymin xmax ymax")
        if corners[0] > corners[2] or corners[1] > corners[3]:
            self.note("box(es) have their corners swapped, which is undone", place)
        x, y, width, height = box = hull(corners)
        rotation = element.findtext("attributes/attribute[name='rotation']/value")  # CVAT adds it.
        if degrees := finite_number(rotation or 0, place, "rotation") % 360:
            self.note(ROTATED, place)
            box = turned_hull(x + width / 2, y + height / 2, width, height, math.radians(degrees))
        return annotation(place, label, box, **more)


def _lists_in(listing: Listing) -> list[re.Match[str]]:
    return [match for name in listing.ending_in(".txt") if (match := _LIST.fullmatch(name))]


def _name_in_lists(label: str) -> str:
    return re.sub(r"(?i)(.*/)?annotations/", "", composed(posixpath.splitext(label)[0]))


def _listed(listing: Listing, known: set[str]) -> dict[str, dict[str, list[str]]]:
    """Returns each name's splits, by the folder of its ImageSets. trainval counts where train and val lack it."""
    listed: dict[str, dict[str, list[str]]] = {}
    for match in sorted(_lists_in(listing), key=lambda match: match.group(2).lower() == "trainval"):
        own, split = listed.setdefault(match.group(1), {}), SPLIT_NAMES.get(match.group(2).lower())
        for line in read_lines(listing.path(match.string), _MAX_BYTES):
            name = re.sub(r"(?i)\.(jpe?g|png|bmp|xml)$|\s+-?[01]$", "", composed(line).replace("\\", "/"))
            name = name if name in known else name.rpartition("/")[2]
            splits = own.setdefault(name, [])
            if (split or "train") not in splits and (split or "val" not in splits):
                splits.append(split or "train")
    return {home: own for home, own in listed.items() if own}


def _parsed(file: str) -> ElementTree.Element:
    text = read_text(file, _MAX_BYTES)
    if "<!ENTITY" in text:
        raise UserError(f"{file} defines XML entities, which are never expanded. Write their values out.")
    try:
        return ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", text))
    except ElementTree.ParseError as error:
        raise UserError(f"{file} is not valid XML: {error}.") from error
