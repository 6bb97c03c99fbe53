"""Where a YOLO or Darknet set keeps its images and class names, whatever machine its paths were written on."""

import os
import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from runner.config.source import MAX_CONFIG_BYTES, refuse_many_aliases
from runner.data.listing import Listing, is_image_name, name_in, path_of, stem_of, unicode_forms, walk_files
from runner.errors import UserError, some
from runner.formats.boxes.records import Labelled
from runner.formats.finder import Finder
from runner.formats.foreign_formats import files_with
from runner.formats.split_finding import SPLIT_NAMES, find_splits, split_named_in, split_of
from runner.text import class_name, read_text

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", ".names")
_MAX_LIST_BYTES = 2**30


@dataclass
class Layout:
    root: Path
    images: dict[str, list[str]] = field(default_factory=dict)  # by split: relative to the root, or absolute
    classes: list[str] | None = None
    keypoints: list[str] = field(default_factory=list)
    values_a_point: int = 3
    twins: list[int] | None = None
    files: list[Path] = field(default_factory=list)  # the descriptions and lists that were read

    def path(self, name: str) -> str:
        return path_of(self.root, name)


def descriptions_in(listing: Listing) -> list[Path]:
    """Returns the outermost of Ultralytics' YAML files, or else of Darknet's .data files."""
    wanted = {(".yaml", ".yml"): rb"\b(names|nc)\W*:", (".data",): rb"\b(names|classes)\s*="}
    for suffixes, mark in wanted.items():
        with_names = list(files_with(listing, listing.ending_in(*suffixes), mark, 2**16))
        if found := list(files_with(listing, with_names, rb"(?i)\b(train|val|valid)\W*[:=]", 2**16)):
            depth = min(name.count("/") for name in found)
            return [listing.folder / name for name in found if name.count("/") == depth]
    return []


def layout_of(root: Path, found: Labelled) -> Layout:
    listing = Listing(root)
    described = descriptions_in(listing)
    if len({file.read_bytes() for file in described}) > 1:
        raise UserError(f"{root} has several YOLO descriptions: {some(described)}. Give one as data.root.")
    if not described and not root.is_dir():
        raise UserError(f"{root} is neither a folder nor a YOLO description with train and names.")
    layout = Layout(listing.folder)
    if described:
        _follow(described[0], layout, found)
    else:  # a YAML may name the classes and leave the splits to lists or folders
        _splits_from_lists_and_folders(listing, layout, found)
        yamls = files_with(listing, listing.ending_in(".yaml", ".yml"), rb"(?m)^\W{0,3}names\W*:", 2**16)
        named = [root / name for name in yamls]
        if len({file.read_bytes() for file in named}) > 1:
            raise UserError(f"These lists of classes disagree: {some(named)}. Keep one.")
        for file in named[:1]:
            _classes(_settings(file), file, layout)
    if layout.classes is None and (lists := [root / name for name in listing.ending_in(*NAME_FILES)]):
        options = {tuple(map(class_name, _names_in(file))) for file in lists}
        if len(options) > 1:
            raise UserError(f"These lists of classes disagree: {some(lists)}. Keep one.")
        layout.classes = _checked(list(options.pop()), lists[0])
        layout.files += lists
    return layout


def _splits_from_lists_and_folders(listing: Listing, layout: Layout, found: Labelled) -> None:
    """Lists such as train.txt come first. Where training has none, the other images go by their folders."""
    named = [name for name in listing.standalone(".txt") if split_named_in(stem_of(name))]
    lists = list(files_with(listing, named, rb"(?i)\A\s*[^\n]*\.(jpe?g|png|bmp|webp|tiff?)\W*?(\n|\Z)"))
    for split, names in find_splits(lists).items():
        for name in [name for name in names if stem_of(name).lower() in SPLIT_NAMES] or names:
            _add_images(split, listing.folder / name, layout, [listing.folder], found)
    listed = {image for own in layout.images.values() for image in own}
    unlisted = [image for image in listing.images if image not in listed]
    if "train" in layout.images:
        found.note("image(s) are in no list, and are left out", *unlisted)
        return
    for image in unlisted:
        layout.images.setdefault(split_of(image) or "", []).append(image)


def _classes(settings: dict[str, Any], file: Path, layout: Layout) -> None:
    layout.files.append(file)
    names = settings.get("names")
    if isinstance(names, str) and (listed := _located(names, [file.parent, layout.root])) and listed.is_file():
        names = _names_in(listed)
        layout.files.append(listed)
    if isinstance(names, dict):
        if sorted(names, key=lambda key: (len(key), key)) != list(map(str, range(len(names)))):
            raise UserError(f"{file}: names must be numbered from 0 with no gap, but has {some(list(names), 10)}.")
        names = [names[str(index)] for index in range(len(names))]
    count = str(settings.get("nc") or settings.get("classes") or "")
    if isinstance(names, list):
        layout.classes = _checked(names, file)
        if count.isdecimal() and int(count) != len(names):
            raise UserError(f"{file} says that there are {count} classes, but names {len(names)}. Mend one of the two.")
    _poses(settings, file, layout)


def _follow(file: Path, layout: Layout, found: Labelled) -> None:
    """Only paths and names are taken from it: a `download` is never run."""
    settings = _settings(file)
    _classes(settings, file, layout)
    home = settings.get("path") if isinstance(settings.get("path"), str) else ""
    elsewhere = [file.parent / os.path.expanduser(str(home).replace("\\", "/")), file.parent]
    near = [*(base for base in elsewhere if _tidied(base).is_relative_to(layout.root)), layout.root]
    if home and (moved := _located(str(home), [file.parent, layout.root])):
        near.append(moved)
    paths = {
        (key, written): _located(written, [], elsewhere)
        for key, places in settings.items()
        for written in (places if isinstance(places, list) else [places])
        if key in SPLIT_NAMES and isinstance(written, str) and written not in ("", "null", "~")
    }
    # Paths of which none leads into the set were written elsewhere, and may well lead to the set that it is a copy of.
    is_at_home = any(place and place.is_relative_to(layout.root) for place in paths.values())
    leads_to: dict[Path, str] = {}
    for (key, written), as_written in paths.items():
        split = SPLIT_NAMES[key]
        place = as_written if as_written and is_at_home else _located(written, near, elsewhere)
        if place and place != as_written and _lost_its_split(split, written, name_in(layout.root, place)):
            place = as_written
        if place is None and split == "train":
            raise UserError(f"{file}: {key} is {written!r}, but there is no such folder or list in {layout.root}.")
        if place is None:
            found.note("split(s) are named but not there", f"{file.name}: {key}: {written}")
            continue
        if _parts(leads_to.setdefault(place, written)) != _parts(written):
            raise UserError(f"{file}: {leads_to[place]!r} and {written!r} both lead to {place}. Mend the paths.")
        if as_written and as_written != place:
            found.note("path(s) lead out of the set, and its own folder of that name is read", as_written)
        elif is_at_home and not place.is_relative_to(layout.root):
            found.note("path(s) lead out of the set, and are followed", place)
        _add_images(split, place, layout, elsewhere, found)


def _lost_its_split(split: str, written: str, found: str) -> bool:
    """images/ is an end of ../test/images, but holds the other splits."""
    named = [split in map(split_named_in, _parts(path)) for path in (written, found)]
    return split != "train" and named == [True, False]


def _settings(file: Path) -> dict[str, Any]:
    text = read_text(file, MAX_CONFIG_BYTES)
    if file.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in text.splitlines() if not line.lstrip().startswith("#"))
        return {key.strip().lower(): value.strip() for key, _, value in pairs}
    try:
        refuse_many_aliases(text, file)
        settings = yaml.load(text, yaml.BaseLoader)  # all as text, so that the classes `no` and `1` keep their names
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())[:300]}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{file} must hold `key: value` lines.")
    return {key.lower(): value for key, value in settings.items()}


def _poses(settings: dict[str, Any], file: Path, layout: Layout) -> None:
    def whole_numbers(key: str) -> list[int]:
        values = settings.get(key) or []
        if not isinstance(values, list) or not all(isinstance(v, str) and v.isdecimal() and len(v) < 5 for v in values):
            raise UserError(f"{file}: {key} must be a list of whole numbers.")
        return list(map(int, values))

    if not (shape := whole_numbers("kpt_shape")):
        return
    if len(shape) != 2 or shape[1] not in (2, 3):
        raise UserError(f"{file}: kpt_shape must be the number of keypoints, and then 2 or 3.")
    layout.keypoints, layout.values_a_point = list(map(str, range(shape[0]))), shape[1]
    named = settings.get("kpt_names")
    named = next(iter(named.values()), None) if isinstance(named, dict) else named
    if isinstance(named, list) and len(named) == shape[0] and all(isinstance(name, str) for name in named):
        layout.keypoints = named
    if twins := whole_numbers("flip_idx"):
        if sorted(twins) != list(range(shape[0])) or any(twins[twin] != point for point, twin in enumerate(twins)):
            raise UserError(f"{file}: flip_idx must pair up the {shape[0]} keypoints, counting from 0.")
        layout.twins = twins


def _tidied(path: Path) -> Path:
    return Path(posixpath.normpath(path.as_posix()))


def _parts(written: str) -> list[str]:
    return [part for part in written.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _located(written: str, near: list[Path], far: list[Path] | None = None) -> Path | None:
    """Returns the longest end of the path that exists in a `near` folder, or else all of it from a `far` one.

    In a copy of a set, the path as written would lead to the original.
    """
    parts = _parts(written)
    whole = [(base, os.path.expanduser(written.replace("\\", "/"))) for base in far or ()]
    ends = [(base, "/".join(parts[start:])) for start in range(max(1, len(parts))) for base in near]
    options = (base / spelling for base, end in [*ends, *whole] for spelling in unicode_forms(end))
    return next((_tidied(place) for place in options if os.path.exists(place)), None)


def _add_images(split: str, place: Path, layout: Layout, far: list[Path], found: Labelled) -> None:
    """Adds the images that a folder holds or that a list names."""
    root, images = layout.root, layout.images.setdefault(split, [])

    def prefix_of(folder: Path) -> str:
        return "" if folder == root else f"{name_in(root, folder)}/"

    if place.is_dir():
        images += filter(is_image_name, walk_files(place, prefix_of(place)))
        return
    layout.files.append(place)
    finder, prefixes = Finder(root), dict[str, str | None]()
    for number, line in enumerate(read_text(place, _MAX_LIST_BYTES).splitlines(), 1):
        if line := line.strip().strip('"').replace("\\", "/"):
            folder, _, name = line.rpartition("/")
            if folder not in prefixes:
                home = _located(folder or ".", [place.parent, root], [place.parent, *far])
                prefixes[folder] = prefix_of(home) if home else None
            near = (f"{prefixes[folder]}{one}" for one in unicode_forms(name) if prefixes[folder] is not None)
            if image := next((one for one in near if os.path.isfile(layout.path(one))), None) or finder.find(line):
                images.append(image)
            else:
                found.note("listed image(s) are not there, and are left out", f"{place.name}, line {number}")


def _names_in(file: Path) -> list[str]:
    return [line for line in map(str.strip, read_text(file, MAX_CONFIG_BYTES).splitlines()) if line]


def _checked(names: list[Any], file: Path) -> list[str]:
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise UserError(f"{file} must give each class a name.")
    names = list(map(class_name, names))
    last = {name: place for place, name in enumerate(names)}  # as for COCO's categories
    return [name if last[name] == place else f"{name} ({place})" for place, name in enumerate(names)]
