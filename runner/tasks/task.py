"""The Task interface."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn
from torch.utils.data import default_collate

from runner.errors import UserError

Context = Mapping[str, Any]


class Task(ABC):
    """Subclass this for a problem of your own. A task keeps no state between steps.

    Its constructor is given `classes` and `num_classes` if its signature names them. A batch may be a
    tensor, or any nesting of lists, tuples and dicts; its tensors arrive on the training device.

    The methods that serve `eval` and `predict` get a `context`: the run's `classes`, for objects also
    `category_ids` and any `skeleton`, and then `scores` from `eval` or `min_score` from `predict`.
    """

    monitor = "val/loss"
    """The metric that chooses the best checkpoint, unless `monitor.metric` is set."""

    label_kind: str | None = None
    """If this is `class`, `tags` or `objects`, the runner's data of another kind is refused."""

    def collate(self, samples: list[Any]) -> Any:
        """Makes a batch from dataset items. It may run in a loader process."""
        return default_collate(samples)

    def augment(self, batch: Any, epoch: float) -> Any:
        """Changes a training micro-batch, as mixup does. The global generators are seeded for it."""
        return batch

    @abstractmethod
    def losses(self, model: nn.Module, batch: Any) -> Mapping[str, torch.Tensor]:
        """Returns named scalar terms, each a mean over the batch. Their sum is minimised."""

    @abstractmethod
    def predict(self, model: nn.Module, batch: Any) -> Any:
        """Returns what `score` needs from one evaluation batch. It must be picklable, small, and on the CPU."""

    @abstractmethod
    def score(self, predictions: Sequence[Any], dataset: Any) -> Mapping[str, float | None]:
        """Returns metrics by name, with no `val/` prefix, from every batch's prediction in the dataset's order."""

    def subset_scores(
        self, predictions: Sequence[Any], dataset: Any, subsets: np.ndarray
    ) -> Mapping[str, Sequence[float]]:
        """Returns each metric's value on each subset. A row of `subsets` says which of the images it keeps.

        A verdict then counts the luck of the images. It is called when a run ends.
        """
        return {}

    def calibrated(self, scores: Mapping[str, float | None]) -> "Task":
        """Returns the task for the test split and for predicting, given the validation scores of the weights in use.

        A task that chooses thresholds returns them among its scores, and here gives a copy that holds them fixed.
        """
        return self

    def pictures(self, predictions: Sequence[Any], dataset: Any) -> Mapping[str, Image]:
        """Returns drawn validation images by name, for the loggers and the run's directory."""
        return {}

    def class_rows(self, predictions: Sequence[Any], dataset: Any, context: Context) -> list[dict[str, Any]]:
        """Returns the table that `eval` shows, with a row for each class."""
        return []

    def report_files(self, predictions: Sequence[Any], dataset: Any, context: Context) -> Mapping[str, bytes]:
        """Returns further files for `eval` to write, by name."""
        return {}

    def prediction_records(self, prediction: Any, context: Context) -> list[dict[str, Any] | None]:
        """Returns a plain dict for each image of a batch, or None where the output was not finite."""
        raise UserError(
            f"{type(self).__name__} needs a prediction_records method to say what its `predict` gives for an image. "
            "In Python, runner.load(RUN, trust=True).model is the trained module."
        )

    def prediction_rows(self, record: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Returns one image's record as rows of `predict`'s table."""
        return [dict(record)]

    def draw_prediction(self, image: torch.Tensor, record: Mapping[str, Any], context: Context) -> Image:
        """Draws a record for `predict --draw`. `image` is the upright original, as uint8 with the channels first."""
        raise UserError(f"--draw needs a draw_prediction method in {type(self).__name__}.")
