"""Classification data that is read from image files, one sample at a time."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import default_collate
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as TF

from runner.data.cache import ImageCache, interleaved
from runner.data.images import read_image
from runner.data.preprocessing import Normaliser, Prepared, Preprocessing, Sizes, View
from runner.data.splits import Split, class_mapping, digest
from runner.data.stores import Store

_CACHED_ASPECT = 1.8  # a cache slot has room for a shrunk image of up to this shape


@dataclass
class PhotoSplit(Split):
    label_kind = "class"

    store: Store = field()
    targets: np.ndarray
    classes: list[str]

    def __len__(self) -> int:
        return len(self.targets)

    def labels(self) -> np.ndarray:
        return self.targets

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, store=self.store.take(indices), targets=self.targets[indices])

    def with_classes(self, classes: list[str], name: str) -> Self:
        return replace(
            self,
            targets=class_mapping(self.classes, self.targets, classes, name)[self.targets],
            classes=classes,
        )

    def fingerprint(self) -> str:
        return digest(self.store.digest(), self.targets, self.classes)

    def preprocessing(self, sizes: Sizes) -> Preprocessing:
        side = sizes.image_size or 224
        crop = sizes.eval_size or side
        plain = Preprocessing(
            "classification",
            sizes.channels,
            side,
            eval_size=crop,
            eval_resize=round(crop / sizes.eval_crop),
        )
        return plain.normalised_like(plain)

    def dataset(self, view: View) -> "Photos":
        return Photos(self, view)


class Photos(Prepared):
    def __init__(self, split: PhotoSplit, view: View) -> None:
        prep = view.preprocessing
        assert prep.size and prep.channels and prep.eval_size and prep.eval_resize
        self.classes = split.classes
        self._split = split
        self._channels = prep.channels
        self._interpolation = InterpolationMode(prep.interpolation)
        self._normalise = Normaliser(view)
        self._crop = prep.size if view.training else prep.eval_size
        self._resize = round(self._crop * prep.eval_resize / prep.eval_size)
        self._shrink_to = round(view.shrink * prep.size) if view.shrink else None
        self._augmenting = view.training and view.augment != "none"

        self._cropper = v2.RandomResizedCrop(prep.size, (view.min_crop_area, 1.0))
        self._flip = view.flip
        self._steps: list[Any] = [self._crop_and_flip] if self._augmenting else []
        if self._augmenting and view.augment == "strong":
            self._steps.append(v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR))
            self._steps.append(v2.RandomErasing(p=0.1, value=[round(255 * mean) for mean in prep.mean]))
        area = (self._shrink_to or 512) ** 2 * _CACHED_ASPECT if self._augmenting else self._crop**2
        self._cache = ImageCache(np.full(len(split), math.ceil(area * prep.channels)), view.cache_mb)

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self._cache.get(index, self._shrunk if self._augmenting else self._centred)
        for step in self._steps:
            image = step(image)
        return image, int(self._split.targets[index])

    def collate(self, samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """As default_collate, but the channels stay last in memory."""
        images, labels = default_collate([(image.permute(1, 2, 0), label) for image, label in samples])
        return images.permute(0, 3, 1, 2), labels

    def finish(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self._normalise(batch[0]), batch[1]

    def _crop_and_flip(self, image: torch.Tensor) -> torch.Tensor:
        # Calling the transform itself would resize a strided view, which takes twice as long.
        crop = interleaved(TF.crop(image, **self._cropper.make_params([image])))
        image = TF.resize(crop, [self._crop, self._crop], self._interpolation)
        return image.flip(2) if self._flip and torch.rand(()).item() < 0.5 else image

    def _shrunk(self, index: int) -> torch.Tensor:
        image = read_image(self._split.store.file(index), self._channels, self._shrink_to)
        if self._shrink_to and min(image.shape[1:]) > self._shrink_to:
            return TF.resize(image, [self._shrink_to], self._interpolation)
        return image

    def _centred(self, index: int) -> torch.Tensor:
        image = read_image(self._split.store.file(index), self._channels, 2 * self._resize)
        if max(image.shape[1:]) > 20 * min(image.shape[1:]):  # enlarging all of a thin strip could take gigabytes
            image = TF.center_crop(image, [min(side, 20 * min(image.shape[1:])) for side in image.shape[1:]])
        return TF.center_crop(TF.resize(image, [self._resize], self._interpolation), [self._crop, self._crop])
