"""Scores a trained run on a split."""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from runner import build
from runner.analysis.confusion import confusion_picture
from runner.coco import scoring
from runner.coco.annotations import Detections
from runner.coco.results import result_records
from runner.config.changes import DATA_PATHS
from runner.config.saved import require_secrets
from runner.config.tree import get
from runner.data.assembly import Data, Splitting, assemble
from runner.data.objects import ObjectSplit
from runner.data.preprocessing import Preprocessing, Sizes
from runner.data.splits import Split
from runner.errors import UserError
from runner.inference.load import Trained
from runner.metrics import Metrics
from runner.storage.files import write_atomically, write_csv
from runner.tasks.classification import Classification
from runner.tasks.detection import Detection
from runner.training.display import progress_bar
from runner.training.evaluation import plain_scores, predictions_of

log = logging.getLogger(__name__)


@dataclass
class Evaluation:
    metrics: Metrics
    images: int
    per_class: list[dict[str, Any]] = field(default_factory=list)
    confusion: np.ndarray | None = None  # true class by predicted class
    confusion_labels: list[str] = field(default_factory=list)
    results: list[dict[str, Any]] | None = None  # a COCO results file's records

    def write(self, folder: Path) -> list[Path]:
        written = []
        if self.confusion is not None:
            folder.mkdir(parents=True, exist_ok=True)
            written = [folder / "confusion.png", folder / "per_class.csv"]
            write_atomically(written[0], confusion_picture(self.confusion, self.confusion_labels))
            write_csv(written[1], list(self.per_class[0]), self.per_class)
        if self.results is not None:
            written.append(folder / "results.json")
            write_atomically(written[-1], json.dumps(self.results).encode())
        return written


def evaluate_trained(trained: Trained, split_name: str) -> Evaluation:
    data = _load(trained, split_name)
    split = data.splits[split_name]
    batches = build.build_eval_batches(
        trained.config, split, _preprocessing(trained, split), trained.task, trained.place
    )
    predictions = []
    with trained.running(), progress_bar(len(batches)) as bar:
        for predicted in predictions_of(trained.model, trained.task, batches, trained.precision, trained.place.world):
            predictions.append(predicted)
            bar.advance(bar.task_ids[0])
        scores = plain_scores(trained.task.score(predictions, batches.dataset))
    evaluation = Evaluation({f"{split_name}/{name}": value for name, value in scores.items()}, len(split))

    if type(trained.task) is Classification:
        _add_classes(evaluation, predictions, data.classes)
    elif type(trained.task) is Detection and isinstance(split, ObjectSplit):
        found = Detections.joined([image for batch in predictions for image in batch])
        kinds = dict.fromkeys(["bbox", trained.config.node("task")["iou_type"]])
        evaluation.per_class = [
            {"class": name, "objects": int(count)} | {f"{kind}_AP": scores.get(f"{kind}_AP/{name}") for kind in kinds}
            for name, count in zip(data.classes, split.class_counts(), strict=True)
        ]
        evaluation.confusion = scoring.confusion(split.annotations, found)
        evaluation.confusion_labels = [*data.classes, "(nothing)"]
        evaluation.results = result_records(found, split.annotations)
    return evaluation


def _load(trained: Trained, split_name: str) -> Data:
    config, recorded = trained.config, trained.checkpoint["data"]["fingerprint"]
    require_secrets(config.settings, "data")
    elsewhere = any(get(config.settings, key) != get(trained.checkpoint["config"], key) for key in DATA_PATHS)
    try:
        source = build.read_source(config)
    except UserError as error:
        hint = "" if elsewhere or not config.data.root else " If the data has moved, add data.root=PATH."
        raise UserError(f"{error}{hint}") from error
    options = build.data_options(Splitting, config)

    if elsewhere and list(source.splits) == ["train"]:
        # Other data with no splits is scored whole, unless it is the training data in a new place.
        whole = source.splits["train"]
        if whole.fingerprint() != trained.checkpoint["data"]["unsplit"]:
            log.info(f"The data has no splits, so all of its {len(whole)} images are scored.")
            if len(whole) >= trained.checkpoint["data"]["images"]["train"]:
                log.warning("If this data includes the training images, the score is too high.")
            source, options = replace(source, splits={split_name: whole}), replace(options, eval_subset=None)
    data = assemble(source, options, classes=trained.classes, only=split_name)
    data.raise_errors()
    data.log_problems()
    if data.fingerprints[split_name] != recorded.get(split_name):
        log.warning(
            f"This {split_name} data differs from the run's own (its fingerprint changed), so the score is not "
            "comparable with the recorded one."
        )
    if data.splits[split_name].details().get("keypoints") != trained.checkpoint["class_details"].get("keypoints"):
        raise UserError(
            f"This data's keypoints are not the model's: {trained.checkpoint['class_details'].get('keypoints')}."
        )
    return data


def _preprocessing(trained: Trained, split: Split) -> Preprocessing:
    recorded = trained.preprocessing
    if not trained.resized and (recorded.kind != "none" or split.path(0) is None):
        return recorded
    if recorded.kind == "none":
        raise UserError(
            "This run was trained on a dataset of your own, so the runner does not know how to prepare image files "
            "for it."
        )
    log.warning("The image size differs from training, so the score is not comparable with the recorded one.")
    return replace(
        split.preprocessing(build.data_options(Sizes, trained.config)), channels=recorded.channels
    ).normalised_like(recorded)


def _add_classes(evaluation: Evaluation, predictions: list[Any], classes: list[str]) -> None:
    labels = np.concatenate([batch.labels for batch in predictions])
    predicted = np.concatenate([batch.predicted for batch in predictions])
    answered = predicted >= 0
    if not answered.all():
        log.warning(f"The model's output is not finite for {(~answered).sum()} image(s), which count as wrong.")
    counts = np.zeros((len(classes), len(classes)), dtype=np.int32)
    np.add.at(counts, (labels[answered], predicted[answered]), 1)
    columns = zip(
        classes,
        counts.diagonal().tolist(),
        np.bincount(labels, minlength=len(classes)).tolist(),
        counts.sum(axis=0).tolist(),
        strict=True,
    )
    evaluation.per_class = [
        {
            "class": name,
            "images": images,
            "recall": right / images if images else None,
            "precision": right / said if said else None,
        }
        for name, right, images, said in columns
    ]
    evaluation.confusion, evaluation.confusion_labels = counts, classes
