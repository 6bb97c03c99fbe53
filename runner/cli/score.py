"""The `score` command, which scores a file of COCO results."""

import argparse
import logging
from typing import Any

import numpy as np

from runner.coco import scoring
from runner.coco.reading import read_coco
from runner.coco.results import read_results
from runner.terminal import show_table

log = logging.getLogger(__name__)


def score(args: argparse.Namespace) -> tuple[int, Any]:
    evaluator = scoring.choose_evaluator(args.evaluator)
    read = read_coco(args.annotations, args.iou_type)
    truth = read.annotations
    warnings: list[str | None] = [problem.message for problem in read.problems]
    if args.iou_type == "keypoints":
        warnings.append(scoring.check_sigmas(args.sigmas, len(truth.keypoint_names), "--sigmas"))
    most_objects = int(np.diff(truth.starts).max(initial=0))
    warnings.append(scoring.crowding(most_objects, args.max_detections, "--max-detections "))
    for warning in filter(None, warnings):
        log.warning(warning)
    results = read_results(args.results, truth, args.iou_type)
    scores = scoring.score(truth, results, args.iou_type, evaluator, args.sigmas, args.max_detections)
    show_table(["metric", args.iou_type], scores.figures.items())
    show_table(["class", "AP"], [row for row in scores.per_class.items() if row[1] is not None])
    return 0, {"metrics": scores.figures, "per_class": scores.per_class, "images": len(truth), "evaluator": evaluator}
