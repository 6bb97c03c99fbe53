"""Single-label image classification."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn
from torch.nn import functional as F

from runner.data.eval_files import EvalFile
from runner.stats.class_means import class_means
from runner.tasks.builtin import Exported, Outputs, Review, Scores, commonest_pairs, logits_from_file
from runner.tasks.drawing import confusion_picture, draw_labels
from runner.tasks.labelling import Labelling, joined, recall_and_precision, top_cells
from runner.tasks.task import Context

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answers:
    labels: np.ndarray
    predicted: np.ndarray  # This is -1 where the model's output was not finite.
    confidence: np.ndarray
    losses: np.ndarray
    in_top5: np.ndarray
    probabilities: np.ndarray  # This has no columns unless the likeliest classes were asked for.
    loss_sums: np.ndarray  # This has one value for each batch, and the others have one for each image.


class Classification(Labelling):
    monitor = "val/top1"
    label_kind = "class"
    report_names = (EvalFile.CONFUSION,)
    dropped_class = "(dropped)"

    def losses(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        images, labels = batch
        is_mixed = labels.ndim > 1  # Mixing gives each image a fraction of each class.
        logits, labels = self.logits_of(model, images), labels if is_mixed else labels.long()
        if (weights := self.weights_on(logits.device)) is None:
            return {"cross_entropy": F.cross_entropy(logits, labels, label_smoothing=self.smoothing)}
        # torch's own weighting divides by the batch's weights, so it would change with accumulation and ranks.
        each = F.cross_entropy(logits, labels, label_smoothing=self.smoothing, reduction="none")
        return {"cross_entropy": (each * ((labels * weights).sum(1) if is_mixed else weights[labels])).mean()}

    def predict(self, model: nn.Module, batch: Any) -> Answers:
        images, labels = batch
        logits, labels = self.logits_of(model, images).cpu(), labels.cpu().long()
        finite = logits.isfinite().all(dim=1)  # argmax would take a NaN for an answer, sometimes the right one.
        top5, probabilities = logits.topk(min(5, logits.shape[1])).indices, logits.softmax(dim=1)
        confidence, predicted = probabilities.max(dim=1)
        return Answers(
            labels=labels.numpy(),
            predicted=torch.where(finite, predicted, -1).numpy(),
            confidence=confidence.numpy(),
            losses=F.cross_entropy(logits.double(), labels, reduction="none").numpy(),
            in_top5=(((top5 == labels[:, None]).any(dim=1) | (predicted == labels)) & finite).numpy(),
            probabilities=probabilities.numpy() if self.top_k else np.empty((len(labels), 0)),
            loss_sums=F.cross_entropy(logits.double(), labels, reduction="sum")[None].numpy(),
        )

    def answers(self, predictions: Sequence[Any]) -> tuple[np.ndarray, np.ndarray] | None:
        found = joined(predictions, Answers)
        return (found.labels, found.predicted) if found else None

    def score(self, predictions: Sequence[Answers], dataset: Any) -> dict[str, float]:
        if not (found := joined(predictions, Answers)):
            raise TypeError(f"{type(self).__name__} has a predict method of its own, so it needs a score method too.")
        return {
            "loss": sum(found.loss_sums.tolist()) / len(found.labels),
            "top1": float((found.predicted == found.labels).mean()),
            "top5": float(found.in_top5.mean()),
        } | self._class_means(found.labels, found.predicted)

    def subset_scores(self, predictions: Sequence[Any], dataset: Any, subsets: np.ndarray) -> dict[str, list[float]]:
        if not (found := joined(predictions, Answers)):
            return {}
        by_image = {"loss": found.losses, "top1": found.labels == found.predicted, "top5": found.in_top5}
        means = {name: [float(values[kept].mean()) for kept in subsets] for name, values in by_image.items()}
        by_class = [self._class_means(found.labels[kept], found.predicted[kept]) for kept in subsets]
        return means | {name: [scores[name] for scores in by_class] for name in by_class[0]}

    def _class_means(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        """A dropped class is a wrong answer, but no class with an F1 of its own."""
        dropped = [index for index, name in enumerate(self.class_names) if name == self.dropped_class]
        return class_means(labels, np.where(np.isin(predicted, dropped), -1, predicted))

    def class_rows(self, predictions: Sequence[Any], dataset: Any, context: Context) -> list[dict[str, Any]]:
        if not (answers := self.answers(predictions)):
            return []
        labels, predicted = answers
        if unanswered := (predicted < 0).sum():
            log.warning(f"The model's output is not finite for {unanswered} image(s), which count as wrong.")
        tallied = labels, labels[labels == predicted], predicted[predicted >= 0]
        tallies = (np.bincount(indices, minlength=len(context["classes"])).tolist() for indices in tallied)
        return [
            {"class": name, "images": images} | recall_and_precision(right, images, given)
            for name, images, right, given in zip(context["classes"], *tallies, strict=True)
        ]

    def report_files(self, predictions: Sequence[Any], dataset: Any, context: Context) -> dict[str, bytes]:
        if not (answers := self.answers(predictions)):
            return {}
        labels, predicted = answers
        finite = predicted >= 0
        return {EvalFile.CONFUSION: confusion_picture(labels[finite], predicted[finite], context["classes"])}

    def review_images(self, predictions: Sequence[Any], dataset: Any, context: Context) -> Review | None:
        if not (found := joined(predictions, Answers)):
            return None
        labels, predicted, names = found.labels, found.predicted, [*context["classes"], "(not finite)"]
        true_scores, right = np.exp(-found.losses), labels == predicted
        return Review(
            row=lambda i: {
                "true": names[labels[i]],
                "predicted": names[predicted[i]],
                "score": float(found.confidence[i]),
                "true_score": float(true_scores[i]),
                "correct": int(right[i]),
            },
            wrong=~right,
            severity=np.nan_to_num(np.log(found.confidence) + found.losses, nan=np.inf) - true_scores * right,
            caption=lambda i: [
                f"labelled {names[labels[i]]} ({true_scores[i]:.2f})",
                f"predicted {names[predicted[i]]} ({found.confidence[i]:.2f})",
            ],
            pairs=commonest_pairs(labels, predicted, names),
        )

    def for_export(self, model: nn.Module, context: Context, raw: bool) -> Exported:
        output = "logits" if raw else "probabilities"

        def agreement(record: Mapping[str, Any], outputs: Outputs) -> tuple[int, int]:
            return int(context["classes"][outputs[output].argmax()] == record["label"]), 1

        scores = Scores(model, self.logits_of, None if raw else lambda logits: logits.softmax(0))
        return Exported(scores, {output: {}}, agreement, "labels", "top1", partial(logits_from_file, torch.log))

    def prediction_records(self, prediction: Any, context: Context) -> list[dict[str, Any] | None]:
        if not isinstance(prediction, Answers):
            return super().prediction_records(prediction, context)

        def record(label: int, score: float, probabilities: np.ndarray) -> dict[str, Any] | None:
            if label < 0:
                return None
            name = context["classes"][label] if score >= (context.get("min_score") or 0) else None
            return {"label": name, "score": score} | self.ranked(probabilities)

        return list(map(record, prediction.predicted, prediction.confidence.tolist(), prediction.probabilities))

    def uncertainties(self, prediction: Any, context: Context) -> list[float]:
        if not isinstance(prediction, Answers):
            return super().uncertainties(prediction, context)
        return (1 - prediction.confidence).tolist()

    def prediction_rows(self, record: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [{key: value for key, value in record.items() if key != "top"} | top_cells(record)]

    def draw_prediction(self, image: torch.Tensor, record: Mapping[str, Any], context: Context) -> Image:
        return draw_labels(image, {record["label"] or "(unsure)": record["score"]})
