"""The user's own map-style datasets, used as they come."""

import operator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset, Subset

from runner.data.datasets import View
from runner.data.preprocessing import Preprocessing, Sizes
from runner.data.splits import Members, Source, Split, digest, new_indices
from runner.errors import UserError, some
from runner.seeds import seed_globals


def custom_data(train: Any, val: Any, test: Any = None) -> Source:
    splits: dict[str, Split] = {}
    for name, dataset in [("train", train), ("val", val), ("test", test)]:
        if dataset is None:
            continue
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not is_indexed:
            raise UserError(f"data.{name} must be a map-style dataset, with __len__ and __getitem__.")
        classes = getattr(dataset, "classes", getattr(train, "classes", None))
        if classes is None:
            raise UserError("data.train needs a `classes` attribute: the class names, in label order.")
        splits[name] = CustomSplit(dataset, [str(label) for label in classes])
    return Source(splits)


@dataclass
class _Relabelled:
    """A user's dataset, with another class index in each item."""

    samples: Any
    targets: np.ndarray
    classes: list[str]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> Any:
        item, label = self.samples[index], int(self.targets[index])
        return item | {"label": label} if isinstance(item, dict) else (item[0], label, *item[2:])


@dataclass
class CustomSplit(Split):
    samples: Any
    classes: list[str]

    def __len__(self) -> int:
        return len(self.samples)

    def labels(self) -> np.ndarray:
        known = getattr(self.samples, "targets", None)
        if known is None or len(known) != len(self) or getattr(self.samples, "target_transform", None):
            items = (self.samples[index] for index in range(len(self)))
            known = [item.get("label") if isinstance(item, dict) else item[1] for item in items]
        try:
            return np.array([operator.index(label) for label in known], dtype=np.int64)
        except TypeError as error:
            raise UserError(
                "To weigh, merge or drop classes, the dataset needs a `targets` attribute with each sample's class "
                "index. With several labels for a sample, give task.class_weights by name."
            ) from error

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, samples=Subset(self.samples, indices.tolist()))

    def with_classes(self, classes: list[str], name: str) -> Self:
        if self.classes != classes:  # The items are the user's own, so their labels cannot be renumbered.
            raise UserError(
                f"data.{name}.classes ({some(self.classes, 10)}) must equal the training set's "
                f"({some(classes, 10)}), in the same order, or its labels would mean other classes."
            )
        return self

    def relabelled(self, members: Members) -> Self:
        classes, indices = list(members), new_indices(members, len(self.classes))
        if np.array_equal(indices, np.arange(len(indices))):
            return replace(self, classes=classes)
        targets = indices[self.labels()]
        kept = np.flatnonzero(targets >= 0)
        return replace(self, samples=_Relabelled(self.take(kept).samples, targets[kept], classes), classes=classes)

    def fingerprint(self) -> str:
        probes = sorted({0, len(self) // 2, len(self) - 1})
        # Floats are left out where they may differ in the last bit between machines.
        leaves = [leaf for index in probes for leaf in tree_leaves(self._item(index))]
        parts = [
            (tuple(v.shape), f"{v.double().mean():.3g}") if torch.is_tensor(v) else v
            for v in leaves
            if torch.is_tensor(v) or isinstance(v, int)
        ]
        return digest(len(self), self.classes, parts)

    def content_digest(self) -> str | None:
        with suppress(TypeError, ValueError, RuntimeError):  # The attribute can hold anything.
            targets = np.asarray(getattr(self.samples, "targets", None))
            if targets.dtype.kind in "iub":
                return digest(targets.astype(np.int64))
        return None

    def preprocessing(self, sizes: Sizes) -> Preprocessing:
        item = self._item(0)
        leaves = tree_leaves(item.get("image", item) if isinstance(item, dict) else item)
        shape = next((leaf.shape for leaf in leaves if getattr(leaf, "ndim", 0) == 3), (None, None, None))
        return Preprocessing(None, shape[0], shape[1], width=shape[2])

    def dataset(self, view: View) -> Any:
        return self.samples

    def _item(self, index: int) -> Any:
        seed_globals(0)
        item = self.samples[index]
        if any(type(leaf).__module__.startswith("PIL.") for leaf in tree_leaves(item)):
            raise UserError(
                "The dataset gives PIL images, and is used as it comes. Give it a transform that ends in a float "
                "tensor."
            )
        return item
