"""Notices image files that the default settings would serve badly."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from runner.data.images import UnreadableImage, brightest_of_sixteen_bits, upright_size
from runner.data.stores import ImageFile, Store
from runner.errors import Problem

T = TypeVar("T")

_SAMPLES = 64
_LONG = 2.0  # From this aspect ratio on, a square crop loses over half of an image.


def long_images(store: Store) -> list[Problem]:
    ratios = [max(size) / min(size) for size in _sampled(store, upright_size)]
    if not ratios or np.median(ratios) <= _LONG:
        return []
    message = (
        f"Most images are {np.median(ratios):.1f} times as long as they are wide, so a square crop shows the model "
        "only their middle. data.resize=squash or data.resize=pad keeps all of each."
    )
    return [Problem("warning", message)]


def dark_images(store: Store | None) -> list[Problem]:
    if store is None or store.white:
        return []
    brightest = max(filter(None, _sampled(store, brightest_of_sixteen_bits)), default=0)
    if not 0 < brightest < 2**14:
        return []
    bits = max(8, brightest.bit_length())
    message = (
        f"The 16-bit images reach only {brightest:,} of 65,535, so the model sees them nearly black. If they hold "
        f"{bits}-bit data, set data.pixel_max={2**bits - 1}."
    )
    return [Problem("warning", message)]


def _sampled(store: Store, measure: Callable[[ImageFile], T]) -> list[T]:
    found = []
    for index in range(0, len(store), 1 + len(store) // _SAMPLES):
        with suppress(UnreadableImage):  # The checks report it.
            found.append(measure(store.file(index)))
    return found
