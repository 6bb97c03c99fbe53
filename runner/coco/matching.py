"""Finds which boxes are right, false or missed, and the score from which a detection should count."""

from dataclasses import dataclass

import numpy as np
from pycocotools import mask as coco_mask

from runner.coco.annotations import Annotations, Detections

MIN_IOU = 0.5
FALSE, IGNORED = -1, -2  # A detection inside a crowd is neither right nor wrong.
_NO_THRESHOLD = 0.5


def matches(truth: Annotations, found: Detections, by_class: bool = True) -> np.ndarray:
    """Returns, for each detection, the object that it finds, or FALSE or IGNORED.

    The most confident choose first, so dropping those under a threshold changes nothing for the rest.
    """
    assert found.boxes is not None
    result = np.full(len(found.scores), FALSE)
    order = np.lexsort((-found.scores, found.images))
    starts = np.searchsorted(found.images[order], np.arange(len(truth) + 1))
    for image in np.flatnonzero(np.diff(starts) * np.diff(truth.starts)).tolist():
        mine, first, objects = order[starts[image] : starts[image + 1]], truth.starts[image], truth.objects(image)
        crowd = truth.crowd[objects]
        overlaps = np.asarray(
            coco_mask.iou(found.boxes[mine].astype(float), truth.boxes[objects], crowd.astype(int).tolist())  # type: ignore
        )
        if by_class:
            overlaps = overlaps * (found.labels[mine, None] == truth.labels[objects])
        result[mine[(overlaps * crowd).max(axis=1) >= MIN_IOU]] = IGNORED
        free = ~crowd
        for row in np.flatnonzero((overlaps * free).max(axis=1) >= MIN_IOU):
            best = (overlaps[row] * free).argmax()
            if free[best] and overlaps[row, best] >= MIN_IOU:
                free[best], result[mine[row]] = False, first + best
    return result


@dataclass(frozen=True)
class Curve:
    """Holds the detections that count, the most confident first."""

    scores: np.ndarray
    hits: np.ndarray  # how many of the first n are right, from n = 0
    objects: int

    @classmethod
    def of(cls, truth: Annotations, found: Detections, matched: np.ndarray, label: int | None = None) -> "Curve":
        counted = np.flatnonzero((matched != IGNORED) & (label is None or found.labels == label))
        order = counted[np.argsort(-found.scores[counted], kind="stable")]
        objects = np.count_nonzero(~truth.crowd & (label is None or truth.labels == label))
        return cls(found.scores[order], np.append(0, np.cumsum(matched[order] >= 0)), int(objects))

    def at(self, threshold: float) -> dict[str, float | None]:
        predicted = int(np.searchsorted(-self.scores, -threshold, side="right"))
        right = int(self.hits[predicted])
        return {
            "precision": right / predicted if predicted else None,
            "recall": right / self.objects if self.objects else None,
            "f1": 2 * right / (predicted + self.objects) if predicted + self.objects else None,
        }

    def best_threshold(self) -> float:
        """Returns the threshold with the best F1, halfway between the last detection that counts and the next."""
        if not self.hits[-1]:
            return _NO_THRESHOLD
        counts = np.append(np.flatnonzero(np.diff(self.scores)) + 1, len(self.scores))
        best = counts[np.argmax(self.hits[counts] / (counts + self.objects))]
        last, following = np.append(self.scores, 0)[best - 1 : best + 1]
        return float((last + following) / 2)


def confusions(truth: Annotations, found: Detections, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the true and the predicted class of each case. The index past the last class stands for background."""
    matched, nothing = matches(truth, found, by_class=False), len(truth.classes)
    counted = (found.scores >= threshold) & (matched != IGNORED)
    missed = ~truth.crowd
    missed[matched[counted & (matched >= 0)]] = False
    true = np.append(truth.labels, nothing)[matched[counted]]  # FALSE, which is -1, takes the last.
    return np.append(true, truth.labels[missed]), np.append(found.labels[counted], np.full(missed.sum(), nothing))
