"""Reads and writes COCO results files, which use the annotations' own ids."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from runner.coco import masks
from runner.coco.annotations import Annotations, Detections
from runner.coco.json_file import RecordList, collector_paused, id_key, load_json

log = logging.getLogger(__name__)


def read_results(path: Path, truth: Annotations, iou_type: str) -> Detections:
    with collector_paused():
        return parse_results(load_json(path), path, truth, iou_type)


def parse_results(document: Any, origin: object, truth: Annotations, iou_type: str) -> Detections:
    results = RecordList(document.get("annotations") if isinstance(document, dict) else document, "result", origin)
    image_places = {id_key(truth.image_id(image)): image for image in range(len(truth))}
    class_places = {id_key(category): label for label, category in enumerate(truth.category_ids)}
    images = results.references("image_id", image_places, "annotations' image ids")
    labels = results.references("category_id", class_places, "annotations' category ids")
    scores = results.numbers("score", results.column("score"))

    # As in pycocotools, a box decides a result's size class whenever there is one.
    written = results.column("bbox")
    boxes = results.numbers("bbox", written, 4) if iou_type == "bbox" or (written and all(written)) else None
    shapes, keypoints = None, None
    if iou_type == "segm":
        shapes = []
        for index, (item, size) in enumerate(zip(results.items, truth.sizes[images].tolist(), strict=True)):
            try:
                shapes.append(masks.to_rle(masks.checked(item.get("segmentation"), *size), *size))
            except ValueError as error:
                raise results.refuse(index, f"has {error}") from None
    if iou_type == "keypoints":
        count = len(truth.keypoint_names)
        keypoints = results.numbers("keypoints", results.column("keypoints"), 3 * count).reshape(-1, count, 3)

    unanswered = np.setdiff1d(truth.image_of_objects(), images)
    if len(unanswered):
        log.info(
            f"{origin} has no result for {len(unanswered)} of the {len(truth)} images. Their objects count as missed."
        )
    return Detections(images, labels, scores, boxes, shapes, keypoints)


def result_records(found: Detections, truth: Annotations) -> list[dict[str, Any]]:
    """Returns the records of a results file.

    They leave out the classes that the annotation file does not have, since no score depends on them.
    """
    records = found.records(truth.classes, truth.category_ids)
    return [
        {"image_id": truth.image_id(image)} | {key: value for key, value in record.items() if key != "label"}
        for image, record in zip(found.images.tolist(), records, strict=True)
        if record["category_id"] is not None
    ]
