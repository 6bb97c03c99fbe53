"""Scores an exported file on validation images, by running it in the place of the model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from runner.data.splits import Split
from runner.inference.export_inputs import Shape, fitted, picture_of
from runner.inference.load import Trained
from runner.inference.onnx_session import Session
from runner.stats.statistics import interval_over_images
from runner.tasks.builtin import Exported, Outputs
from runner.training.display import progress_bar
from runner.training.evaluation import plain_scores
from runner.training.jackknife import jackknife

_MUCH = 0.02  # the fraction of its score that a file may lose


@dataclass(frozen=True)
class Score:
    value: float | None  # This is None if the images do not give one, as when they have no objects.
    left_out: list[float]  # the score with each group of images left out
    images: int

    def loss_from(self, reference: "Score") -> float:
        return (reference.value or 0) - (self.value or 0)

    def is_far_below(self, reference: "Score") -> bool:
        """Returns whether much of the score is lost, and more than a few near ties can explain.

        On a handful of images nothing is certain, so there a loss of a quarter of the scale is enough.
        """
        loss = self.loss_from(reference)
        if loss <= _MUCH * (reference.value or 0):
            return False
        if loss > 0.25 or not (self.left_out and reference.left_out):
            return True
        losses_left_out = np.subtract(reference.left_out, self.left_out).tolist()
        least_loss, _ = interval_over_images(loss, losses_left_out, self.images, False)
        return least_loss > 0


@dataclass(frozen=True)
class Scorer:
    trained: Trained
    exported: Exported
    split: Split
    raw: bool
    shape: Shape | None

    def of_model(self) -> Score:
        """Returns PyTorch's score, on the images in their own shapes."""
        return self._score(lambda _: self.trained.model)

    def of_file(self, file: Session) -> Score:
        def stand_in(index: int) -> Any:
            model = copy.copy(self.trained.model)  # A subclass's `predict` may read the model's attributes.
            model.forward = partial(self.exported.stand_in, partial(self._run, file, index))
            return model

        return self._score(stand_in)

    def _run(self, file: Session, index: int, pixels: torch.Tensor) -> tuple[Outputs, Shape]:
        """Runs the file on the image that was prepared as `pixels`. The file prepares it anew, unless it is raw."""
        prep = self.trained.preprocessing
        if self.raw:
            image = pixels
        elif prep.tile:
            image = (pixels * 255).round().to(torch.uint8)
        else:
            image = picture_of(self.split, index, prep, self.shape)
        image, size = fitted(image, self.shape, prep) if self.shape else (image, (image.shape[1], image.shape[2]))
        return file.run((image[None] if self.raw else image.permute(1, 2, 0)).contiguous()), size

    def _score(self, model_for: Callable[[int], Any]) -> Score:
        task, metric, predictions = self.trained.task, self.exported.metric, []
        with self.trained.running(self.split, self.trained.preprocessing) as batches, progress_bar(len(batches)) as bar:
            for index, batch in enumerate(batches.shard()):
                with torch.no_grad():
                    predictions.append(task.predict(model_for(index), batch))
                bar.advance(bar.task_ids[0])
            scores = plain_scores(task.score(predictions, batches.dataset))
            left_out = jackknife(task, predictions, batches.dataset, scores, self.split.groups)
        return Score(scores.get(metric), left_out.get(metric, []), len(self.split))
