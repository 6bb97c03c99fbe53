"""Finds what would make a score wrong or stop a run late: images that are damaged, dark or long."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from runner.data.images import UnreadableImage, brightest_of_sixteen_bits, size_mismatch, upright_size, verify
from runner.data.stores import ImageFile, Store
from runner.errors import Problem
from runner.machine import in_threads

T = TypeVar("T")

# A larger split is only sampled at the start of training. `runner check` reads all of it.
QUICK_CHECK_FILES = 20_000
_SAMPLES = 64
_LONG = 2.0  # From this aspect ratio on, a square crop loses over half of an image.


def damaged_images(
    store: Store, thorough: bool, stated_size: Callable[[int], tuple[int, int] | None] = lambda index: None
) -> dict[int, str]:
    """Returns the reason for each image that cannot be used, by its index."""

    def examine(index: int) -> str | None:
        file, stated = store.file(index), stated_size(index)
        try:
            size = verify(file, thorough)
        except UnreadableImage as error:
            return str(error)
        return size_mismatch(file, size, stated) if stated else None

    indices = range(0, len(store), 1 if thorough else 1 + max(0, len(store) - 1) // QUICK_CHECK_FILES)
    return {index: reason for index, reason in zip(indices, in_threads(examine, indices), strict=True) if reason}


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
