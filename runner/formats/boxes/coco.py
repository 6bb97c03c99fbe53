"""Finds a COCO data set's annotation files and images."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runner.coco.reading import CocoFile, read_coco
from runner.data.listing import Listing, contents, stem_of
from runner.data.splits import Source
from runner.data.stores import DiskStore
from runner.errors import UserError, some
from runner.formats.boxes.box_builder import check_keypoints, measured
from runner.formats.boxes.unlabelled import count_as_empty, usual_for_unlisted
from runner.formats.builder import SourceBuilder
from runner.formats.class_names import doubt_near_twins
from runner.formats.finder import Finder
from runner.formats.foreign_formats import files_with
from runner.formats.split_finding import find_splits, is_split_file, one_file_a_split, split_named_in, with_siblings
from runner.formats.tables.group_column import assign_groups, group_cells
from runner.packed import Names
from runner.tasks.detection.split import ObjectSplit

_OTHER_COCO_FILES = ("captions_", "panoptic_", "stuff_", "image_info_")
_SNIFFED_BYTES = 2**23
PREDICTED = "predicted"  # `predict` sets this key of an image's record, so no annotation then means no object.
_MARK = rb'(?s)\A(?![^{]*\[).*?"(images|annotations|categories)"\s*:\s*[\[{]'


def coco(
    root: str | None,
    train_annotations: str | None,
    val_annotations: str | None,
    test_annotations: str | None,
    images: str | None,
    keypoint_sigmas: Sequence[float] | None,
    iou_type: str,
    unlabelled: str | None = None,
    group_column: str | None = None,
    flip: bool = False,
) -> Source:
    builder = SourceBuilder(root or "")
    given = {"train": train_annotations, "val": val_annotations, "test": test_annotations}
    base = Path(root) if root else None
    if base and base.is_file():
        given["train"], base = given["train"] or str(base), None
    files = {split: Path(file) for split, file in given.items() if file}
    if base and not base.is_dir():
        raise UserError(f"data.root={root} does not exist.")
    if base:
        files = label_files(builder, files, iou_type)
    if not files:
        raise UserError("data=coco needs data.root=PATH, or data.train_annotations=FILE.")
    if images and not Path(images).is_dir():
        raise UserError(f"data.images={images} is not a folder.")

    skeletons, cells = set(), {}
    files = {split: files[split] for split in given if split in files}
    for split, file in files.items():
        locator = Locator(file, split, base, Path(images) if images else None)
        read = read_coco(file, iou_type, locator.measure)
        truth = read.annotations
        builder.source.problems += read.problems
        builder.source.label_files.append(file)
        if split == "test" and not read.counts["annotations"]:
            builder.inform(f"{file} has no annotations, so it is not scored.")
            continue
        store = locator.locate(truth.files)
        _check_repeated_images(builder, file, truth.files, store.names)
        whole, kept = ObjectSplit(truth, store, keypoint_sigmas), _kept_images(builder, unlabelled, split, file, read)
        builder.add(split, whole if len(kept) == len(whole) else whole.take(kept), read.counts)
        cells[split] = [group_cells(read.images[image], group_column) for image in kept.tolist()]
        skeletons.add(tuple(truth.keypoint_names))
        if split == "train" or len(files) == 1:
            doubt_near_twins(builder, (truth.classes[label] for label in np.unique(truth.labels)))
            check_keypoints(builder, whole, flip)
    if len(skeletons) > 1:
        raise UserError(
            f"The keypoints differ between {some(list(files.values()))}. Every split needs the same ones, in one order."
        )
    assign_groups(builder.source, group_column, cells)
    return builder.finish()


def _kept_images(builder: SourceBuilder, setting: str | None, split: str, file: Path, read: CocoFile) -> np.ndarray:
    """Returns the indices of all images, or of the labelled ones if the others are to be left out."""
    truth = read.annotations
    counts = np.diff(truth.starts)
    is_labelled = (counts > 0) | np.array([record.get(PREDICTED) is True for record in read.images], dtype=bool)
    # A file with no annotation at all may be a by-product of another format, which recognition then tries.
    if counts.any() and (images := list(truth.files.take(np.flatnonzero(~is_labelled).tolist()))):
        # COCO's own keypoint files list all images, of which half show no person.
        usual = "marked" if file.name.startswith("person_keypoints_") else usual_for_unlisted(images)
        if not count_as_empty(builder, setting, split, images, len(truth), usual):
            return np.flatnonzero(is_labelled)
    return np.arange(len(truth))


def _check_repeated_images(builder: SourceBuilder, file: Path, written: Names, found: Names) -> None:
    first: dict[str, int] = {}
    repeats = [(index, twin) for index, name in enumerate(found) if (twin := first.setdefault(name, index)) != index]
    for index, twin in repeats:
        if written[twin].replace("\\", "/") != written[index].replace("\\", "/"):
            raise UserError(
                f"{file}: {written[twin]!r} and {written[index]!r} both lead to {found[index]}. Is one of them missing?"
            )
    if names := [found[index] for index, _ in repeats]:
        builder.doubt(
            f"{file}: {len(names)} image record(s) repeat a file under another id: {some(names)}. Each counts as an "
            "image of its own, on which the other's objects are background. Give a file one id."
        )


def label_files(builder: SourceBuilder, given: dict[str, Path], iou_type: str) -> dict[str, Path]:
    """Returns each split's file: the one that is `given`, or else the one that the root holds."""
    root, taken = builder.root, {file.resolve() for file in given.values()}
    candidates = [name for name in _json_files(builder) if not taken or (root / name).resolve() not in taken]
    found = with_siblings(_coco_files(builder, candidates), candidates)
    if not found and not given and len(candidates) == 1:
        found = candidates  # Reading it will say what is wrong.
    for_keypoints = iou_type == "keypoints"
    found = [name for name in found if ("keypoint" in stem_of(name).lower()) == for_keypoints] or found
    by_split = find_splits(found)
    if not given and len(found) == 1 and not by_split.keys() & {"", "train"}:
        by_split = {"train": found}
        builder.inform(f"{root / found[0]} is the only COCO file, so it is the whole set, whatever its name.")
    by_split |= {split: [str(file)] for split, file in given.items()}
    chosen = one_file_a_split(builder, by_split, "COCO files", "Choose with data.{split}_annotations=FILE.")
    if not chosen:
        passed_over = builder.ending_in(".json", ".xml", ".csv", ".tsv", ".jsonl", ".txt", ".yaml")
        others = f" These are none of those: {some(passed_over)}." if passed_over else ""
        raise UserError(
            f"No COCO annotation file was found in {root}, and no YOLO, Pascal VOC or LabelMe files or table of boxes."
            f"{others} Name a COCO file with data.train_annotations=FILE."
        )
    return {split or "train": root / name for split, name in chosen.items()} | given


def recognises(listing: Listing) -> bool:
    return bool(_coco_files(listing, _json_files(listing)))


def _json_files(listing: Listing) -> list[str]:
    return [name for name in listing.standalone(".json") if not stem_of(name).startswith(_OTHER_COCO_FILES)]


def _coco_files(listing: Listing, names: list[str]) -> list[str]:
    """Returns those that may be COCO files. It is generous, because a damaged one must be refused, not passed over."""
    named = list(filter(is_split_file, names))
    found = {*files_with(listing, names, _MARK, _SNIFFED_BYTES), *files_with(listing, named, rb"\A(?![^{]*\[)")}
    return [name for name in names if name in found]


class Locator:
    """Finds the images of one annotation file."""

    def __init__(self, file: Path, split: str, root: Path | None, images: Path | None) -> None:
        beside = file.parent
        near = beside.parent if beside.name.lower() in ("annotations", "annotation") else beside
        top = root or near
        groups = [[beside / "images", beside, top / "images", top, beside / "data"]]
        if images:
            groups = [[images]]
        elif root and not file.resolve().is_relative_to(root.resolve()):
            # A file from elsewhere may label the root's images, but its own 1.jpg comes before the root's.
            groups = [[beside / "images", beside, near / "images", near, beside / "data"], [root / "images", root]]
        self._folders: list[Path] = []
        named: list[Path] = []
        for group in groups:
            bases = [base for base in dict.fromkeys(group) if base.is_dir()]
            # A folder named for the split comes first: train2017/, images/val/, CVAT's images/default/.
            inner = [base / name for base in bases for name in contents(base).folders]
            fitting = [folder for folder in inner if folder.name.lower() == file.stem.rpartition("_")[2].lower()]
            fitting += [folder for folder in inner if split_named_in(folder.name) == split]
            self._folders += [*fitting, *(folder / "images" for folder in fitting), *bases]
            named += fitting
        # The search stays inside the split's own folder if it has one, where another split's 1.jpg cannot be.
        own = beside if not images and split_named_in(beside.name) else images or top
        self._finders = [Finder(folder) for folder in [*named[:1], own]]

    def locate(self, written: Names) -> DiskStore:
        """Returns the images of those names. A missing image keeps its name, for the checks to report."""
        names = list(written)
        plain = [name.replace("\\", "/") for name in names]
        finder, most = None, 0
        for folder in dict.fromkeys(self._folders):  # The first that holds the most of them wins.
            if most < len(names) and folder.is_dir():
                hits = sum(os.path.isfile(f"{folder}/{name}") for name in plain)
                finder, most = (Finder(folder), hits) if hits > most else (finder, most)
        if finder and most == len(names):
            return DiskStore(finder.root, Names(posixpath.normpath(name.lstrip("/")) for name in plain))
        finder = finder or next((one for one in self._finders if any(map(one.find, names))), self._finders[-1])
        return DiskStore(finder.root, Names(finder.find(name) or name for name in names))

    def measure(self, name: str) -> tuple[int, int]:
        plain = next((folder / name for folder in self._folders if (folder / name).is_file()), None)
        searched = (finder.root / found for finder in self._finders if (found := finder.find(name)))
        path = plain or next(searched, None)
        return measured(path) if path else (0, 0)
