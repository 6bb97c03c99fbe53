"""Finds where a YOLO or Darknet set keeps its images and class names, wherever its paths were written."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from runner.coco.reading import distinct_names
from runner.config.source import MAX_CONFIG_BYTES, refuse_many_aliases
from runner.data.listing import Listing, is_image_name, name_in, prefix_in, stem_of, unicode_forms, walk_files
from runner.data.splits import numbered
from runner.errors import UserError, some
from runner.formats.boxes.box_builder import BoxBuilder
from runner.formats.finder import Finder, located, parts_of_path, tidied
from runner.formats.foreign_formats import files_with
from runner.formats.split_finding import SPLIT_NAMES, find_splits, is_split_file, split_named_in, split_of
from runner.text import class_name, read_lines, read_text

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", ".names")
_MAX_LIST_BYTES = 2**30


class Layout(BoxBuilder):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.by_split: dict[str, list[str]] = {}  # the names of each split's images
        self.values_a_point = 3


def descriptions_in(listing: Listing) -> list[Path]:
    """Returns the outermost of Ultralytics' YAML files, or else of Darknet's .data files."""
    wanted = {(".yaml", ".yml"): rb"\b(names|nc)\W*:", (".data",): rb"\b(names|classes)\s*="}
    for suffixes, mark in wanted.items():
        with_names = list(files_with(listing, listing.ending_in(*suffixes), mark, 2**16))
        if found := list(files_with(listing, with_names, rb"(?i)\b(train|val|valid)\W*[:=]", 2**16)):
            depth = min(name.count("/") for name in found)
            return [listing.folder / name for name in found if name.count("/") == depth]
    return []


def layout_of(root: str) -> Layout:
    layout = Layout(root)
    described = descriptions_in(layout)
    if len({file.read_bytes() for file in described}) > 1:
        raise UserError(f"{root} has several YOLO descriptions: {some(described)}. Give one as data.root.")
    if described:
        settings = _settings(described[0])
        _take_classes(layout, described[0], settings)
        _follow_paths(layout, described[0], settings)
    elif layout.root.is_dir():  # A YAML may name the classes and leave the splits to lists or folders.
        _take_splits_from_lists_and_folders(layout)
        yamls = files_with(layout, layout.ending_in(".yaml", ".yml"), rb"(?m)^\W{0,3}names\W*:", 2**16)
        if named := [layout.root / name for name in yamls]:
            _refuse_disagreement(named, (file.read_bytes() for file in named))
            _take_classes(layout, named[0], _settings(named[0]))
    else:
        raise UserError(f"{root} is neither a folder nor a YOLO description with train and names.")
    if layout.classes is None and (lists := [layout.root / name for name in layout.ending_in(*NAME_FILES)]):
        options = [tuple(map(class_name, read_lines(file, MAX_CONFIG_BYTES))) for file in lists]
        _refuse_disagreement(lists, options)
        layout.classes = _checked(list(options[0]), lists[0])
        layout.source.label_files += lists
    return layout


def _refuse_disagreement(files: list[Path], contents: Iterable[object]) -> None:
    if len(set(contents)) > 1:
        raise UserError(f"These lists of classes disagree: {some(files)}. Keep one.")


def _take_splits_from_lists_and_folders(layout: Layout) -> None:
    """Lists such as train.txt come first. Where training has none, the other images go by their folders."""
    named = [name for name in layout.standalone(".txt") if split_named_in(stem_of(name))]
    lists = list(files_with(layout, named, rb"(?i)\A\s*[^\n]*\.(jpe?g|png|bmp|webp|tiff?)\W*?(\n|\Z)"))
    read = []
    for split, names in find_splits(lists).items():
        for name in list(filter(is_split_file, names)) or names:
            _add_images(layout, split, layout.folder / name, [layout.folder])
            read.append(name)
    listed = {image for own in layout.by_split.values() for image in own}
    unlisted = [image for image in layout.images if image not in listed]
    if "train" in layout.by_split:
        layout.note(f"image(s) are left out until you add them to one of the lists in use ({some(read)})", *unlisted)
        return
    for image in unlisted:
        layout.by_split.setdefault(split_of(image) or "", []).append(image)


def _take_classes(layout: Layout, file: Path, settings: dict[str, Any]) -> None:
    layout.source.label_files.append(file)
    names = settings.get("names")
    if isinstance(names, str) and (listed := located(names, [file.parent, layout.folder])) and listed.is_file():
        names = read_lines(listed, MAX_CONFIG_BYTES)
        layout.source.label_files.append(listed)
    if isinstance(names, dict):
        if set(names) != set(numbered(len(names))):
            raise UserError(f"{file}: names must be numbered from 0 with no gap, but has {some(list(names), 10)}.")
        names = [names[number] for number in numbered(len(names))]
    count = str(settings.get("nc") or settings.get("classes") or "")
    if isinstance(names, list):
        layout.classes = _checked(names, file)
        if count.isdecimal() and int(count) != len(names):
            raise UserError(f"{file} says that there are {count} classes, but names {len(names)}. Mend one of the two.")
    _take_keypoints(layout, file, settings)


def _follow_paths(layout: Layout, file: Path, settings: dict[str, Any]) -> None:
    """Adds the images of each split that the description names. Its `download` is never run."""
    root = layout.folder
    home = settings.get("path") if isinstance(settings.get("path"), str) else ""
    elsewhere = [file.parent / os.path.expanduser(str(home).replace("\\", "/")), file.parent]
    near = [*(base for base in elsewhere if tidied(base).is_relative_to(root)), root]
    if home and (moved := located(str(home), [file.parent, root])):
        near.append(moved)
    lists = {key: value if isinstance(value, list) else [value] for key, value in settings.items()}
    paths = {
        (key, written): located(written, [], elsewhere)
        for key, places in lists.items()
        for written in places
        if key in SPLIT_NAMES and isinstance(written, str) and written not in ("", "null", "~")
    }
    # Paths of which none leads into the set were written elsewhere, and may well lead to the set that it is a copy of.
    is_at_home = any(place and place.is_relative_to(root) for place in paths.values())
    leads_to: dict[Path, str] = {}
    for (key, written), as_written in paths.items():
        split = SPLIT_NAMES[key]
        place = as_written if as_written and is_at_home else located(written, near, elsewhere)
        if place and place != as_written and _lost_its_split(split, written, name_in(root, place)):
            place = as_written
        if place is None and split == "train":
            raise UserError(f"{file}: {key} is {written!r}, but there is no such folder or list in {root}.")
        if place is None:
            layout.note("split(s) are named but not there", f"{file.name}: {key}: {written}")
            continue
        if not _end_alike(leads_to.setdefault(place, written), written):
            raise UserError(f"{file}: {leads_to[place]!r} and {written!r} both lead to {place}. Mend the paths.")
        if as_written and as_written != place:
            layout.note("path(s) lead out of the set, and its own folder of that name is read", as_written)
        elif is_at_home and not place.is_relative_to(root):
            layout.note("path(s) lead out of the set, and are followed", place)
        _add_images(layout, split, place, elsewhere)


def _end_alike(first: str, second: str) -> bool:
    """Returns true for images and /home/me/set/images, but false for day/images and night/images."""
    pairs = zip(reversed(parts_of_path(first)), reversed(parts_of_path(second)), strict=False)
    return all(one == other for one, other in pairs)


def _lost_its_split(split: str, written: str, found: str) -> bool:
    """Returns true where ../test/images is found as images/, which holds the other splits."""
    named = [split in map(split_named_in, parts_of_path(path)) for path in (written, found)]
    return split != "train" and named == [True, False]


def _settings(file: Path) -> dict[str, Any]:
    text = read_text(file, MAX_CONFIG_BYTES)
    if file.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in text.splitlines() if not line.lstrip().startswith("#"))
        return {key.strip().lower(): value.strip() for key, _, value in pairs}
    try:
        refuse_many_aliases(text, file)
        settings = yaml.load(text, yaml.BaseLoader)  # All stays text, so the classes `no` and `1` keep their names.
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())[:300]}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{file} must hold `key: value` lines.")
    return {key.lower(): value for key, value in settings.items()}


def _take_keypoints(layout: Layout, file: Path, settings: dict[str, Any]) -> None:
    def whole_numbers(key: str) -> list[int]:
        values = settings.get(key) or []
        if not isinstance(values, list) or not all(isinstance(v, str) and v.isdecimal() and len(v) < 5 for v in values):
            raise UserError(f"{file}: {key} must be a list of whole numbers.")
        return list(map(int, values))

    if not (shape := whole_numbers("kpt_shape")):
        return
    if len(shape) != 2 or shape[1] not in (2, 3):
        raise UserError(f"{file}: kpt_shape must be the number of keypoints, and then 2 or 3.")
    layout.keypoints, layout.values_a_point = numbered(shape[0]), shape[1]
    named = settings.get("kpt_names")
    named = next(iter(named.values()), None) if isinstance(named, dict) else named
    if isinstance(named, list) and len(named) == shape[0] and all(isinstance(name, str) for name in named):
        layout.keypoints = named
    if twins := whole_numbers("flip_idx"):
        if sorted(twins) != list(range(shape[0])) or any(twins[twin] != point for point, twin in enumerate(twins)):
            raise UserError(f"{file}: flip_idx must pair up the {shape[0]} keypoints, counting from 0.")
        layout.twins = twins


def _add_images(layout: Layout, split: str, place: Path, far: list[Path]) -> None:
    """Adds the images that a folder holds or that a list names."""
    root, images = layout.folder, layout.by_split.setdefault(split, [])
    if place.is_dir():
        images += filter(is_image_name, walk_files(place, prefix_in(root, place)))
        return
    layout.source.label_files.append(place)
    finder, prefixes = Finder(root), dict[str, str | None]()
    for number, line in enumerate(read_text(place, _MAX_LIST_BYTES).splitlines(), 1):
        if line := line.strip().strip('"').replace("\\", "/"):
            folder, _, name = line.rpartition("/")
            if folder not in prefixes:
                home = located(folder or ".", [place.parent, root], [place.parent, *far])
                prefixes[folder] = prefix_in(root, home) if home else None
            near = (f"{prefixes[folder]}{one}" for one in unicode_forms(name) if prefixes[folder] is not None)
            if image := next((one for one in near if os.path.isfile(layout.path(one))), None) or finder.find(line):
                images.append(image)
            else:
                layout.note("listed image(s) are not there, and are left out", f"{place.name}, line {number}")


def _checked(names: list[Any], file: Path) -> list[str]:
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise UserError(f"{file} must give each class a name.")
    return distinct_names(list(map(class_name, names)), range(len(names)))
