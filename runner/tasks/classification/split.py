"""Splits that have one class for each image."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from runner.config.tree import Settings, get
from runner.data.photos import ImageFileSplit
from runner.data.splits import Implied, Members, Split, class_mapping, new_indices
from runner.errors import Problem
from runner.tasks.classes import SplitWithClasses

_UNEQUAL = 10  # Classes whose sizes differ by this factor call for weights.


class OneClassEach(SplitWithClasses):
    """The base of the dataclasses whose `targets` hold a class index for each image."""

    label_kind = "class"
    targets: np.ndarray

    def labels(self) -> np.ndarray:
        return self.targets

    def with_classes(self, classes: list[str], name: str) -> Self:
        targets = class_mapping(self.classes, self.targets, classes, name)[self.targets]
        return replace(self, targets=targets, classes=classes)  # type: ignore[type-var]

    def relabelled(self, members: Members) -> Self:
        targets = new_indices(members, len(self.classes))[self.targets]
        split = replace(self, targets=targets, classes=list(members))  # type: ignore[type-var]
        return split.take(np.flatnonzero(targets >= 0))

    def implied_settings(self, splits: Mapping[str, Split]) -> Implied:
        return {"data.labels": ("single", "The labels show it.")}

    @classmethod
    def label_problems(cls, splits: Mapping[str, Split], has_own_validation: bool) -> list[Problem]:
        if "train" in splits and len(classes := splits["train"].classes) < 2:
            message = f"Classification needs two classes or more, but the data has only {classes[0]!r}."
            return [Problem("error", f"{message} Check data.root and data.classes.")]
        return super().label_problems(splits, has_own_validation)

    def suggestions(self, settings: Settings) -> list[Problem]:
        counts, remedies = self.class_counts(), []
        most, least = counts.argmax(), np.where(counts > 0, counts, counts.max()).argmin()
        if not (get(settings, "task.class_weights") or "Balanced" in settings["sampler"]["_target_"]):
            remedies.append("task.class_weights=balanced weighs the rare classes more.")
        if not str(settings["monitor"]["metric"]).endswith(("macro_f1", "balanced_accuracy")):
            remedies.append("Top-1 hides how they fare, and monitor.metric=val/macro_f1 does not.")
        if counts[most] < _UNEQUAL * counts[least] or not remedies:
            return []
        sizes = f"{self.classes[most]} has {counts[most]:,} training images and {self.classes[least]} {counts[least]:,}"
        return [Problem("info", f"The classes are very unequal: {sizes}. {' '.join(remedies)}")]


class ClassSplit(ImageFileSplit, OneClassEach):
    """Image files with one class each."""


SPLIT = ClassSplit
