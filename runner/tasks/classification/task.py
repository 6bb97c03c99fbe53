"""Single-label image classification."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn
from torch.nn import functional as F

from runner.stats.class_means import class_means
from runner.tasks.confusion import confusion_picture
from runner.tasks.drawing import draw_label
from runner.tasks.exported import Exported, Scores
from runner.tasks.labelling import Labelling, top_cells
from runner.tasks.review import Review, commonest_pairs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answers:
    """One batch's results. `predicted` is -1 where the model's output was not finite."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    loss_sum: float
    losses: np.ndarray
    in_top5: np.ndarray
    top: tuple[np.ndarray, np.ndarray] | None = None  # the likeliest classes and their probabilities, if asked for


class Classification(Labelling):
    monitor = "val/top1"
    label_kind = "class"
    report_names = ("confusion.png",)

    def losses(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        images, labels = batch
        labels = labels if labels.ndim > 1 else labels.long()  # mixing makes them shares of each class
        logits = self.logits_of(model, images)
        if (weights := self.weights_on(logits.device)) is None:
            return {"cross_entropy": F.cross_entropy(logits, labels, label_smoothing=self.smoothing)}
        # torch's own weighting divides by the batch's weights, so it would change with accumulation and ranks.
        each = F.cross_entropy(logits, labels, label_smoothing=self.smoothing, reduction="none")
        return {"cross_entropy": (each * ((labels * weights).sum(1) if labels.ndim > 1 else weights[labels])).mean()}

    def predict(self, model: nn.Module, batch: Any) -> Answers:
        images, labels = batch
        logits, labels = self.logits_of(model, images).cpu(), labels.cpu().long()
        finite = logits.isfinite().all(dim=1)  # argmax would take a NaN for an answer, sometimes the right one
        top5 = logits.topk(min(5, logits.shape[1])).indices
        confidence, predicted = logits.softmax(dim=1).max(dim=1)
        scores, classes = logits.softmax(dim=1).topk(min(self.top_k, logits.shape[1])) if self.top_k else (None, None)
        return Answers(
            labels=labels.numpy(),
            predicted=torch.where(finite, predicted, -1).numpy(),
            confidence=confidence.numpy(),
            loss_sum=float(F.cross_entropy(logits.double(), labels, reduction="sum")),
            losses=F.cross_entropy(logits.double(), labels, reduction="none").numpy(),
            in_top5=(((top5 == labels[:, None]).any(dim=1) | (predicted == labels)) & finite).numpy(),
            top=None if scores is None or classes is None else (classes.numpy(), scores.numpy()),
        )

    def answers(self, predictions: Sequence[Any]) -> tuple[np.ndarray, np.ndarray] | None:
        if not isinstance(predictions[0], Answers):  # a subclass's `predict` gives something of its own
            return None
        return np.concatenate([b.labels for b in predictions]), np.concatenate([b.predicted for b in predictions])

    def score(self, predictions: Sequence[Answers], dataset: Any) -> dict[str, float]:
        count = sum(len(batch.labels) for batch in predictions)
        return {
            "loss": sum(batch.loss_sum for batch in predictions) / count,
            "top1": sum(int((batch.predicted == batch.labels).sum()) for batch in predictions) / count,
            "top5": sum(int(batch.in_top5.sum()) for batch in predictions) / count,
        } | (class_means(*joined) if (joined := self.answers(predictions)) else {})

    def subset_scores(
        self, predictions: Sequence[Answers], dataset: Any, subsets: np.ndarray
    ) -> dict[str, list[float]]:
        if not (joined := self.answers(predictions)):
            return {}
        by_image = {
            "loss": np.concatenate([batch.losses for batch in predictions]),
            "top1": joined[0] == joined[1],
            "top5": np.concatenate([batch.in_top5 for batch in predictions]),
        }
        means = {name: [float(values[kept].mean()) for kept in subsets] for name, values in by_image.items()}
        by_class = [class_means(joined[0][kept], joined[1][kept]) for kept in subsets]
        return means | {name: [scores[name] for scores in by_class] for name in by_class[0]}

    def class_rows(
        self, predictions: Sequence[Answers], dataset: Any, context: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        if not (joined := self.answers(predictions)):
            return []
        labels, predicted = joined
        if unanswered := (predicted < 0).sum():
            log.warning(f"The model's output is not finite for {unanswered} image(s), which count as wrong.")
        tallies = (
            np.bincount(indices, minlength=len(context["classes"])).tolist()
            for indices in (labels[labels == predicted], labels, predicted[predicted >= 0])
        )
        return [
            {
                "class": name,
                "images": images,
                "recall": right / images if images else None,
                "precision": right / said if said else None,
            }
            for name, right, images, said in zip(context["classes"], *tallies, strict=True)
        ]

    def report_files(
        self, predictions: Sequence[Answers], dataset: Any, context: Mapping[str, Any]
    ) -> dict[str, bytes]:
        if not (joined := self.answers(predictions)):
            return {}
        labels, predicted = joined
        return {
            "confusion.png": confusion_picture(labels[predicted >= 0], predicted[predicted >= 0], context["classes"])
        }

    def review_images(self, predictions: Sequence[Answers], dataset: Any, context: Mapping[str, Any]) -> Review | None:
        if not (joined := self.answers(predictions)):
            return None
        (labels, predicted), names = joined, [*context["classes"], "(not finite)"]
        confidence, losses = (
            np.concatenate([getattr(b, name) for b in predictions]) for name in ("confidence", "losses")
        )
        return Review(
            row=lambda i: {
                "true": names[labels[i]],
                "predicted": names[predicted[i]],
                "score": float(confidence[i]),
                "true_score": float(np.exp(-losses[i])),
                "correct": int(labels[i] == predicted[i]),
            },
            wrong=labels != predicted,
            severity=np.nan_to_num(np.log(confidence) + losses, nan=np.inf) - np.exp(-losses) * (labels == predicted),
            caption=lambda i: [
                f"labelled {names[labels[i]]} ({np.exp(-losses[i]):.2f})",
                f"predicted {names[predicted[i]]} ({confidence[i]:.2f})",
            ],
            pairs=commonest_pairs(labels, predicted, names),
        )

    def for_export(self, model: nn.Module, context: Mapping[str, Any], raw: bool) -> Exported:
        output = "logits" if raw else "probabilities"
        return Exported(
            Scores(model, self.logits_of, None if raw else lambda logits: logits.softmax(0)),
            {output: {}},
            lambda record, outputs: (int(context["classes"][outputs[output].argmax()] == record["label"]), 1),
            "labels",
        )

    def prediction_records(self, prediction: Answers, context: Mapping[str, Any]) -> list[dict[str, Any] | None]:
        if not isinstance(prediction, Answers):
            return super().prediction_records(prediction, context)
        least, top = context.get("min_score") or 0, prediction.top
        pairs = enumerate(zip(prediction.predicted.tolist(), prediction.confidence.tolist(), strict=True))
        return [
            {"label": context["classes"][label] if score >= least else None, "score": score}
            | (self.ranked(top[0][row], top[1][row]) if top else {})
            if label >= 0
            else None
            for row, (label, score) in pairs
        ]

    def prediction_rows(self, record: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [{key: value for key, value in record.items() if key != "top"} | top_cells(record)]

    def draw_prediction(self, image: torch.Tensor, record: Mapping[str, Any], context: Mapping[str, Any]) -> Image:
        return draw_label(image, record["label"] or "(unsure)", record["score"])
