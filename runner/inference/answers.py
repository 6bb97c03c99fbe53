"""Runs a trained model on files and their frames, and gives its answer for each picture in order."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from runner.data.checks import damaged_images
from runner.data.depth import clipping, mixed_depths
from runner.data.frames import Frame, has_frames, is_video_name, read_frames
from runner.data.images import UnreadableImage
from runner.data.preprocessing import Preprocessing
from runner.data.stores import ImageFile, ListStore
from runner.errors import RunError, UserError
from runner.inference.evaluate import preprocessing_for
from runner.inference.load import Trained
from runner.machine import in_threads
from runner.packed import Names
from runner.tasks.builtin import require_builtin
from runner.tasks.kinds import unlabelled_split
from runner.training.evaluation import predictions_of

log = logging.getLogger(__name__)

_FRAMES_AT_ONCE, _BYTES_AT_ONCE = 128, 2**27
_SKIPPING = "--skip-unreadable leaves out such files."

_Result = tuple[dict[str, Any], float | None]  # an image's record and its uncertainty


@dataclass(frozen=True)
class Answer:
    index: int  # that of the input
    image: ImageFile
    record: dict[str, Any]
    uncertainty: float | None = None
    frame: Frame | None = None
    is_error: bool = False  # The input is skipped, and the record says why.

    @property
    def frame_cells(self) -> dict[str, Any]:
        """The frame's number and time, or nothing for a still image."""
        return {"frame": self.frame.number, "time": self.frame.time} if self.frame else {}


class Answers:
    """Examines the inputs when it is made, and runs the model when it is iterated over."""

    def __init__(
        self, trained: Trained, store: ListStore, context: dict[str, Any], every: int, skips: bool, ranks: bool
    ) -> None:
        """It `skips` unreadable files or else refuses them, and gives uncertainties if it `ranks`."""
        self._trained, self._store, self._context = trained, store, context
        self._every, self._skips, self._ranks = every, skips, ranks
        self._preprocessing: Preprocessing | None = None
        store.levels = trained.levels
        for problem in mixed_depths(store, "the images") + clipping(store, "the images"):
            problem.log(log)
        marks = in_threads(lambda index: has_frames(store.file(index)), range(len(store)))
        self.clips = {index for index, has_several in enumerate(marks) if has_several}
        self._damaged = self._find_damaged()
        if every > 1 and not self.clips:
            log.info("--every has no effect, since no file has several frames.")

    def __iter__(self) -> Generator[Answer, None, None]:
        store, others = self._store, self.clips.union(self._damaged)
        stills = store.take(index for index in range(len(store)) if index not in others) if others else store
        clips = len(self.clips.difference(self._damaged))
        log.info(f"Predicting on {len(stills):,} image(s){f' and the frames of {clips:,} file(s)' if clips else ''}.")
        with closing(self._results(self._trained, stills)) as results:
            for index in range(len(store)):
                if index in self._damaged:
                    yield Answer(index, store.file(index), {"error": self._damaged[index]}, is_error=True)
                elif index in self.clips:
                    yield from self._of_clip(index)
                else:
                    yield Answer(index, store.file(index), *next(results))

    def _find_damaged(self) -> dict[int, str]:
        """Returns the reason for each image that is skipped. A video's damage shows only as it is read."""
        store = self._store
        videos = {index for index in self.clips if is_video_name(store.names[index])}
        places = np.setdiff1d(np.arange(len(store)), list(videos))
        found = damaged_images(store.take(places) if videos else store, thorough=self._skips)
        damaged = {int(places[index]): reason for index, reason in found.items()}
        if damaged and not self._skips:
            advice = f"--skip-unreadable leaves out the {len(damaged)} unreadable file(s)."
            raise UserError("\n".join([*list(damaged.values())[:10], advice]))
        if damaged:
            log.info("\n".join([f"{len(damaged)} unreadable file(s) are skipped:", *damaged.values()]))
        return damaged

    def _of_clip(self, index: int) -> Iterator[Answer]:
        file, levels = self._store.file(index), self._store.levels
        # The frames are decoded already, and loader processes would start anew for each few.
        trained = replace(self._trained, config=self._trained.config.with_values({"data.workers": 0}))
        try:
            for frames in _in_groups(read_frames(file, self._every, levels)):
                blobs = {place: frame.image for place, frame in enumerate(frames)}
                store = ListStore(Names(blob.name for blob in blobs.values()), blobs)
                store.levels = levels
                with closing(self._results(trained, store)) as results:
                    for frame, result in zip(frames, results, strict=True):
                        yield Answer(index, frame.image, *result, frame)
        except UnreadableImage as error:
            if not self._skips:
                raise UserError(f"{error} {_SKIPPING}") from error
            log.info(f"{error} The rest of it is skipped.")
            yield Answer(index, file, {"error": str(error)}, is_error=True)

    def _results(self, trained: Trained, store: ListStore) -> Generator[_Result, None, None]:
        """Yields each image's result. Before it raises for a damaged image, it yields those of all images before it."""
        task, done = trained.task, 0
        split = unlabelled_split(store, trained.preprocessing, trained.classes)
        self._preprocessing = self._preprocessing or preprocessing_for(trained, split)
        with trained.running(split, self._preprocessing) as batches:
            try:
                for batch in predictions_of(trained.model, task, batches, trained.precision, trained.place.world):
                    for record, uncertainty in self._of_batch(batch):
                        if record is None:
                            raise RunError(f"The model's output is not finite for {store.names[done]}.")
                        done += 1
                        yield record, uncertainty
                return
            except UnreadableImage as error:  # Its damage did not show before it was decoded.
                failure, rest = error, np.arange(done, min(done + batches.batch_size, len(store)))
        before = rest[: min(damaged_images(store.take(rest), thorough=True), default=0)]
        if len(before):
            yield from self._results(trained, store.take(before))
        raise UserError(f"{failure} {_SKIPPING}")

    def _of_batch(self, batch: Any) -> Iterator[tuple[dict[str, Any] | None, float | None]]:
        task = self._trained.task
        records = task.prediction_records(batch, self._context)
        if not self._ranks:
            return ((record, None) for record in records)
        return zip(records, require_builtin(task, "--unsure").uncertainties(batch, self._context), strict=True)


def _in_groups(frames: Generator[Frame, None, None]) -> Iterator[list[Frame]]:
    """Yields the frames a few at a time, so that memory stays flat. Those before any damage are yielded too."""
    group, size = list[Frame](), 0
    with closing(frames):
        try:
            for frame in frames:
                group.append(frame)
                size += len(frame.image.content)
                if len(group) == _FRAMES_AT_ONCE or size >= _BYTES_AT_ONCE:
                    yield group
                    group, size = [], 0
        except UnreadableImage:
            if group:
                yield group
            raise
    if group:
        yield group
