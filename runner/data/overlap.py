"""Notices that weights are about to be scored on images that they were trained on."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.data.assembly import Data
from runner.errors import some

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PastTraining:
    origin: object
    description: dict[str, Any]  # of the data, from a checkpoint
    images: bytes | None  # their content keys; None for a run of version 0.1.0, or a checkpoint without its run
    same_place: bool  # that data lay where today's does

    def warn_of_overlap(self, data: Data) -> None:
        for name, keys in data.content_keys.items():
            if name == "train" or data.fingerprints[name] == self.description["fingerprint"].get(name):
                continue
            if self.images is not None:
                if len(seen := np.flatnonzero(np.isin(keys, np.frombuffer(self.images, ">u8")))):
                    names = [data.splits[name].name(index) for index in seen[:3]] + [""] * (len(seen) - 3)
                    log.warning(
                        f"{len(seen):,} of the {len(keys):,} {name} images were training images of {self.origin}, so "
                        f"the {name} score is too high: {some(names, 3)}."
                    )
            elif self._may_be_the_same(data):
                log.warning(
                    f"The {name} images are not those of {self.origin}, which has no list of its training images. If "
                    f"it was trained on some of them, the {name} score is too high."
                )

    def _may_be_the_same(self, data: Data) -> bool:
        counts, images = self.description["images"], sum(map(len, data.splits.values()))
        return (
            self.same_place or images == sum(counts.values()) or (len(data.splits) == 1 and images >= counts["train"])
        )


def trained_images(data: Data, past: PastTraining | None) -> bytes:
    """The content keys of all that the weights will have been trained on."""
    earlier = np.frombuffer((past and past.images) or b"", ">u8")
    return np.union1d(earlier, data.content_keys.get("train", earlier)).astype(">u8").tobytes()
