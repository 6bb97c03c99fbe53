"""The tasks."""

import re

from runner.config.catalog.entry import Entry, IdleCases
from runner.config.catalog.models import ENTRIES as MODELS
from runner.config.keys import Key, Role
from runner.config.rules import number, one_of, optional, whole
from runner.config.tree import Settings
from runner.errors import UserError


def _is_subclass(settings: Settings) -> bool:
    """A user's subclass may score other things."""
    return not settings["task"]["_target_"].startswith("runner.")


def _check_monitor(settings: Settings, metrics: str, examples: str) -> None:
    metric = settings["monitor"]["metric"]
    if metric and not _is_subclass(settings) and not re.fullmatch(rf"val(_ema)?/({metrics})", metric):
        raise UserError(f"monitor.metric={metric} is not a metric of this task. It has {examples}.")


def _settle_classification(settings: Settings) -> None:
    _check_monitor(settings, "loss|top1|top5", "val/top1, val/top5, val/loss")


def _mixing(settings: Settings) -> IdleCases:
    task = settings["task"]
    mixes = task.get("mixup_alpha") or task.get("cutmix_alpha")
    return [(not mixes, "task.mixup_off_epoch", "without mixup or cutmix")]


def _settle_detection(settings: Settings) -> None:
    task, model, clip = settings["task"], settings["model"], settings["trainer"]["clip"]
    if clip["mode"] == "auto":
        # A detector's first gradients are so large that an lr which suits its later ones diverges.
        clip["mode"] = "norm"
    predicts = next((entry.predicts for entry in MODELS if entry.target == model["_target_"]), None)
    predicted = predicts(model) if predicts else None
    if task.get("iou_type", "") is None:
        task["iou_type"] = predicted or "bbox"
    elif predicted and not _is_subclass(settings) and task["iou_type"] != predicted:
        raise UserError(
            f"task.iou_type={task['iou_type']} does not fit a model that predicts {predicted}. Leave it null."
        )
    metrics = rf"(bbox|{task.get('iou_type')})_(A[PR](50|75|s|m|l|1|10|100)?|AP/.+)"
    _check_monitor(settings, metrics, "val/bbox_AP, val/bbox_AP50")


ENTRIES = [
    Entry(
        "task",
        "runner.tasks.classification.Classification",
        "classification",
        {
            "label_smoothing": Key(number(0, 1)),
            "mixup_alpha": Key(number()),
            "cutmix_alpha": Key(number()),
            "mixup_off_epoch": Key(optional(number())),
        },
        "class",
        _settle_classification,
        _mixing,
    ),
    Entry(
        "task",
        "runner.tasks.detection.Detection",
        "detection",
        {
            "iou_type": Key(optional(one_of("bbox", "segm", "keypoints")), Role.SCORING),
            "evaluator": Key(one_of("auto", "pycocotools", "hotcoco"), Role.HARMLESS),
            "pictures": Key(whole(0), Role.HARMLESS),
        },
        "objects",
        _settle_detection,
    ),
]
