"""Reads images that are sorted into class folders."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from runner.data.listing import Listing, contents, folded, grouped, is_image_name, stem_of, walk_files
from runner.data.splits import Source, Split
from runner.data.stores import DiskStore
from runner.errors import UserError, some
from runner.formats.builder import SourceBuilder, labelled_split
from runner.formats.class_names import doubt_near_twins
from runner.formats.masks import masks_among, segmentation_refusal
from runner.formats.split_finding import SPLIT_NAMES, split_folders
from runner.formats.tables.folder_groups import group_by_tables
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


def image_folder(root: str, group_column: str | None = None) -> Source:
    builder = SourceBuilder(root)
    for name, folder in _split_folders(builder).items():
        has_classes = bool(_class_folders(folder))
        if name == "test" and not has_classes:
            builder.inform(f"{folder} has no class folders, so it is not scored. `predict` labels such images.")
        elif name == "val" and not has_classes and (listed := listed_split(folder)):
            builder.add(name, listed.splits["train"])
            builder.source.label_files += listed.label_files
        else:
            builder.add(name, _read_split(builder, folder))
    group_by_tables(builder, group_column)
    return builder.finish()


def recognises(listing: Listing) -> bool:
    """Looks for images in two or more folders whose names are those of classes."""
    try:
        folder = next(iter(_split_folders(SourceBuilder(listing.root)).values()))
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


def _split_folders(builder: SourceBuilder) -> dict[str, Path]:
    root = builder.root
    if not root.is_dir():
        hint = " For a table of labels, add data=csv." if root.is_file() else ""
        raise NoClassFolders(f"data.root={root} is not a folder.{hint}")
    # Unpacking an archive often leaves one folder inside another.
    while (inner := _only_subfolder(root)) and not _loose_images(inner):
        if inner.name.lower() in SPLIT_NAMES or not _subfolders(inner) or inner.is_symlink():
            break
        root = inner
    inside = {name: _folders_with_images(_unwrapped(root / name)) for name in _folders_with_images(root)}
    found = split_folders(builder, root, inside)
    if not found:
        return {"train": root}
    for name in _subfolders(root):
        if name.lower() in SPLIT_NAMES and name not in inside:
            builder.inform(f"{root / name} holds no images, and is left out.")
    return {split: _unwrapped(root / name) for split, name in found.items()}


def _unwrapped(folder: Path) -> Path:
    """Returns the inner folder of train/train/, which an archive of one split unpacks to."""
    return folder / folder.name if _only_subfolder(folder) == folder / folder.name else folder


def _class_folders(folder: Path) -> list[str]:
    """Returns the subfolders that hold images, unless there is only images/, which is no class."""
    names = _folders_with_images(folder)
    return [] if len(names) == 1 and _IMAGES.fullmatch(names[0]) else names


def _read_split(builder: SourceBuilder, folder: Path) -> Split:
    by_class: dict[str, list[str]] = {}
    others: list[str] = []
    for name in sorted(_subfolders(folder), key=class_name):
        images = by_class.setdefault(class_name(name), [])
        for file in walk_files(folder / name, f"{name}/"):
            (images if is_image_name(file) else others).append(file)
    if not _class_folders(folder):
        raise NoClassFolders(_why_no_classes(folder, others))
    for name, images in list(by_class.items()):
        if not images:
            builder.inform(f"{folder / name} holds no images.")
            del by_class[name]
    by_class = _without_masks(builder, folder, by_class)
    files = [file for images in by_class.values() for file in images]
    _doubt_the_classes(builder, folder, files)
    builder.note(f"image(s) in {folder} are in no class folder, and are left out", *_loose_images(folder))
    builder.note(f"file(s) in {folder} have no image extension, and are left out", *others)
    doubt_near_twins(builder, by_class)
    labels = [(name,) for name, images in by_class.items() for _ in images]
    return labelled_split(DiskStore(folder, Names(files)), labels, list(by_class), is_multi=False)


def _why_no_classes(folder: Path, others: list[str]) -> str:
    if _has_images(folder):
        return (
            f"{folder} has images but no class folders. Sort them into one folder for each class, or list their labels "
            "and use data=csv."
        )
    if zips := [name for name in contents(folder).files if name.lower().endswith(".zip")]:
        return f"{folder} holds no images, but {some(zips)}. Unpack them there, or give one as data.root."
    if files := [*contents(folder).files, *others]:
        return f"{folder} holds no images in a format that the runner reads, but {some(files, 3)}."
    return f"{folder} holds no images. It should hold one folder of images for each class."


def _without_masks(builder: SourceBuilder, folder: Path, by_class: dict[str, list[str]]) -> dict[str, list[str]]:
    """Leaves out the masks that lie beside each class's photographs, and refuses a whole folder of masks."""
    masks = masks_among(folder, [file for images in by_class.values() for file in images])
    known = set(masks)
    of_masks = [name for name, images in by_class.items() if len(known.intersection(images)) > 0.7 * len(images)]
    of_masks += [name for name in by_class if name.lower() == "masks" and not known.isdisjoint(by_class[name])]
    for photographs in filter(_IMAGES.fullmatch, by_class):  # depth/ or sketches/ may repeat the names of images/.
        stems = {folded(stem_of(image)) for image in by_class[photographs]}
        for name, images in by_class.items():
            if not _IMAGES.fullmatch(name) and sum(folded(stem_of(one)) in stems for one in images) > len(images) / 2:
                of_masks.append(name)
    if of_masks:
        raise segmentation_refusal(folder / by_class[of_masks[0]][0])
    builder.note(f"image(s) in {folder} are masks of the others, and are left out", *masks)
    return {name: [image for image in images if image not in known] for name, images in by_class.items()}


def _doubt_the_classes(builder: SourceBuilder, folder: Path, files: list[str]) -> None:
    """Classes that all hold the same subfolders are often splits, folds or cameras, with the classes inside."""
    if any(file.count("/") < 2 for file in files):
        return
    inside = grouped((file.split("/") for file in files), lambda parts: parts[0])
    common = sorted(set.intersection(*({parts[1] for parts in own} for own in inside.values())))
    if len(inside) < 2 or len(common) < 2:
        return
    if all(name.lower() in SPLIT_NAMES for name in common):
        raise UserError(
            f"Each class folder of {folder} holds {some(common)}. Put the splits outside and the classes inside, "
            "as in train/CLASS/, or list the files and use data=csv."
        )
    builder.doubt(
        f"The classes of {folder} are taken to be {some(list(inside))}, but each holds {some(common)}. If those are "
        "the classes, name the outer folders train and val."
    )


def _subfolders(folder: Path) -> list[str]:
    for name in contents(folder).broken_links:
        if not is_image_name(name):
            raise UserError(f"{folder / name} is a link to {os.readlink(folder / name)}, which does not exist.")
    return contents(folder).folders


def _only_subfolder(folder: Path) -> Path | None:
    """Returns the folder's subfolder, if it has just one and no images beside it."""
    names = _subfolders(folder)
    return folder / names[0] if len(names) == 1 and not _loose_images(folder) else None


def _folders_with_images(folder: Path) -> list[str]:
    return [name for name in _subfolders(folder) if _has_images(folder / name)]


def _loose_images(folder: Path) -> list[str]:
    return list(filter(is_image_name, contents(folder).files))


def _has_images(folder: Path) -> bool:
    return any(map(is_image_name, walk_files(folder)))
