"""Reads images that are sorted into class folders."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from runner.data.listing import Listing, contents, folded, is_image_name, stem_of, walk_files
from runner.data.photos import PhotoSplit
from runner.data.splits import Source
from runner.data.stores import DiskStore
from runner.errors import Problem, UserError, some
from runner.formats.class_names import near_twin_notes
from runner.formats.masks import masks_among, segmentation_refusal
from runner.formats.split_finding import SPLIT_NAMES, split_folders
from runner.formats.tables.label_table import listed_split
from runner.packed import Names
from runner.text import class_name

_SPLIT = "|".join(SPLIT_NAMES)
_IMAGES = re.compile(
    rf"(?i)(({_SPLIT})[\W_]?)?((jpeg)?images?|imgs?)([\W_]?({_SPLIT}))?[\W_]?\d*|.*images[\W_]part[\W_]?\d+"
)
_LAYOUT = re.compile(rf"(?i)segmentation(class|object)|obj_\w+_data|labels?|annotations?|({_SPLIT})(\d{{4}})?")
_SERIES = re.compile(
    r"(?i)(clip|video|vid|seq|sequence|scene|shot|rec|recording|session|batch|part|chunk|shard|folder|fold|patient|case|"
    r"study|slide|site|cam|camera)[\W_]?\d+"
)


class NoClassFolders(UserError):
    """The data is not sorted into class folders at all, so its labels may be elsewhere."""


def image_folder(root: str) -> Source:
    source = Source({})
    for name, folder in _split_folders(Path(root), source.problems).items():
        if name == "train" or _class_folders(folder):
            source.add(name, _read_split(folder, source.problems))
        elif name == "val" and (listed := listed_split(folder)):
            source.add(name, listed.splits["train"])
            source.label_files += listed.label_files
        elif name == "val":
            source.add(name, _read_split(folder, source.problems))  # which refuses it
        else:
            message = f"{folder} has no class folders, so it is not scored. `predict` labels such images."
            source.problems.append(Problem("warning", message))
    return source


def recognises(listing: Listing) -> bool:
    """Looks for images in two or more folders whose names are those of classes."""
    try:
        folder = next(iter(_split_folders(listing.root, []).values()))
    except UserError:
        return False
    names = [name for name in _class_folders(folder) if could_be_a_class(name)]
    return len(names) > 1 and not are_a_series(names)


def could_be_a_class(name: str) -> bool:
    """Returns false for images/, train2017/, train_images/ and images_part_1/, but true for cat_images/."""
    return not (_IMAGES.fullmatch(name) or _LAYOUT.fullmatch(name))


def are_a_series(names: Collection[str]) -> bool:
    """Returns whether the folders are numbered as clips, batches or patients are, and so may be no classes."""
    return all(map(_SERIES.fullmatch, names))


def _split_folders(root: Path, problems: list[Problem]) -> dict[str, Path]:
    if not root.is_dir():
        hint = " For a table of labels, add data=csv." if root.is_file() else ""
        raise NoClassFolders(f"data.root={root} is not a folder.{hint}")
    # Unpacking an archive often leaves one folder inside another.
    while len(inner := _subfolders(root)) == 1 and not _loose_images(root) and not _loose_images(root / inner[0]):
        if inner[0].lower() in SPLIT_NAMES or not _subfolders(root / inner[0]) or (root / inner[0]).is_symlink():
            break
        root = root / inner[0]
    inside = {name: _folders_with_images(_unwrapped(root / name)) for name in _folders_with_images(root)}
    found = split_folders(root, inside, problems)
    if not found:
        return {"train": root}
    for name in _subfolders(root):
        if name.lower() in SPLIT_NAMES and name not in inside:
            problems.append(Problem("warning", f"{root / name} holds no images, and is left out."))
    return {split: _unwrapped(root / name) for split, name in found.items()}


def _unwrapped(folder: Path) -> Path:
    """An archive of one split unpacks to train/train/."""
    is_wrapped = _subfolders(folder) == [folder.name] and not _loose_images(folder)
    return folder / folder.name if is_wrapped else folder


def _class_folders(folder: Path) -> list[str]:
    """A lone images/ is no class."""
    names = _folders_with_images(folder)
    return [] if len(names) == 1 and _IMAGES.fullmatch(names[0]) else names


def _read_split(folder: Path, problems: list[Problem]) -> PhotoSplit:
    by_class: dict[str, list[str]] = {}
    passed_over: list[str] = []
    for name in sorted(_subfolders(folder), key=class_name):
        images = by_class.setdefault(class_name(name), [])
        for file in walk_files(folder / name, f"{name}/"):
            (images if is_image_name(file) else passed_over).append(file)
    problems += [Problem("warning", f"{folder / name} holds no images.") for name in by_class if not by_class[name]]
    by_class = {name: images for name, images in by_class.items() if images}
    if not by_class or not _class_folders(folder):
        raise _without_classes(folder, passed_over)
    by_class = _without_masks(folder, by_class, problems)
    files = [file for images in by_class.values() for file in images]
    _doubt_the_classes(folder, files, problems)
    for names, what in [
        (_loose_images(folder), "image(s) in {} are in no class folder"),
        (passed_over, "file(s) in {} have no image extension"),
    ]:
        if names:
            problems.append(Problem("warning", f"{len(names)} {what.format(folder)}, and are left out: {some(names)}."))
    problems += near_twin_notes(by_class)
    targets = np.repeat(np.arange(len(by_class)), list(map(len, by_class.values())))
    return PhotoSplit(DiskStore(folder, Names(files)), targets, list(by_class))


def _without_classes(folder: Path, others: list[str]) -> UserError:
    if _has_images(folder):
        return NoClassFolders(
            f"{folder} has images but no class folders. Sort them into one folder for each class, or list their labels "
            "and use data=csv."
        )
    if zips := [name for name in contents(folder).files if name.lower().endswith(".zip")]:
        return NoClassFolders(
            f"{folder} holds no images, but {some(zips)}. Unpack them there, or give one as data.root."
        )
    if files := [*contents(folder).files, *others]:
        return NoClassFolders(f"{folder} holds no images in a format that the runner reads, but {some(files, 3)}.")
    return NoClassFolders(f"{folder} holds no images. It should hold one folder of images for each class.")


def _without_masks(folder: Path, by_class: dict[str, list[str]], problems: list[Problem]) -> dict[str, list[str]]:
    """Masks beside the photographs of each class are left out. A folder of masks is no class."""
    masks = masks_among(folder, [file for images in by_class.values() for file in images])
    known = set(masks)
    of_masks = [name for name, images in by_class.items() if len(known.intersection(images)) > 0.7 * len(images)]
    of_masks += [name for name in by_class if name.lower() == "masks" and not known.isdisjoint(by_class[name])]
    for photographs in filter(_IMAGES.fullmatch, by_class):  # images/ beside depth/ or sketches/, with the same names
        stems = {folded(stem_of(image)) for image in by_class[photographs]}
        for name in by_class:
            shared = sum(folded(stem_of(image)) in stems for image in by_class[name])
            if not _IMAGES.fullmatch(name) and shared > len(by_class[name]) / 2:
                of_masks.append(name)
    if of_masks:
        raise segmentation_refusal(folder / by_class[of_masks[0]][0])
    if masks:
        message = f"{len(masks):,} image(s) in {folder} are masks of the others, and are left out: {some(masks)}."
        problems.append(Problem("warning", message))
    return {name: [image for image in images if image not in known] for name, images in by_class.items()}


def _doubt_the_classes(folder: Path, files: list[str], problems: list[Problem]) -> None:
    """Classes that all hold the same subfolders are often splits, folds or cameras, with the classes inside."""
    inside: dict[str, set[str]] = {}
    for file in files:
        outer, inner, *deeper = file.split("/")
        if not deeper:
            return
        inside.setdefault(outer, set()).add(inner)
    shared = sorted(set.intersection(*inside.values()))
    if len(inside) < 2 or len(shared) < 2:
        return
    if all(name.lower() in SPLIT_NAMES for name in shared):
        raise UserError(
            f"Each class folder of {folder} holds {some(shared)}. Put the splits outside and the classes inside, "
            "as in train/CLASS/, or list the files and use data=csv."
        )
    message = f"The classes of {folder} are taken to be {some(list(inside))}, but each holds {some(shared)}."
    problems.append(Problem("warning", f"{message} If those are the classes, name the outer folders train and val."))


def _subfolders(folder: Path) -> list[str]:
    for name in contents(folder).broken_links:
        if not is_image_name(name):
            raise UserError(f"{folder / name} is a link to {os.readlink(folder / name)}, which does not exist.")
    return contents(folder).folders


def _folders_with_images(folder: Path) -> list[str]:
    return [name for name in _subfolders(folder) if _has_images(folder / name)]


def _loose_images(folder: Path) -> list[str]:
    return list(filter(is_image_name, contents(folder).files))


def _has_images(folder: Path) -> bool:
    return any(map(is_image_name, walk_files(folder)))
