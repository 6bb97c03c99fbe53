"""The losses of RF-DETR and D-FINE, as their authors define them. transformers 5.27 computes both otherwise.

Its RF-DETR takes the logarithm of 1 - sigmoid, which is infinite from a logit of 17 on. Its D-FINE pairs each layer's
boxes with the next layer's distributions, leaves the last layer out, and matches each layer on its own.

Boxes are (centre x, centre y, width, height), as fractions of the image.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou, generalized_box_iou_loss

_TEMPERATURE = 5  # This softens the distributions that D-FINE's last layer teaches to the others.

Labels = Sequence[dict[str, Tensor]]  # each image's `class_labels` and `boxes`
Pair = tuple[int, int, int]  # an image, one of its queries, and an object's place among all of the batch


class _Layer(NamedTuple):
    """What one layer predicts for each image and query."""

    logits: Tensor
    boxes: Tensor
    edges: Tensor | None = None  # D-FINE's logits for the offset of each of a box's edges, over its bins


class _Matches(NamedTuple):
    """Queries, and the class and box of the object that each must find."""

    queries: tuple[Tensor, Tensor]  # This indexes a tensor whose first axes are the image and the query.
    classes: Tensor
    boxes: Tensor

    @staticmethod
    def of(pairs: Sequence[Pair], labels: Labels) -> "_Matches":
        classes, boxes = (torch.cat([own[key] for own in labels]) for key in ("class_labels", "boxes"))
        images, queries, objects = classes.new_tensor(pairs).view(-1, 3).unbind(1)
        return _Matches((images, queries), classes[objects], boxes[objects])

    def ious(self, layer: _Layer) -> Tensor:
        found, right = _corners(layer.boxes[self.queries].detach()), _corners(self.boxes)
        shared = (found[:, 2:].minimum(right[:, 2:]) - found[:, :2].maximum(right[:, :2])).clamp(min=0).prod(1)
        return shared / ((found[:, 2:] - found[:, :2]).prod(1) + self.boxes[:, 2:].prod(1) - shared)

    def box_loss(self, layer: _Layer, l1_weight: float, giou_weight: float) -> Tensor:
        found = layer.boxes[self.queries]
        giou = generalized_box_iou_loss(_corners(found), _corners(self.boxes), reduction="sum", eps=1e-12)
        return l1_weight * (found - self.boxes).abs().sum() + giou_weight * giou


def _corners(boxes: Tensor) -> Tensor:
    half = boxes[..., 2:].clamp(min=0) / 2  # D-FINE moves each edge on its own, so a width can be negative.
    return torch.cat([boxes[..., :2] - half, boxes[..., :2] + half], dim=-1)


@torch.no_grad()
def _matched(
    layer: _Layer, labels: Labels, weights: Sequence[float], groups: int = 1, alpha: float = 0.25, gamma: float = 2
) -> list[Pair]:
    """Gives each object one query of each group, at the least cost. `weights` are those of class, L1 and GIoU."""
    pairs, first = [], 0
    for image, (logits, boxes, own) in enumerate(zip(layer.logits, layer.boxes, labels, strict=True)):
        scores = logits[:, own["class_labels"]].sigmoid()
        as_object = -alpha * (1 - scores) ** gamma * (scores + 1e-8).log()
        as_nothing = -(1 - alpha) * scores**gamma * (1 - scores + 1e-8).log()
        costs = (
            weights[0] * (as_object - as_nothing)
            + weights[1] * torch.cdist(boxes, own["boxes"], p=1)
            - weights[2] * generalized_box_iou(_corners(boxes), _corners(own["boxes"]))
        )
        for group, part in enumerate(costs.nan_to_num().cpu().chunk(groups)):
            queries, objects = (side.tolist() for side in linear_sum_assignment(part))
            pairs += [(image, group * len(part) + q, first + o) for q, o in zip(queries, objects, strict=True)]
        first += len(own["boxes"])
    return pairs


def _objects_in(labels: Labels) -> int:
    return sum(len(own["boxes"]) for own in labels)


def _rf_detr_loss(
    net: nn.Module,
    logits: Tensor,
    labels: Labels,
    device: Any,
    boxes: Tensor,
    config: Any,
    logits_by_layer: Tensor | None,
    boxes_by_layer: Any,
    encoder_logits: Tensor,
    encoder_boxes: Tensor,
) -> tuple[Tensor, None, None]:
    """Scores the proposals and each decoder layer. In training, every group of queries must find every object."""
    layers = [_Layer(encoder_logits, encoder_boxes), _Layer(logits, boxes)]
    if logits_by_layer is not None:
        layers += map(_Layer, logits_by_layer[:-1], boxes_by_layer[:-1])
    groups, total = logits.shape[1] // config.num_queries, logits.new_zeros(())
    for layer in layers:
        pairs = _matched(layer, labels, (config.class_cost, config.bbox_cost, config.giou_cost), groups)
        matches = _Matches.of(pairs, labels)
        total = total + config.class_loss_coefficient * _iou_aware_loss(layer, matches, config.focal_alpha)
        total = total + matches.box_loss(layer, config.bbox_loss_coefficient, config.giou_loss_coefficient)
    return total / max(1, groups * _objects_in(labels)), None, None


def _iou_aware_loss(layer: _Layer, matches: _Matches, alpha: float) -> Tensor:
    """A matched query's score is drawn to a blend of itself and its IoU. All other scores get a focal loss."""
    scores, matched = layer.logits.sigmoid(), (*matches.queries, matches.classes)
    targets = (scores[matched].detach() ** alpha * matches.ious(layer) ** (1 - alpha)).clamp(min=0.01)
    positive = torch.zeros_like(scores).index_put(matched, targets)
    negative = (scores**2).index_put(matched, 1 - targets)
    return -(positive * F.logsigmoid(layer.logits) + negative * F.logsigmoid(-layer.logits)).sum()


def _d_fine_loss(
    net: Any,
    logits: Tensor,
    labels: Labels,
    device: Any,
    boxes: Tensor,
    config: Any,
    logits_by_layer: Tensor,
    boxes_by_layer: Tensor,
    *,
    enc_topk_logits: Tensor,
    enc_topk_bboxes: Tensor,
    denoising_meta_values: dict[str, Any] | None,
    predicted_corners: Tensor,
    initial_reference_points: Tensor,
    **_: Any,
) -> tuple[Tensor, None, None]:
    """Scores the proposals, the first layer's plain boxes and each layer's refined ones, with and without denoising."""
    edges = [None, *predicted_corners.unflatten(-1, (4, -1)).unbind(1)][-logits_by_layer.shape[1] :]
    layers = list(map(_Layer, logits_by_layer.unbind(1), boxes_by_layer.unbind(1), edges))
    proposals = [_Layer(enc_topk_logits, enc_topk_bboxes)]
    if not config.auxiliary_loss:
        layers, proposals, denoising_meta_values = layers[-1:], [], None

    def part(queries: slice) -> tuple[list[_Layer], Tensor]:
        cut = [_Layer._make(None if value is None else value[:, queries] for value in layer) for layer in layers]
        return cut, initial_reference_points[:, 0, queries]

    real, starts = part(slice(-config.num_queries, None))
    real = proposals + real
    weights = (config.matcher_class_cost, config.matcher_bbox_cost, config.matcher_giou_cost)
    pairs = [_matched(layer, labels, weights, 1, config.matcher_alpha, config.matcher_gamma) for layer in real]
    union, objects = _Matches.of(_union(pairs), labels), _objects_in(labels)
    # The distillation weighs its matched and its other queries by the square roots of their numbers.
    matched, others = len(union.boxes) ** 0.5, (len(labels) * config.num_queries - len(union.boxes)) ** 0.5
    matched_share = matched / (matched + others)
    total = _localisation_loss(net, real, starts, union, matched_share)
    for layer, own in zip(real, pairs, strict=True):
        total = total + _varifocal_loss(layer, _Matches.of(own, labels), config) / max(1, objects)

    if denoising_meta_values:
        noised, starts = part(slice(-config.num_queries))
        known = _Matches.of(_denoising_pairs(denoising_meta_values["dn_positive_idx"], labels), labels)
        total = total + _localisation_loss(net, noised, starts, known, matched_share)
        total = total + sum(_varifocal_loss(layer, known, config) for layer in noised) / len(known.boxes)
    return total, None, None


def _union(pairs_by_layer: list[list[Pair]]) -> list[Pair]:
    """Gives each query that any layer has matched the object that most layers gave it."""
    chosen: dict[tuple[int, int], Pair] = {}
    for pair, _ in Counter(sorted(pair for pairs in pairs_by_layer for pair in pairs)).most_common():
        chosen.setdefault(pair[:2], pair)
    return list(chosen.values())


def _denoising_pairs(positive_queries: Sequence[Tensor], labels: Labels) -> list[Pair]:
    """An image's positive queries are noisy copies of its objects, group after group."""
    pairs, first = [], 0
    for image, (queries, own) in enumerate(zip(positive_queries, labels, strict=True)):
        pairs += [(image, query, first + place % len(own["boxes"])) for place, query in enumerate(queries.tolist())]
        first += len(own["boxes"])
    return pairs


def _varifocal_loss(layer: _Layer, matches: _Matches, config: Any) -> Tensor:
    """A matched query's score is drawn to its IoU. All other scores get a focal loss."""
    matched, ious = (*matches.queries, matches.classes), matches.ious(layer)
    focal = config.focal_loss_alpha * layer.logits.detach().sigmoid() ** config.focal_loss_gamma
    targets, weights = torch.zeros_like(focal).index_put(matched, ious), focal.index_put(matched, ious)
    return config.weight_loss_vfl * F.binary_cross_entropy_with_logits(layer.logits, targets, weights, reduction="sum")


def _localisation_loss(net: Any, layers: list[_Layer], starts: Tensor, matches: _Matches, share: float) -> Tensor:
    """Sums each layer's loss on its boxes, on its edges' distributions, and on their distance from the last layer's.

    `starts` are the boxes whose edges the distributions move. `share` is the matched queries' weight in that distance.
    """
    config, count = net.config, max(1, len(matches.boxes))
    targets = _edge_targets(net.model.decoder, starts[matches.queries], matches.boxes)
    total = starts.new_zeros(())
    for layer in layers:
        total = total + matches.box_loss(layer, config.weight_loss_bbox, config.weight_loss_giou) / count
        if layer.edges is not None:
            cross_entropy = -(targets * layer.edges[matches.queries].log_softmax(-1)).sum((1, 2))
            total = total + config.weight_loss_fgl * (matches.ious(layer) * cross_entropy).sum() / count
            total = total + config.weight_loss_ddf * _distillation_loss(layer, layers[-1], matches, share)
    return total


def _edge_targets(decoder: Any, starts: Tensor, boxes: Tensor) -> Tensor:
    """Returns, for each edge of each box, the distribution over two neighbouring bins whose mean is its offset."""
    from transformers.models.d_fine.modeling_d_fine import weighting_function

    bins, scale = weighting_function(decoder.max_num_bins, decoder.up, decoder.reg_scale), decoder.reg_scale.abs()
    corners, centres = _corners(boxes), starts[:, :2]
    distances = torch.cat([centres - corners[:, :2], corners[:, 2:] - centres], dim=1)
    offsets = distances / (starts[:, 2:].repeat(1, 2) / scale + 1e-16) - scale / 2
    passed = ((offsets[..., None] - bins[:-1]) / bins.diff()).clamp(0, 1)  # how much of each gap between two bins
    return F.pad(passed, (1, 0), value=1) - F.pad(passed, (0, 1))


def _distillation_loss(student: Any, teacher: Any, matches: _Matches, share: float) -> Tensor:
    """A matched query counts as far as its box fits, and any other as far as the teacher is confident."""
    ours, theirs = ((edges / _TEMPERATURE).log_softmax(-1) for edges in (student.edges, teacher.edges.detach()))
    gaps = _TEMPERATURE**2 * F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1).mean(-1)
    ious = matches.ious(student)
    confidence = teacher.logits.detach().sigmoid().amax(-1).index_put(matches.queries, torch.zeros_like(ious))
    matched = (ious * gaps[matches.queries]).sum() / max(1, len(ious))
    return share * matched + (1 - share) * (confidence * gaps).sum() / max(1, gaps.numel() - len(ious))


# Each takes the network, and then stands in for its `loss_function`.
AUTHORS_LOSSES: dict[str, Callable[..., tuple[Tensor, None, None]]] = {"rf_detr": _rf_detr_loss, "d_fine": _d_fine_loss}
