"""Finds what would make a score wrong or stop a run late: damaged images."""

from collections.abc import Callable

from runner.data.images import UnreadableImage, size_mismatch, verify
from runner.data.stores import Store
from runner.machine import in_threads

# A larger split is only sampled at the start of training. `runner check` reads all of it.
QUICK_CHECK_FILES = 20_000


def damaged_images(
    store: Store, thorough: bool, stated_size: Callable[[int], tuple[int, int] | None] = lambda index: None
) -> dict[int, str]:
    """Returns the reason for each image that cannot be used, by its index."""

    def examine(index: int) -> str | None:
        file, stated = store.file(index), stated_size(index)
        try:
            size = verify(file, thorough, store.levels)
        except UnreadableImage as error:
            return str(error)
        return size_mismatch(file, size, stated) if stated else None

    indices = range(0, len(store), 1 if thorough else 1 + max(0, len(store) - 1) // QUICK_CHECK_FILES)
    return {index: reason for index, reason in zip(indices, in_threads(examine, indices), strict=True) if reason}
