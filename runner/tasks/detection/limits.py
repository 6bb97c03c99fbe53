"""Lifts every limit that a detector puts on its detections in an image."""

import logging
from typing import Any

from torch import nn
from torchvision.models.detection.rpn import RegionProposalNetwork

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
            log.warning(
                f"This model has {queries} queries, and cannot find more objects. model.options.num_queries changes "
                "that, but only with model.pretrained=false."
            )
            break
