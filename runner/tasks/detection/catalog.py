"""The keys and entries of detection: its readers, its model families and its task. This imports no torch."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from runner.config.data_keys import POLICIES, CountOrAuto, DecodedKeys, FileKeys, without_files
from runner.config.entries import ModelFamily, Reader, TaskEntry
from runner.config.keys import (
    AnyReader,
    Fixed,
    Harmless,
    IneffectiveKeys,
    Name,
    Open,
    Place,
    Scoring,
    SelectsData,
    Trait,
)
from runner.config.model_keys import TRANSFORMERS, HubKeys, ModelKeys, Options
from runner.config.task_keys import TaskKeys
from runner.config.tree import Settings
from runner.config.values import (
    BelowOne,
    Count,
    ListOf,
    Numeric,
    OpenFraction,
    Pair,
    Positive,
    Text,
    Whole,
    Word,
    described,
)
from runner.errors import UserError

if TYPE_CHECKING:
    from runner.config.schema import Config

Sigmas = Scoring[ListOf[Positive] | None]
_Tile = Numeric[Annotated[int, Field(ge=16)]] | Word[Literal["auto", "none"]]


class ObjectData(DecodedKeys):
    """The keys of every reader of objects derive from these."""

    one_shape = False

    max_size: AnyReader[Scoring[Count | None]]
    tile: AnyReader[Fixed[Annotated[_Tile, described("a side of at least 16 pixels, none or auto"), Open("auto")]]]
    scale_range: Pair[Positive]
    eval_batch_size: AnyReader[Scoring[Count | None]]  # A batch's images are padded to one size.

    def image_bytes(self) -> float:
        return 3 * self.side * (self.max_size or self.side * 5 // 3) * max(self.scale_range) ** 2

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        tiled = (isinstance(self.tile, int), "data.max_size sampler.group_by_aspect", "with data.tile")
        return [*super().ineffective(config), tiled]

    def from_the_task(self, config: "Config") -> Settings:
        return {"iou_type": config.node("task").get("iou_type") or "bbox"}


class ShapesKeys(ObjectData):
    train_images: SelectsData[Count]
    val_images: SelectsData[Whole]
    test_images: SelectsData[Whole]

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        return super().ineffective(config) + without_files("shapes")


class ObjectFileKeys(ObjectData, FileKeys):
    drop_repeats: SelectsData[Annotated[bool, Trait.BY_FINGERPRINT]]
    unlabelled: SelectsData[Word[Literal["empty", "skip", "usual"]] | None]


class CocoKeys(ObjectFileKeys):
    train_annotations: Place
    val_annotations: Place
    test_annotations: Place
    images: Place
    keypoint_sigmas: Sigmas


class BoxListKeys(ObjectFileKeys):
    """The keys of the formats that are not COCO's."""

    def check(self, config: "Config") -> None:
        super().check(config)
        self.require_root()


class YoloKeys(BoxListKeys):
    keypoint_sigmas: Sigmas


class BoxTableKeys(BoxListKeys):
    images: Place
    file_column: SelectsData[Name]
    label_column: SelectsData[Name]
    box_format: SelectsData[Scoring[Word[Literal["xywh", "xyxy"]]]]


class DetectorKeys(ModelKeys):
    """The keys of every family of detectors derive from these."""

    @property
    def iou_type(self) -> str:
        """What the model predicts."""
        return "bbox"


class HubDetectorKeys(DetectorKeys, HubKeys):
    loss: Word[Literal["authors", "transformers"]]
    multiscale: BelowOne


class TorchvisionDetectorKeys(DetectorKeys):
    name: Text
    options: Options

    @property
    def iou_type(self) -> str:
        return _predicted_by(self.name)

    def check(self, config: "Config") -> None:
        alone = config.data.batch_size == config.trainer.ranks * config.trainer.micro_batches
        if "ssdlite" in self.name and alone and config.trainer.freeze_bn in ("none", "auto"):
            raise UserError(
                "SSDLite's BatchNorm needs two images in a micro-batch. Raise data.batch_size, or set "
                "trainer.freeze_bn=stats."
            )


class PyramidKeys(DetectorKeys):
    detector: Word[Literal["fasterrcnn", "retinanet", "fcos", "maskrcnn", "keypointrcnn"]]
    backbone: Text
    fpn_channels: Count
    head_width: Count
    min_stride: Numeric[Literal[4, 8]]
    box_voting: Scoring[OpenFraction | None]
    options: Options

    @property
    def iou_type(self) -> str:
        return _predicted_by(self.detector)

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        is_one_stage = not self.detector.endswith("rcnn")
        return [*super().ineffective(config), (is_one_stage, "model.box_voting", f"in {self.detector}")]


def _predicted_by(architecture: str) -> str:
    return "segm" if architecture.startswith("mask") else "keypoints" if architecture.startswith("keypoint") else "bbox"


class DetectionKeys(TaskKeys):
    iou_type: SelectsData[Scoring[Annotated[Word[Literal["bbox", "segm", "keypoints"]] | None, Trait.DERIVED]]]
    evaluator: Harmless[Word[Literal["auto", "pycocotools", "hotcoco"]]]
    pictures: Harmless[Whole]
    max_detections: Scoring[CountOrAuto]
    cross_fit_thresholds: Scoring[bool]

    def implied(self, config: "Config") -> Settings:
        values = {}
        if config.trainer.clip.mode == "auto":
            # A detector's first gradients are so large that an lr which suits its later ones diverges.
            values["trainer.clip.mode"] = "norm"
        if self.iou_type is None and "iou_type" in config.node("task"):  # A subclass need not have the key.
            values["task.iou_type"] = config.model.iou_type if isinstance(config.model, DetectorKeys) else "bbox"
        return values

    def check(self, config: "Config") -> None:
        if config.data.augment in POLICIES:
            raise UserError(
                f"data.augment={config.data.augment} turns and shears images, and cannot move boxes with them. "
                "Use strong, or name transforms in data.transforms."
            )
        if config.trainer.probe:
            raise UserError("trainer.probe is for classification. param_groups.freeze=[backbone] freezes a detector's.")
        model = config.model
        if isinstance(model, DetectorKeys) and config.entries.task.is_builtin and self.iou_type != model.iou_type:
            raise UserError(
                f"task.iou_type={self.iou_type} does not fit a model that predicts {model.iou_type}. Leave it null."
            )
        metrics = rf"(bbox|{self.iou_type})_(A[PR](50|75|s|m|l|1|10|100)?|AP/.+)"
        self.check_monitor(config, metrics, "val/bbox_AP, val/bbox_AP50")


_BOXES = "runner.formats.boxes"

# No detector has a fixed graph, because a batch with no object skips a head.
ENTRIES = [
    Reader(file="_object_files", keys=ObjectFileKeys, shareable=False),
    Reader(f"{_BOXES}.coco.coco", "coco", CocoKeys, format="COCO files", is_general=True),
    Reader(f"{_BOXES}.yolo.yolo", "yolo", YoloKeys, format="YOLO labels"),
    Reader(f"{_BOXES}.voc.voc", "voc", BoxListKeys, format="Pascal VOC files"),
    Reader(f"{_BOXES}.labelme.labelme", "labelme", BoxListKeys, format="LabelMe files"),
    Reader(f"{_BOXES}.box_table.box_table", "box_table", BoxTableKeys, format="a table of boxes"),
    Reader("runner.formats.builtin.shapes.shapes", "shapes", ShapesKeys),
    ModelFamily(
        "runner.models.detr.huggingface_detector",
        "huggingface_detector",
        HubDetectorKeys,
        describe="runner.models.detr.describe_detector",
        extra=TRANSFORMERS,
        channels_last=True,
    ),
    ModelFamily(
        "runner.models.detectors.torchvision_detector",
        "torchvision_detector",
        TorchvisionDetectorKeys,
        describe="runner.models.detectors.describe_torchvision_detector",
        channels_last=True,
        shaped_by_weights=lambda model: True,  # They choose FrozenBatchNorm and its eps, and SSDLite's tail.
    ),
    ModelFamily(
        "runner.models.detectors.backbone_detector",
        "timm_detector",
        PyramidKeys,
        describe="runner.models.backbones.describe_backbone",
        channels_last=True,
    ),
    TaskEntry(
        "runner.tasks.detection.task.Detection",
        "detection",
        DetectionKeys,
        readers=ObjectData,
        models=DetectorKeys,
        recipe="detect",
        purpose="find its objects",
    ),
]
