"""The model families."""

from functools import partial

from runner.config import rules
from runner.config.catalog.entry import Entry, rank_count
from runner.config.keys import Key, Spelling
from runner.config.rules import list_of, number, one_of, whole
from runner.config.tree import Settings
from runner.errors import UserError

_PRETRAINED = {"pretrained": Key(rules.pretrained, spelling=Spelling.TEXT, open_value=True)}
_SMALL = _PRETRAINED | {"widths": Key(list_of(whole(), 1)), "dropout": Key(number(0, 1))}
_OPTIONS = _PRETRAINED | {"options": Key(rules.mapping)}
_NAMED = _OPTIONS | {"name": Key(rules.text)}
_ON_THE_HUB = _OPTIONS | {
    "name": Key(rules.name_or_folder),
    "revision": Key(rules.optional(rules.text), spelling=Spelling.TEXT, open_value=None),
}
_TRANSFORMERS = ("transformers", "huggingface")
_PYRAMID = _OPTIONS | {
    "detector": Key(one_of("fasterrcnn", "retinanet", "fcos", "maskrcnn", "keypointrcnn")),
    "backbone": Key(rules.text),
    "fpn_channels": Key(whole()),
    "head_width": Key(whole()),
    "min_stride": Key(one_of(4, 8)),
}


def _iou_type(architecture: str) -> str:
    return "segm" if architecture.startswith("mask") else "keypoints" if architecture.startswith("keypoint") else "bbox"


def _settle_small_cnn(settings: Settings) -> None:
    depth, widths = settings["model"]["depth"], settings["model"]["widths"]
    if isinstance(depth, list) and len(depth) != len(widths):
        raise UserError(
            f"model.depth lists {len(depth)} stage(s), but model.widths lists {len(widths)}. "
            "Give a depth for each stage, or one number for all."
        )


def _settle_torchvision_detector(settings: Settings) -> None:
    name, trainer = settings["model"]["name"], settings["trainer"]
    alone = settings["data"]["batch_size"] == rank_count(settings) * trainer["accumulate"]
    if "ssdlite" in name and alone and trainer["freeze_bn"] == "none":
        raise UserError(
            "SSDLite's BatchNorm needs two images in a micro-batch. Raise data.batch_size, or set "
            "trainer.freeze_bn=stats."
        )


_model = partial(Entry, "model")

ENTRIES = [
    _model(
        "runner.models.small.small_cnn",
        "small_cnn",
        _SMALL | {"depth": Key(rules.one_or_list_of(whole()))},
        "class",
        _settle_small_cnn,
        is_small=True,
    ),
    _model("runner.models.small.mlp", "mlp", _SMALL, "class", is_small=True, channels_last=False),
    _model(
        "runner.models.classifiers.torchvision_classifier",
        "torchvision",
        _NAMED,
        "class",
        shaped_by_weights=lambda node: node["name"] in ("googlenet", "inception_v3"),  # they transform their input
    ),
    _model("runner.models.classifiers.timm_classifier", "timm", _NAMED, "class"),
    _model(
        "runner.models.huggingface.huggingface_classifier",
        "huggingface",
        _ON_THE_HUB,
        "class",
        extra=_TRANSFORMERS,
        fixed_graph=False,  # some drop whole layers at random
    ),
    _model(
        "runner.models.detr.huggingface_detector",
        "huggingface_detector",
        _ON_THE_HUB,
        "objects",
        extra=_TRANSFORMERS,
        predicts=lambda node: "bbox",
        fixed_graph=False,
    ),
    _model(
        "runner.models.detectors.torchvision_detector",
        "torchvision_detector",
        _NAMED,
        "objects",
        _settle_torchvision_detector,
        predicts=lambda node: _iou_type(node["name"]),
        shaped_by_weights=lambda node: True,  # FrozenBatchNorm and its eps, and SSDLite's tail
        fixed_graph=False,  # a batch with no object skips a head
        released_file="fasterrcnn_mobilenet_v3_large_320_fpn",
    ),
    _model(
        "runner.models.detectors.backbone_detector",
        "timm_detector",
        _PYRAMID,
        "objects",
        predicts=lambda node: _iou_type(node["detector"]),
        fixed_graph=False,  # a batch with no object skips a head
        released_file="fasterrcnn_resnet18",
    ),
]
