"""The tasks."""

import re

from runner.config.catalog.data import ENTRIES as READERS
from runner.config.catalog.entry import Entry, IneffectiveKeys
from runner.config.catalog.models import ENTRIES as MODELS
from runner.config.keys import Key, Role
from runner.config.rules import class_weights, number, one_of, optional, whole
from runner.config.schema import POLICIES
from runner.config.tree import Settings
from runner.errors import UserError


def _is_subclass(settings: Settings) -> bool:
    """A user's subclass may score other things."""
    return not settings["task"]["_target_"].startswith("runner.")


def _check_monitor(settings: Settings, metrics: str, examples: str) -> None:
    metric = settings["monitor"]["metric"]
    if metric and not _is_subclass(settings) and not re.fullmatch(rf"val(_ema)?/({metrics})", metric):
        raise UserError(f"monitor.metric={metric} is not a metric of this task. It has {examples}.")


def as_multilabel(settings: Settings, labels: object) -> Settings:
    """The change that makes the default task follow data whose `labels` are multi. The two have the same keys."""
    follows = labels == "multi" and settings["task"]["_target_"] == "runner.components.Classification"
    return {"task._target_": "runner.components.Multilabel"} if follows else {}


def _settle_classification(settings: Settings) -> None:
    labels = settings["data"].get("labels", "single") if _has_labels_key(settings) else "single"
    if change := as_multilabel(settings, labels):
        settings["task"]["_target_"] = change["task._target_"]
        _settle_multilabel(settings)
    else:  # until the table is read, a multi-label metric may be right too
        metrics = "loss|top1|top5|macro_f1|balanced_accuracy"
        if labels is None:
            metrics += "|mAP|micro_f1"
        _check_monitor(settings, metrics, "val/top1, val/top5, val/macro_f1, val/balanced_accuracy, val/loss")


def _settle_multilabel(settings: Settings) -> None:
    if _has_labels_key(settings):
        settings["data"]["labels"] = "multi"
    _check_monitor(settings, "loss|mAP|macro_f1|micro_f1", "val/mAP, val/macro_f1, val/micro_f1, val/loss")


def _has_labels_key(settings: Settings) -> bool:
    return any(entry.target == settings["data"]["_target_"] and "labels" in entry.keys for entry in READERS)


def _mixing(settings: Settings) -> IneffectiveKeys:
    task = settings["task"]
    mixes = task.get("mixup_alpha") or task.get("cutmix_alpha")
    return [(not mixes, "task.mixup_off_epoch", "without mixup or cutmix")]


def _settle_detection(settings: Settings) -> None:
    task, model, clip = settings["task"], settings["model"], settings["trainer"]["clip"]
    if settings["data"]["augment"] in POLICIES:
        raise UserError(
            f"data.augment={settings['data']['augment']} turns and shears images, and cannot move boxes with them. "
            "Use strong, or name transforms in data.transforms."
        )
    if settings["trainer"]["probe"]:
        raise UserError("trainer.probe is for classification. param_groups.freeze=[backbone] freezes a detector's.")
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


_CLASSES = {
    "label_smoothing": Key(number(0, 1)),
    "mixup_alpha": Key(number()),
    "cutmix_alpha": Key(number()),
    "mixup_off_epoch": Key(optional(number())),
    "class_weights": Key(optional(class_weights), released=None),
}

ENTRIES = [
    Entry(
        "task",
        "runner.tasks.classification.Classification",
        "classification",
        _CLASSES,
        "class",
        _settle_classification,
        _mixing,
    ),
    Entry("task", "runner.tasks.multilabel.Multilabel", "multilabel", _CLASSES, "class", _settle_multilabel, _mixing),
    Entry(
        "task",
        "runner.tasks.detection.Detection",
        "detection",
        {
            "iou_type": Key(optional(one_of("bbox", "segm", "keypoints")), Role.SCORING),
            "evaluator": Key(one_of("auto", "pycocotools", "hotcoco"), Role.HARMLESS),
            "max_detections": Key(optional(whole()), Role.SCORING, released=None),
            "pictures": Key(whole(0), Role.HARMLESS),
        },
        "objects",
        _settle_detection,
    ),
]
