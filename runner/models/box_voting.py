"""Box voting for R-CNNs: each detection moves to the mean of the candidates that agree with it."""

import torch
from torch import nn
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.ops import box_iou, clip_boxes_to_image

Tensors = list[torch.Tensor]


def vote_on_boxes(heads: nn.Module, min_iou: float) -> None:
    """Changes the class of torchvision's heads, so that their weights keep their names and a copy votes too."""
    heads.__class__ = _VotingHeads
    heads.voting_iou = min_iou  # type: ignore[assignment]


class _VotingHeads(RoIHeads):
    """NMS keeps one of the many candidates for an object, and their mean lies closer to it than that one does.

    A candidate's weight is its score times the amount by which its IoU exceeds `voting_iou`. With no jump in the
    weights, rounding cannot move a box by much.
    """

    voting_iou: float

    def postprocess_detections(
        self, class_logits: torch.Tensor, box_regression: torch.Tensor, proposals: Tensors, sizes: list[tuple[int, int]]
    ) -> tuple[Tensors, Tensors, Tensors]:
        boxes, scores, labels = super().postprocess_detections(class_logits, box_regression, proposals, sizes)
        counts = [own.shape[0] for own in proposals]
        candidates = self.box_coder.decode(box_regression, proposals).split(counts)
        probabilities = class_logits.softmax(dim=1).split(counts)
        images = zip(boxes, labels, candidates, probabilities, sizes, strict=True)
        return [self._voted(*image) for image in images], scores, labels

    def _voted(
        self,
        boxes: torch.Tensor,
        labels: torch.Tensor,
        candidates: torch.Tensor,
        probabilities: torch.Tensor,
        size: tuple[int, int],
    ) -> torch.Tensor:
        """`candidates` and `probabilities` have a row for each proposal, and a column for each class."""
        rows, classes = torch.where(probabilities > self.score_thresh)
        voters = clip_boxes_to_image(candidates[rows, classes], size)
        agreement = (box_iou(boxes, voters) - self.voting_iou).clamp(min=0) * (labels[:, None] == classes[None])
        weights = agreement * probabilities[rows, classes]
        # Autocast would take a matrix product to 16 bits. Each box votes for itself, so no sum of weights is 0.
        return (weights[:, :, None] * voters).sum(dim=1) / weights.sum(dim=1, keepdim=True)
