"""Draws the contact sheets of `check --draw`: the labelled images, and batches as the model gets them."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from runner.data.listing import SHEET
from runner.data.preprocessing import Preprocessing
from runner.errors import UserError
from runner.seeds import derive, seed_globals
from runner.setup.experiment import Experiment
from runner.tasks.builtin import BuiltinTask, require_builtin
from runner.tasks.drawing import Captioned, as_jpeg, contact_sheet
from runner.text import file_stem

log = logging.getLogger(__name__)

_CLASSES, _BATCHES = 100, 3
_CLASS_GRID = (4, 8)
_Sheet = tuple[str, str, list[Captioned]]  # the file's name, the title and the pictures


def sheets_in(folder: Path) -> list[Path]:
    """Returns the files that new sheets could replace. Their exact names are not known until the data is read."""
    return sorted(file for kind in ("class", "augmented") for file in folder.glob(f"{kind}-[0-9]*{SHEET}"))


def draw_sheets(experiment: Experiment) -> dict[str, bytes]:
    """Returns each sheet as a JPEG, by the name of its file."""
    if experiment.data.splits["train"].is_custom:
        raise UserError("--draw cannot show a dataset of your own, because the runner does not know its images.")
    task = require_builtin(experiment.state.task, "--draw")
    kinds = [(_class_sheets(experiment, task), _CLASS_GRID), (_batch_sheets(experiment, task), task.sheet_grid)]
    return {
        f"{name}{SHEET}": as_jpeg(contact_sheet(title, pictures, columns), quality=88)
        for sheets, (_, columns) in kinds
        for name, title, pictures in sheets
    }


def _class_sheets(experiment: Experiment, task: BuiltinTask) -> Iterator[_Sheet]:
    """Yields a sheet of evenly spaced examples for each class."""
    train = experiment.data.splits["train"]
    members: dict[int, list[int]] = {}
    for index, labels in enumerate(train.labels()):
        for label in set(np.atleast_1d(labels).tolist()):
            members.setdefault(label, []).append(index)
    if len(members) > _CLASSES:
        log.info(f"Only the first {_CLASSES} of the {len(members):,} classes are drawn.")
    for label, own in sorted(members.items())[:_CLASSES]:
        name, (pictures, total) = train.classes[label], task.draw_class(train, label, own, math.prod(_CLASS_GRID))
        yield f"class-{label}-{file_stem(name)}", f"{name}: {len(pictures)} of {total}", pictures


def _batch_sheets(experiment: Experiment, task: BuiltinTask) -> Iterator[_Sheet]:
    """Yields a few sheets of augmented training images."""
    count = math.prod(task.sheet_grid)

    def drawn_samples(steps: Iterator[list]) -> Iterator[Captioned]:
        for batch in itertools.chain.from_iterable(steps):
            images, labels = task.augment(batch, 0)
            pixels = [_as_pixels(image, experiment.preprocessing.before_model()) for image in images[:count]]
            yield from task.draw_batch(pixels, labels[:count], experiment.data.classes)

    seed_globals(derive(experiment.config.seed, "sheets"))
    with closing(experiment.train_batches.from_step(0, in_process=True)) as steps:
        drawn = drawn_samples(steps)
        for number in range(1, _BATCHES + 1):
            if sheet := list(itertools.islice(drawn, count)):
                yield f"augmented-{number}", "Training batches, as the model gets them", sheet


def _as_pixels(image: torch.Tensor, prep: Preprocessing) -> torch.Tensor:
    """Returns a model's input as a uint8 image, with the normalisation undone."""
    image = image.cpu() * torch.tensor(prep.std).view(-1, 1, 1) + torch.tensor(prep.mean).view(-1, 1, 1)
    return (image * 255).round().clamp(0, 255).to(torch.uint8)
