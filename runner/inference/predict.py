"""Runs a trained model on image files."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner import build
from runner.data.assembly import Splitting
from runner.data.checks import damaged_images
from runner.data.images import read_image
from runner.data.listing import DRAWN, is_image_name, walk_files
from runner.data.stores import DiskStore, Store
from runner.data.unlabelled import unlabelled_split
from runner.errors import RunError, UserError, some
from runner.inference.load import Trained
from runner.packed import Names
from runner.storage.files import csv_bytes, write_atomically
from runner.tasks.task import Task
from runner.text import file_stem
from runner.training.display import progress_bar
from runner.training.evaluation import predictions_of

log = logging.getLogger(__name__)

Prediction = dict[str, Any]


def image_files(paths: Sequence[str | Path]) -> list[str]:
    files = []
    for path in map(os.path.expanduser, paths):
        if os.path.isdir(path):
            found = list(walk_files(path))
            inside = list(filter(is_image_name, found))
            if not inside:
                raise UserError(f"{path} holds no images.")
            if others := [name for name in found if not is_image_name(name)]:
                log.warning(
                    f"{len(others)} file(s) in {path} have no image extension, and are left out: {some(others)}. "
                    "A file that you name is read whatever its extension."
                )
            files += [os.path.join(path, name) for name in inside]
        elif os.path.exists(path):
            files.append(path)
        else:
            raise UserError(f"There is no file or folder {path}.")
    return list(dict.fromkeys(files))


def predict_files(
    trained: Trained, files: list[str], skip_unreadable: bool = False, min_score: float | None = None
) -> list[Prediction]:
    task = trained.task
    if trained.preprocessing.kind == "none":
        raise UserError(
            "This run has a dataset of your own, so the runner does not know how to prepare files for it. In Python, "
            "runner.load(RUN, trust=True).model is the trained module."
        )
    store = _readable(DiskStore(Path(), Names(files)), skip_unreadable)
    store.white = build.data_options(Splitting, trained.config).pixel_max
    split = unlabelled_split(store, trained.preprocessing, trained.classes)
    context = trained.context(min_score=min_score)
    predictions: list[Prediction] = []
    log.info(f"Predicting on {len(store):,} image(s).")
    with trained.running(split, trained.preprocessing) as batches, progress_bar(len(store)) as bar:
        for batch in predictions_of(trained.model, task, batches, trained.precision, trained.place.world):
            for record in task.prediction_records(batch, context):
                file = store.names[len(predictions)]
                if record is None:
                    raise RunError(f"The model's output is not finite for {file}.")
                predictions.append({"file": file} | record)
            bar.update(bar.task_ids[0], completed=len(predictions))
    return predictions


def _readable(store: Store, skip_unreadable: bool) -> Store:
    damaged = damaged_images(store, thorough=skip_unreadable)
    if damaged and not skip_unreadable:
        advice = f"--skip-unreadable leaves out the {len(damaged)} unreadable file(s)."
        raise UserError("\n".join([*list(damaged.values())[:10], advice]))
    if damaged:
        log.warning("\n".join([f"{len(damaged)} unreadable file(s) are skipped:", *damaged.values()]))
    return store.take(index for index in range(len(store)) if index not in damaged)


def as_rows(task: Task, predictions: list[Prediction]) -> tuple[list[str], list[dict[str, Any]]]:
    rows = [{"file": one["file"]} | row for one in predictions for row in task.prediction_rows(one)]
    return list(dict.fromkeys(["file", *(name for row in rows for name in row)])), rows


def write_predictions(task: Task, predictions: list[Prediction], out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    is_table = out.suffix.lower() == ".csv"
    write_atomically(
        out, csv_bytes(*as_rows(task, predictions)) if is_table else f"{json.dumps(predictions)}\n".encode()
    )


def draw_predictions(trained: Trained, predictions: list[Prediction], folder: Path, min_score: float | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    context = trained.context(min_score=min_score)
    used: dict[str, int] = {}
    white = build.data_options(Splitting, trained.config).pixel_max
    for prediction in predictions:
        picture = trained.task.draw_prediction(read_image(Path(prediction["file"]), white=white), prediction, context)
        stem = file_stem(Path(prediction["file"]).stem)
        count = used[stem.casefold()] = used.get(stem.casefold(), 0) + 1
        picture.convert("RGB").save(folder / f"{stem}{f'~{count}' if count > 1 else ''}{DRAWN}", quality=90)
