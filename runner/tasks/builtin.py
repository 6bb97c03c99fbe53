"""What the built-in tasks can do beyond the public interface: review, draw and export."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.data.preprocessing import Preprocessing
from runner.errors import UserError
from runner.tasks.drawing import Tile
from runner.tasks.exported import Exported
from runner.tasks.review import Review
from runner.tasks.task import Context, Task


class BuiltinTask(Task):
    calibration: tuple[str, ...] = ()
    """The validation scores without which `calibrated` would have to choose on the split that it scores."""

    uncalibrated_warning = ""
    """What `predict` says if the checkpoint lacks those scores."""

    report_names: tuple[str, ...] = ()
    """The files that `report_files` gives, so that `eval` can refuse to replace one before it scores."""

    sheet_grid = (4, 8)
    """The rows and columns of a contact sheet."""

    mixes_images = False
    """If this is true, `augment` needs the images, so a probe cannot train on their cached features."""

    @abstractmethod
    def review_images(self, predictions: Sequence[Any], dataset: Any, context: Context) -> Review | None:
        """Returns the review of the scored images, or None if a subclass's `predict` returns a form of its own."""

    @abstractmethod
    def draw_batch(self, images: Sequence[torch.Tensor], labels: Any, classes: Sequence[str]) -> list[Tile]:
        """Returns a picture and a caption for each of a training batch's uint8 images."""

    @abstractmethod
    def for_export(self, model: nn.Module, context: Context, raw: bool) -> Exported: ...

    def draw_samples(self, split: Any, indices: list[int], preprocessing: Preprocessing) -> list[Tile]:
        """Returns a picture and a caption for each of these samples, whole and without augmentation."""
        images = [split.picture(index, 256) for index in indices]
        return self.draw_batch(images, torch.from_numpy(split.targets[indices]), split.classes)

    def adapt_model(self, model: nn.Module) -> None:
        """Applies those of the task's settings that live in the model."""

    def answers(self, predictions: Sequence[Any]) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the images' true and predicted classes, or None unless each image has exactly one of each."""
        return None

    def review_held_out(self, features: Any, context: Context) -> Review | None:
        """Returns a review of a probe's training images, each judged by a head that was fitted without it."""
        return None

    def with_top(self, count: int) -> Task:
        """Returns a task whose prediction records list the `count` likeliest classes."""
        raise UserError("--top-k is for classifiers.")


def adapt_model(task: Task, model: nn.Module) -> None:
    if isinstance(task, BuiltinTask):
        task.adapt_model(model)


def require_builtin(task: Task, purpose: str) -> BuiltinTask:
    if not isinstance(task, BuiltinTask):
        raise UserError(
            f"{purpose} needs one of the built-in tasks or a subclass, which {type(task).__name__} is not. In Python, "
            "runner.load(RUN, trust=True).model is a run's trained module."
        )
    return task
