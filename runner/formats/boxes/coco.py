"""Finds a COCO data set's annotation files and images."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from runner.coco.reading import read_coco
from runner.data.listing import Listing, contents, stem_of
from runner.data.objects import ObjectSplit
from runner.data.splits import Source
from runner.data.stores import DiskStore
from runner.errors import Problem, UserError, some
from runner.formats.boxes.records import keypoint_notes, measured
from runner.formats.class_names import near_twin_notes
from runner.formats.finder import Finder
from runner.formats.foreign_formats import files_with
from runner.formats.split_finding import SPLIT_NAMES, find_splits, one_file_a_split, split_named_in, with_siblings
from runner.packed import Names

_OTHER_COCO_FILES = ("captions_", "panoptic_", "stuff_", "image_info_")
_SNIFFED_BYTES = 2**23
_MARK = rb'(?s)\A(?![^{]*\[).*?"(images|annotations|categories)"\s*:\s*[\[{]'


def coco(
    root: str | None,
    train_annotations: str | None,
    val_annotations: str | None,
    test_annotations: str | None,
    images: str | None,
    keypoint_sigmas: Sequence[float] | None,
    iou_type: str,
) -> Source:
    source = Source({})
    given = {"train": train_annotations, "val": val_annotations, "test": test_annotations}
    base = Path(root) if root else None
    if base and base.is_file():
        given["train"], base = given["train"] or str(base), None
    files = {split: Path(file) for split, file in given.items() if file}
    if base and not base.is_dir():
        raise UserError(f"data.root={root} does not exist.")
    if base:
        files = label_files(base, files, iou_type, source.problems)
    if not files:
        raise UserError("data=coco needs data.root=PATH, or data.train_annotations=FILE.")
    if images and not Path(images).is_dir():
        raise UserError(f"data.images={images} is not a folder.")

    for split in (name for name in given if name in files):
        locator = _Locator(files[split], split, base, Path(images) if images else None)
        read = read_coco(files[split], iou_type, locator.measure)
        source.problems += read.problems
        source.label_files.append(files[split])
        if split == "test" and not read.counts["annotations"]:
            source.problems.append(Problem("warning", f"{files[split]} has no annotations, so it is not scored."))
            continue
        folder, names = locator.locate(read.annotations.files)
        source.problems += _repeated_images(files[split], read.annotations.files, names)
        source.splits[split] = ObjectSplit(read.annotations, DiskStore(folder, names), keypoint_sigmas)
        source.counts[split] = read.counts
        if split == "train" or len(files) == 1:
            source.problems += keypoint_notes(read.annotations.keypoint_names, keypoint_sigmas)
            source.problems += near_twin_notes(read.annotations.classes)
    skeletons = {tuple(split.details().get("keypoints", ())) for split in source.splits.values()}
    if len(skeletons) > 1:
        raise UserError(
            f"The keypoints differ between {some(list(files.values()))}. Every split needs the same ones, in one order."
        )
    return source


def _repeated_images(file: Path, written: Names, found: Names) -> list[Problem]:
    first: dict[str, int] = {}
    repeated = []
    for index in range(len(found)):
        twin = first.setdefault(found[index], index)
        if twin != index and written[twin].replace("\\", "/") != written[index].replace("\\", "/"):
            raise UserError(
                f"{file}: {written[twin]!r} and {written[index]!r} both lead to {found[index]}. Is one of them missing?"
            )
        repeated += [found[index]] if twin != index else []
    message = (
        f"{file}: {len(repeated)} image record(s) repeat a file under another id: {some(repeated)}. Each counts as an "
        "image of its own, on which the other's objects are background. Give a file one id."
    )
    return [Problem("warning", message)] if repeated else []


def label_files(root: Path, given: dict[str, Path], iou_type: str, problems: list[Problem]) -> dict[str, Path]:
    """Returns each split's file: the one that is `given`, or else the one that the root holds."""
    listing, taken = Listing(root), {file.resolve() for file in given.values()}
    candidates = [name for name in _json_files(listing) if not taken or (root / name).resolve() not in taken]
    found = with_siblings(_coco_files(listing, candidates), candidates)
    if not found and not given and len(candidates) == 1:
        found = candidates  # so that reading it says what is wrong
    found = [
        name for name in found if ("keypoint" in name.rpartition("/")[2].lower()) == (iou_type == "keypoints")
    ] or found
    by_split = find_splits(found)
    if not given and len(found) == 1 and not by_split.keys() & {"", "train"}:
        by_split = {"train": found}
        message = f"{root / found[0]} is the only COCO file, so it is taken as the whole set, whatever its name."
        problems.append(Problem("warning", message))
    by_split |= {split: [str(file)] for split, file in given.items()}
    chosen = one_file_a_split(by_split, root, "COCO files", "Choose with data.{split}_annotations=FILE.", problems)
    if not chosen:
        passed_over = listing.ending_in(".json", ".xml", ".csv", ".tsv", ".jsonl", ".txt", ".yaml")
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
    """It is generous, because a damaged file must be read and refused, not passed over."""
    named = [name for name in names if stem_of(name).lower() in SPLIT_NAMES]
    found = {*files_with(listing, names, _MARK, _SNIFFED_BYTES), *files_with(listing, named, rb"\A(?![^{]*\[)")}
    return [name for name in names if name in found]


class _Locator:
    """Finds the images of one annotation file."""

    def __init__(self, file: Path, split: str, root: Path | None, images: Path | None) -> None:
        beside = file.parent
        near = beside.parent if beside.name.lower() in ("annotations", "annotation") else beside
        top = root or near
        groups = [[beside / "images", beside, top / "images", top, beside / "data"]]
        if root and not file.resolve().is_relative_to(root.resolve()):
            # A file from elsewhere may label the root's images, but its own 1.jpg comes before the root's.
            groups = [[beside / "images", beside, near / "images", near, beside / "data"], [root / "images", root]]
        self._folders: list[Path] = []
        named: list[Path] = []
        for group in [[images]] if images else groups:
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

    def locate(self, written: Names) -> tuple[Path, Names]:
        """Returns a folder, and each image's name in it. A missing image keeps its name, for the checks to report."""
        names = list(written)
        plain = [name.replace("\\", "/") for name in names]
        finder, most = None, 0
        for folder in dict.fromkeys(self._folders):  # the first that holds the most of them
            if most < len(names) and folder.is_dir():
                hits = sum(os.path.isfile(f"{folder}/{name}") for name in plain)
                finder, most = (Finder(folder), hits) if hits > most else (finder, most)
        if finder and most == len(names):
            return finder.root, Names(posixpath.normpath(name.lstrip("/")) for name in plain)
        finder = finder or next((one for one in self._finders if any(map(one.find, names))), self._finders[-1])
        return finder.root, Names(finder.find(name) or name for name in names)

    def measure(self, name: str) -> tuple[int, int]:
        plain = next((folder / name for folder in self._folders if (folder / name).is_file()), None)
        searched = (finder.root / found for finder in self._finders if (found := finder.find(name)))
        path = plain or next(searched, None)
        return measured(path) if path else (0, 0)
