"""Computes COCO's scores with pycocotools or hotcoco, on input that neither can misread."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from runner import extras
from runner.coco import masks
from runner.coco.annotations import Annotations, Detections
from runner.coco.json_file import collector_paused
from runner.errors import Problem, UserError

_FIGURES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
_KEYPOINT_FIGURES = ["AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl"]
COCO_KEYPOINTS = 17
COCO_LIMIT = 100  # COCO counts this many detections in an image.
DEFAULT_SIGMA = 0.05


@dataclass(frozen=True)
class Scores:
    """None stands for a size class or a class with no ground truth, which pycocotools gives as -1."""

    figures: dict[str, float | None]
    per_class: dict[str, float | None]
    per_class_50: dict[str, float | None]  # at an IoU of 0.5


def choose_evaluator(name: str) -> str:
    if name == "hotcoco":
        extras.ensure("hotcoco", "hotcoco", "The hotcoco evaluator")
    if name == "auto":
        return "hotcoco" if extras.is_installed("hotcoco") else "pycocotools"
    return name


def check_sigmas(sigmas: Sequence[float] | None, count: int, key: str) -> str | None:
    """Refuses a wrong number of sigmas, and returns a note if a stand-in will be used."""
    if sigmas is not None and len(sigmas) != count:
        raise UserError(f"{key} has {len(sigmas)} values, but the data has {count} keypoints.")
    if sigmas is None and count != COCO_KEYPOINTS:
        return f"These {count} keypoints are not COCO's, so each has the OKS sigma {DEFAULT_SIGMA}. See {key}."
    return None


@contextlib.contextmanager
def matched(
    truth: Annotations,
    found: Detections,
    iou_type: str,
    evaluator: str,
    sigmas: Sequence[float] | None,
    limit: int | None = None,
) -> Iterator[Any]:
    """Yields the evaluator once it has matched each image's detections to its objects. It is silent in the block."""
    fast = choose_evaluator(evaluator) == "hotcoco" and len(found.scores) > 0
    coco: Any = import_module("hotcoco" if fast else "pycocotools.coco")
    evaluators: Any = import_module("hotcoco" if fast else "pycocotools.cocoeval")

    def indexed(document: dict[str, Any]) -> Any:
        if fast:
            return coco.COCO(document)
        index = coco.COCO()
        index.dataset = document
        index.createIndex()
        return index

    with contextlib.redirect_stdout(io.StringIO()), collector_paused(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hotcoco: kpt_oks_sigmas")  # The user is told once, not at each evaluation.
        document = _ground_truth(truth, iou_type)
        reference = indexed(document)
        if len(found.scores):
            results = reference.loadRes(_results(found, truth.classes, iou_type))
        else:
            results = indexed(document | {"annotations": []})
        evaluation = evaluators.COCOeval(reference, results, iou_type)
        if iou_type == "keypoints" and (sigmas or len(truth.keypoint_names) != COCO_KEYPOINTS):
            evaluation.params.kpt_oks_sigmas = np.array(sigmas or [DEFAULT_SIGMA] * len(truth.keypoint_names))
        if limit:
            evaluation.params.maxDets = _limits(limit)
        evaluation.evaluate()
        yield evaluation


def score(
    truth: Annotations,
    found: Detections,
    iou_type: str,
    evaluator: str = "auto",
    sigmas: Sequence[float] | None = None,
    limit: int | None = None,
) -> Scores:
    """`limit` replaces COCO's 100 detections of a class in an image, or 20 with keypoints."""
    with matched(truth, found, iou_type, evaluator, sigmas, limit) as evaluation:
        evaluation.accumulate()
        if limit:
            stats = _summary(evaluation.eval, iou_type, limit)
        else:
            evaluation.summarize()
            stats = evaluation.stats
        precision = np.asarray(evaluation.eval["precision"])[:, :, :, 0, -1]  # all sizes, the most detections

    names = _KEYPOINT_FIGURES if iou_type == "keypoints" else _FIGURES
    by_class = (_named(truth.classes, values) for values in (precision.mean(axis=(0, 1)), precision[0].mean(axis=0)))
    return Scores(_named(names, stats), *by_class)


def _named(names: list[str], values: Any) -> dict[str, float | None]:
    return {name: None if value < 0 else float(value) for name, value in zip(names, values, strict=True)}


def most_objects(*splits: Annotations) -> int:
    return max(int(np.diff(truth.starts).max(initial=0)) for truth in splits)


def limit_for(objects: int) -> int | None:
    """Returns a limit with room for that many objects and for false detections, or None if COCO's own will do."""
    return math.ceil(1.5 * objects / 100) * 100 if objects > COCO_LIMIT else None


def crowding(objects: int, limit: int | None, option: str) -> list[Problem]:
    """Returns a warning if the limit is too low for the objects of an image, and a note if it is above COCO's."""
    start, limit = f"An image has {objects:,} objects", limit or COCO_LIMIT
    if objects > limit:
        message = (
            f"{start}, but only {limit:,} detections of an image count, so even a perfect detector would score low. "
            f"{option}={limit_for(objects) or COCO_LIMIT} lifts that limit."
        )
        return [Problem("warning", message)]
    if objects > COCO_LIMIT:
        return [Problem("info", f"{start}, so up to {limit:,} detections of an image count ({option}).")]
    return []


def _limits(limit: int) -> list[int]:
    return [*(usual for usual in (1, 10, 100) if usual < limit), limit]


def _summary(curves: Any, iou_type: str, limit: int) -> list[float]:
    """Replaces the evaluators' summary, which gives -1 under another limit. AR1, AR10 and AR100 keep their meaning."""
    precision, recall = np.asarray(curves["precision"]), np.asarray(curves["recall"])
    ious, sizes = (slice(None), 0, 5), range(1, recall.shape[2])
    parts = [*(precision[iou, ..., 0, -1] for iou in ious), *(precision[..., size, -1] for size in sizes)]
    if iou_type == "keypoints":
        parts += [recall[iou, :, 0, -1] for iou in ious]
    else:
        parts += [recall[..., 0, _limits(limit).index(min(usual, limit))] for usual in (1, 10, 100)]
    parts += [recall[..., size, -1] for size in sizes]
    return [float(part[part > -1].mean()) if (part > -1).any() else -1 for part in parts]


def _ground_truth(truth: Annotations, iou_type: str) -> dict[str, Any]:
    """Returns a COCO document whose ids count from 1, since pycocotools takes a match with annotation 0 for a miss."""
    sizes, images = truth.sizes.tolist(), truth.image_of_objects().tolist()
    columns = zip(
        images, truth.labels.tolist(), truth.boxes.tolist(), truth.areas.tolist(), truth.crowd.tolist(), strict=True
    )
    objects = [
        {
            "id": number,
            "image_id": image + 1,
            "category_id": label + 1,
            "bbox": box,
            "area": area,
            "iscrowd": int(crowd),
        }
        for number, (image, label, box, area, crowd) in enumerate(columns, 1)
    ]
    for index, record in enumerate(objects):
        if iou_type == "segm":
            record["segmentation"] = masks.to_rle(truth.segmentation(index), *sizes[images[index]])
        elif iou_type == "keypoints" and truth.keypoints is not None:
            points = truth.keypoints[index]
            record |= {"keypoints": points.reshape(-1).tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
    return {
        "info": {},
        "images": [{"id": number, "width": width, "height": height} for number, (width, height) in enumerate(sizes, 1)],
        "categories": [{"id": number, "name": str(number)} for number in range(1, len(truth.classes) + 1)],
        "annotations": objects,
    }


def _results(found: Detections, classes: list[str], iou_type: str) -> Any:
    if iou_type == "bbox":
        assert found.boxes is not None
        return np.column_stack([found.images + 1, found.boxes, found.scores, found.labels + 1]).astype(np.float64)
    records = found.records(classes, list(range(1, len(classes) + 1)))
    return [record | {"image_id": image + 1} for image, record in zip(found.images.tolist(), records, strict=True)]
