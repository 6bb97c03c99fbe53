"""What every reader gives: splits of labelled samples, and what it noticed while reading them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch

from runner.coco.annotations import Annotations
from runner.data.images import read_image
from runner.data.preprocessing import Preprocessing, Sizes, View
from runner.data.stores import DiskStore, Store
from runner.errors import Problem, UserError, nearest, some


class Split(ABC):
    classes: list[str]
    label_kind: ClassVar[str | None] = None  # class, tags or objects; None if only the user's task knows
    store: Store | None = None  # None if its images are not encoded files
    groups: np.ndarray | None = None  # equal for samples that must stay together, such as a patient's

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def labels(self) -> Any:
        """Each sample's class index, or for tags and objects the list of its class indices."""

    @abstractmethod
    def take(self, indices: np.ndarray) -> Self: ...

    @abstractmethod
    def with_classes(self, classes: list[str], name: str) -> Self:
        """The split with its labels matched to `classes` by name. `name` is for the error message."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the samples and labels, and not with where they are stored."""

    @abstractmethod
    def preprocessing(self, sizes: Sizes) -> Preprocessing:
        """How to prepare this kind of image, given the data's size settings."""

    @abstractmethod
    def dataset(self, view: View) -> Any: ...

    def name(self, index: int) -> str:
        return f"#{index}" if self.store is None else self.store.names[index]

    def picture(self, index: int, at_least: int | None = None) -> torch.Tensor | None:
        """The upright uint8 image, perhaps shrunk to no less than that shorter side. None if it is not at hand."""
        return None if self.store is None else read_image(self.store.file(index), 3, at_least, self.store.white)

    def content_keys(self) -> np.ndarray | None:
        """A number for each image that its copies share, or None if the images are not at hand."""
        return None if self.store is None else self.store.content_keys()

    def content_hashes(self) -> list[bytes] | None:
        """Of all of each image's bytes, where `content_keys` reads only pieces."""
        return None if self.store is None else self.store.content_hashes()

    def joined(self, other: Self) -> Self:
        """This split's samples and then the other's, which has the same classes."""
        raise UserError("This data's training and validation splits cannot be dealt into folds. Unset data.folds.")

    def stated_size(self, index: int) -> tuple[int, int] | None:
        """The width and height that the labels were drawn on."""
        return None

    def aspect_ratios(self) -> np.ndarray | None:
        """Each image's width over its height, if the model sees them in their own shapes."""
        return None

    def class_counts(self) -> np.ndarray:
        return np.bincount(self.labels(), minlength=len(self.classes))

    def annotation_count(self) -> int:
        return len(self)

    def details(self) -> dict[str, Any]:
        """Whatever else a prediction needs to be written in the data's own terms."""
        return {}


class LabelledObjects(Protocol):
    """What a task may ask of a split whose kind of label is `objects`."""

    annotations: Annotations
    sigmas: Sequence[float] | None

    def name(self, index: int) -> str: ...

    def pixels(self, index: int) -> torch.Tensor: ...

    def class_counts(self) -> np.ndarray: ...


@dataclass
class Source:
    splits: dict[str, Split]
    problems: list[Problem] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  # of the files, before any repair
    format: str | None = None  # the option of `data` that read it
    label_files: list[str | Path] = field(default_factory=list)  # every file that was read, but for the images

    def __post_init__(self) -> None:
        for name, split in list(self.splits.items()):
            self.add(name, split)

    def files(self) -> list[str | Path]:
        """Returns the label files, and the images that are files of their own."""
        stores = [split.store for split in self.splits.values() if isinstance(split.store, DiskStore)]
        return [*self.label_files, *(store.file(index) for store in stores for index in range(len(store)))]

    def add(self, name: str, split: Split) -> None:
        self.splits[name] = split
        self.counts.setdefault(name, {"images": len(split), "annotations": split.annotation_count()})


def sorted_classes(labels: Iterable[str]) -> list[str]:
    """Each name once, with numbers in the order of their values."""
    return sorted(set(labels), key=lambda name: (len(name) * name.isdecimal(), name))


def numbered(count: int) -> list[str]:
    """Returns the names of classes that have none."""
    return list(map(str, range(count)))


def class_mapping(own: Sequence[str], used: np.ndarray, classes: Sequence[str], name: str) -> np.ndarray:
    """For each of `own`, its index in `classes`. Refuses a class that is in use and not there."""
    index = {label: position for position, label in enumerate(classes)}
    unknown = [own[label] for label in np.unique(used) if own[label] not in index]
    if unknown:
        raise UserError(
            f"The {name} split has classes that the training set lacks: {some([repr(u) for u in unknown])}."
            f"{nearest(unknown[0], classes)} Classes are matched by name, and the known ones are {some(classes, 10)}."
        )
    return np.array([index.get(label, -1) for label in own], dtype=np.int64)


def digest(*parts: Any) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
    return hashed.hexdigest()[:16]
