"""Finds which of the boxes on an image's overlapping tiles show the same object.

Suppressing by IoU would not do: a part that a seam cuts off has a low IoU with its object, and objects that touch may
have a high one with each other. Two tiles are therefore compared only on the area that both of them see.
"""

from dataclasses import dataclass

import numpy as np

_NEAR = 0.02  # A box that ends within this fraction of a tile's side from a seam may go on behind it.
_SAME_IOU = 0.5
_SAME_IOU_OF_PARTS = 0.2  # Two parts of a slanted object have boxes that share little.
_WHOLE = 0.9  # A tile must hold this much of an object for its box to stand for all of it.
_MOST = 0.8
_SURE = 0.5
_LARGE = 0.75  # A coarse tile answers only for objects that are longer than this fraction of the next finer ones.


@dataclass(frozen=True)
class Stitched:
    """An image's objects, the most confident first."""

    boxes: np.ndarray  # x1, y1, x2, y2
    scores: np.ndarray
    parts: list[np.ndarray]  # the given boxes that each is made of: one, or several that seams cut apart


def stitch(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    tiles: np.ndarray,
    views: np.ndarray,
    sides: np.ndarray,
    limit: float = np.inf,
) -> Stitched:
    """Merges the boxes that were found on the `tiles`, which are indices into `views` and `sides`.

    `views` holds what each tile shows, and `sides` its window's side. Boxes and views are x1, y1, x2, y2 in the image.
    Past the `limit` only sure objects are kept, since an image may be much larger than the limit was made for.
    """
    levels = np.unique(sides)
    finer = np.append(0, levels)[np.searchsorted(levels, sides)]
    rows = np.flatnonzero((boxes[:, 2:] - boxes[:, :2]).max(axis=1) > _LARGE * finer[tiles])
    if not len(rows):
        return Stitched(np.empty((0, 4)), np.empty(0), [])
    boxes, scores, labels, tiles = boxes[rows], scores[rows], labels[rows], tiles[rows]

    # A tile's edge that is also the image's cuts nothing.
    seams = np.where(views == _union(views), [-np.inf, -np.inf, np.inf, np.inf], views)
    room = _room(boxes, seams[tiles]) / sides[tiles]
    groups = _groups(boxes, scores, labels, tiles, seams, room < _NEAR)

    unions = np.tile([np.inf, np.inf, -np.inf, -np.inf], (groups.max() + 1, 1))
    np.minimum.at(unions[:, :2], groups, boxes[:, :2])
    np.maximum.at(unions[:, 2:], groups, boxes[:, 2:])
    is_whole = (room >= _NEAR) & (_area(_clipped(unions[groups], seams[tiles])) >= _WHOLE * _area(unions[groups]))
    order = np.lexsort((-room, -scores, ~is_whole, groups))
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    parts = [own if len(own) == 1 else _best_parts(own, boxes, is_whole, sides[tiles[own]]) for own in members]
    merged = np.array([boxes[own[0]] if len(own) == 1 else _union(boxes[own]) for own in parts])
    areas, best = _area(merged), np.array([own[0] for own in members])
    confidences = np.maximum(scores[best], scores[[own[0] for own in parts]])

    def is_stray(group: int) -> bool:
        """Returns whether a better view of the place speaks against this object, which no tile saw whole."""
        own, box = members[group], merged[group]
        holders = np.flatnonzero((_room(box, seams) >= _NEAR * sides) & (sides == sides[tiles[own]].min()))
        if len(holders) and not np.isin(holders, tiles[own]).any():  # A tile sees all of it, and finds nothing there.
            return True
        if len(own) > 1:
            return False
        # A part that matched no other may still belong to a large object around it.
        larger = np.flatnonzero(areas > 2 * areas[group])
        larger = larger[(labels[best[larger]] == labels[own]) & (tiles[best[larger]] != tiles[own])]
        around = merged[larger[confidences[larger] >= confidences[group] / 2]]
        return bool((_area(_clipped(box, around)) >= _MOST * areas[group]).any())

    kept: list[int] = []
    for group in np.argsort(-confidences, kind="stable").tolist():
        if len(kept) >= limit and confidences[group] < _SURE:
            break
        if is_whole[best[group]] or not is_stray(group):
            kept.append(group)
    return Stitched(merged[kept], confidences[kept], [rows[parts[group]] for group in kept])


def _best_parts(own: np.ndarray, boxes: np.ndarray, is_whole: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Returns those of an object's boxes that describe it best. They are given in the order of merit."""
    if not is_whole[own[0]]:
        return own
    whole = own[np.argmin(np.where(is_whole[own], sides, np.inf))]
    finest = own[sides == sides.min()]
    if whole not in finest and _iou(_union(boxes[finest]), boxes[whole]) >= _MOST:
        return finest  # Fine parts that add up to the object are more exact than a coarse view of it.
    return np.array([whole])


def _groups(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, tiles: np.ndarray, seams: np.ndarray, is_cut: np.ndarray
) -> np.ndarray:
    """Numbers the objects that the boxes show. Two boxes of one tile are never merged, as the model told them apart."""
    used, order = np.unique(tiles), np.argsort(tiles, kind="stable")
    rows_of = dict(zip(used.tolist(), np.split(order, np.flatnonzero(np.diff(tiles[order])) + 1), strict=True))
    links: list[tuple[float, int, int]] = []
    for place, one in enumerate(used.tolist()):
        later = used[place + 1 :]
        shared = _clipped(seams[later], seams[one])
        for other in later[(shared[:, 2:] > shared[:, :2]).all(axis=1)].tolist():
            ours, theirs = rows_of[one], rows_of[other]
            here, there = _clipped(boxes[ours], seams[other]), _clipped(boxes[theirs], seams[one])
            ious = _iou(here[:, None], there) * (labels[ours, None] == labels[theirs])
            crosses_here = is_cut[ours] & (here != boxes[ours]).any(axis=1)
            crosses_there = is_cut[theirs] & (there != boxes[theirs]).any(axis=1)
            i, j = np.nonzero(ious >= np.where(crosses_here[:, None] & crosses_there, _SAME_IOU_OF_PARTS, _SAME_IOU))
            # The closest pairs choose first, but a doubtful box must not take a sure one's partner.
            strengths = ious[i, j] ** 4 * np.minimum(scores[ours[i]], scores[theirs[j]])
            links += zip(strengths.tolist(), ours[i].tolist(), theirs[j].tolist(), strict=True)

    group_of = list(range(len(boxes)))
    by_tile = [{tile: row} for row, tile in enumerate(tiles.tolist())]
    for _, first, second in sorted(links, reverse=True):
        small, large = sorted((group_of[first], group_of[second]), key=lambda group: len(by_tile[group]))
        if by_tile[small].keys().isdisjoint(by_tile[large]):
            by_tile[large] |= by_tile[small]
            for row in by_tile[small].values():
                group_of[row] = large
    return np.unique(group_of, return_inverse=True)[1]


def _room(boxes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Returns the narrowest gap between each box and the frame around it, which is negative if it sticks out."""
    return ((boxes - frames) * [1, 1, -1, -1]).min(axis=-1)


def _clipped(boxes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    return np.clip(boxes, frames[..., [0, 1, 0, 1]], frames[..., [2, 3, 2, 3]])


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _union(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    shared = _area(_clipped(boxes, others))
    return shared / np.maximum(_area(boxes) + _area(others) - shared, 1e-9)
