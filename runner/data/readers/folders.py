"""Reads images that are sorted into class folders."""

import os
import re
from pathlib import Path

import numpy as np

from runner.data.listing import IMAGE_SUFFIXES, entries, is_image_name, walk_files
from runner.data.photos import PhotoSplit
from runner.data.readers.survey import Survey
from runner.data.splits import SPLIT_NAMES, Source, Split, split_named_in
from runner.data.stores import DiskStore
from runner.errors import Problem, UserError, some
from runner.packed import Names
from runner.text import class_name


def image_folder(root: str) -> Source:
    folder = Path(root)
    if not folder.is_dir():
        hint = " For a table of labels, add data=csv." if folder.is_file() else ""
        raise UserError(f"data.root={root} is not a folder.{hint}")
    # Unpacking an archive often leaves one folder inside another.
    while len(inner := _subfolders(folder)) == 1 and not _loose_images(folder) and not _loose_images(inner[0]):
        if inner[0].name.lower() in SPLIT_NAMES or not _subfolders(inner[0]) or inner[0].is_symlink():
            break
        folder = inner[0]
    problems: list[Problem] = []
    splits: dict[str, Split] = {
        name: _read_split(place, problems) for name, place in _split_folders(folder, problems).items()
    }
    return Source(splits, problems)


def recognises(survey: Survey) -> bool:
    """Images in two or more folders whose names are not those of a layout."""
    names = {file.parent.name for file in survey.files(*IMAGE_SUFFIXES) if file.parent != survey.root}
    return sum(map(could_be_a_class, names)) > 1


def could_be_a_class(name: str) -> bool:
    """Not images/, train2017/, train_images/ or images_part_1/, but cat_images/."""
    split = "|".join(SPLIT_NAMES)
    images = rf"(({split})[\W_]?)?((jpeg)?images?|imgs?)([\W_]?({split}))?[\W_]?\d*|.*images[\W_]part[\W_]?\d+"
    layout = r"segmentation(class|object)|obj_\w+_data|labels?|annotations?"
    return not re.fullmatch(rf"(?i){images}|{layout}|({split})(\d{{4}})?", name)


def _split_folders(root: Path, problems: list[Problem]) -> dict[str, Path]:
    folders = [folder for folder in _subfolders(root) if _has_images(folder)]
    named = _named_as_splits(folders)
    others = [folder.name for folder in folders if folder not in named]
    # "train" is also a vehicle: a folder is a split only if it holds class folders.
    with_classes = [folder for folder in named if _inner_names(folder)]
    if not with_classes and (others or not named):
        return {"train": root}
    if others and len(named) == 1:
        raise UserError(
            f"In {root}, {with_classes[0].name}/ could be a split or a class beside {some(others)}. Point data.root "
            "at the folder that holds the class folders, or move the other folders away."
        )
    if others:
        message = f"These folders of {root} are not train, val or test, and are left out: {some(others)}."
        problems.append(Problem("warning", message))
    places: dict[str, Path] = {}
    for folder, split in named.items():
        if split in places:
            raise UserError(f"{root} has both {places[split].name}/ and {folder.name}/. Keep one {split} folder.")
        if split == "test" and folder not in with_classes:
            message = f"{folder} has no class folders, so it is not scored. `predict` labels such images."
            problems.append(Problem("warning", message))
        else:
            places[split] = folder
    for folder in _subfolders(root):
        if folder.name.lower() in SPLIT_NAMES and folder not in folders:
            problems.append(Problem("warning", f"{folder} holds no images, and is left out."))
    return {split: _unwrapped(folder) for split, folder in places.items()}


def _named_as_splits(folders: list[Path]) -> dict[Path, str]:
    """training_set/ and seg_test/ are splits, but steam_train/ and test_tube/ among other classes are not."""
    exact = {folder: SPLIT_NAMES[name] for folder in folders if (name := folder.name.strip().lower()) in SPLIT_NAMES}
    worded = {folder: split for folder in folders if (split := split_named_in(folder.name))}
    worded = {folder: split for folder, split in worded.items() if folder in exact or split not in exact.values()}
    if len(set(worded.values())) < 2:
        return exact
    inside = {folder: _inner_names(folder) for folder in worded}
    if len(worded) == len(folders) and any(inside.values()):
        return worded
    return {
        folder: split
        for folder, split in worded.items()
        if folder in exact or any(inside[folder] & inside[other] for other in worded if other != folder)
    }


def _unwrapped(folder: Path) -> Path:
    """An archive of one split unpacks to train/train/."""
    inner = _subfolders(folder)
    return inner[0] if [one.name for one in inner] == [folder.name] and not _loose_images(folder) else folder


def _inner_names(folder: Path) -> set[str]:
    return {inner.name for inner in _subfolders(_unwrapped(folder)) if _has_images(inner)}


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


def _read_split(folder: Path, problems: list[Problem]) -> PhotoSplit:
    by_class: dict[str, list[Path]] = {}
    for inner in _subfolders(folder):
        by_class.setdefault(class_name(inner.name), []).append(inner)
    files: list[str] = []
    counts: dict[str, int] = {}
    passed_over: list[str] = []
    for name in sorted(by_class):
        before = len(files)
        for inner in by_class[name]:
            for file in walk_files(inner, f"{inner.name}/"):
                (files if is_image_name(file) else passed_over).append(file)
        if len(files) > before:
            counts[name] = len(files) - before
        else:
            problems.append(Problem("warning", f"{by_class[name][0]} holds no images."))
    loose = _loose_images(folder)
    if not files and (zips := [entry.name for entry in entries(folder) if entry.name.lower().endswith(".zip")]):
        raise UserError(f"{folder} holds no images, but {some(zips)}. Unpack them there, or give one as data.root.")
    if not files:
        raise UserError(
            f"{folder} has images but no class folders. Sort them into one folder for each class, or list their "
            "labels and use data=csv."
            if loose
            else f"{folder} holds no images. It should hold one folder of images for each class."
        )
    _doubt_the_classes(folder, files, problems)
    if loose:
        problems.append(
            Problem(
                "warning",
                f"{len(loose)} image(s) in {folder} are in no class folder, and are left out: {some(loose)}.",
            )
        )
    if passed_over:
        problems.append(
            Problem(
                "warning",
                f"{len(passed_over)} file(s) in {folder} have no image extension, and are left out: "
                f"{some(passed_over)}.",
            )
        )
    return PhotoSplit(
        DiskStore(folder, Names(files)), np.repeat(np.arange(len(counts)), list(counts.values())), list(counts)
    )


def _subfolders(folder: Path) -> list[Path]:
    found = []
    for entry in entries(folder):
        if entry.is_symlink() and not os.path.exists(entry.path) and not is_image_name(entry.name):
            raise UserError(f"{entry.path} is a link to {os.readlink(entry.path)}, which does not exist.")
        if not (is_image_name(entry.name) and not entry.is_dir()) and os.path.isdir(entry.path):
            found.append(Path(entry.path))
    return found


def _loose_images(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if is_image_name(entry.name) and not entry.is_dir()]


def _has_images(folder: Path) -> bool:
    return any(map(is_image_name, walk_files(folder)))
