"""Shows a detector's work: its right, false and missed boxes, its curves, and objects drawn on images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_convert

from runner.coco import masks
from runner.coco.annotations import Annotations, Detections
from runner.coco.matching import FALSE, Curve, confusions, matches
from runner.tasks.builtin import Line, Plot, Review, commonest_pairs
from runner.tasks.drawing import SIDES, canvas, colour_of, draw_caption

NOTHING = "(nothing)"
_COLOURS = {"true box": "#ffffff", "found": "#00c389", "false": "#ff4d4d", "missed": "#ffc933"}
_PLOTTED_CLASSES = 8
_SCORES = np.linspace(0, 1, 101).round(2).tolist()
_MIN_SCORE = 0.4  # This serves a run that has no threshold of its own.
_MOST_CAPTIONS = 80
_SIDE = 640  # of a picture in the gallery
_LEGIBLE = 12  # An object needs this many of a picture's pixels.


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

    def draw(index: int, image: torch.Tensor) -> Image.Image:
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
        mistakes = np.reshape([box for box, text, _ in boxes if text], (-1, 4))
        start, end = _close_up(truth.sizes[index], _zoom(truth, index), mistakes)
        held = image.shape[2] / truth.sizes[index, 0]  # The image may be a shrunk copy.
        (x1, y1), (x2, y2) = np.floor(start * held).astype(int), np.ceil(end * held).astype(int)
        picture, scale = canvas(image[:, y1:y2, x1:x2], (_SIDE, _SIDE))
        shown = [one for one in boxes if (one[0][:2] <= end).all() and (one[0][:2] + one[0][2:] >= start).all()]
        for box, text, colour in shown:
            caption, line = text if len(shown) <= _MOST_CAPTIONS else "", 1 if colour == _COLOURS["true box"] else 2
            _draw_box(picture, (box * held - [x1, y1, 0, 0]) * scale, caption, colour, line)
        return picture

    def caption(index: int) -> list[str]:
        tally = ", ".join(f"{counts[name][index]} {name}" for name in ("found", "missed", "false"))
        return [tally] if _zoom(truth, index) == 1 else [tally, "The picture shows the part with the most mistakes."]

    return Review(
        row=lambda index: {name: int(values[index]) for name, values in counts.items()},
        wrong=counts["missed"] + counts["false"] > 0,
        severity=counts["missed"] + np.bincount(found.images[false], found.scores[false], len(truth)),
        caption=caption,
        draw=draw,
        least_side=lambda index: round(_SIDE * _zoom(truth, index)),
        legend=_COLOURS,
        pairs=commonest_pairs(*confusions(truth, found, threshold), [*truth.classes, NOTHING]),
        plots=_plots(truth, found, matched, threshold),
    )


def _zoom(truth: Annotations, index: int) -> float:
    """Returns how many times a picture must enlarge the image for its typical object to be seen, or else 1."""
    boxes = truth.boxes[truth.objects(index)]
    if not len(boxes):
        return 1
    longest = truth.sizes[index].max()
    drawn = np.median(boxes[:, 2:].max(axis=1)) * _SIDE / longest
    zoom = min(2 * _LEGIBLE / drawn, 2 * longest / _SIDE)  # More than two pixels for each of its own show nothing new.
    return float(zoom) if zoom > 2 else 1


def _close_up(size: np.ndarray, zoom: float, mistakes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first and last corner of the part of the image that shows the most of these boxes at that zoom."""
    extent = np.minimum(size.max() / zoom, size)
    centres = mistakes[:, :2] + mistakes[:, 2:] / 2 if len(mistakes) else size[None] / 2
    starts = np.clip(centres - extent / 2, 0, size - extent)
    start = max(starts, key=lambda start: ((centres >= start) & (centres <= start + extent)).all(axis=1).sum())
    return start, start + extent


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


def draw_target(
    image: torch.Tensor, target: Mapping[str, torch.Tensor], classes: Sequence[str], named: bool = True
) -> Image.Image:
    """Draws a training image's labels."""
    boxes = box_convert(target["boxes"], "xyxy", "xywh").tolist()
    objects = []
    for row, label in enumerate(target["labels"].tolist()):
        found = {
            "label": classes[label - 1],
            "caption": classes[label - 1] if named else "",
            "score": 1,
            "bbox": boxes[row],
        }
        if "masks" in target:
            found["segmentation"] = masks.encode(target["masks"][row].bool().cpu().numpy())
        if "keypoints" in target:
            found["keypoints"] = target["keypoints"][row].tolist()
        objects.append(found)
    return draw_objects(image, objects)


def draw_objects(
    image: torch.Tensor,
    objects: Sequence[dict[str, Any]],
    skeleton: Sequence[Sequence[int]] = (),
    min_score: float | None = None,
) -> Image.Image:
    """Draws the objects that reach the score. Small ones get a larger picture, thinner lines and smaller letters."""
    min_score = _MIN_SCORE if min_score is None else min_score
    shown = sorted((found for found in objects if found["score"] >= min_score), key=lambda found: found["score"])
    longest = max(image.shape[1:])
    typical = max(1, np.median([max(found["bbox"][2:]) for found in shown] or [longest]))
    picture, scale = canvas(image, (SIDES[0], max(SIDES[1], round(longest * min(1, 2 * _LEGIBLE / typical)))))
    line = max(2, int(min(max(picture.size) // 400, typical * scale // 20)))
    for found in shown:
        if "segmentation" in found:
            mask = found["segmentation"]  # It may have many times the picture's pixels.
            sides = zip(picture.size, mask["size"][::-1], strict=True)
            xs, ys = (((np.arange(drawn) + 0.5) * own / drawn).astype(int) for drawn, own in sides)
            picture.paste(colour_of(found["label"]), mask=Image.fromarray(masks.sampled(mask, xs, ys) * np.uint8(110)))
    pen = ImageDraw.Draw(picture)
    for found in shown:
        colour = colour_of(found["label"])
        triples = enumerate(np.reshape(found.get("keypoints", []), (-1, 3)).tolist())
        points = {place: (x * scale, y * scale) for place, (x, y, is_visible) in triples if is_visible}
        for start, end in skeleton:
            if start in points and end in points:
                pen.line([*points[start], *points[end]], fill=colour, width=line)
        for point in points.values():
            pen.circle(point, 1.5 * line, fill="white", outline="black")
        caption = ""
        if len(shown) <= _MOST_CAPTIONS:
            caption = found.get("caption", f"{found['label']} {found['score']:.2f}")
        _draw_box(picture, np.multiply(found["bbox"], scale), caption, colour, line, typical * scale / 4)
    return picture


def _draw_box(
    picture: Image.Image, box: np.ndarray, caption: str, colour: Any, line: int, letters: float = np.inf
) -> None:
    x, y, width, height = box.tolist()
    ImageDraw.Draw(picture).rectangle([x, y, x + max(width, 0), y + max(height, 0)], outline=colour, width=line)
    if caption:
        draw_caption(picture, (x, y), caption, colour, letters)
