"""Classification with any number of labels for an image."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn
from torch.nn import functional as F

from runner.errors import UserError
from runner.tasks.builtin import Exported, Outputs, Review, Scores, logits_from_file, threshold_folds
from runner.tasks.drawing import draw_labels
from runner.tasks.labelling import Labelling, joined, recall_and_precision, top_cells
from runner.tasks.task import Context, Task
from runner.tasks.uncertainty import expected_mistakes


@dataclass(frozen=True)
class Guesses:
    truth: np.ndarray  # This has a row for each image, and a column for each class.
    probabilities: np.ndarray  # These are NaN where the model's output was not finite.
    losses: np.ndarray


class Multilabel(Labelling):
    """A label is given from its class's threshold on. Validation chooses those, for the best F1 of each class."""

    monitor = "val/mAP"
    label_kind = "tags"
    records_need_calibration = True
    _thresholds: np.ndarray | None = None

    @property
    def calibration(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"threshold/{name}" for name in self.class_names)

    def balancing(self, fractions: np.ndarray) -> np.ndarray:
        return np.where(fractions < 1, (1 - fractions) / fractions, 1)

    def losses(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        logits, labels = self.logits_of(model, batch[0]), batch[1]
        if labels.shape != logits.shape:
            raise UserError(
                f"task=multilabel needs a 0 or 1 for each of the {logits.shape[1]} classes as an image's label."
            )
        targets = labels.float() * (1 - self.smoothing) + self.smoothing / 2
        # torch's pos_weight would also weigh what smoothing gives to a negative image.
        weight = None if (own := self.weights_on(logits.device)) is None else 1 + (own - 1) * labels
        return {"binary_cross_entropy": F.binary_cross_entropy_with_logits(logits, targets, weight)}

    def predict(self, model: nn.Module, batch: Any) -> Guesses:
        logits, labels = self.logits_of(model, batch[0]).cpu().double(), batch[1].cpu()
        truth = labels.double() if labels.ndim > 1 else torch.zeros_like(logits)  # Images to predict on have none.
        losses = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(dim=1)
        probabilities = logits.sigmoid().where(logits.isfinite(), torch.nan)
        return Guesses((truth > 0.5).numpy(), probabilities.numpy(), losses.numpy())

    def score(self, predictions: Sequence[Guesses], dataset: Any) -> dict[str, float | None]:
        if not (found := _joined(predictions)):
            raise TypeError(f"{type(self).__name__} has a predict method of its own, so it needs a score method too.")
        everything = np.ones((1, len(found.truth)), dtype=bool)
        scores = {name: values[0] for name, values in self.subset_scores(predictions, dataset, everything).items()}
        return {**scores, **dict(zip(self.calibration, self._thresholds_for(found).tolist(), strict=True))}

    def subset_scores(self, predictions: Sequence[Any], dataset: Any, subsets: np.ndarray) -> dict[str, list[float]]:
        if not (found := _joined(predictions)):
            return {}
        truth, given, kept = found.truth, self._scored_labels(found, dataset), subsets.astype(np.float64)
        right, involved = kept @ (truth & given), kept @ truth + kept @ given
        with np.errstate(invalid="ignore"):
            return {
                "loss": (kept @ found.losses / kept.sum(axis=1)).tolist(),
                "mAP": _mean_of_known(_average_precisions(found, subsets).T),
                "macro_f1": _mean_of_known(2 * right / involved),
                "micro_f1": (2 * right.sum(axis=1) / involved.sum(axis=1)).tolist(),
            }

    def calibrated(self, scores: Mapping[str, float | None]) -> Task:
        task = copy.copy(self)
        chosen = [scores.get(name) for name in self.calibration]
        task._thresholds = np.array([value or 0.5 for value in chosen]) if any(chosen) else None
        return task

    def class_rows(self, predictions: Sequence[Any], dataset: Any, context: Context) -> list[dict[str, Any]]:
        if not (found := _joined(predictions)):
            return []
        thresholds = self._thresholds_for(found)
        precisions = _average_precisions(found, np.ones((1, len(found.truth)), dtype=bool))[:, 0]
        marks = self._scored_labels(found, dataset)
        images, given, right = (part.sum(axis=0).tolist() for part in (found.truth, marks, found.truth & marks))
        return [
            {"class": name, "images": images[c], "AP": float(precisions[c]) if images[c] else None}
            | {"threshold": float(thresholds[c])}
            | recall_and_precision(right[c], images[c], given[c])
            for c, name in enumerate(self.class_names)
        ]

    def review_images(self, predictions: Sequence[Any], dataset: Any, context: Context) -> Review | None:
        if not (found := _joined(predictions)):
            return None
        truth, probabilities = found.truth, found.probabilities
        given, names = probabilities >= self._thresholds_for(found), np.array(self.class_names, object)

        def caption(index: int) -> list[str]:
            groups = {"labelled": truth, "missed": truth & ~given, "false": given & ~truth}
            listed = {
                group: ", ".join(
                    f"{names[c]} ({probabilities[index, c]:.2f})" for c in np.flatnonzero(marks[index])[:6]
                )
                for group, marks in groups.items()
            }
            return [f"{group} {text}" for group, text in listed.items() if text]

        return Review(
            row=lambda i: {
                "true": "|".join(names[truth[i]]),
                "predicted": "|".join(names[given[i]]),
                "correct": int((truth[i] == given[i]).all()),
                **{f"score {name}": score for name, score in zip(names, probabilities[i].tolist(), strict=True)},
            },
            wrong=(truth != given).any(axis=1),
            severity=np.abs(truth - probabilities).max(axis=1),
            caption=caption,
        )

    def for_export(self, model: nn.Module, context: Context, raw: bool) -> Exported:
        output = "logits" if raw else "probabilities"
        thresholds = self._fixed_thresholds()

        def agreement(record: Mapping[str, Any], outputs: Outputs) -> tuple[int, int]:
            values = torch.tensor(outputs[output].ravel())
            given = (values.sigmoid() if raw else values).numpy() >= thresholds
            return int((given == [name in record["labels"] for name in self.class_names]).sum()), len(given)

        scores = Scores(model, self.logits_of, None if raw else torch.sigmoid)
        stand_in = partial(logits_from_file, torch.logit)
        return Exported(scores, {output: {}}, agreement, "labels", "mAP", stand_in, {"thresholds": thresholds.tolist()})

    def prediction_records(self, prediction: Any, context: Context) -> list[dict[str, Any] | None]:
        if not isinstance(prediction, Guesses):
            return super().prediction_records(prediction, context)
        thresholds = self._thresholds_in(context)

        def record(probabilities: np.ndarray) -> dict[str, Any] | None:
            if not np.isfinite(probabilities).all():
                return None
            given = probabilities >= thresholds
            labels = [self.class_names[c] for c in np.argsort(-probabilities, kind="stable") if given[c]]
            scores = dict(zip(self.class_names, probabilities.tolist(), strict=True))
            return {"labels": labels, "scores": scores} | self.ranked(probabilities)

        return list(map(record, prediction.probabilities))

    def uncertainties(self, prediction: Any, context: Context) -> list[float]:
        if not isinstance(prediction, Guesses):
            return super().uncertainties(prediction, context)
        return expected_mistakes(prediction.probabilities, self._thresholds_in(context)).tolist()

    def prediction_rows(self, record: Mapping[str, Any]) -> list[dict[str, Any]]:
        scores = {f"score {name}": score for name, score in record["scores"].items()}
        return [{"labels": "|".join(record["labels"])} | scores | top_cells(record)]

    def draw_prediction(self, image: torch.Tensor, record: Mapping[str, Any], context: Context) -> Image:
        return draw_labels(image, {name: record["scores"][name] for name in record["labels"]})

    def _scored_labels(self, found: Guesses, dataset: Any) -> np.ndarray:
        """Returns the labels that F1 counts as given. No image has had a say in the thresholds that it must pass."""
        if not self.cross_fit_thresholds or (self._thresholds is not None and not self.is_validating):
            return found.probabilities >= self._thresholds_for(found)
        folds, given = threshold_folds(len(found.truth), dataset), np.zeros_like(found.truth)
        for fold in np.unique(folds):
            held = folds == fold
            thresholds = list(map(_best_threshold, found.truth[~held].T, found.probabilities[~held].T))
            given[held] = found.probabilities[held] >= thresholds
        return given

    def _thresholds_in(self, context: Context) -> np.ndarray | float:
        return self._fixed_thresholds() if context.get("min_score") is None else context["min_score"]

    def _fixed_thresholds(self) -> np.ndarray:
        return np.full(len(self.class_names), 0.5) if self._thresholds is None else self._thresholds

    def _thresholds_for(self, found: Guesses) -> np.ndarray:
        if self._thresholds is not None:
            return self._thresholds
        return np.array(list(map(_best_threshold, found.truth.T, found.probabilities.T)))


def _joined(predictions: Sequence[Any]) -> Guesses | None:
    """Joins the batches' guesses, in which an output that was not finite counts as a sure no."""
    found = joined(predictions, Guesses)
    return replace(found, probabilities=np.nan_to_num(found.probabilities)) if found else None


def _average_precisions(found: Guesses, subsets: np.ndarray) -> np.ndarray:
    """Returns a row for each class, with a column for each subset."""
    columns = zip(found.truth.T, found.probabilities.T, strict=True)
    return np.array([_average_precision(true, values, subsets) for true, values in columns])


def _mean_of_known(rows: np.ndarray) -> list[float]:
    return (np.nansum(rows, axis=1) / np.isfinite(rows).sum(axis=1)).tolist()


def _average_precision(true: np.ndarray, values: np.ndarray, subsets: np.ndarray) -> np.ndarray:
    """Returns the class's AP on each subset, which is NaN for one that lacks the class."""
    order, ends = _ranking(values)
    kept = subsets[:, order]
    hits, given = (kept & true[order]).cumsum(axis=1)[:, ends], kept.cumsum(axis=1)[:, ends]
    with np.errstate(invalid="ignore"):
        return (np.diff(hits, prepend=0) * hits / np.maximum(given, 1)).sum(axis=1) / hits[:, -1]


def _best_threshold(true: np.ndarray, values: np.ndarray) -> float:
    """Returns the threshold with the best F1, halfway between the last image that passes it and the next."""
    if not true.any():
        return 0.5
    order, ends = _ranking(values)
    best = ends[np.argmax(2 * true[order].cumsum()[ends] / (ends + 1 + true.sum()))]
    last, following = np.append(values[order], 0)[best : best + 2]
    middle = (last + following) / 2
    return float(max(middle if middle > following else last, np.finfo(np.float32).tiny))


def _ranking(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the order from the highest value down, and the places in it where a run of equal values ends."""
    order = np.argsort(-values, kind="stable")
    return order, np.append(np.flatnonzero(np.diff(values[order])), len(values) - 1)
