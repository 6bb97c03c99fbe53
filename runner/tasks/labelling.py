"""What single-label and multi-label classification share: the model's scores, mixing and class weights."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn

from runner.errors import UserError, nearest, some
from runner.tasks.builtin import BuiltinTask
from runner.tasks.drawing import thumbnail
from runner.tasks.task import Task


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
    ) -> None:
        """`class_shares` is the share of the training images that each class has, for balanced weights."""
        self._num_classes, self.class_names = num_classes, list(classes) or list(map(str, range(num_classes)))
        self._class_weights = self._weights_for(class_weights, class_shares)
        self.smoothing = label_smoothing
        self._off_epoch = mixup_off_epoch
        self._mixers: list[nn.Module] = []
        if mixup_alpha or cutmix_alpha:
            from torchvision.transforms import v2

            kinds = [(v2.MixUp, mixup_alpha), (v2.CutMix, cutmix_alpha)]
            self._mixers = [kind(alpha=alpha, num_classes=num_classes) for kind, alpha in kinds if alpha]

    def augment(self, batch: Any, epoch: float) -> Any:
        if not self._mixers or (self._off_epoch is not None and epoch >= self._off_epoch):
            return batch
        images, labels = batch
        return self._mixers[int(torch.randint(len(self._mixers), ()))](
            images, labels.float() if labels.ndim > 1 else labels.long()
        )

    def logits_of(self, model: nn.Module, images: Any) -> torch.Tensor:
        output = model(images)
        logits = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
        if not isinstance(logits, torch.Tensor) or logits.ndim != 2 or logits.shape[1] != self._num_classes:
            found = f"shape {tuple(logits.shape)}" if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
            raise UserError(
                f"The model must return one score for each of the {self._num_classes} classes, but returned {found}. "
                "Give its constructor a num_classes argument."
            )
        return logits.float()

    def draw_batch(
        self, images: Sequence[torch.Tensor], labels: Any, context: Mapping[str, Any]
    ) -> list[tuple[Image, str]]:
        def caption(label: torch.Tensor) -> str:
            shares = dict(enumerate(label.float().tolist())) if label.ndim else {int(label): 1.0}
            names = (context["classes"][c] + f" {share:.2f}" * (share < 1) for c, share in shares.items() if share)
            return ", ".join(names) or "(no label)"

        return [(thumbnail(image), caption(label)) for image, label in zip(images, labels, strict=True)]

    def with_top(self, count: int) -> Task:
        task = copy.copy(self)
        task.top_k = count
        return task

    def ranked(self, labels: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        """A record's `top`."""
        pairs = zip(labels, scores, strict=True)
        return {"top": [{"label": self.class_names[label], "score": float(score)} for label, score in pairs]}

    def weights_on(self, device: torch.device) -> torch.Tensor | None:
        if self._class_weights is not None and self._class_weights.device != device:
            return self._class_weights.to(device, non_blocking=device.type == "cuda")
        return self._class_weights

    def balancing(self, shares: np.ndarray) -> np.ndarray:
        """The weights under which every class counts alike."""
        return 1 / (np.count_nonzero(shares) * shares)

    def _weights_for(self, wanted: Any, shares: np.ndarray | None) -> torch.Tensor | None:
        if isinstance(wanted, Mapping):
            if unknown := [str(name) for name in wanted if str(name) not in self.class_names]:
                hint = nearest(unknown[0], self.class_names)
                raise UserError(
                    f"task.class_weights names {unknown[0]!r}, which is no class.{hint} "
                    f"The classes are {some(self.class_names, 10)}."
                )
            by_name = {str(name): weight for name, weight in wanted.items()}
            return torch.tensor([float(by_name.get(name, 1)) for name in self.class_names])
        if wanted != "balanced" or shares is None:  # a trained run is opened without them
            return None
        with np.errstate(divide="ignore"):
            return torch.tensor(np.nan_to_num(self.balancing(shares), posinf=1.0), dtype=torch.float32)


def top_cells(record: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"top{place}_{key}": value for place, one in enumerate(record.get("top", ()), 1) for key, value in one.items()
    }
