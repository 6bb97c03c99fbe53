"""Draws the contact sheets of `check --draw`: the labelled images, and batches as the model gets them."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from runner.data.listing import SHEET
from runner.data.preprocessing import Preprocessing, View
from runner.data.splits import Split
from runner.errors import UserError
from runner.seeds import derive, seed_globals
from runner.setup import Experiment
from runner.tasks.builtin import require_shipped
from runner.tasks.drawing import contact_sheet
from runner.tasks.review import as_jpeg
from runner.text import file_stem

log = logging.getLogger(__name__)

_CLASSES, _BATCHES = 100, 3
_Tiles = list[tuple[Image, str]]


def sheets_in(folder: Path) -> list[Path]:
    """Returns the files that new sheets could replace. Their exact names are not known until the data is read."""
    return sorted(file for kind in ("class", "augmented") for file in folder.glob(f"{kind}-[0-9]*{SHEET}"))


def draw_sheets(experiment: Experiment) -> dict[str, bytes]:
    """Returns each sheet as a JPEG, by the name of its file."""
    train = experiment.data.splits["train"]
    if train.label_kind is None:
        raise UserError("--draw cannot show a dataset of your own, because the runner does not know its images.")
    count, files = 12 if train.label_kind == "objects" else 32, {}
    for name, title, tiles in itertools.chain(
        _class_sheets(experiment, train, count), _batch_sheets(experiment, count)
    ):
        files[f"{name}{SHEET}"] = as_jpeg(contact_sheet(title, tiles, columns=4 if count == 12 else 8), quality=88)
    return files


def _class_sheets(experiment: Experiment, train: Split, count: int) -> Iterator[tuple[str, str, _Tiles]]:
    """Yields each class's file name, title and tiles. The tiles are whole, unaugmented, evenly spaced images."""
    members: dict[int, list[int]] = {}
    for index, labels in enumerate(train.labels()):
        for label in set(np.atleast_1d(labels).tolist()):
            members.setdefault(label, []).append(index)
    if len(members) > _CLASSES:
        log.warning(f"Only the first {_CLASSES} of the {len(members):,} classes are drawn.")
    objects = train.dataset(View(experiment.preprocessing, training=True)) if train.label_kind == "objects" else None
    for label, own in sorted(members.items())[:_CLASSES]:
        chosen = own[:: max(1, len(own) // count)][:count]
        if objects:
            tiles = _drawn(experiment, *zip(*(objects[index] for index in chosen), strict=True))
        else:
            pictures = [train.picture(index, 256) for index in chosen]  # type: ignore[attr-defined]
            tiles = _drawn(experiment, pictures, torch.from_numpy(train.targets[chosen]))  # type: ignore[attr-defined]
        name, is_multilabel = experiment.data.classes[label], train.label_kind == "tags"
        named = [
            (picture, f"{train.name(i)}\n{text if is_multilabel else ''}")
            for i, (picture, text) in zip(chosen, tiles, strict=True)
        ]
        yield f"class-{label}-{file_stem(name)}", f"{name}: {len(chosen)} of {len(own):,} training images", named


def _batch_sheets(experiment: Experiment, count: int) -> Iterator[tuple[str, str, _Tiles]]:
    """Yields the file name, title and tiles of a few sheets of augmented training images."""

    def tiles(batches: Iterator[Any]) -> Iterator[tuple[Image, str]]:
        for images, labels in batches:
            pixels = [_as_pixels(image, experiment.preprocessing) for image in images[:count]]
            yield from _drawn(experiment, pixels, labels[:count])

    seed_globals(derive(experiment.config.seed, "sheets"))
    with closing(experiment.train_batches.from_step(0, in_process=True)) as steps:
        drawn = tiles(experiment.state.task.augment(batch, 0) for step in steps for batch in step)
        for number in range(1, _BATCHES + 1):
            if sheet := list(itertools.islice(drawn, count)):
                yield f"augmented-{number}", "Training batches, as the model gets them", sheet


def _drawn(experiment: Experiment, images: Any, labels: Any) -> _Tiles:
    task = require_shipped(experiment.state.task, "--draw")
    return task.draw_batch(images, labels, {"classes": experiment.data.classes})


def _as_pixels(image: torch.Tensor, prep: Preprocessing) -> torch.Tensor:
    """Returns a model's input as a uint8 image, with any normalisation undone."""
    image = image.cpu()
    if prep.kind != "detection":
        image = image * torch.tensor(prep.std).view(-1, 1, 1) + torch.tensor(prep.mean).view(-1, 1, 1)
    return (image * 255).round().clamp(0, 255).to(torch.uint8)
