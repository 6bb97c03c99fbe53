"""Classification with any number of labels for an image."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn
from torch.nn import functional as F

from runner.errors import UserError
from runner.tasks.drawing import draw_labels
from runner.tasks.exported import Exported, Outputs, Scores
from runner.tasks.labelling import Labelling, top_cells
from runner.tasks.review import Review
from runner.tasks.task import Task


@dataclass(frozen=True)
class Guesses:
    """A row for each image, and a column for each class."""

    truth: np.ndarray
    probabilities: np.ndarray  # NaN where the model's output was not finite
    losses: np.ndarray  # one for each image


class Multilabel(Labelling):
    """A label is given from its class's threshold on. Validation chooses those, for the best F1 of each class."""

    monitor = "val/mAP"
    label_kind = "tags"
    _thresholds: np.ndarray | None = None

    @property
    def calibration(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"threshold/{name}" for name in self.class_names)

    def balancing(self, shares: np.ndarray) -> np.ndarray:
        return np.where(shares < 1, (1 - shares) / shares, 1)

    def losses(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        logits, labels = self.logits_of(model, batch[0]), batch[1]
        if labels.shape != logits.shape:
            raise UserError(
                f"task=multilabel needs a 0 or 1 for each of the {logits.shape[1]} classes as an image's label."
            )
        targets = labels.float() * (1 - self.smoothing) + self.smoothing / 2
        # Not pos_weight, which would also weigh what smoothing gives to a negative image.
        weight = None if (own := self.weights_on(logits.device)) is None else 1 + (own - 1) * labels
        return {"binary_cross_entropy": F.binary_cross_entropy_with_logits(logits, targets, weight)}

    def predict(self, model: nn.Module, batch: Any) -> Guesses:
        logits, labels = self.logits_of(model, batch[0]).cpu().double(), batch[1].cpu()
        truth = labels.double() if labels.ndim > 1 else torch.zeros_like(logits)  # images to predict on have none
        losses = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(dim=1)
        return Guesses(
            (truth > 0.5).numpy(), logits.sigmoid().where(logits.isfinite(), torch.nan).numpy(), losses.numpy()
        )

    def score(self, predictions: Sequence[Guesses], dataset: Any) -> dict[str, float | None]:
        everything = np.ones((1, sum(len(batch.truth) for batch in predictions)), dtype=bool)
        scores = {name: values[0] for name, values in self.subset_scores(predictions, dataset, everything).items()}
        thresholds = self._thresholds_for(*_joined(predictions)).tolist()
        return {**scores, **dict(zip(self.calibration, thresholds, strict=True))}

    def subset_scores(
        self, predictions: Sequence[Guesses], dataset: Any, subsets: np.ndarray
    ) -> dict[str, list[float]]:
        truth, probabilities = _joined(predictions)
        said = probabilities >= self._thresholds_for(truth, probabilities)
        losses, kept = np.concatenate([batch.losses for batch in predictions]), subsets.astype(np.float64)
        right, involved = kept @ (truth & said), kept @ truth + kept @ said
        precisions = np.array(
            [_average_precision(*column, subsets) for column in zip(truth.T, probabilities.T, strict=True)]
        )
        with np.errstate(invalid="ignore"):
            return {
                "loss": (kept @ losses / kept.sum(axis=1)).tolist(),
                "mAP": _mean_of_known(precisions.T),
                "macro_f1": _mean_of_known(2 * right / involved),
                "micro_f1": (2 * right.sum(axis=1) / involved.sum(axis=1)).tolist(),
            }

    def calibrated(self, scores: Mapping[str, float | None]) -> Task:
        task = copy.copy(self)
        chosen = [scores.get(name) for name in self.calibration]
        task._thresholds = np.array([value or 0.5 for value in chosen]) if any(chosen) else None
        return task

    def class_rows(
        self, predictions: Sequence[Guesses], dataset: Any, context: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        truth, probabilities = _joined(predictions)
        rows = []
        for name, true, values, threshold in zip(
            self.class_names, truth.T, probabilities.T, self._thresholds_for(truth, probabilities), strict=True
        ):
            images, said, right = (
                int(part.sum()) for part in (true, values >= threshold, true & (values >= threshold))
            )
            precision = float(_average_precision(true, values, np.ones((1, len(true)), dtype=bool))[0])
            rows.append(
                {
                    "class": name,
                    "images": images,
                    "AP": precision if images else None,
                    "threshold": float(threshold),
                    "recall": right / images if images else None,
                    "precision": right / said if said else None,
                }
            )
        return rows

    def review_images(self, predictions: Sequence[Guesses], dataset: Any, context: Mapping[str, Any]) -> Review | None:
        if not isinstance(predictions[0], Guesses):
            return None
        truth, probabilities = _joined(predictions)
        said, names = probabilities >= self._thresholds_for(truth, probabilities), np.array(self.class_names, object)

        def caption(index: int) -> list[str]:
            kinds = {"labelled": truth, "missed": truth & ~said, "false": said & ~truth}
            listed = {
                kind: ", ".join(f"{names[c]} ({probabilities[index, c]:.2f})" for c in np.flatnonzero(marks[index])[:6])
                for kind, marks in kinds.items()
            }
            return [f"{kind} {text}" for kind, text in listed.items() if text]

        return Review(
            row=lambda i: {
                "true": "|".join(names[truth[i]]),
                "predicted": "|".join(names[said[i]]),
                "correct": int((truth[i] == said[i]).all()),
                **{f"score {name}": score for name, score in zip(names, probabilities[i].tolist(), strict=True)},
            },
            wrong=(truth != said).any(axis=1),
            severity=np.abs(truth - probabilities).max(axis=1),
            caption=caption,
        )

    def for_export(self, model: nn.Module, context: Mapping[str, Any], raw: bool) -> Exported:
        output = "logits" if raw else "probabilities"
        thresholds = np.full(len(self.class_names), 0.5) if self._thresholds is None else self._thresholds

        def agreement(record: Mapping[str, Any], outputs: Outputs) -> tuple[int, int]:
            values = torch.tensor(outputs[output].ravel())
            said = (values.sigmoid() if raw else values).numpy() >= thresholds
            return int((said == [name in record["labels"] for name in self.class_names]).sum()), len(said)

        scores = Scores(model, self.logits_of, None if raw else torch.sigmoid)
        return Exported(scores, {output: {}}, agreement, "labels", {"thresholds": thresholds.tolist()})

    def prediction_records(self, prediction: Guesses, context: Mapping[str, Any]) -> list[dict[str, Any] | None]:
        least, count = context.get("min_score"), self.top_k
        thresholds = least if least is not None else 0.5 if self._thresholds is None else self._thresholds
        return [
            {
                "labels": [self.class_names[c] for c in np.argsort(-row, kind="stable") if said[c]],
                "scores": dict(zip(self.class_names, row.tolist(), strict=True)),
            }
            | (self.ranked(np.argsort(-row, kind="stable")[:count], -np.sort(-row)[:count]) if count else {})
            if np.isfinite(row).all()
            else None
            for row, said in zip(prediction.probabilities, prediction.probabilities >= thresholds, strict=True)
        ]

    def prediction_rows(self, record: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [
            {"labels": "|".join(record["labels"]), **{f"score {name}": p for name, p in record["scores"].items()}}
            | top_cells(record)
        ]

    def draw_prediction(self, image: torch.Tensor, record: Mapping[str, Any], context: Mapping[str, Any]) -> Image:
        return draw_labels(image, {name: record["scores"][name] for name in record["labels"]})

    def _thresholds_for(self, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        if self._thresholds is not None:
            return self._thresholds
        return np.array([_best_threshold(*column) for column in zip(truth.T, probabilities.T, strict=True)])


def _joined(predictions: Sequence[Guesses]) -> tuple[np.ndarray, np.ndarray]:
    """What was not finite counts as a sure no."""
    probabilities = np.nan_to_num(np.concatenate([batch.probabilities for batch in predictions]))
    return np.concatenate([batch.truth for batch in predictions]), probabilities


def _ranking(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order from the highest down, and the places in it where a run of equal values ends."""
    order = np.argsort(-values, kind="stable")
    return order, np.append(np.flatnonzero(np.diff(values[order])), len(values) - 1)


def _average_precision(true: np.ndarray, values: np.ndarray, subsets: np.ndarray) -> np.ndarray:
    """For each subset; NaN for one without the class."""
    order, ends = _ranking(values)
    kept = subsets[:, order]
    hits, said = (kept & true[order]).cumsum(axis=1)[:, ends], kept.cumsum(axis=1)[:, ends]
    with np.errstate(invalid="ignore"):
        return (np.diff(hits, prepend=0) * hits / np.maximum(said, 1)).sum(axis=1) / hits[:, -1]


def _best_threshold(true: np.ndarray, values: np.ndarray) -> float:
    """Halfway between the last image that gets the label and the first that does not."""
    if not true.any():
        return 0.5
    order, ends = _ranking(values)
    best = ends[np.argmax(2 * true[order].cumsum()[ends] / (ends + 1 + true.sum()))]
    last, following = np.append(values[order], 0)[best : best + 2]
    middle = (last + following) / 2
    return float(max(middle if middle > following else last, np.finfo(np.float32).tiny))


def _mean_of_known(rows: np.ndarray) -> list[float]:
    return (np.nansum(rows, axis=1) / np.isfinite(rows).sum(axis=1)).tolist()
