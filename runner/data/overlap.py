"""Keeps the images that weights were trained on out of their scores."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from runner.data.assembly import Data
from runner.data.leaks import copies_of, named
from runner.data.likeness import SIGNATURE
from runner.errors import UserError
from runner.storage.records import DataDescription, LeftOut

log = logging.getLogger(__name__)

_OR_ALIKE = "or strict copies of them, or in their groups (data.group_column)"
_UNKNOWN = 0  # In a list of content keys, this means that the weights have also seen images that it lacks.


@dataclass(frozen=True)
class PastTraining:
    origin: object
    description: DataDescription
    images: bytes | None  # the content and group keys of its training images, if its run is at hand and lists them
    signatures: bytes | None  # what those images look like, if its run looked for near copies
    same_place: bool  # That data lay where today's does.
    is_whole: bool  # Its training set is all that the weights have seen.
    same_rules: bool  # It kept leaks out of its scores as today's settings do.

    @cached_property
    def keys(self) -> np.ndarray:
        return np.frombuffer(self.images or bytes(8), ">u8")

    @cached_property
    def looks(self) -> np.ndarray:
        content = self.signatures or b""
        return np.frombuffer(content, SIGNATURE, len(content) // SIGNATURE.itemsize)

    def unseen(self, data: Data) -> Data:
        """Returns the data without the scored images that were trained on, or warns of them if it keeps leaks."""
        splits, left_out = dict(data.splits), {}
        for name in [name for name in data.content_keys if name != "train"]:
            if not (seen := self.seen(data, name)).any():
                continue
            split = splits[name]
            what = f"{seen.sum():,} of the {len(split):,} {name} images were training images of {self.origin}"
            if not data.drops_leaks:
                log.warning(f"{what}, so the {name} score is too high: {named(split, seen)}.")
                continue
            if seen.all():
                raise UserError(
                    f"{what}, {_OR_ALIKE}, so none is left to score. Give images that it has not seen, "
                    "or set data.drop_leaks=false to score these all the same."
                )
            log.info(f"{what}, {_OR_ALIKE}, so the score leaves them out: {named(split, seen)}.")
            splits[name] = split.take(np.flatnonzero(~seen))
            left_out[name] = LeftOut(data.fingerprints[name], np.packbits(seen).tobytes().hex())
        return replace(data, splits=splits, left_out=left_out) if left_out else data

    def seen(self, data: Data, name: str) -> np.ndarray:
        """Marks the images of that split which were trained on, or belong with such images."""
        keys, store = data.content_keys[name], data.splits[name].store
        if self.same_rules and data.fingerprints[name] == self.description.as_read.get(name):
            # The same images leave as then, although what they were compared with may be gone.
            record = self.description.left_out.get(name)
            marks = np.frombuffer(bytes.fromhex(record.marks) if record else bytes(len(keys)), np.uint8)
            return np.unpackbits(marks, count=len(keys)).astype(bool)
        seen = np.isin(keys, self.keys)
        if data.search and store and len(self.looks):
            chains = data.search.chains(np.concatenate([data.search.signatures(store), self.looks]))
            seen |= copies_of(chains, np.arange(chains.shape[1]) >= len(keys))[: len(keys)]
        if data.drops_leaks and store and store.group_keys is not None:
            seen |= np.isin(store.group_keys, self.keys[self.keys != _UNKNOWN])
        if data.drops_leaks and (groups := data.splits[name].groups) is not None:
            seen = np.isin(groups, groups[seen])  # One image of a patient gives away the others.
        if _UNKNOWN in self.keys and data.fingerprints[name] != self.description.as_read.get(name):
            self._doubt_the_unlisted(name, data.drops_leaks)
        return seen

    def _doubt_the_unlisted(self, name: str, drops_leaks: bool) -> None:
        """Refuses another split of the weights' own data. Of other data, as little is known as of published weights."""
        unlisted = f"{self.origin} has no full list of its training images"
        if self.images is not None or not self.same_place:
            log.info(f"{unlisted}, so the {name} images could not be compared with all of them.")
            return
        message = (
            f"{unlisted}, and had other {name} images from this data, so it was probably trained on some of these."
        )
        if drops_leaks:
            raise UserError(f"{message} Give its whole run folder, or set data.drop_leaks=false to score them anyway.")
        log.warning(message)


def trained_images(data: Data, past: PastTraining | None) -> tuple[bytes, bytes]:
    """Returns the content and group keys and the signatures of all that the weights will have been trained on."""
    inherited = np.empty(0, dtype=np.uint64)
    same = past is not None and past.description.fingerprint["train"] == data.fingerprints["train"]
    if past and (past.images or not (same and past.is_whole)):  # Otherwise today's training set is the missing list.
        inherited = past.keys
    keys = np.union1d(inherited, data.content_keys.get("train", inherited))
    looks, store = past.looks if past else np.empty(0, SIGNATURE), data.splits["train"].store
    if store and store.group_keys is not None:
        keys = np.union1d(keys, store.group_keys[store.group_keys != 0])
    if data.search and store:
        looks = np.union1d(looks, data.search.signatures(store))
    return keys.astype(">u8").tobytes(), looks.tobytes()
