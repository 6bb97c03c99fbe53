"""Turns what any reader of boxes has found into COCO's records, so that all get COCO's checks, repairs and scores."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from runner.coco.json_file import collector_paused
from runner.coco.reading import parse_coco
from runner.coco.scoring import check_sigmas
from runner.data.images import UnreadableImage, upright_size
from runner.data.listing import grouped
from runner.data.splits import Source, Split, sorted_classes
from runner.data.stores import DiskStore, ImageFile, Store
from runner.errors import UserError
from runner.formats.boxes.unlabelled import Usual, count_as_empty
from runner.formats.builder import SourceBuilder
from runner.formats.class_names import doubt_near_twins, refuse_near_twins
from runner.formats.index_cache import cached
from runner.formats.split_finding import settled_splits
from runner.formats.tables.group_column import GroupCells, assign_groups
from runner.tasks.detection.split import ObjectSplit

# It is a COCO annotation with a `label` in place of its ids, and with a `_place` that messages name it by.
Annotation = dict[str, Any]

ROTATED = "rotated box(es) are read as their upright hulls"
NO_IMAGE = "label file(s) have no image, and are left out"


class LabelledImage(msgspec.Struct, array_like=True):
    file: str
    split: str | None
    size: Sequence[float]  # the width and height, or zeros if they are to be measured
    objects: list[Annotation]
    group_cells: GroupCells = {}
    usual: Usual | None = None  # It is set if the labels say nothing about the image.


def unlabelled_image(file: str, split: str | None, usual: Usual) -> LabelledImage:
    return LabelledImage(file, split, (0, 0), [], usual=usual)


def annotation(place: str, label: str, box: list[float], **more: Any) -> Annotation:
    return {"_place": place, "label": label, "bbox": box, **more}


def measured(file: ImageFile) -> tuple[int, int]:
    try:
        return upright_size(file)
    except UnreadableImage:
        return 0, 0  # The checks report that.


class BoxBuilder(SourceBuilder):
    """A reader appends to `labelled`, and sets the other attributes if its format states them."""

    def __init__(self, root: str | Path) -> None:
        super().__init__(root)
        self.labelled: list[LabelledImage] = []
        self.classes: list[str] | None = None  # If there is no list, the classes are the sorted labels.
        self.keypoints: list[str] = []
        self.twins: list[int] | None = None  # each keypoint's twin in a mirror
        self.group_column: str | None = None
        self.may_be_cached = True

    def objects(self) -> Iterator[Annotation]:
        return (one for image in self.labelled for one in image.objects)

    def size_of(self, image: str) -> tuple[int, int]:
        return measured(Path(self.path(image)))

    def read_once(self, read: Callable[[], None], files: Iterable[str], options: object) -> None:
        """Calls `read`, or takes its images and notes from the cache if the `files` and `options` are unchanged."""

        def result() -> Any:
            read()
            return self.labelled, self.notes

        name, kind = (type(self).__name__, str(self.root)), tuple[list[LabelledImage], dict[str, list[str]]]
        key = options, self.notes
        self.labelled, self.notes = cached(name, files, result, kind, key, lambda: self.may_be_cached)

    def parsed(
        self,
        iou_type: str,
        drop_repeats: bool,
        unlabelled: str | None,
        sigmas: Sequence[float] | None = None,
        stores: Mapping[str, Store] | None = None,
    ) -> Source:
        """Makes the splits and finishes. `stores` holds each split's images if they are not files."""
        self._settle_unlabelled(unlabelled)
        if drop_repeats:
            self._drop_repeats()
        splits = self._splits()
        if iou_type == "keypoints" and not self.keypoints:
            raise UserError(f"The labels in {self.root} have no keypoints. Choose a model for boxes or masks.")
        ids, cells = self._class_ids(splits), {}
        for name, images in splits.items():
            with collector_paused():
                ordered = images if stores else sorted(images, key=lambda image: image.file)
                document = _coco_document(ordered, ids, self.keypoints)
                read = parse_coco(document, f"{self.root} ({name})", iou_type, self.size_of)
            self.source.problems += read.problems
            cells[name] = [image.group_cells for image in ordered]
            if name == "test" and not read.counts["annotations"]:
                self.inform("The test images have no labels, so they are not scored.")
            else:
                store = stores[name] if stores else DiskStore(self.folder, read.annotations.files)
                self.add(name, ObjectSplit(read.annotations, store, sigmas, self.twins), read.counts)
        assign_groups(self.source, self.group_column, cells)
        return self.finish()

    def _settle_unlabelled(self, setting: str | None) -> None:
        """Keeps or drops the images that the labels say nothing about."""
        with_labels = {image.file for image in self.labelled if not image.usual}
        # What one table lacks may be in another.
        self.labelled = [image for image in self.labelled if image.usual != "skip" or image.file not in with_labels]
        by_split, skipped = grouped(self.labelled, lambda image: image.split or ""), set()
        if "train" in by_split:  # Then the images in no split are left out in any case.
            stray = [image for image in by_split.pop("", []) if image.usual]
            skipped |= set(map(id, stray))
            if stray:
                self.inform(f"{len(stray):,} image(s) have no labels and no split, and are left out.")
        for split, images in by_split.items():
            for usual in dict.fromkeys(image.usual for image in images if image.usual):
                own = [image for image in images if image.usual == usual]
                if not count_as_empty(self, setting, split or "train", [one.file for one in own], len(images), usual):
                    skipped |= set(map(id, own))
        self.labelled = [image for image in self.labelled if id(image) not in skipped]

    def _drop_repeats(self) -> None:
        """Keeps one of the objects that are written twice, since a second, equal box could never be found."""
        repeats: dict[str, None] = {}
        for image in self.labelled:
            if len({tuple(one["bbox"]) for one in image.objects}) < len(image.objects):
                kept: dict[str, Annotation] = {}
                for one in image.objects:
                    content = repr([one.get(key) for key in ("label", "bbox", "iscrowd", "segmentation", "keypoints")])
                    if kept.setdefault(content, one) is not one:
                        repeats[one["_place"]] = None
                image.objects = list(kept.values())
        self.note("object(s) repeat an earlier one of their image, and are left out", *repeats)

    def _splits(self) -> dict[str, list[LabelledImage]]:
        by_split = grouped(self.labelled, lambda image: image.split or "")
        splits = settled_splits(self, by_split, lambda image: image.file)
        if not splits:
            notes = [problem.message for problem in self.finish().problems]
            raise UserError("\n".join([f"{self.root} has no image with labels.", *notes]))
        files = {name: {image.file for image in own} for name, own in splits.items()}
        for name, other in [("val", "train"), ("test", "train"), ("test", "val")]:
            if name in splits and other in splits and files[name] == files[other]:
                del splits[name]
                self.inform(f"The {name} split is the same as {other}, so it is not used.")
        return splits

    def _class_ids(self, splits: dict[str, list[LabelledImage]]) -> dict[str, int]:
        """Counts from 0 in a set that lists its classes, as its own files do, and otherwise from 1."""
        used = {one["label"]: one["_place"] for own in splits.values() for image in own for one in image.objects}
        if self.classes:
            doubt_near_twins(self, (name for name in self.classes if name in used))
            return {name: number for number, name in enumerate(self.classes)}
        refuse_near_twins((label, f"{self.folder}/{place}") for label, place in used.items())
        return {name: number for number, name in enumerate(sorted_classes(used), 1)}


def _coco_document(images: list[LabelledImage], class_ids: dict[str, int], keypoints: list[str]) -> dict[str, Any]:
    records, annotations = [], []
    for index, image in enumerate(images):
        records.append({"id": index, "file_name": image.file, "width": image.size[0], "height": image.size[1]})
        for one in image.objects:  # They are changed in place, since there may be millions.
            one["image_id"], one["category_id"] = index, class_ids[one["label"]]
        annotations += image.objects
    categories = [{"id": number, "name": name, "keypoints": keypoints} for name, number in class_ids.items()]
    return {"images": records, "annotations": annotations, "categories": categories}


def check_keypoints(builder: SourceBuilder, split: Split, flip: bool) -> None:
    assert isinstance(split, ObjectSplit)
    if names := split.annotations.keypoint_names:
        if note := check_sigmas(split.sigmas, len(names), "data.keypoint_sigmas"):
            builder.inform(note)
        if flip and split.keypoint_twins() is None:
            builder.inform("The keypoints' names do not pair up as left and right, so images are never flipped.")
