"""Finds the values of 16-bit images that are black and white. Few cameras use all 65,536, and the model gets 256."""

from contextlib import suppress

from runner.data.images import Levels, UnreadableImage, sixteen_bit_range
from runner.data.splits import Implied, Source
from runner.data.stores import Store
from runner.errors import Problem, UserError
from runner.machine import in_threads

_PROBED, _MEASURED = 64, 2000  # If any of the few images is deep, the many are read.


def levels_of(pixel_min: int | None, pixel_max: int | None) -> Levels | None:
    if not pixel_min and pixel_max is None:
        return None
    black, white = pixel_min or 0, pixel_max or 65535
    if black >= white:
        raise UserError(f"data.pixel_min={black} must be below data.pixel_max={white}.")
    return black, white


def set_levels(source: Source, pixel_min: int | None, pixel_max: int | str | None, problems: list[Problem]) -> Implied:
    """Tells every split how to scale 16-bit images, and returns the values that it found for open keys.

    It measures the training images before any is held out, so that all folds get the same range.
    """
    implied: Implied = {}
    if isinstance(pixel_max, str):
        train, pixel_max = source.splits.get("train"), None
        reason = "The training images have 8 bits."
        if train and train.store and (found := _measured(train.store)):
            black, pixel_max = _widened(*found)
            pixel_min = black if pixel_min is None else pixel_min
            reason = f"The 16-bit training images have values from {found[0]:,} to {found[1]:,}"
            message = f"{reason}, so {pixel_min:,} is black and {pixel_max:,} white (data.pixel_min, data.pixel_max)."
            problems.append(Problem("info", message))
            reason += "."
        implied = {"data.pixel_min": (pixel_min, reason), "data.pixel_max": (pixel_max, reason)}
    for split in source.splits.values():
        if split.store:
            split.store.levels = levels_of(pixel_min, pixel_max)
    return implied


def _measured(store: Store) -> Levels | None:
    """Returns the lowest and the highest value of evenly spaced 16-bit images, or None if there are none."""

    def range_of(index: int) -> Levels | None:
        with suppress(UnreadableImage):  # The checks report it.
            return sixteen_bit_range(store.file(index))
        return None

    def ranges(count: int) -> list[Levels]:
        return list(filter(None, in_threads(range_of, range(0, len(store), 1 + (len(store) - 1) // count))))

    if not (found := ranges(_PROBED)):
        return None
    found += ranges(_MEASURED)
    return min(low for low, _ in found), max(high for _, high in found)


def _widened(low: int, high: int) -> Levels:
    """Rounds a range outwards in steps of about an eighth. It then has room for new images, and seldom moves."""
    step = max(32, 2 ** (high - low).bit_length() // 8)
    return low // step * step, (high // step + 1) * step - 1
