"""What the built-in tasks can do beyond the public interface, and the forms in which they answer."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import nn

from runner.data.preprocessing import Preprocessing
from runner.data.splits import Members, Split
from runner.errors import UserError
from runner.seeds import numpy_stream
from runner.tasks.drawing import Captioned, thumbnail
from runner.tasks.task import Context, Task

Line = tuple[Sequence[float], Sequence[float]]
Outputs = Mapping[str, np.ndarray]
# Runs an exported file for one prepared image. It also gives the image's height and width in the file's input.
RunFile = Callable[[torch.Tensor], tuple[Outputs, tuple[int, int]]]

_THRESHOLD_FOLDS = 5  # With more, some of the optimism comes back on small sets.


@dataclass(frozen=True)
class Plot:
    caption: str
    axes: tuple[str, str]
    lines: Mapping[str, Line]
    mark: tuple[float, float] | None = None


@dataclass(frozen=True)
class Review:
    row: Callable[[int], dict[str, Any]]  # an image's cells in predictions.csv
    wrong: np.ndarray
    severity: np.ndarray  # The higher this is, the surer the model is against the labels.
    caption: Callable[[int], Sequence[str]]
    draw: Callable[[int, torch.Tensor], Image] = lambda _, image: thumbnail(image)
    least_side: Callable[[int], int] = lambda _: 640  # of the copy of an image that `draw` needs
    legend: Mapping[str, str] = field(default_factory=dict)  # the colours of a drawing, by what they mean
    pairs: Sequence[tuple[str, str, int]] = ()  # the commonest confusions: true, predicted and count
    plots: Sequence[Plot] = ()

    def worst(self, count: int, only_wrong: bool = True) -> list[int]:
        """Returns the indices of that many images, with the most confident mistakes first."""
        order = np.lexsort((-self.severity, ~self.wrong))
        return order[: min(count, int(self.wrong.sum())) if only_wrong else count].tolist()


def commonest_pairs(true: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> list[tuple[str, str, int]]:
    pairs, counts = np.unique(np.column_stack([true, predicted])[true != predicted], axis=0, return_counts=True)
    return [(names[pairs[i, 0]], names[pairs[i, 1]], int(counts[i])) for i in np.argsort(-counts, kind="stable")[:10]]


@dataclass(frozen=True)
class Exported:
    module: nn.Module  # It takes a batch of one prepared image.
    outputs: Mapping[str, Mapping[int, str]]  # the names of each output's axes that vary
    # Given `predict`'s record and the file's outputs, this returns how many answers agree, and how many there are.
    agreement: Callable[[Mapping[str, Any], Outputs], tuple[int, int]]
    unit: str  # what `agreement` counts
    metric: str  # the score that a smaller file must keep, which is better when it is higher
    stand_in: Callable[[RunFile, Any], Any]  # Given the model's input, this returns its output as the file has it.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    takes_image: bool = False  # The module also takes the original image, for its size.
    has_ties: bool = False  # Rounding may reorder or drop some of an image's answers.
    # This changes an evaluation batch so that `predict` answers in the module's terms.
    comparable: Callable[[Any], Any] = lambda batch: batch


class Scores(nn.Module):
    """Gives `finish` of one image's logits, or without it the whole batch's logits."""

    def __init__(
        self,
        model: nn.Module,
        logits_of: Callable[[nn.Module, Any], torch.Tensor],
        finish: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> None:
        super().__init__()
        self.model, self._logits_of, self._finish = model, logits_of, finish

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        logits = self._logits_of(self.model, pixels)
        return self._finish(logits[0]) if self._finish else logits


def logits_from_file(undo: Callable[[torch.Tensor], torch.Tensor], run: RunFile, pixels: torch.Tensor) -> torch.Tensor:
    """Stands in for a model that was exported as `Scores`. `undo` is the inverse of its `finish`."""
    outputs, _ = run(pixels[0])
    if "logits" in outputs:
        return torch.from_numpy(outputs["logits"])
    return undo(torch.from_numpy(outputs["probabilities"]).double().clamp(1e-45, 1 - 1e-15))[None]


def preprocessing_metadata(prep: Preprocessing) -> dict[str, Any]:
    """Returns the file's `preprocessing`, which tells its users how to prepare an image."""
    family = "detection" if prep.keeps_shape else "classification"
    described = asdict(prep.before_model())
    del described["label_kind"], described["model_normalises"], described["tile"], described["tile_detections"]
    return {"kind": family if prep.is_known else "none"} | described


class BuiltinTask(Task):
    calibration: tuple[str, ...] = ()
    """The validation scores without which `calibrated` would have to choose on the split that it scores."""

    records_need_calibration = False
    """If this is true, `prediction_records` depends on those scores."""

    report_names: tuple[str, ...] = ()
    """The files that `report_files` gives, so that `eval` can refuse to replace one before it scores."""

    sheet_grid = (4, 8)
    """The rows and columns of a sheet of training batches."""

    mixes_images = False
    """If this is true, `augment` needs the images, so a probe cannot train on their cached features."""

    attribute_keys: tuple[str, ...] = ("cross_fit_thresholds",)
    """These keys are attributes too, so they also reach a subclass whose constructor does not name them."""

    cross_fit_thresholds = True
    """If this is true, validation scores each image at thresholds that were chosen without it."""

    is_validating = False
    """If this is true, the thresholds of `calibrated` were chosen on the images that are scored."""

    dropped_class: str | None = None
    """If every image gets an answer, this is the name of the wrong one that stands for the model's dropped classes."""

    @abstractmethod
    def merged_output(self, output: Any, members: Members, count: int) -> Any:
        """Returns the output of a model with `count` classes, in the classes that `members` makes of them."""

    @abstractmethod
    def review_images(self, predictions: Sequence[Any], dataset: Any, context: Context) -> Review | None:
        """Returns the review of the scored images, or None if a subclass's `predict` returns a form of its own."""

    @abstractmethod
    def draw_batch(self, images: Sequence[torch.Tensor], labels: Any, classes: Sequence[str]) -> list[Captioned]:
        """Returns a picture and a caption for each of a training batch's uint8 images."""

    @abstractmethod
    def for_export(self, model: nn.Module, context: Context, raw: bool) -> Exported: ...

    def draw_class(self, split: Any, label: int, images: list[int], count: int) -> tuple[list[Captioned], str]:
        """Draws up to `count` evenly spaced examples of the class that those images have, and says of how many."""
        chosen = images[:: max(1, len(images) // count)][:count]
        pictures = [split.picture(index, 256) for index in chosen]
        drawn = self.draw_batch(pictures, torch.from_numpy(split.targets[chosen]), split.classes)
        pairs = zip(chosen, drawn, strict=True)
        named = [(picture, f"{split.name(index)}\n{caption}") for index, (picture, caption) in pairs]
        return named, f"{len(images):,} training images"

    def adapt_model(self, model: nn.Module, preprocessing: Preprocessing | None = None) -> None:
        """Applies those of the task's settings that live in the model. Without `preprocessing`, they suit any."""

    def tile_for(self, train: Any, whole: Preprocessing, before: Preprocessing | None) -> int | None:
        """Returns the side of the tiles that the split needs, if any. `before` is that of init_from's run."""
        return None

    def on_validation(self) -> Self:
        task = copy.copy(self)
        task.is_validating = True
        return task

    def following(self, split: Split) -> Self:
        """Returns the task with any setting that other data than the run's own calls for."""
        return self

    def answers(self, predictions: Sequence[Any]) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the images' true and predicted classes, or None unless each image has exactly one of each."""
        return None

    def review_held_out(self, features: Any, context: Context) -> Review | None:
        """Returns a review of a probe's training images, each judged by a head that was fitted without it."""
        return None

    def with_top(self, count: int) -> Task:
        """Returns a task whose prediction records list the `count` likeliest classes."""
        raise UserError("--top-k is for classifiers.")

    def label_threshold(self, context: Context) -> float:
        """Returns the score from which `predict --format` writes one of a record's `detections` as a label."""
        raise UserError(
            "--format writes the labels of a detector. For this run, --out labels.csv writes a table of labels, and "
            "--unsure unsure.csv ranks the images."
        )

    def uncertainties(self, prediction: Any, context: Context) -> list[float]:
        """Returns, for each image of a batch, how many of its answers the model expects to be wrong."""
        raise UserError(f"--unsure and --format need an uncertainties method in {type(self).__name__}.")


def threshold_folds(images: int, dataset: Any) -> np.ndarray:
    """Returns a fold for each image, which is scored at thresholds from the other folds. A group stays in one fold."""
    split = getattr(dataset, "split", None)
    groups = split.groups if isinstance(split, Split) else None
    units = np.arange(images) if groups is None else np.unique(groups, return_inverse=True)[1]
    return (numpy_stream("thresholds").permutation(units.max() + 1) % _THRESHOLD_FOLDS)[units]


def adapt_model(task: Task, model: nn.Module, preprocessing: Preprocessing | None) -> None:
    if isinstance(task, BuiltinTask):
        task.adapt_model(model, preprocessing)


def require_builtin(task: Task, purpose: str) -> BuiltinTask:
    if not isinstance(task, BuiltinTask):
        raise UserError(
            f"{purpose} needs one of the built-in tasks or a subclass, which {type(task).__name__} is not. In Python, "
            "runner.load(RUN, trust=True).model is a run's trained module."
        )
    return task
