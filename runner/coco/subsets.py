"""Computes AP on many subsets of the images, from one matching. The evaluators would match them all anew for each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

_RECALLS = np.linspace(0, 1, 101)
_ALL_SIZES = [0, 1e10]


@dataclass(frozen=True)
class ClassMatches:
    """Holds one class's detections, the most confident first."""

    images: np.ndarray
    hits: np.ndarray  # (IoU thresholds, detections)
    misses: np.ndarray  # A detection on a crowd is neither a hit nor a miss.
    objects: np.ndarray  # the image of each object that counts


def class_matches(per_image: Iterable[dict[str, Any] | None]) -> list[ClassMatches]:
    """Returns each class's matches from an evaluator's `evalImgs`, whose image ids count from 1."""
    by_class: dict[int, list[dict[str, Any]]] = {}
    for entry in per_image:
        if entry and list(entry["aRng"]) == _ALL_SIZES:
            by_class.setdefault(entry["category_id"], []).append(entry)
    matches = []
    for entries in by_class.values():
        entries.sort(key=lambda entry: entry["image_id"])
        images = np.array([entry["image_id"] - 1 for entry in entries])
        order = np.argsort(-np.concatenate([entry["dtScores"] for entry in entries]), kind="stable")
        matched, ignored = (
            np.hstack([np.asarray(entry[key], dtype=bool) for entry in entries])[:, order]
            for key in ("dtMatches", "dtIgnore")
        )
        detected = np.repeat(images, [len(entry["dtScores"]) for entry in entries])[order]
        objects = np.repeat(images, [len(entry["gtIgnore"]) - np.count_nonzero(entry["gtIgnore"]) for entry in entries])
        matches.append(ClassMatches(detected, matched & ~ignored, ~matched & ~ignored, objects))
    return matches


def average_precisions(matches: list[ClassMatches], subsets: np.ndarray) -> np.ndarray:
    """Returns AP by subset and IoU threshold. It is the mean over the classes that have objects there, or NaN."""
    sums, classes = np.zeros((len(subsets), len(matches[0].hits) if matches else 10)), np.zeros((len(subsets), 1))
    for one in matches:
        for row, kept in enumerate(subsets):
            if objects := int(np.count_nonzero(kept[one.objects])):
                chosen = kept[one.images]
                sums[row] += _areas(one.hits[:, chosen].cumsum(axis=1), one.misses[:, chosen].cumsum(axis=1), objects)
                classes[row] += 1
    return sums / np.where(classes, classes, np.nan)


def _areas(hits: np.ndarray, misses: np.ndarray, objects: int) -> list[float]:
    """Returns the mean, over COCO's 101 recalls, of the best precision at that recall or a higher one."""
    precision = np.hstack([hits / np.maximum(hits + misses, 1), np.zeros((len(hits), 1))])
    best = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    return [row[np.searchsorted(found / objects, _RECALLS)].mean() for row, found in zip(best, hits, strict=True)]
