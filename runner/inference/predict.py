"""Runs a trained model on image files."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner import build
from runner.coco.reading import parse_coco
from runner.data.checks import damaged_images
from runner.data.images import read_image, upright_size
from runner.data.listing import DRAWN, is_image_name, walk_files
from runner.data.objects import ObjectSplit
from runner.data.photos import PhotoSplit
from runner.data.splits import Split
from runner.errors import RunError, UserError, some
from runner.inference.load import Trained
from runner.packed import Names
from runner.storage.files import write_atomically, write_csv
from runner.tasks.classification import Classification
from runner.tasks.detection import Detection
from runner.tasks.drawing import draw_label, draw_objects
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
    trained: Trained, files: list[str], skip_unreadable: bool = False, min_score: float = 0
) -> list[Prediction]:
    if trained.preprocessing.kind == "none" or not isinstance(trained.task, Classification | Detection):
        raise UserError(
            "This run has a dataset or task of your own, so the runner does not know how to prepare files for it. "
            "In Python, runner.load(RUN, trust=True).model is the trained module."
        )
    photos = PhotoSplit(Path(), Names(files), np.zeros(len(files), dtype=np.int64), trained.classes)
    if damaged := damaged_images(photos, thorough=skip_unreadable):
        if not skip_unreadable:
            raise UserError(
                "\n".join(
                    [
                        *list(damaged.values())[:10],
                        f"--skip-unreadable leaves out the {len(damaged)} unreadable file(s).",
                    ]
                )
            )
        log.warning("\n".join([f"{len(damaged)} unreadable file(s) are skipped:", *damaged.values()]))
        readable = [index for index in range(len(files)) if index not in damaged]
        files, photos = [files[index] for index in readable], photos.take(np.array(readable, dtype=np.int64))

    detecting = isinstance(trained.task, Detection)
    split = _without_objects(files) if detecting else photos
    batches = build.build_eval_batches(trained.config, split, trained.preprocessing, trained.task, trained.place)
    answers: list[Prediction] = []
    log.info(f"Predicting on {len(files):,} image(s).")
    with trained.running(), progress_bar(len(files)) as bar:
        for batch in predictions_of(trained.model, trained.task, batches, trained.precision, trained.place.world):
            if detecting:
                found = (
                    image.records(trained.classes, trained.checkpoint["class_details"]["category_ids"])
                    for image in batch
                )
                answers += [{"detections": [one for one in objects if one["score"] >= min_score]} for objects in found]
            elif (batch.predicted < 0).any():
                raise RunError(
                    f"The model's output is not finite for {files[len(answers) + batch.predicted.argmin()]}."
                )
            else:
                pairs = zip(batch.predicted.tolist(), batch.confidence.tolist(), strict=True)
                answers += [{"label": trained.classes[label], "score": score} for label, score in pairs]
            bar.update(bar.task_ids[0], completed=len(answers))
    return [{"file": file} | answer for file, answer in zip(files, answers, strict=True)]


def _without_objects(files: list[str]) -> Split:
    sizes = (upright_size(Path(file)) for file in files)
    images = [{"id": index, "width": width, "height": height} for index, (width, height) in enumerate(sizes)]
    return ObjectSplit(parse_coco({"images": images, "categories": []}, "images").annotations, Path(), Names(files))


def as_rows(predictions: list[Prediction]) -> tuple[list[str], list[dict[str, Any]]]:
    """A table with a row for each object. An image with none keeps one row, with empty cells."""
    if not predictions or "detections" not in predictions[0]:
        return ["file", "label", "score"], predictions
    sides = ["x", "y", "width", "height"]
    rows = [
        {"file": image["file"]} | found | dict(zip(sides, found.get("bbox", ()), strict=False))
        for image in predictions
        for found in image["detections"] or [{}]
    ]
    return ["file", "label", "category_id", "score", *sides], rows


def write_predictions(predictions: list[Prediction], out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    if out.suffix.lower() == ".csv":
        write_csv(out, *as_rows(predictions))
    else:
        write_atomically(out, json.dumps(predictions).encode() + b"\n")


def draw_predictions(trained: Trained, predictions: list[Prediction], folder: Path, min_score: float | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    skeleton = trained.checkpoint["class_details"].get("skeleton", ())
    used: dict[str, int] = {}
    for prediction in predictions:
        image = read_image(Path(prediction["file"]))
        if "detections" in prediction:
            picture = draw_objects(image, prediction["detections"], skeleton, min_score)
        else:
            picture = draw_label(image, prediction["label"], prediction["score"])
        stem = file_stem(Path(prediction["file"]).stem)
        count = used[stem.casefold()] = used.get(stem.casefold(), 0) + 1
        picture.save(folder / f"{stem}{f'~{count}' if count > 1 else ''}{DRAWN}", quality=90)
