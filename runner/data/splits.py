"""What every reader gives: splits of labelled samples, and what it noticed while reading them.

Each package in tasks/ subclasses `Split` for its kind of label, and all other code asks the split.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from runner.config.tree import Settings
from runner.data.datasets import View
from runner.data.images import read_image
from runner.data.preprocessing import Preprocessing, Sizes
from runner.data.stores import DiskStore, Store
from runner.errors import Problem, UserError, nearest, some

Implied = dict[str, tuple[Any, str]]  # a value and its reason for each of some dotted keys
Members = dict[str, list[int]]  # for each new class, the indices of the former classes that make it up


@dataclass(frozen=True)
class Samples:
    """What an epoch goes through: a split's images, or their tiles."""

    images: np.ndarray  # the image that each sample is from
    labels: Callable[[], Any]  # as `Split.labels`
    aspect_ratios: Callable[[], np.ndarray | None]


class Split(ABC):
    label_kind: ClassVar[str | None] = None  # This is None if only the user's task knows what the labels are.
    batches_are_alike: ClassVar[bool] = True  # Training and evaluation batches have the same form.
    may_hold_out_only_example: ClassVar[bool] = False  # A class's only image may validate, if no other can.

    classes: list[str]  # The model has an output for each.
    store: Store | None = None  # This is None if the images are not encoded files.
    groups: np.ndarray | None = None  # Samples with equal values, such as a patient's, must stay together.

    @classmethod
    def unlabelled(cls, store: Store, classes: list[str]) -> "Split":
        """Returns readable images without labels, as a model that was trained on this kind of split takes them."""
        raise NotImplementedError

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: np.ndarray) -> Self: ...

    def joined(self, other: Self) -> Self:
        """Returns this split's samples followed by the other's, which has the same classes."""
        raise UserError("This data's training and validation splits cannot be dealt into folds. Unset data.folds.")

    @abstractmethod
    def fingerprint(self) -> str:
        """Returns a digest that changes with the samples and labels, and not with where they are stored."""

    def content_digest(self) -> str | None:
        """Returns a digest of what the fingerprint only samples, if there is any such thing."""
        return None if self.store is None else digest(self.store.content_keys())

    @property
    def is_custom(self) -> bool:
        """Is true for a user's dataset, whose items the runner does not understand."""
        return self.label_kind is None

    @abstractmethod
    def preprocessing(self, sizes: Sizes) -> Preprocessing:
        """Returns how to prepare these images, given the data's size settings."""

    @abstractmethod
    def dataset(self, view: View) -> Any: ...

    def training_samples(self, sizes: Sizes) -> Samples:
        """Returns what the items of the training dataset are."""
        return Samples(np.arange(len(self)), self.labels, self.aspect_ratios)

    def name(self, index: int) -> str:
        return f"#{index}" if self.store is None else self.store.names[index]

    def picture(self, index: int, at_least: int | None = None) -> torch.Tensor | None:
        """Returns the upright uint8 image, if it is at hand. It may be shrunk to a shorter side of `at_least`."""
        return None if self.store is None else read_image(self.store.file(index), 3, at_least, self.store.levels)

    def content_keys(self) -> np.ndarray | None:
        """Returns a number for each image that its copies share, or None if the images are not at hand."""
        return None if self.store is None else self.store.content_keys()

    def content_hashes(self) -> list[bytes] | None:
        """Returns a hash of all of each image's bytes, of which `content_keys` reads only pieces."""
        return None if self.store is None else self.store.content_hashes()

    def stated_size(self, index: int) -> tuple[int, int] | None:
        """Returns the width and height that the labels were drawn on, if they say."""
        return None

    def aspect_ratios(self) -> np.ndarray | None:
        """Returns each image's width over its height, if the model sees the images in their own shapes."""
        return None

    @abstractmethod
    def labels(self) -> Any:
        """Returns each sample's class index, or its list of them. Splitting and the samplers stratify by these."""

    @abstractmethod
    def with_classes(self, classes: list[str], name: str) -> Self:
        """Returns the split with its labels matched to `classes` by name. Its own `name` is for the error message."""

    @abstractmethod
    def relabelled(self, members: Members) -> Self:
        """Returns the split with these classes. Labels of any other go, with their image if it must have a class."""

    def class_counts(self) -> np.ndarray:
        return np.bincount(self.labels(), minlength=len(self.classes))

    def annotation_count(self) -> int:
        return len(self)

    def details(self) -> dict[str, Any]:
        """Returns what a checkpoint needs, besides the classes, to write predictions in the data's own terms."""
        return {}

    def require_details(self, recorded: Mapping[str, Any]) -> None:  # noqa: B027
        """Raises UserError if a model whose training data had the `recorded` details cannot be scored on this."""

    def implied_settings(self, splits: Mapping[str, "Split"]) -> Implied:
        """Returns what this training split, as one of the `splits`, gives to settings that were left open."""
        return {}

    def summary(self) -> dict[str, dict[str, float]]:
        """Returns named tables about the labels, which `check` shows with a column for each split."""
        return {}

    @classmethod
    def label_problems(cls, splits: Mapping[str, "Split"], has_own_validation: bool) -> list[Problem]:
        """Returns what is wrong with the labels of these splits, none of which is empty."""
        return []

    def advice(self, splits: Mapping[str, "Split"], sizes: Sizes, settings: Settings) -> list[Problem]:
        """Returns a warning for each setting that serves this training split badly."""
        return []

    def suggestions(self, settings: Settings) -> list[Problem]:
        """Returns further advice, which only `check` gives."""
        return []


@dataclass
class Source:
    splits: dict[str, Split]
    problems: list[Problem] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  # what the files hold, before any repair
    format: str | None = None  # the option of `data` that read it
    label_files: list[str | Path] = field(default_factory=list)  # every file that was read, but for the images
    implied: Implied = field(default_factory=dict)  # what the files give to open keys, and why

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
    """Returns each name once, with numbers in the order of their values."""
    return sorted(set(labels), key=lambda name: (len(name) if name.isdecimal() else 0, name))


def numbered(count: int) -> list[str]:
    """Returns the names of classes that have none."""
    return list(map(str, range(count)))


def class_mapping(own: Sequence[str], used: np.ndarray, classes: Sequence[str], name: str) -> np.ndarray:
    """Returns the index in `classes` of each of `own`, or -1. It refuses a class that is `used` and not there."""
    index = {label: position for position, label in enumerate(classes)}
    unknown = [own[label] for label in np.unique(used) if own[label] not in index]
    if unknown:
        raise UserError(
            f"The {name} split has classes that the training set lacks: {some([repr(u) for u in unknown])}."
            f"{nearest(unknown[0], classes)} Classes are matched by name, and the known ones are {some(classes, 10)}."
            " data.classes renames or drops a class."
        )
    return np.array([index.get(label, -1) for label in own], dtype=np.int64)


def new_indices(members: Members, count: int) -> np.ndarray:
    """Returns the new index of each of `count` former classes, or -1 for one that is dropped."""
    indices = np.full(count, -1, dtype=np.int64)
    for index, former in enumerate(members.values()):
        indices[former] = index
    return indices


def digest(*parts: Any) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
    return hashed.hexdigest()[:16]
