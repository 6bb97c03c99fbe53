"""Sorts out a detector's right, false and missed boxes at one threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from runner.coco.annotations import Annotations, Detections
from runner.coco.matching import FALSE, Curve, confusions, matches
from runner.tasks.detection.drawing import draw_boxes
from runner.tasks.review import Line, Plot, Review, commonest_pairs

NOTHING = "(nothing)"
_COLOURS = {"true box": "#ffffff", "found": "#00c389", "false": "#ff4d4d", "missed": "#ffc933"}
_PLOTTED_CLASSES = 8
_SCORES = np.linspace(0, 1, 101).round(2).tolist()


def by_score(curve: Curve) -> list[dict[str, Any]]:
    return [{"score": score} | curve.at(score) for score in _SCORES]


def review_of(truth: Annotations, found: Detections, threshold: float) -> Review:
    """Returns the review at that threshold. `found` must be in the order of the images."""
    matched, confident = matches(truth, found), found.scores >= threshold
    right, false, missed = confident & (matched >= 0), confident & (matched == FALSE), ~truth.crowd
    missed[matched[right]] = False
    owners, starts = truth.image_of_objects(), np.searchsorted(found.images, np.arange(len(truth) + 1))
    tallied = {
        "objects": owners[~truth.crowd],
        "found": found.images[right],
        "missed": owners[missed],
        "false": found.images[false],
    }
    counts = {name: np.bincount(images, minlength=len(truth)) for name, images in tallied.items()}

    def draw(index: int, image: torch.Tensor) -> Image:
        assert found.boxes is not None
        mine = range(starts[index], starts[index + 1])
        objects = [row for row in truth.objects(index) if not truth.crowd[row]]
        boxes = [(truth.boxes[row], "", _COLOURS["true box"]) for row in objects if not missed[row]]
        boxes += [(found.boxes[row], "", _COLOURS["found"]) for row in mine if right[row]]
        boxes += [(truth.boxes[r], truth.classes[truth.labels[r]], _COLOURS["missed"]) for r in objects if missed[r]]
        boxes += [
            (found.boxes[row], f"{truth.classes[found.labels[row]]} {found.scores[row]:.2f}", _COLOURS["false"])
            for row in mine
            if false[row]
        ]
        return draw_boxes(image, boxes, int(truth.sizes[index, 0]))

    return Review(
        row=lambda index: {name: int(values[index]) for name, values in counts.items()},
        wrong=counts["missed"] + counts["false"] > 0,
        severity=counts["missed"] + np.bincount(found.images[false], found.scores[false], len(truth)),
        caption=lambda index: [", ".join(f"{counts[name][index]} {name}" for name in ("found", "missed", "false"))],
        draw=draw,
        legend=_COLOURS,
        pairs=commonest_pairs(*confusions(truth, found, threshold), [*truth.classes, NOTHING]),
        plots=_plots(truth, found, matched, threshold),
    )


def _plots(truth: Annotations, found: Detections, matched: np.ndarray, threshold: float) -> Sequence[Plot]:
    def line(curve: Curve) -> Line:
        counts = np.unique(np.linspace(1, len(curve.scores), min(len(curve.scores), 200)).astype(int))
        return (curve.hits[counts] / max(curve.objects, 1)).tolist(), (curve.hits[counts] / counts).tolist()

    whole, sizes = Curve.of(truth, found, matched), np.bincount(truth.labels[~truth.crowd])
    largest = [c for c in np.argsort(-sizes, kind="stable")[:_PLOTTED_CLASSES] if sizes[c] and len(truth.classes) > 1]
    lines = {"(all classes)": line(whole)} | {
        truth.classes[c]: line(Curve.of(truth, found, matched, c)) for c in largest
    }
    chosen, rows = whole.at(threshold), by_score(whole)
    figures = {name: (_SCORES, [np.nan if row[name] is None else row[name] for row in rows]) for name in chosen}
    recall, precision, f1 = (chosen[name] or 0 for name in ("recall", "precision", "f1"))
    return [
        Plot("Precision against recall, at IoU 0.5", ("recall", "precision"), lines, (recall, precision)),
        Plot(f"By threshold. The one in use is {threshold:.2f}", ("score", ""), figures, (threshold, f1)),
    ]
