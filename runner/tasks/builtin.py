"""What the built-in tasks can do beyond the public interface: review, draw and export."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn

from runner.errors import UserError
from runner.tasks.exported import Exported
from runner.tasks.review import Review
from runner.tasks.task import Task


class BuiltinTask(Task):
    calibration: tuple[str, ...] = ()
    """The validation scores without which `calibrated` would have to choose on the split that it scores."""

    report_names: tuple[str, ...] = ()
    """The files that `report_files` gives, so that `eval` can refuse to replace one before it scores."""

    @abstractmethod
    def review_images(self, predictions: Sequence[Any], dataset: Any, context: Mapping[str, Any]) -> Review | None:
        """Returns the review of the scored images, or None if a subclass's `predict` returns a form of its own."""

    @abstractmethod
    def draw_batch(
        self, images: Sequence[torch.Tensor], labels: Any, context: Mapping[str, Any]
    ) -> list[tuple[Image, str]]:
        """Returns a picture and a caption for each of a batch's uint8 images."""

    @abstractmethod
    def for_export(self, model: nn.Module, context: Mapping[str, Any], raw: bool) -> Exported: ...

    def answers(self, predictions: Sequence[Any]) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the images' true and predicted classes, or None unless each image has exactly one of each."""
        return None

    def with_top(self, count: int) -> Task:
        """Returns a task whose prediction records list the `count` likeliest classes."""
        raise UserError("--top-k is for classifiers.")


def review_by(task: Task, predictions: Sequence[Any], dataset: Any, context: Mapping[str, Any]) -> Review | None:
    return task.review_images(predictions, dataset, context) if isinstance(task, BuiltinTask) else None


def require_shipped(task: Task, purpose: str) -> BuiltinTask:
    if not isinstance(task, BuiltinTask):
        raise UserError(
            f"{purpose} needs one of the shipped tasks or a subclass, which {type(task).__name__} is not. In Python, "
            "runner.load(RUN, trust=True).model is a run's trained module."
        )
    return task
