"""What single-label and multi-label classification share: the model's scores, mixing and class weights."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2

from runner.data.splits import Members
from runner.errors import UserError, nearest, some
from runner.tasks.builtin import BuiltinTask, Review
from runner.tasks.drawing import Captioned, thumbnail
from runner.tasks.task import Context, Task

T = TypeVar("T")
_ROWS = 4096  # Taking this many at a time keeps memory from growing with images times classes.


class Labelling(BuiltinTask):
    top_k = 0

    def __init__(
        self,
        num_classes: int,
        label_smoothing: float,
        mixup_alpha: float,
        cutmix_alpha: float,
        mixup_off_epoch: float | None,
        class_weights: str | Mapping[str, float] | None = None,
        classes: Sequence[str] = (),
        class_shares: np.ndarray | None = None,
        cross_fit_thresholds: bool = True,
    ) -> None:
        """`class_shares` holds the fraction of the training images that has each class, for balanced weights."""
        self._num_classes, self.class_names = num_classes, list(classes) or list(map(str, range(num_classes)))
        self._class_weights = self._weights_for(class_weights, class_shares)
        self.smoothing = label_smoothing
        self.cross_fit_thresholds = cross_fit_thresholds
        self._off_epoch = mixup_off_epoch
        mixers = [(v2.MixUp, mixup_alpha), (v2.CutMix, cutmix_alpha)]
        self._mixers = [mixer(alpha=alpha, num_classes=num_classes) for mixer, alpha in mixers if alpha]
        self.mixes_images = bool(self._mixers)

    def augment(self, batch: Any, epoch: float) -> Any:
        if not self._mixers or (self._off_epoch is not None and epoch >= self._off_epoch):
            return batch
        images, labels = batch
        mixer = self._mixers[int(torch.randint(len(self._mixers), ()))]
        return mixer(images, labels.float() if labels.ndim > 1 else labels.long())

    def logits_of(self, model: nn.Module, images: Any) -> torch.Tensor:
        return checked_logits(model(images), self._num_classes)

    def merged_output(self, output: Any, members: Members, count: int) -> torch.Tensor:
        """A merged class takes the highest of its logits, so the answer is the one that the model gives, renamed."""
        logits = checked_logits(output, count)
        return torch.stack([logits[:, former].amax(dim=1) for former in members.values()], dim=1)

    def draw_batch(self, images: Sequence[torch.Tensor], labels: Any, classes: Sequence[str]) -> list[Captioned]:
        def caption(label: torch.Tensor) -> str:
            weights = dict(enumerate(label.float().tolist())) if label.ndim else {int(label): 1.0}
            names = (
                f"{classes[c]} {weight:.2f}" if weight < 1 else classes[c] for c, weight in weights.items() if weight
            )
            return ", ".join(names) or "(no label)"

        return [(thumbnail(image), caption(label)) for image, label in zip(images, labels, strict=True)]

    def review_held_out(self, features: Any, context: Context) -> Review | None:
        predictions = held_out_predictions(self, features.features, features.labels, self._num_classes)
        task: Any = self.calibrated({})  # The run's thresholds fit only its own head.
        return task.review_images(predictions, features, context)

    def with_top(self, count: int) -> Task:
        task = copy.copy(self)
        task.top_k = count
        return task

    def ranked(self, probabilities: np.ndarray) -> dict[str, Any]:
        """Returns the `top` of one image's record, if it was asked for."""
        labels = np.argsort(-probabilities, kind="stable")[: self.top_k]
        top = [{"label": self.class_names[label], "score": float(probabilities[label])} for label in labels]
        return {"top": top} if self.top_k else {}

    def weights_on(self, device: torch.device) -> torch.Tensor | None:
        weights = self._class_weights
        return None if weights is None else weights.to(device, non_blocking=device.type == "cuda")

    def balancing(self, fractions: np.ndarray) -> np.ndarray:
        """Returns the weights under which every class counts alike."""
        return 1 / (np.count_nonzero(fractions) * fractions)

    def _weights_for(self, wanted: Any, fractions: np.ndarray | None) -> torch.Tensor | None:
        if isinstance(wanted, Mapping):
            if unknown := [str(name) for name in wanted if str(name) not in self.class_names]:
                hint = nearest(unknown[0], self.class_names)
                raise UserError(
                    f"task.class_weights names {unknown[0]!r}, which is no class.{hint} "
                    f"The classes are {some(self.class_names, 10)}."
                )
            by_name = {str(name): weight for name, weight in wanted.items()}
            return torch.tensor([float(by_name.get(name, 1)) for name in self.class_names])
        if wanted != "balanced" or fractions is None:  # A trained run is opened without them.
            return None
        with np.errstate(divide="ignore"):
            return torch.tensor(np.nan_to_num(self.balancing(fractions), posinf=1.0), dtype=torch.float32)


def checked_logits(output: Any, count: int) -> torch.Tensor:
    """Returns a model's output as floats, with `count` of them for each image."""
    logits = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(logits, torch.Tensor) or logits.ndim != 2 or logits.shape[1] != count:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
        raise UserError(
            f"The model must return one score for each of the {count} classes, but returned {found}. "
            "Give its constructor a num_classes argument."
        )
    return logits.float()


def joined(batches: Sequence[Any], form: type[T]) -> T | None:
    """Returns one dataclass of arrays for all batches, or None if a subclass's `predict` gives another form."""
    if not isinstance(batches[0], form):
        return None
    return form(*(np.concatenate([getattr(batch, one.name) for batch in batches]) for one in fields(form)))  # type: ignore[arg-type]


def recall_and_precision(right: int, true: int, predicted: int) -> dict[str, float | None]:
    return {"recall": right / true if true else None, "precision": right / predicted if predicted else None}


def top_cells(record: Mapping[str, Any]) -> dict[str, Any]:
    places = enumerate(record.get("top", ()), 1)
    return {f"top{place}_{key}": value for place, one in places for key, value in one.items()}


def held_out_predictions(task: Task, features: torch.Tensor, labels: torch.Tensor, classes: int) -> list[Any]:
    """Returns the task's predictions from a ridge regression, whose leave-one-out answers have a closed form.

    A probe's head has enough weights to learn wrong labels by heart, so its own answers cannot show them.
    """
    features, labels = features.cpu(), labels.cpu()
    parts = [slice(start, start + _ROWS) for start in range(0, len(labels), _ROWS)]
    mean, std = features.mean(0), features.std(0, correction=0).clamp(min=1e-6)

    def pair(rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        # The last column is a bias, which is large so that it is hardly shrunk.
        inputs = F.pad((features[rows] - mean) / std, (0, 1), value=features.shape[1] ** 0.5)
        return inputs.double(), (labels[rows] if labels.ndim > 1 else F.one_hot(labels[rows], classes)).double()

    gram, moments = torch.zeros((), dtype=torch.double), torch.zeros((), dtype=torch.double)
    for inputs, targets in map(pair, parts):
        gram, moments = gram + inputs.T @ inputs, moments + inputs.T @ targets
    values, vectors = torch.linalg.eigh(gram)
    moments = vectors.T @ moments

    def answers(rows: slice, strength: float) -> torch.Tensor:
        inputs, targets = pair(rows)
        rotated = inputs @ vectors
        shrunk = rotated / (values + strength * len(labels))
        leverage = (shrunk * rotated).sum(1, keepdim=True)
        return ((shrunk @ moments - leverage * targets) / (1 - leverage) - 0.5).float()

    def loss(logits: torch.Tensor) -> float:
        return float(sum(task.losses(nn.Identity(), (logits, labels[sample])).values()))

    sample = slice(None, None, len(parts))
    tried = {strength: answers(sample, strength) for strength in (0.01, 0.1, 1, 10)}
    options = [(strength, scale) for strength in tried for scale in (2, 3, 4, 6, 8, 12, 16)]
    strength, scale = min(options, key=lambda option: loss(tried[option[0]] * option[1]))
    return [task.predict(nn.Identity(), (answers(rows, strength) * scale, labels[rows])) for rows in parts]
