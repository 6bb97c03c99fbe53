"""Runs a trained model on images, and gives each one's result as soon as it is known."""

import logging
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.checks import damaged_images
from runner.data.depth import clipping, mixed_depths
from runner.data.images import UnreadableImage, read_image
from runner.data.listing import DRAWN
from runner.data.stores import ListStore
from runner.errors import RunError, UserError
from runner.inference.evaluate import calibrated
from runner.inference.load import Trained
from runner.inference.writing import Prediction, file_of_results
from runner.storage.outputs import require_writable
from runner.tasks.builtin import BuiltinTask, require_builtin
from runner.tasks.drawing import as_jpeg
from runner.tasks.kinds import unlabelled_split
from runner.text import file_stem
from runner.training.display import progress_bar
from runner.training.evaluation import predictions_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """The options of `predict`. Bad values are refused here, before any work is done."""

    min_score: float | None = None
    top_k: int | str | None = None
    skip_unreadable: bool = False
    out: Path | None = None
    draw: Path | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.min_score is not None and not (isinstance(self.min_score, int | float) and 0 <= self.min_score <= 1):
            raise UserError(f"--min-score is a score from 0 to 1, not {self.min_score!r}.")
        if self.top_k not in (None, "all") and not (str(self.top_k).isdecimal() and int(self.top_k or 0)):
            raise UserError(f"--top-k is a whole number of at least 1, or all, not {self.top_k!r}.")
        if self.out and self.out.suffix.lower() not in (".json", ".csv"):
            raise UserError(f"--out must name a .json or .csv file, not {self.out.name}.")
        if self.draw and self.draw.is_file():
            raise UserError(f"--draw must name a folder, but {self.draw} is a file.")
        for path, option in [(self.out, "--out"), (self.draw and self.draw / "picture", "--draw")]:
            if path:
                require_writable(path, option)


def predict(trained: Trained, store: ListStore, options: Options) -> Generator[Prediction, None, None]:
    """Yields one result for each image, in order. An image that is skipped has only its `file` and `error`."""
    if not trained.preprocessing.is_known:
        raise UserError(
            "This run has a dataset of your own, so the runner does not know how to prepare files for it. In Python, "
            "runner.load(RUN, trust=True).model is the trained module."
        )
    if options.top_k:
        count = len(trained.classes) if options.top_k == "all" else int(options.top_k)
        trained = replace(trained, task=require_builtin(trained.task, "--top-k").with_top(count))
    outputs = trained.outputs("predict", options.overwrite, store.names)
    pictures = list(_picture_names(store)) if options.draw else []
    outputs.check([options.out] if options.out else [])
    if options.draw:
        outputs.check(options.draw / name for name in pictures)
    if isinstance(trained.task, BuiltinTask) and trained.task.records_need_calibration and options.min_score is None:
        trained = calibrated(trained)
    context = trained.context(min_score=options.min_score)
    store.levels = trained.levels
    for problem in mixed_depths(store, "the images") + clipping(store, "the images"):
        problem.log(log)
    damaged = _damaged(store, options.skip_unreadable)
    readable = store.take(index for index in range(len(store)) if index not in damaged) if damaged else store
    log.info(f"Predicting on {len(readable):,} image(s).")
    with ExitStack() as stack:
        write = options.out and stack.enter_context(file_of_results(options.out, trained.task, outputs))
        records = stack.enter_context(closing(_records(trained, readable, context)))
        bar = stack.enter_context(progress_bar(len(store)))
        for index in range(len(store)):
            file = {"file": None if index in store.blobs else store.names[index]}
            if index in damaged:
                yield file | {"error": damaged[index]}
                continue
            if (record := next(records)) is None:
                raise RunError(f"The model's output is not finite for {store.names[index]}.")
            if write:
                write(file | record)
            if options.draw:
                image = read_image(store.file(index), levels=store.levels)
                picture = trained.task.draw_prediction(image, file | record, context)
                outputs.write({options.draw / pictures[index]: as_jpeg(picture, quality=90)}, durable=False)
            bar.advance(bar.task_ids[0])
            yield file | record


def _records(trained: Trained, store: Any, context: dict[str, Any]) -> Generator[dict[str, Any] | None, None, None]:
    """Yields each image's record. Before it raises for a damaged image, it yields those of all images before it."""
    task, done = trained.task, 0
    split = unlabelled_split(store, trained.preprocessing, trained.classes)
    with trained.running(split, trained.preprocessing) as batches:
        try:
            for batch in predictions_of(trained.model, task, batches, trained.precision, trained.place.world):
                records = task.prediction_records(batch, context)
                done += len(records)
                yield from records
            return
        except UnreadableImage as error:  # Its damage did not show before it was decoded.
            failure, rest = error, np.arange(done, min(done + batches.batch_size, len(store)))
    before = rest[: min(damaged_images(store.take(rest), thorough=True), default=0)]
    if len(before):
        yield from _records(trained, store.take(before), context)
    raise UserError(f"{failure} --skip-unreadable leaves out such files.")


def _damaged(store: ListStore, skip_unreadable: bool) -> dict[int, str]:
    damaged = damaged_images(store, thorough=skip_unreadable)
    if damaged and not skip_unreadable:
        advice = f"--skip-unreadable leaves out the {len(damaged)} unreadable file(s)."
        raise UserError("\n".join([*list(damaged.values())[:10], advice]))
    if damaged:
        log.info("\n".join([f"{len(damaged)} unreadable file(s) are skipped:", *damaged.values()]))
    return damaged


def _picture_names(store: ListStore) -> Iterator[str]:
    """Yields a name of its own for each image's drawing."""
    used: dict[str, int] = {}
    for index in range(len(store)):
        stem = file_stem(Path(store.names[index]).stem)
        count = used[stem.casefold()] = used.get(stem.casefold(), 0) + 1
        yield f"{stem}~{count}{DRAWN}" if count > 1 else f"{stem}{DRAWN}"
