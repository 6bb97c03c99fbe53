"""Tells the keypoints that a model has seen from those that are hidden or outside the picture.

A keypoint head names a place for every keypoint. It is trained only on the labelled ones, so for the others its
heatmap has no clear peak. Validation finds the height of peak that divides the two.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from runner.coco.annotations import Annotations, Detections
from runner.coco.matching import Curve, matches

DEFAULT_THRESHOLD = 0.05  # This serves a run whose validation has not chosen one.
_HEATMAP_CELLS = 56 * 56


def keypoints_with_confidence(output: Mapping[str, torch.Tensor], width: Any, height: Any) -> torch.Tensor:
    """Returns x, y and a confidence from 0 to 1 for each keypoint of a model's output on an image of that size."""
    x, y, confidence = output["keypoints"].float().unbind(2)
    if "keypoints_scores" in output:
        # These are the peaks' logits. The result is a peak's probability in a heatmap that is otherwise flat at 0.
        confidence = (output["keypoints_scores"].float() - math.log(_HEATMAP_CELLS)).sigmoid()
    is_inside = (x >= 0) & (y >= 0) & (x <= width) & (y <= height)
    return torch.stack([x, y, confidence * is_inside.float()], dim=2)


def best_keypoint_threshold(truth: Annotations, found: Detections, min_score: float) -> float:
    """Returns the confidence that tells labelled keypoints from others with the best F1, on the objects found."""
    assert truth.keypoints is not None and found.keypoints is not None
    matched = matches(truth, found)
    rows = np.flatnonzero((matched >= 0) & (found.scores >= min_score))
    is_labelled = truth.keypoints[matched[rows], :, 2] > 0
    has_any = is_labelled.any(axis=1)  # An object with no keypoint at all was passed over, and hides nothing.
    is_labelled, confidence = is_labelled[has_any].ravel(), found.keypoints[rows[has_any], :, 2].ravel()
    if not is_labelled.any():
        return DEFAULT_THRESHOLD
    order = np.argsort(-confidence, kind="stable")
    hits = np.append(0, np.cumsum(is_labelled[order]))
    return Curve(confidence[order], hits, int(is_labelled.sum())).best_threshold()


def with_visibility(found: Detections, threshold: float) -> Detections:
    """Returns the detections with 1 or 0 in place of each keypoint's confidence."""
    if found.keypoints is None:
        return found
    return replace(found, keypoints=np.dstack([found.keypoints[..., :2], found.keypoints[..., 2] > threshold]))


def naming_visible(record: dict[str, Any]) -> dict[str, Any]:
    """Adds `visible` to the record of an object whose keypoints have their flags."""
    return record | {"visible": list(map(bool, record["keypoints"][2::3]))} if "keypoints" in record else record
