"""The `score` command, which scores a file of COCO results."""

import argparse
import logging
from typing import Any

from runner.coco import scoring
from runner.coco.reading import read_coco
from runner.coco.results import read_results
from runner.terminal import show_table

log = logging.getLogger(__name__)


def score(args: argparse.Namespace) -> tuple[int, Any]:
    evaluator = scoring.choose_evaluator(args.evaluator)
    read = read_coco(args.annotations, args.iou_type)
    truth = read.annotations
    if args.iou_type == "keypoints" and (
        note := scoring.check_sigmas(args.sigmas, len(truth.keypoint_names), "--sigmas")
    ):
        log.info(note)
    objects = scoring.most_objects(truth)
    limit = args.max_detections or scoring.limit_for(objects)
    for problem in read.problems + scoring.crowding(objects, limit, "--max-detections"):
        problem.log(log)
    results = read_results(args.results, truth, args.iou_type)
    scores = scoring.score(truth, results, args.iou_type, evaluator, args.sigmas, limit)
    show_table(["metric", args.iou_type], scores.figures.items())
    show_table(["class", "AP"], [row for row in scores.per_class.items() if row[1] is not None])
    return 0, {"metrics": scores.figures, "per_class": scores.per_class, "images": len(truth), "evaluator": evaluator}
