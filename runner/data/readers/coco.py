"""Finds a COCO data set's annotation files and images."""

import re
from collections.abc import Sequence
from pathlib import Path

from runner.coco.reading import read_coco
from runner.data.listing import Finder, entries
from runner.data.objects import ObjectSplit
from runner.data.readers.boxes import keypoint_notes, measured
from runner.data.readers.survey import Survey, split_of
from runner.data.splits import SPLIT_NAMES, Source, split_named_in
from runner.data.stores import DiskStore
from runner.errors import Problem, UserError, some
from runner.packed import Names

_OTHER_COCO_FILES = ("captions_", "panoptic_", "stuff_", "image_info_")
_SNIFFED_BYTES = 2**23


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
        files = _discover(base, files, iou_type, source.problems)
    if not files:
        raise UserError("data=coco needs data.root=PATH, or data.train_annotations=FILE.")
    if images and not Path(images).is_dir():
        raise UserError(f"data.images={images} is not a folder.")

    for split in (name for name in given if name in files):
        locator = _Locator(files[split], split, base, Path(images) if images else None)
        read = read_coco(files[split], iou_type, locator.measure)
        source.problems += read.problems
        if split == "test" and not read.counts["annotations"]:
            source.problems.append(Problem("warning", f"{files[split]} has no annotations, so it is not scored."))
            continue
        folder, names = locator.locate(read.annotations.files)
        source.problems += _repeated_images(files[split], read.annotations.files, names)
        source.splits[split] = ObjectSplit(read.annotations, DiskStore(folder, names), keypoint_sigmas)
        source.counts[split] = read.counts
        if split == "train" or len(files) == 1:
            source.problems += keypoint_notes(read.annotations.keypoint_names, keypoint_sigmas)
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


def _discover(root: Path, given: dict[str, Path], iou_type: str, problems: list[Problem]) -> dict[str, Path]:
    taken = {file.resolve() for file in given.values()}
    candidates = [file for file in _json_files(root, depth=2) if file.resolve() not in taken]
    found = [file for file in candidates if _looks_like_coco(file)] or (
        [] if given or len(candidates) > 1 else candidates
    )
    fitting = [file for file in found if ("keypoint" in file.name.lower()) == (iou_type == "keypoints")]
    by_split: dict[str | None, list[Path]] = {}
    for file in fitting or found:
        by_split.setdefault(_split_of(file.relative_to(root)), []).append(file)
    if "train" not in by_split and "train" not in given and None in by_split:
        by_split["train"] = by_split.pop(None)
    if not given and len(fitting or found) == 1 and "train" not in by_split:
        by_split = {"train": fitting or found}
        message = f"{by_split['train'][0]} is the only COCO file, so it is taken as the whole set, whatever its name."
        problems.append(Problem("warning", message))
    if unplaced := by_split.pop(None, None):
        problems.append(
            Problem(
                "warning", f"These COCO files are not named train, val or test, and are left out: {some(unplaced)}."
            )
        )

    files = dict(given)
    for split, options in by_split.items():
        if split not in given and len(options) > 1:
            listed = "".join(f"\n  {option}" for option in options)
            raise UserError(
                f"{root} has several COCO files that could be the {split} split:{listed}\nChoose with "
                f"data.{split}_annotations=FILE."
            )
        files.setdefault(str(split), options[0])
    if not files:
        others = f" These do not look like one: {some(candidates)}." if candidates else ""
        raise UserError(
            f"No COCO annotation file was found in {root}.{others} Name it with data.train_annotations=FILE."
        )
    return files


def _json_files(folder: Path, depth: int) -> list[Path]:
    found = []
    for entry in entries(folder):
        if entry.name.lower().endswith(".json") and not entry.name.startswith(_OTHER_COCO_FILES) and entry.is_file():
            found.append(Path(entry.path))
        elif depth and entry.is_dir():
            found += _json_files(Path(entry.path), depth - 1)
    return found


def _looks_like_coco(file: Path) -> bool:
    """Generous: a damaged file must be read and refused, not passed over."""
    with file.open("rb") as stream:
        start = stream.read(_SNIFFED_BYTES).replace(b"\0", b"")
    if file.stem.lower() in SPLIT_NAMES and not start.lstrip().startswith(b"["):
        return True
    return bool(re.search(rb'"(images|annotations|categories)"\s*:\s*[\[{]', start))


def _split_of(relative: Path) -> str | None:
    return split_named_in(relative.stem) or split_of(relative)


def recognises(survey: Survey) -> bool:
    return any(map(_looks_like_coco, survey.files(".json")))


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
            inner = [Path(entry.path) for base in bases for entry in entries(base) if entry.is_dir()]
            fitting = [folder for folder in inner if folder.name.lower() == file.stem.rpartition("_")[2].lower()]
            fitting += [folder for folder in inner if split_named_in(folder.name) == split]
            self._folders += [*fitting, *(folder / "images" for folder in fitting), *bases]
            named += fitting
        # The search stays inside the split's own folder if it has one, where another split's 1.jpg cannot be.
        own = beside if not images and split_named_in(beside.name) else images or top
        self._finders = [Finder(folder) for folder in [*named[:1], own]]

    def locate(self, written: Names) -> tuple[Path, Names]:
        """A folder, and each image's name in it. A missing image keeps its name, for the checks to report."""
        probes = [written[i].replace("\\", "/") for i in range(0, len(written), 1 + len(written) // 16)]
        hits = [sum((folder / name).is_file() for name in probes) for folder in self._folders]
        finder = Finder(self._folders[hits.index(max(hits))]) if any(hits) else None
        finder = finder or next((f for f in self._finders if any(map(f.find, probes))), self._finders[-1])
        return finder.root, Names(finder.find(written[i]) or written[i] for i in range(len(written)))

    def measure(self, name: str) -> tuple[int, int]:
        plain = next((folder / name for folder in self._folders if (folder / name).is_file()), None)
        searched = (finder.root / found for finder in self._finders if (found := finder.find(name)))
        path = plain or next(searched, None)
        return measured(path) if path else (0, 0)
