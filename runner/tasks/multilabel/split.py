"""Image files with any number of labels each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from runner.data.photos import ImageFileSplit
from runner.data.splits import Implied, Members, Split, class_mapping
from runner.data.stores import Store
from runner.tasks.classes import SplitWithClasses


@dataclass
class TagSplit(ImageFileSplit, SplitWithClasses):
    """`targets` holds a bool for each image and class."""

    label_kind = "tags"

    @classmethod
    def of(
        cls, store: Store, tags: Sequence[Iterable[str]], classes: list[str], groups: np.ndarray | None = None
    ) -> Self:
        places = {name: place for place, name in enumerate(classes)}
        targets = np.zeros((len(tags), len(classes)), dtype=bool)
        for row, own in zip(targets, tags, strict=True):
            row[[places[name] for name in own]] = True
        return cls(store, targets, classes, groups)

    def labels(self) -> list[list[int]]:
        return [np.flatnonzero(row).tolist() for row in self.targets]

    def class_counts(self) -> np.ndarray:
        return self.targets.sum(axis=0)

    def annotation_count(self) -> int:
        return int(self.targets.sum())

    def with_classes(self, classes: list[str], name: str) -> Self:
        places = class_mapping(self.classes, np.flatnonzero(self.class_counts()), classes, name)
        targets = np.zeros((len(self), len(classes)), dtype=bool)
        targets[:, places[places >= 0]] = self.targets[:, places >= 0]
        return replace(self, targets=targets, classes=classes)

    def relabelled(self, members: Members) -> Self:
        targets = np.zeros((len(self), len(members)), dtype=bool)
        for index, former in enumerate(members.values()):
            targets[:, index] = self.targets[:, former].any(axis=1)
        return replace(self, targets=targets, classes=list(members))

    def implied_settings(self, splits: Mapping[str, Split]) -> Implied:
        return {"data.labels": ("multi", "The labels show it.")}


SPLIT = TagSplit
