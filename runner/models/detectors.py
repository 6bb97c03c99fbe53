"""torchvision's detectors by name, and its detector classes on a pyramid over any backbone."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from runner.errors import UserError, nearest
from runner.models.backbones import Pyramid, make_body
from runner.models.box_voting import vote_on_boxes
from runner.models.classifiers import torchvision_state, weights_member
from runner.models.weights import Description, Normalisation, State, Weights, file_weights, with_weights

# These builders set FrozenBatchNorm's eps to 0 for their first COCO weights, which were trained so.
_ZERO_EPS = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "keypointrcnn_resnet50_fpn", "retinanet_resnet50_fpn")
_BACKBONES = {"vgg": models.VGG16_Weights, "mobilenet": models.MobileNet_V3_Large_Weights}
_CLASSES = {
    "fasterrcnn": detection.FasterRCNN,
    "maskrcnn": detection.MaskRCNN,
    "keypointrcnn": detection.KeypointRCNN,
    "retinanet": detection.RetinaNet,
    "fcos": detection.FCOS,
}


def torchvision_detector(
    name: str, pretrained: bool | str, options: dict[str, Any], num_classes: int, num_keypoints: int
) -> nn.Module:
    arguments = {"num_classes": num_classes + 1}
    if name.startswith("keypoint"):
        arguments["num_keypoints"] = num_keypoints
    arguments |= options
    weights, backbone, whole = _detector_weights(name, pretrained, arguments)
    with _no_download(), _refusing_options(name, options):
        model = models.get_model(name, weights_backbone=backbone, **arguments)
    _refuse_unused_options(type(model), options, {"trainable_backbone_layers"})
    if whole is not None and whole.name == "COCO_V1" and name in _ZERO_EPS:
        for module in model.modules():
            if isinstance(module, FrozenBatchNorm2d):
                module.eps = 0.0
    _fix_pooling_scales(model, [32, 32] if "mobilenet" in name else [4, 8, 16, 32])
    return with_weights(_without_resizing(model), weights)


def describe_torchvision_detector(name: str, pretrained: bool | str) -> Description:
    return Description.of(_detector_weights(name, pretrained, {})[0])


def _detector_weights(name: str, pretrained: bool | str, arguments: dict[str, Any]) -> tuple[Weights | None, Any, Any]:
    """Returns the weights to load, and torchvision's members for the backbone and the whole, which shape the model."""
    known = models.list_models(detection)
    if name not in known:
        raise UserError(f"torchvision has no detector {name!r}.{nearest(name, known)} It has: {', '.join(known)}.")
    if not pretrained:
        return None, None, None
    backbones: Any = next((kind for word, kind in _BACKBONES.items() if word in name), models.ResNet50_Weights)
    from_file = file_weights(pretrained, normalised=False)
    if from_file is None and "IMAGENET" in str(pretrained).upper():
        backbone = weights_member(backbones, str(pretrained), f"The backbone of {name}")
        fetch = partial(torchvision_state, name, weights_backbone=backbone, **arguments)
        return Weights(str(backbone), fetch, None, "backbone."), backbone, None
    wanted = "DEFAULT" if from_file or pretrained is True else str(pretrained)
    whole = weights_member(models.get_model_weights(name), wanted, name)
    _background, *classes = whole.meta["categories"]
    weights = from_file or Weights(str(whole), partial(torchvision_state, name, weights=whole), None, classes=classes)
    # SSDLite's COCO weights are for the shorter tail that it builds when given no backbone weights.
    return weights, None if name.startswith("ssdlite") else backbones.DEFAULT, whole


def backbone_detector(
    detector: str,
    backbone: str,
    pretrained: bool | str,
    fpn_channels: int,
    head_width: int,
    min_stride: int,
    options: dict[str, Any],
    num_classes: int,
    num_keypoints: int,
    box_voting: float | None = None,
) -> nn.Module:
    two_stage = detector.endswith("rcnn")
    strides = [stride for stride in (4, 8, 16, 32) if stride >= (min_stride if two_stage else 8)]
    body, weights = make_body(backbone, pretrained, strides)
    normalisation = (weights and weights.normalisation) or Normalisation()
    arguments: dict[str, Any] = {"image_mean": list(normalisation.mean), "image_std": list(normalisation.std)}
    if two_stage:
        arguments |= _rcnn_parts(detector, strides, fpn_channels, head_width, num_classes + 1, num_keypoints)
    else:
        arguments["num_classes"] = num_classes + 1
        options = {key: value for key, value in options.items() if not key.startswith(("rpn_", "box_"))}
    _refuse_unused_options(_CLASSES[detector], options, set())
    with _refusing_options(detector, options):
        model = _CLASSES[detector](Pyramid(body, fpn_channels, two_stage), **(arguments | options))
    _fix_pooling_scales(model, strides)
    if two_stage and box_voting:
        vote_on_boxes(model.roi_heads, box_voting)
    return with_weights(_without_resizing(model), weights and _placed(weights))


def _rcnn_parts(
    detector: str, strides: list[int], channels: int, head_width: int, classes: int, keypoints: int
) -> dict[str, Any]:
    levels = [str(level) for level in range(len(strides))]
    # Either way the anchors start at 32 px.
    sizes = [(8 * s,) if strides[0] == 4 else (4 * s, round(5.66 * s)) for s in [*strides, 64]]
    parts: dict[str, Any] = {
        "rpn_anchor_generator": AnchorGenerator(tuple(sizes), ((0.5, 1.0, 2.0),) * len(sizes)),
        "box_roi_pool": MultiScaleRoIAlign(levels, 7, 2),
        "box_head": faster_rcnn.TwoMLPHead(channels * 7 * 7, head_width),
        "box_predictor": faster_rcnn.FastRCNNPredictor(head_width, classes),
    }
    if detector == "maskrcnn":
        parts["mask_roi_pool"] = MultiScaleRoIAlign(levels, 14, 2)
        parts["mask_head"] = mask_rcnn.MaskRCNNHeads(channels, (channels,) * 4, 1)
        parts["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(channels, channels, classes)
    if detector == "keypointrcnn":
        parts["keypoint_roi_pool"] = MultiScaleRoIAlign(levels, 14, 2)
        parts["keypoint_head"] = keypoint_rcnn.KeypointRCNNHeads(channels, (channels,) * 6)
        parts["keypoint_predictor"] = keypoint_rcnn.KeypointRCNNPredictor(channels, keypoints)
    return parts


def _placed(weights: Weights) -> Weights:
    """Returns the backbone's weights under their names in the detector. A file may hold a whole detector instead."""
    prefix = "backbone.body.net."

    def fetch() -> State:
        state = weights.fetch()
        if any(name.startswith(prefix) for name in state):
            return state
        return {prefix + name: value for name, value in state.items()}

    return replace(weights, fetch=fetch, scope=prefix)


def _fix_pooling_scales(model: nn.Module, strides: list[int]) -> None:
    """torchvision guesses the strides from the first batch that it sees, and keeps them.

    Padding makes the guess wrong for a small image, so a resumed run could pool from other places.
    """
    for pool in model.modules():
        if isinstance(pool, MultiScaleRoIAlign):
            pool.scales = [1 / stride for stride in strides]
            levels = (stride.bit_length() - 1 for stride in (strides[0], strides[-1]))
            pool.map_levels = LevelMapper(*levels, pool.canonical_scale, pool.canonical_level)


def _without_resizing(model: Any) -> nn.Module:
    """Images arrive at their size, resized as uint8 by the loader. SSD keeps its fixed square."""
    if model.transform.fixed_size is None:
        model.transform.resize = _as_it_is
    return model


def _as_it_is(image: Any, target: Any = None) -> tuple[Any, Any]:
    return image, target


@contextmanager
def _no_download() -> Iterator[None]:
    """Naming backbone weights is what gives torchvision's builders FrozenBatchNorm and frozen layers.

    They have no way to build that architecture without also downloading, so the loading is stubbed out.
    """
    with patch.object(models.WeightsEnum, "get_state_dict"), patch.object(nn.Module, "load_state_dict"):
        yield


@contextmanager
def _refusing_options(name: str, options: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UserError(f"torchvision cannot build {name} with model.options={options}: {error}") from error


def _refuse_unused_options(kind: type, options: dict[str, Any], also: set[str]) -> None:
    """The detector classes take any keyword, and ignore those that they do not know."""
    known = {name for base in kind.__mro__ for name in inspect.signature(base.__init__).parameters} | also  # type: ignore[misc]
    for key in options:
        if key in ("min_size", "max_size"):
            raise UserError(f"model.options.{key} has no effect. Set data.image_size and data.max_size.")
        if key not in known:
            raise UserError(f"{kind.__name__} has no option {key}.{nearest(key, known)}")
