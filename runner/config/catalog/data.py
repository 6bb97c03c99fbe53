"""The readers."""

from functools import partial

from runner.config import rules
from runner.config.catalog.entry import Entry, IneffectiveKeys
from runner.config.keys import Key, Role, Spelling
from runner.config.rules import boolean, list_of, number, one_of, optional, or_auto, positive, share, whole
from runner.config.schema import POLICIES
from runner.config.tree import Settings, get
from runner.errors import UserError

_PLACE = Key(optional(rules.path), Role.PLACE, Spelling.INPUT_PATH)
_COLUMN = Key(optional(rules.text), spelling=Spelling.TEXT)
_PREPARED = {
    "flip": Key(boolean),
    "transforms": Key(list_of(rules.transform), released=[]),
    "folds": Key(optional(whole(2)), Role.FIXED, released=None),
    "fold": Key(optional(whole(0)), Role.FIXED, released=None),
}
_DECODED = {
    "cache_mb": Key(optional(whole(0)), Role.HARMLESS),
    "pixel_max": Key(optional(whole()), Role.SCORING, released=None),
}
_FILES = {
    "skip_unreadable": Key(boolean),
    "split_by": Key(optional(one_of("content", "path")), open_value=None, released="path"),
    "group_copies": Key(boolean, released=False),
}

_TENSORS = _PREPARED | {"crop_padding": Key(whole(0))}
_PHOTOS = {
    **_PREPARED,
    **_DECODED,
    **_FILES,
    "channels": Key(one_of(1, 3), Role.FIXED),
    "min_crop_area": Key(share),
    "eval_size": Key(optional(whole()), Role.SCORING),
    "eval_crop": Key(or_auto(share), Role.SCORING, open_value="auto"),
    "resize": Key(one_of("crop", "squash", "pad", "auto"), Role.SCORING, open_value="auto", released="crop"),
    "shrink": Key(optional(number(1))),
}
_LABELLED = _PHOTOS | {
    "labels": Key(optional(one_of("single", "multi")), Role.FIXED, open_value=None, released="single")
}
_SHARDS = _LABELLED | {"label_column": _COLUMN}
_TABLE = {
    **_LABELLED,
    "images": _PLACE,
    **dict.fromkeys(["file_column", "label_column", "split_column"], _COLUMN),
    "group_column": Key(optional(rules.text), spelling=Spelling.TEXT, released=None),
}
_OBJECTS = {
    **_PREPARED,
    **_DECODED,
    "max_size": Key(optional(whole()), Role.SCORING),
    "scale_range": Key(list_of(positive, 2, 2)),
    "eval_batch_size": Key(optional(whole()), Role.SCORING),  # a batch's images are padded to one size
}
_BOXES = _OBJECTS | _FILES
_LISTED_BOXES = _BOXES | {"drop_repeats": Key(boolean, released=False)}  # of the formats that are not COCO
_SIGMAS = {"keypoint_sigmas": Key(optional(list_of(positive)), Role.SCORING)}
_BOX_TABLE = {
    **_LISTED_BOXES,
    "images": _PLACE,
    **dict.fromkeys(["file_column", "label_column"], _COLUMN),
    "box_format": Key(one_of("xywh", "xyxy"), Role.SCORING),
}
_COCO = {
    **_BOXES,
    **_SIGMAS,
    **dict.fromkeys(["images", "train_annotations", "val_annotations", "test_annotations"], _PLACE),
}


def _needs_root(settings: Settings) -> None:
    if settings["data"]["root"] is None:
        raise UserError("This data needs data.root=PATH, the place of your images.")


def _needs_datasets(settings: Settings) -> None:
    data = settings["data"]
    for split in ("train", "val", "test"):
        if get(data, f"{split}._target_") is None and (split != "test" or data[split] is not None):
            raise UserError(f"data=custom needs data.{split} to be a node with a _target_ that builds a dataset.")


def _in_memory(settings: Settings) -> IneffectiveKeys:
    data = settings["data"]
    by_sample = data["augment"] in POLICIES or data["transforms"]
    return [(data["workers"] != 0 and not by_sample, "data.workers", "on data that lives in memory")]


def _uncropped(settings: Settings) -> IneffectiveKeys:
    resize = settings["data"]["resize"]
    return [(resize in ("squash", "pad"), "data.eval_crop", f"with data.resize={resize}, which keeps the whole image")]


def _without_files(name: str) -> IneffectiveKeys:
    return [(True, "data.root", f"with data={name}: choose data=image_folder, csv or coco for your own files")]


def _as_they_come(settings: Settings) -> IneffectiveKeys:
    return [(True, "data.augment data.image_size data.val_fraction", "on custom datasets, which are used as they come")]


_reader = partial(Entry, "data")
_tensors = partial(_reader, keys=_TENSORS, labels="class", ineffective=_in_memory, is_small=True)
_boxes = partial(_reader, labels="objects", settle=_needs_root)
_shards = partial(_reader, keys=_SHARDS, labels="class", settle=_needs_root, ineffective=_uncropped)

ENTRIES = [
    _tensors(
        "runner.formats.builtin.digits.digits", "digits", ineffective=lambda s: _in_memory(s) + _without_files("digits")
    ),
    _tensors("runner.formats.builtin.fashion_mnist.fashion_mnist", "fashion_mnist"),
    _tensors("runner.formats.builtin.cifar.cifar10", "cifar10"),
    _tensors("runner.formats.builtin.cifar.cifar100", "cifar100"),
    _reader(
        "runner.formats.folders.image_folder",
        "image_folder",
        _LABELLED,
        "class",
        _needs_root,
        _uncropped,
        format="class folders",
        is_general=True,
    ),
    _reader(
        "runner.formats.tables.label_table.label_table",
        "csv",
        _TABLE,
        "class",
        _needs_root,
        _uncropped,
        format="a table of labels",
    ),
    _reader("runner.formats.boxes.coco.coco", "coco", _COCO, "objects", format="COCO files", is_general=True),
    _boxes("runner.formats.boxes.yolo.yolo", "yolo", _LISTED_BOXES | _SIGMAS, format="YOLO labels"),
    _boxes("runner.formats.boxes.voc.voc", "voc", _LISTED_BOXES, format="Pascal VOC files"),
    _boxes("runner.formats.boxes.labelme.labelme", "labelme", _LISTED_BOXES, format="LabelMe files"),
    _boxes("runner.formats.boxes.box_table.box_table", "box_table", _BOX_TABLE, format="a table of boxes"),
    _shards("runner.formats.shards.webdataset.webdataset", "webdataset", format="WebDataset shards"),
    _shards("runner.formats.shards.parquet.parquet", "parquet", format="Parquet files", extra=("pyarrow", "parquet")),
    _reader(
        "runner.formats.builtin.shapes.shapes",
        "shapes",
        _OBJECTS | {"train_images": Key(whole()), "val_images": Key(whole(0)), "test_images": Key(whole(0))},
        "objects",
        ineffective=lambda settings: _without_files("shapes"),
    ),
    _reader(
        "runner.data.custom.custom_data",
        "custom",
        {"train": Key(rules.anything), "val": Key(rules.anything, Role.SCORING), "test": Key(rules.anything)},
        "class",
        _needs_datasets,
        _as_they_come,
        as_given=True,
        shareable=False,  # a user's dataset may keep state
    ),
]

# A reader of the user's own takes the keys that say how to present its kind of label.
OWN_READERS = {
    "class": _reader("", "_photos", _PHOTOS, "class"),
    "objects": _reader("", "_objects", _OBJECTS | _FILES, "objects"),
}
