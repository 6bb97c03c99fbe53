"""Detection, instance masks and keypoints, for models that follow torchvision's conventions."""

import copy
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import nn

from runner.coco import scoring
from runner.coco.annotations import Detections
from runner.coco.matching import Curve, confusions, matches
from runner.coco.results import result_records
from runner.coco.subsets import average_precisions, class_matches
from runner.data.eval_files import EvalFile
from runner.data.preprocessing import Preprocessing
from runner.data.splits import Members, Split
from runner.data.subsets import spaced_indices
from runner.storage.files import csv_bytes
from runner.tasks.builtin import BuiltinTask, Exported, Review, threshold_folds
from runner.tasks.detection.crops import object_crops
from runner.tasks.detection.dataset import ObjectDataset
from runner.tasks.detection.export import exported_detector
from runner.tasks.detection.keypoints import DEFAULT_THRESHOLD, best_keypoint_threshold, naming_visible, with_visibility
from runner.tasks.detection.merging import merged_detections
from runner.tasks.detection.predictions import (
    EXTRA_OUTPUTS,
    Batches,
    allow_detections,
    are_detections,
    cross_fitted_scores,
    in_original,
    joined,
)
from runner.tasks.detection.review import NOTHING, by_score, draw_objects, draw_target, review_of
from runner.tasks.detection.split import ObjectSplit
from runner.tasks.detection.tile_predictions import predict_on_tiles
from runner.tasks.detection.tiles import TiledImage
from runner.tasks.detection.tiling import fitting_tile
from runner.tasks.drawing import Captioned, confusion_picture
from runner.tasks.task import Context, Task
from runner.tasks.uncertainty import expected_mistakes

log = logging.getLogger(__name__)

_SIDES = ("x", "y", "width", "height")


class Detection(BuiltinTask):
    label_kind = "objects"
    calibration = ("threshold",)
    report_names = (EvalFile.CONFUSION, EvalFile.RESULTS, EvalFile.THRESHOLDS)
    sheet_grid = (3, 4)
    attribute_keys = (*BuiltinTask.attribute_keys, "max_detections")
    max_detections: int | None = None
    _threshold: float | None = None  # A detection counts from this score on. None takes the split's best.
    _keypoint_threshold: float | None = None  # A keypoint is visible above this confidence.

    def __init__(
        self,
        iou_type: str,
        evaluator: str,
        pictures: int,
        max_detections: int | None = None,
        cross_fit_thresholds: bool = True,
    ) -> None:
        self.max_detections = max_detections
        self.cross_fit_thresholds = cross_fit_thresholds
        self.monitor = f"val/{iou_type}_AP"
        self._iou_type = iou_type
        self._evaluator = scoring.choose_evaluator(evaluator)
        self._pictures = pictures

    def adapt_model(self, model: nn.Module, preprocessing: Preprocessing | None = None) -> None:
        if self.max_detections:
            per_tile = preprocessing.tile_detections if preprocessing else None
            allow_detections(model, min(self.max_detections, per_tile or self.max_detections))

    def tile_for(self, train: Any, whole: Preprocessing, before: Preprocessing | None) -> int | None:
        if type(self).predict is not Detection.predict:  # It expects whole images.
            return None
        return fitting_tile(train.annotations, whole, before)

    def following(self, split: Split) -> Self:
        most = scoring.most_objects(split.annotations) if isinstance(split, ObjectSplit) else 0
        if most <= max(self.max_detections or 0, scoring.COCO_LIMIT):
            return self
        task = copy.copy(self)
        task.max_detections = scoring.limit_for(most)
        (note,) = scoring.crowding(most, task.max_detections, "task.max_detections")
        log.info(note.message)
        return task

    def collate(self, samples: list[Any]) -> Any:
        return [image for image, _ in samples], [target for _, target in samples]

    def losses(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        return {name.removeprefix("loss_"): loss for name, loss in model(*batch).items()}

    def predict(self, model: nn.Module, batch: Any) -> list[Detections]:
        images, targets = batch
        if isinstance(images[0], TiledImage):
            limit, pairs = self.max_detections or scoring.COCO_LIMIT, zip(images, targets, strict=True)
            return [predict_on_tiles(model, image, target["index"], self._iou_type, limit) for image, target in pairs]
        outputs = zip(model(images), images, targets, strict=True)
        return [in_original(output, image, target, self._iou_type) for output, image, target in outputs]

    def merged_output(self, output: Any, members: Members, count: int) -> Any:
        return [merged_detections(objects, members, count) for objects in output]

    def score(self, predictions: Batches, dataset: ObjectDataset) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        for iou_type, given in self._by_iou_type(predictions).items():
            scores = scoring.score(
                dataset.split.annotations, given, iou_type, self._evaluator, dataset.split.sigmas, self.max_detections
            )
            metrics |= {f"{iou_type}_{name}": value for name, value in scores.figures.items()}
            metrics |= {f"{iou_type}_AP/{name}": value for name, value in scores.per_class.items() if value is not None}
        curve = _curve(dataset, predictions)
        threshold = self._threshold or curve.best_threshold()
        metrics["threshold"] = threshold
        if self._iou_type == "keypoints":
            metrics["keypoint_threshold"] = self._keypoint_threshold_for(dataset, predictions, threshold)
        if not self.cross_fit_thresholds or (self._threshold and not self.is_validating):
            return metrics | curve.at(threshold)
        truth = dataset.split.annotations
        return metrics | cross_fitted_scores(truth, joined(predictions), threshold_folds(len(truth), dataset))

    def calibrated(self, scores: Mapping[str, float | None]) -> Task:
        task = copy.copy(self)
        task._threshold = scores.get("threshold")
        task._keypoint_threshold = scores.get("keypoint_threshold")
        return task

    def subset_scores(
        self, predictions: Batches, dataset: ObjectDataset, subsets: np.ndarray
    ) -> dict[str, list[float]]:
        if not are_detections(predictions):
            return {}
        split = dataset.split
        metrics: dict[str, list[float]] = {}
        for iou_type, given in self._by_iou_type(predictions).items():
            with scoring.matched(
                split.annotations, given, iou_type, self._evaluator, split.sigmas, self.max_detections
            ) as evaluation:
                by_iou = average_precisions(class_matches(evaluation.evalImgs), subsets)
            figures = {"AP": by_iou.mean(axis=1), "AP50": by_iou[:, 0], "AP75": by_iou[:, 5]}
            metrics |= {f"{iou_type}_{name}": values.tolist() for name, values in figures.items()}
        return metrics

    def pictures(self, predictions: Batches, dataset: ObjectDataset) -> dict[str, Image]:
        split, found = dataset.split, [image for batch in predictions for image in batch]
        truth = split.annotations
        with_objects = np.flatnonzero(np.diff(truth.starts))
        chosen = with_objects[:: max(1, len(with_objects) // max(1, self._pictures))][: self._pictures]
        threshold = self._threshold_for(dataset, predictions) if len(chosen) else None
        if threshold and self._iou_type == "keypoints":
            confidence = self._keypoint_threshold_for(dataset, predictions, threshold)
            found = [with_visibility(image, confidence) for image in found]
        return {
            split.name(index): draw_objects(
                split.pixels(index), found[index].records(truth.classes, truth.category_ids), truth.skeleton, threshold
            )
            for index in chosen.tolist()
        }

    def class_rows(self, predictions: Batches, dataset: ObjectDataset, context: Context) -> list[dict[str, Any]]:
        iou_types, scores = dict.fromkeys(["bbox", self._iou_type]), context["scores"]
        rows = [
            {"class": name, "objects": count}
            | {f"{iou_type}_AP": scores.get(f"{iou_type}_AP/{name}") for iou_type in iou_types}
            for name, count in zip(context["classes"], dataset.split.class_counts().tolist(), strict=True)
        ]
        if not are_detections(predictions):
            return rows
        truth, found = dataset.split.annotations, joined(predictions)
        at_half = scoring.score(truth, found, "bbox", self._evaluator, limit=self.max_detections).per_class_50
        matched, threshold = matches(truth, found), self._threshold_for(dataset, predictions)
        for label, row in enumerate(rows):
            counted = Curve.of(truth, found, matched, label).at(threshold)
            row |= {"bbox_AP50": at_half[row["class"]], "precision": counted["precision"], "recall": counted["recall"]}
        return rows

    def report_files(self, predictions: Batches, dataset: ObjectDataset, context: Context) -> dict[str, bytes]:
        if not are_detections(predictions):
            return {}
        truth, found = dataset.split.annotations, joined(predictions)
        cases = confusions(truth, found, self._threshold_for(dataset, predictions))
        rows = by_score(_curve(dataset, predictions))
        return {
            EvalFile.CONFUSION: confusion_picture(*cases, [*truth.classes, NOTHING]),
            EvalFile.RESULTS: json.dumps(result_records(found, truth)).encode(),
            EvalFile.THRESHOLDS: csv_bytes(list(rows[0]), rows),
        }

    def review_images(self, predictions: Batches, dataset: ObjectDataset, context: Context) -> Review | None:
        if not are_detections(predictions):
            return None
        return review_of(dataset.split.annotations, joined(predictions), self._threshold_for(dataset, predictions))

    def draw_batch(self, images: Sequence[torch.Tensor], labels: Any, classes: Sequence[str]) -> list[Captioned]:
        pairs = zip(images, labels, strict=True)
        return [(draw_target(image, target, classes), f"{len(target['boxes'])} object(s)") for image, target in pairs]

    def draw_class(self, split: Any, label: int, images: list[int], count: int) -> tuple[list[Captioned], str]:
        rows = np.flatnonzero((split.annotations.labels == label) & ~split.annotations.crowd)
        chosen = rows[spaced_indices(len(rows), count)]
        return list(object_crops(split, chosen)), f"{len(rows):,} objects in {len(images):,} training images"

    def for_export(self, model: nn.Module, context: Context, raw: bool) -> Exported:
        extra = EXTRA_OUTPUTS.get(self._iou_type)
        return exported_detector(model, extra, self._threshold, self._visible_above, context, raw)

    def prediction_records(self, prediction: list[Detections], context: Context) -> list[dict[str, Any] | None]:
        if not are_detections([prediction]):
            return super().prediction_records(prediction, context)
        flagged = (with_visibility(image, self._visible_above) for image in prediction)
        found = (map(naming_visible, image.records(context["classes"], context["category_ids"])) for image in flagged)
        min_score = context["min_score"] or 0
        return [{"detections": [one for one in objects if one["score"] >= min_score]} for objects in found]

    def label_threshold(self, context: Context) -> float:
        return (self._threshold or 0.5) if context["min_score"] is None else context["min_score"]

    def uncertainties(self, prediction: Any, context: Context) -> list[float]:
        if not are_detections([prediction]):
            return super().uncertainties(prediction, context)
        return [float(expected_mistakes(image.scores, self.label_threshold(context))) for image in prediction]

    def prediction_rows(self, record: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Returns a row for each object. An image with none keeps one row, with empty cells."""
        objects = record["detections"] or [{}]
        return [
            {name: found.get(name) for name in ("label", "category_id", "score")}
            | dict(zip(_SIDES, found.get("bbox", [None] * 4), strict=True))
            for found in objects
        ]

    def draw_prediction(self, image: torch.Tensor, record: Mapping[str, Any], context: Context) -> Image:
        min_score = self._threshold if context["min_score"] is None else context["min_score"]
        return draw_objects(image, record["detections"], context.get("skeleton", ()), min_score)

    @property
    def _visible_above(self) -> float:
        """The confidence above which `predict` and an exported file call a keypoint visible."""
        return self._keypoint_threshold or DEFAULT_THRESHOLD

    def _threshold_for(self, dataset: ObjectDataset, predictions: Batches) -> float:
        return self._threshold or _curve(dataset, predictions).best_threshold()

    def _keypoint_threshold_for(self, dataset: ObjectDataset, predictions: Batches, threshold: float) -> float:
        truth = dataset.split.annotations
        return self._keypoint_threshold or best_keypoint_threshold(truth, joined(predictions), threshold)

    def _by_iou_type(self, predictions: Batches) -> dict[str, Detections]:
        found = joined(predictions)
        if self._iou_type == "bbox":
            return {"bbox": found}
        # Without its box, a mask's own area decides its size class.
        return {"bbox": found, self._iou_type: replace(found, boxes=None)}


def _curve(dataset: ObjectDataset, predictions: Batches) -> Curve:
    truth, found = dataset.split.annotations, joined(predictions)
    return Curve.of(truth, found, matches(truth, found))
