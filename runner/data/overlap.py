"""Notices that weights are about to be scored on images that they were trained on."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from runner.data.assembly import Data, some_of
from runner.storage.records import DataDescription

log = logging.getLogger(__name__)

_UNKNOWN = 0  # In a list of content keys, this means that the weights have also seen images that it lacks.


@dataclass(frozen=True)
class PastTraining:
    origin: object
    description: DataDescription
    images: bytes | None  # the content keys of its training images, if its run is at hand and lists them
    same_place: bool  # That data lay where today's does.
    is_whole: bool  # Its training set is all that the weights have seen.

    @cached_property
    def keys(self) -> np.ndarray:
        return np.frombuffer(self.images or bytes(8), ">u8")

    def warn_of_overlap(self, data: Data) -> None:
        for name, keys in data.content_keys.items():
            if name == "train" or data.fingerprints[name] == self.description.fingerprint.get(name):
                continue
            if len(seen := np.flatnonzero(np.isin(keys, self.keys))):
                names = [data.splits[name].name(index) for index in seen[:3]]
                log.warning(
                    f"{len(seen):,} of the {len(keys):,} {name} images were training images of {self.origin}, so the "
                    f"{name} score is too high: {some_of(names, len(seen))}."
                )
            elif _UNKNOWN in self.keys and (self.images is not None or self._may_be_the_same(data)):
                log.warning(
                    f"{self.origin} had other {name} images, and has no full list of its training images. "
                    f"If it was trained on some of these, the {name} score is too high."
                )

    def _may_be_the_same(self, data: Data) -> bool:
        counts, images = self.description.images, sum(map(len, data.splits.values()))
        return (
            self.same_place or images == sum(counts.values()) or (len(data.splits) == 1 and images >= counts["train"])
        )


def trained_images(data: Data, past: PastTraining | None) -> bytes:
    """Returns the content keys of all that the weights will have been trained on."""
    inherited = np.empty(0, dtype=np.uint64)
    same = past and past.description.fingerprint["train"] == data.fingerprints["train"]
    if past and (past.images or not (same and past.is_whole)):  # Otherwise today's training set is the missing list.
        inherited = past.keys
    return np.union1d(inherited, data.content_keys.get("train", inherited)).astype(">u8").tobytes()
