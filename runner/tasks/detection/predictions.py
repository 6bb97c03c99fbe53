"""Lets a detector give all its objects, and turns its outputs into detections on the whole, original images."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.detection.rpn import RegionProposalNetwork

from runner.coco import masks
from runner.coco.annotations import Annotations, Detections
from runner.coco.matching import IGNORED, Curve, matches
from runner.errors import UserError
from runner.tasks.detection.keypoints import keypoints_with_confidence

EXTRA_OUTPUTS = {"segm": "masks", "keypoints": "keypoints"}  # what a model predicts besides boxes, by its IoU type

Batches = Sequence[list[Detections]]  # what `predict` gave for each batch
log = logging.getLogger(__name__)


def allow_detections(model: nn.Module, count: int) -> None:
    part: Any
    for part in model.modules():
        if hasattr(part, "detections_per_img"):
            part.detections_per_img = count
        if hasattr(part, "topk_candidates"):
            part.topk_candidates = max(part.topk_candidates, 4 * count)
        if isinstance(part, RegionProposalNetwork):  # An object needs a proposal, and several compete for each.
            for limits, factor in [(part._post_nms_top_n, 2), (part._pre_nms_top_n, 4)]:
                limits["testing"] = max(limits["testing"], factor * count)
        if (queries := getattr(getattr(part, "config", None), "num_queries", count)) < count:
            log.info(
                f"This model has {queries} queries, and cannot find more objects. model.options.num_queries changes "
                "that, but only with model.pretrained=false."
            )
            break


def in_original(
    output: dict[str, torch.Tensor], image: torch.Tensor, target: dict[str, Any], iou_type: str
) -> Detections:
    """Returns the model's output for one image in the pixels of the original."""
    needed = EXTRA_OUTPUTS.get(iou_type, "boxes")
    if needed not in output:
        raise UserError(f"task.iou_type={iou_type} needs a model that predicts {needed}.")
    width, height = target["size"]
    scale = np.array([width / image.shape[2], height / image.shape[1]])
    # pycocotools counts a NaN box as a hit. Label 0 is the background, which one-stage heads can predict.
    keep = output["boxes"].isfinite().all(dim=1) & output["scores"].isfinite() & (output["labels"] > 0)
    corners = output["boxes"][keep].cpu().double().numpy() * np.tile(scale, 2)
    shapes, keypoints = None, None
    if needed == "masks":
        resized = (
            F.interpolate(mask[None].float(), (height, width), mode="bilinear") for mask in output["masks"][keep]
        )
        shapes = [masks.encode((mask[0, 0] > 0.5).cpu().numpy()) for mask in resized]
    if needed == "keypoints":
        points = keypoints_with_confidence(output, image.shape[2], image.shape[1])
        keypoints = points[keep].cpu().double().nan_to_num().numpy() * [*scale, 1]
    return Detections(
        images=np.full(len(corners), target["index"]),
        labels=output["labels"][keep].cpu().numpy() - 1,
        scores=output["scores"][keep].cpu().double().numpy(),
        boxes=np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]),
        masks=shapes,
        keypoints=keypoints,
    )


def are_detections(predictions: Sequence[Any]) -> bool:
    """Returns False if a subclass's `predict` gives something of its own."""
    return isinstance(predictions[0], list) and isinstance(predictions[0][0], Detections)


def joined(predictions: Batches) -> Detections:
    return Detections.joined([image for batch in predictions for image in batch])


def cross_fitted_scores(truth: Annotations, found: Detections, folds: np.ndarray) -> dict[str, float | None]:
    """Returns precision, recall and F1, with each fold's images cut at the threshold that is best for the others."""
    matched, order = matches(truth, found), np.argsort(-found.scores, kind="stable")
    order = order[matched[order] != IGNORED]
    scores, hits, detection_folds = found.scores[order], matched[order] >= 0, folds[found.images[order]]
    object_folds = folds[truth.image_of_objects()[~truth.crowd]]

    def curve(detections: np.ndarray, objects: int) -> Curve:
        return Curve(scores[detections], np.append(0, np.cumsum(hits[detections])), objects)

    passed = np.zeros(len(scores), dtype=bool)
    for fold in np.unique(folds):
        held = detection_folds == fold
        passed[held] = scores[held] >= curve(~held, int(np.sum(object_folds != fold))).best_threshold()
    return curve(passed, len(object_folds)).at(-np.inf)
