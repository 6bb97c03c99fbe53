"""Image files that have one target each, and that become squares for the model."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import default_collate
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as TF

from runner.data.augmentation import policy_steps, transformed
from runner.data.cache import ImageCache, interleaved
from runner.data.datasets import Normaliser, Prepared, View
from runner.data.images import read_image
from runner.data.preprocessing import LONGEST_STRIP, Preprocessing, Sizes
from runner.data.splits import Split, digest
from runner.data.stores import Store, joined_stores

_MOST_ZOOM_OUT = 0.2  # Without crops, a training image shrinks by up to this fraction of its side.
_CACHED_ASPECT = 1.8  # A cache slot has room for a shrunk image of up to this aspect ratio.


@dataclass
class ImageFileSplit(Split):
    """`targets` has a class index or a row of values for each image. A subclass says what they mean."""

    store: Store = field()
    targets: np.ndarray
    classes: list[str]
    groups: np.ndarray | None = None

    @classmethod
    def unlabelled(cls, store: Store, classes: list[str]) -> Self:
        return cls(store, np.zeros(len(store), dtype=np.int64), classes)

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: np.ndarray) -> Self:
        groups = None if self.groups is None else self.groups[indices]
        return replace(self, store=self.store.take(indices), targets=self.targets[indices], groups=groups)

    def joined(self, other: Self) -> Self:
        groups = None if self.groups is None else np.concatenate([self.groups, other.groups])  # type: ignore[list-item]
        targets = np.concatenate([self.targets, other.targets])
        return replace(self, store=joined_stores(self.store, other.store), targets=targets, groups=groups)

    def fingerprint(self) -> str:
        return digest(self.store.digest(), self.targets, self.classes)

    def preprocessing(self, sizes: Sizes) -> Preprocessing:
        side = sizes.image_size or 224
        crop = sizes.eval_size or side
        plain = Preprocessing(
            self.label_kind,
            sizes.channels,
            side,
            eval_size=crop,
            eval_resize=round(crop / sizes.eval_crop) if sizes.resize == "crop" else crop,
            resize=sizes.resize,
        )
        return plain.normalised_like(plain)

    def dataset(self, view: View) -> "Photos":
        return Photos(self, view)


class Photos(Prepared):
    def __init__(self, split: ImageFileSplit, view: View) -> None:
        prep = view.preprocessing
        assert prep.size and prep.channels and prep.eval_size and prep.eval_resize
        self.classes = split.classes
        self.split = split
        self._channels = prep.channels
        self._interpolation = InterpolationMode(prep.interpolation)
        self._normalise = Normaliser(view)
        self._crop = prep.size if view.training else prep.eval_size
        self._resize = round(self._crop * prep.eval_resize / prep.eval_size)
        self._shrink_to = round(view.shrink * prep.size) if view.shrink else None
        self._augmenting = view.training and (view.augment != "none" or bool(view.transforms))
        self._view, self._fill = view, [round(255 * mean) for mean in prep.mean]

        self._cropper = v2.RandomResizedCrop(prep.size, (view.min_crop_area, 1.0)) if view.min_crop_area else None
        self._flip = view.flip
        self._steps: list[Any] = [self._moved_and_flipped, *policy_steps(view)] if view.augment != "none" else []
        if self._augmenting and view.augment == "strong":
            self._steps.append(v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR))
            self._steps.append(v2.RandomErasing(p=0.1, value=self._fill))
        if view.transforms:
            self._steps.append(self._own_transforms)
        area = (self._shrink_to or 512) ** 2 * _CACHED_ASPECT if self._augmenting else self._crop**2
        self._cache = ImageCache(np.full(len(split), math.ceil(area * prep.channels)), view.cache_mb)

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        image = self._cache.get(index, self._shrunk if self._augmenting else self._centred)
        for step in self._steps:
            image = step(image)
        label = self.split.targets[index]
        return image, torch.tensor(label) if label.ndim else int(label)

    def collate(self, samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Does what default_collate does, but keeps the channels last in memory."""
        images, labels = default_collate([(image.permute(1, 2, 0), label) for image, label in samples])
        return images.permute(0, 3, 1, 2), labels

    def finish(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self._normalise(batch[0]), batch[1]

    def _moved_and_flipped(self, image: torch.Tensor) -> torch.Tensor:
        if self._cropper:
            # Calling the transform itself would resize a strided view, which takes twice as long.
            crop = interleaved(TF.crop(image, **self._cropper.make_params([image])))
            image = TF.resize(crop, [self._crop, self._crop], self._interpolation)
        else:
            image = self._zoomed_out(image)
        return image.flip(2) if self._flip and torch.rand(()).item() < 0.5 else image

    def _zoomed_out(self, image: torch.Tensor) -> torch.Tensor:
        """Returns the image a little smaller and at a random place, so that it varies and none of it is lost."""
        zoom, x, y = torch.rand(3).tolist()
        spare = round(self._crop * _MOST_ZOOM_OUT * zoom)
        left, top, side = round(spare * x), round(spare * y), self._crop - spare
        square = image if image.shape[1] == image.shape[2] else self._fitted(image)
        result = torch.tensor(self._fill, dtype=torch.uint8).repeat(self._crop, self._crop, 1).permute(2, 0, 1)
        result[:, top : top + side, left : left + side] = TF.resize(square, [side, side], self._interpolation)
        return result

    def _own_transforms(self, image: torch.Tensor) -> torch.Tensor:
        """With data.augment=none the user's transforms get the whole image, so that they can crop it themselves."""
        image = transformed(self._view, image)
        return image if image.shape[1:] == (self._crop, self._crop) else self._fitted(image)

    def _shrunk(self, index: int) -> torch.Tensor:
        image = self._read(index, self._shrink_to)
        if self._view.preprocessing.resize != "crop":
            longest = max(image.shape[1:])
            return self._squared(image, min(longest, self._shrink_to or longest))
        if self._shrink_to and min(image.shape[1:]) > self._shrink_to:
            return TF.resize(image, [self._shrink_to], self._interpolation)
        return image

    def _centred(self, index: int) -> torch.Tensor:
        return self._fitted(self._read(index, 2 * self._resize))

    def _read(self, index: int, at_least: int | None) -> torch.Tensor:
        store = self.split.store
        return read_image(store.file(index), self._channels, at_least, store.levels)

    def _fitted(self, image: torch.Tensor) -> torch.Tensor:
        if self._view.preprocessing.resize != "crop":
            return self._squared(image, self._crop)
        if max(image.shape[1:]) > (most := LONGEST_STRIP * min(image.shape[1:])):
            image = TF.center_crop(image, [min(side, most) for side in image.shape[1:]])
        return TF.center_crop(TF.resize(image, [self._resize], self._interpolation), [self._crop, self._crop])

    def _squared(self, image: torch.Tensor, side: int) -> torch.Tensor:
        """Returns the whole image, either squashed or padded with the colour that is normalised to zero."""
        if self._view.preprocessing.resize == "squash":
            return TF.resize(image, [side, side], self._interpolation)
        height, width = (max(1, round(length * side / max(image.shape[1:]))) for length in image.shape[1:])
        left, top = (side - width) // 2, (side - height) // 2
        image = TF.resize(image, [height, width], self._interpolation)
        return TF.pad(image, [left, top, side - width - left, side - height - top], self._fill)
