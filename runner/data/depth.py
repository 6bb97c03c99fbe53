"""Finds the values of deep images that are black and white. Few cameras fill 16 or 32 bits, and the model gets 8."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from runner.data.images import Levels, UnreadableImage, core_range_of, deep_values, range_of
from runner.data.splits import Implied, Source
from runner.data.stores import Store
from runner.errors import Problem, UserError, are_many
from runner.machine import in_threads

T = TypeVar("T")

_PROBED, _MEASURED = 64, 2000  # If any of the few images is deep, the many are read.
_ANOTHER_SCALE = 0.9  # Even a narrow window on a scan clips a smaller fraction of its pixels.


def levels_of(pixel_min: float | None, pixel_max: float | None) -> Levels | None:
    if not pixel_min and pixel_max is None:
        return None
    black, white = pixel_min or 0, 65535 if pixel_max is None else pixel_max
    if black >= white:
        raise UserError(f"data.pixel_min={black} must be below data.pixel_max={white}.")
    return black, white


def set_levels(
    source: Source, pixel_min: float | None, pixel_max: float | str | None, problems: list[Problem]
) -> Implied:
    """Tells every split how to scale deep images, and returns the values that it found for open keys.

    It measures the training images before any is held out, so that all folds get the same range.
    """
    implied: Implied = {}
    if isinstance(pixel_max, str):
        train, pixel_max = source.splits.get("train"), None
        reason = "The training images have 8 bits."
        if train and train.store and (ranges := _sampled(train.store, lambda v: (range_of(v), core_range_of(v)))):
            low, high = _without_strays(ranges, problems)
            black, pixel_max = _widened(low, high)
            pixel_min = black if pixel_min is None else pixel_min
            reason = f"The training images have over 8 bits, and values from {low:,g} to {high:,g}"
            message = f"{reason}, so {pixel_min:,g} is black and {pixel_max:,g} white (data.pixel_min, data.pixel_max)."
            problems.append(Problem("info", message))
            reason += "."
        implied = {"data.pixel_min": (pixel_min, reason), "data.pixel_max": (pixel_max, reason)}
    for split in source.splits.values():
        if split.store:
            split.store.levels = levels_of(pixel_min, pixel_max)
    return implied


def _without_strays(ranges: list[tuple[Levels, Levels]], problems: list[Problem]) -> Levels:
    """Takes each image's whole range and that of its core. Stray values count unless they would flatten the rest."""
    lows, highs = [whole[0] for whole, _ in ranges], [whole[1] for whole, _ in ranges]
    cores = [core for _, core in ranges]
    cores = [core for core in cores if core[0] < core[1]] or cores  # A blank image may be all stray.
    low, high = min(core[0] for core in cores), max(core[1] for core in cores)
    if max(highs) - min(lows) <= 2 * (high - low):
        return min(lows), max(highs)
    message = f"A few values from {min(lows):,g} to {max(highs):,g} lie far from all others, and are clipped."
    # Clipping loses nothing of one mark such as -9999, but it does of spots whose brightness varies.
    strays = [value for value in lows if value < low], [value for value in highs if value > high]
    if any(len(set(side)) > 1 and are_many(len(side), len(ranges)) for side in strays):
        problems.append(Problem("warning", f"{message} If their size matters, set data.pixel_min and data.pixel_max."))
    else:
        problems.append(Problem("info", message))
    return low, high


def mixed_depths(store: Store, what: str) -> list[Problem]:
    """Says if a run on deep images meets 8-bit ones, which the range cannot apply to. Most of them make a warning."""

    def is_shallow(index: int) -> bool:
        with suppress(UnreadableImage):  # The checks report it.
            return deep_values(store.file(index)) is None
        return False

    if not store.levels:
        return []
    marks = list(in_threads(is_shallow, _spaced(store, _PROBED)))
    if not any(marks):
        return []
    message = (
        f"Of {what}, {sum(marks) / len(marks):.0%} have 8 bits, although the run is for deep ones. They fit only if "
        f"they were scaled from {store.levels[0]:,g} to {store.levels[1]:,g}, so give the originals if you can."
    )
    return [Problem("warning" if 2 * sum(marks) > len(marks) else "info", message)]


def clipping(store: Store, what: str) -> list[Problem]:
    """Says how much of the deep images lies outside the range. It is a warning if hardly anything is left."""
    if not store.levels:
        return []
    black, white = store.levels
    fractions = _sampled(store, lambda values: float(np.mean((values < black) | (values > white))))
    if not any(fractions):
        return []
    fraction = sum(fractions) / len(fractions)
    message = (
        f"In {what}, {100 * fraction:.3g}% of the values lie outside the run's range of {black:,g} to {white:,g} "
        "(data.pixel_min, data.pixel_max), and are clipped to it."
    )
    if fraction < _ANOTHER_SCALE:
        return [Problem("info", message)]
    return [Problem("warning", f"{message} They seem to have another scale than the training images.")]


def _sampled(store: Store, measure: Callable[[np.ndarray], T]) -> list[T]:
    """Measures the values of evenly spaced images, and passes over those that are not deep."""

    def of_image(index: int) -> T | None:
        with suppress(UnreadableImage):  # The checks report it.
            if (values := deep_values(store.file(index))) is not None:
                return measure(values)
        return None

    def of_images(count: int) -> list[T]:
        return [found for found in in_threads(of_image, _spaced(store, count)) if found is not None]

    found = of_images(_PROBED)
    return found + of_images(_MEASURED) if found and len(store) > _PROBED else found


def _spaced(store: Store, count: int) -> range:
    return range(0, len(store), 1 + max(0, len(store) - 1) // count)


def _widened(low: float, high: float) -> Levels:
    """Rounds a range outwards in steps of about an eighth. It then has room for new images, and seldom moves."""
    if isinstance(low, int) and isinstance(high, int):
        step = max(32, 2 ** (high - low).bit_length() // 8)
        return low // step * step, (high // step + 1) * step - 1
    fine = 2.0 ** math.ceil(math.log2(high - low or 1)) / 8
    black = math.floor(low / fine) * fine
    return black, max(black + fine, math.ceil(high / fine) * fine)
