"""The `data` keys that readers of any kind of label build on."""

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, FiniteFloat

from runner.config.keys import (
    AnyReader,
    Budget,
    Fixed,
    Harmless,
    IneffectiveKeys,
    Name,
    Open,
    Place,
    Scoring,
    Section,
    SelectsData,
    Spelling,
    Splits,
    Trait,
)
from runner.config.tree import Settings
from runner.config.values import (
    Auto,
    ClassNames,
    Count,
    CountOrFraction,
    Fraction,
    ListOf,
    Number,
    Numeric,
    OpenFraction,
    Several,
    Transform,
    Whole,
    Word,
    described,
)
from runner.errors import UserError

if TYPE_CHECKING:
    from runner.config.schema import Config

POLICIES = ("randaugment", "trivialaugment", "augmix")
_USUAL_SIDE = 224  # This is assumed until the size is known, and for a user's dataset that states none.

_Level = Numeric[int | FiniteFloat]
DropLeaks = AnyReader[Splits[Annotated[bool, Trait.BY_FINGERPRINT]]]
CountOrAuto = Annotated[Count | Auto | None, described("a whole number of at least 1, auto or null"), Open("auto")]


class DataKeys(Section):
    """The keys that every reader has."""

    one_shape: ClassVar[bool] = True  # All images reach the model in the same shape.

    root: Place
    classes: AnyReader[SelectsData[Fixed[Annotated[ClassNames, Spelling.MAPPING, Trait.ANY_KEYS]]]]
    batch_size: AnyReader[Budget[Fixed[Count]]]
    eval_batch_size: AnyReader[Count | None]
    workers: Harmless[Whole | None]
    image_size: AnyReader[Scoring[CountOrAuto]]
    augment: Word[Literal["none", "basic", "strong", "randaugment", "trivialaugment", "augmix"]]
    val_fraction: Splits[OpenFraction]
    eval_subset: Splits[CountOrFraction | None]

    @property
    def side(self) -> int:
        return self.image_size if isinstance(self.image_size, int) else _USUAL_SIDE

    def image_bytes(self) -> float:
        """Estimates the size of the largest image that a worker sends. The runner's own datasets send uint8."""
        return 3 * self.side**2

    def from_the_task(self, config: "Config") -> Settings:
        """Returns further arguments for a reader that names them."""
        return {}

    def hints(self) -> list[str]:
        """Returns what `check` says about keys that could serve this data better."""
        return []

    def require_root(self) -> None:
        if self.root is None:
            raise UserError("This data needs data.root=PATH, the place of your images.")


class PreparedKeys(DataKeys):
    """The keys of every set whose images the runner prepares itself."""

    flip: bool
    transforms: ListOf[Transform]
    folds: Splits[Fixed[Several | None]]
    fold: Splits[Fixed[Whole | None]]
    # The upgrade of a stored run lists here the keys that are its reader's alone, each with the value that is unset.
    own_keys: Harmless[Annotated[Settings, Trait.ANY_KEYS]] = Field(default_factory=dict)

    def implied(self, config: "Config") -> Settings:
        return {"data.fold": self.fold or 0} if self.folds else {}

    def check(self, config: "Config") -> None:
        if self.fold is not None and self.folds is None:
            raise UserError(f"data.fold={self.fold} needs data.folds, the number of folds, such as 5.")
        if self.folds and (self.fold or 0) >= self.folds:
            raise UserError(f"data.fold counts from 0, so with data.folds={self.folds} it is at most {self.folds - 1}.")

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        augmenting = "data.flip data.crop_padding data.min_crop_area data.scale_range"
        return [
            (self.folds, "data.val_fraction", "with data.folds"),
            (self.augment == "none", augmenting, "with data.augment=none"),
        ]


class DecodedKeys(PreparedKeys):
    """The keys of sets whose images are decoded as they are needed."""

    cache_mb: Harmless[Whole | None]
    pixel_min: AnyReader[Scoring[Annotated[_Level | None, described("a number or null"), Open(None)]]]
    pixel_max: AnyReader[Scoring[Annotated[_Level | Auto | None, described("a number, auto or null"), Open("auto")]]]


class FileKeys(DecodedKeys):
    """The keys of sets that are read from the user's files."""

    skip_unreadable: SelectsData[bool]
    split_by: AnyReader[Splits[Annotated[Word[Literal["content", "path"]] | None, Open(None), Trait.BY_FINGERPRINT]]]
    group_copies: AnyReader[Splits[Annotated[bool, Trait.BY_FINGERPRINT]]]
    near_copies: AnyReader[Splits[Annotated[bool, Trait.BY_FINGERPRINT]]]
    group_column: Splits[Annotated[Name, Trait.BY_FINGERPRINT, Open("auto")]]
    drop_leaks: DropLeaks

    def hints(self) -> list[str]:
        if self.flip or self.augment == "none":
            return []
        return [
            "Training images are not mirrored. Add data.flip=true if a mirror changes no label, as with most animals "
            "and plants, but not with letters, arrows, or left and right."
        ]


class PhotoKeys(FileKeys):
    """The keys of sets whose images are cropped, squashed or padded to a square."""

    channels: Fixed[Numeric[Literal[1, 3]]]
    min_crop_area: Annotated[Fraction | Auto | None, described("above 0 and at most 1, auto or null"), Open("auto")]
    eval_size: Scoring[Count | None]
    eval_crop: Scoring[Annotated[Fraction | Auto, described("above 0 and at most 1, or auto"), Open("auto")]]
    resize: AnyReader[Scoring[Annotated[Word[Literal["crop", "squash", "pad", "auto"]], Open("auto")]]]
    shrink: Annotated[Number, Field(ge=1)] | None

    def image_bytes(self) -> float:
        return 3 * max(self.side, self.eval_size or 0) ** 2

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        why = f"with data.resize={self.resize}, which keeps the whole image"
        return [*super().ineffective(config), (self.resize in ("squash", "pad"), "data.eval_crop", why)]


def without_files(option: str) -> IneffectiveKeys:
    return [(True, "data.root", f"with data={option}: choose data=image_folder, csv or coco for your own files")]
