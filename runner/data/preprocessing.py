"""How pixels become a model's input. A checkpoint carries this, so evaluation repeats it exactly."""

from dataclasses import dataclass, replace
from typing import Any, Self

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# Enlarging all of a very thin image could take gigabytes, so only its middle is taken, up to this many times its width.
LONGEST_STRIP = 20
TILE_OVERLAP = 0.25  # In evaluation, neighbouring tiles share at least this fraction of their side.


@dataclass(frozen=True)
class Preprocessing:
    """An image either becomes a square, which needs `eval_size`, or keeps its shape, which needs `max_size`."""

    label_kind: str | None  # that of the training data, which is None for a user's dataset
    channels: int | None
    size: int | None  # the side of a square training image, or else the shorter side
    width: int | None = None  # the width of a user's images, which need not be square
    eval_size: int | None = None  # the side of the centre crop
    eval_resize: int | None = None  # the shorter side before that crop
    max_size: int | None = None  # the limit of the longer side
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    interpolation: str = "bilinear"
    resize: str = "crop"  # how an image becomes square: crop, squash or pad
    model_normalises: bool = False  # The model takes values from 0 to 1, and applies the mean and std itself.
    tile: int | None = None  # An image is cut into squares of this side, and each is resized to `size`.
    tile_detections: int | None = None  # A tile needs no more detections than this, however many its image has.

    @property
    def is_known(self) -> bool:
        """Is false for a user's dataset, which prepares its own images."""
        return self.label_kind is not None

    @property
    def keeps_shape(self) -> bool:
        return self.max_size is not None

    def before_model(self) -> Self:
        """Returns only what is done to an image before the model gets it."""
        return replace(self, mean=(0, 0, 0), std=(1, 1, 1), interpolation="bilinear") if self.model_normalises else self

    def normalises_like(self, other: Self) -> bool:
        """Returns whether both normalise in the same place, so that one can take the other's mean and std."""
        return (self.is_known, self.model_normalises) == (other.is_known, other.model_normalises)

    def normalised_like(self, other: Any) -> Self:
        """Returns a copy with the mean, std and interpolation of `other`, averaged over colours for grey images."""

        def fit(values: tuple[float, ...]) -> tuple[float, ...]:
            if len(values) == self.channels:
                return tuple(values)
            return (sum(values) / len(values),) * (self.channels or 1)

        return replace(self, mean=fit(other.mean), std=fit(other.std), interpolation=other.interpolation)


@dataclass(frozen=True)
class Sizes:
    """The data keys from which a split makes its `Preprocessing`."""

    image_size: int | None = None
    eval_size: int | None = None
    eval_crop: float = 1.0
    max_size: int | None = None
    channels: int = 3
    resize: str = "crop"
    tile: int | str | None = None  # A word, such as none, stands for whole images.
