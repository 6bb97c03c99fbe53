"""Finds the package of each kind of label.

Every package here is named after its option of `task`, and its `split.py` gives its class of split as `SPLIT`.
"""

import pkgutil
from functools import cache
from importlib import import_module

from runner import tasks
from runner.data.preprocessing import Preprocessing
from runner.data.splits import Split
from runner.data.stores import Store
from runner.errors import UserError
from runner.tasks.task import Task


@cache
def _kinds() -> dict[str | None, tuple[str, type[Split]]]:
    """Returns each package's name and class of split, by its kind of label."""
    packages = [module.name for module in pkgutil.iter_modules(tasks.__path__) if module.ispkg]
    splits = {name: import_module(f"{tasks.__name__}.{name}.split").SPLIT for name in packages}
    return {split.label_kind: (name, split) for name, split in splits.items()}


def require_fit(task: Task, split: Split) -> None:
    """Raises UserError if the task takes another kind of label than the split has."""
    if task.label_kind and split.label_kind not in (None, task.label_kind):
        option, _ = _kinds()[split.label_kind]
        raise UserError(
            f"The task takes labels of the kind {task.label_kind}, but the data's are {split.label_kind}. They go with "
            f"task={option}."
        )


def can_predict_training_batches(task: Task) -> bool:
    _, split = _kinds().get(task.label_kind, ("", Split))
    return split.batches_are_alike


def unlabelled_split(store: Store, preprocessing: Preprocessing, classes: list[str]) -> Split:
    """Returns readable images as a split of the kind that the model was trained on."""
    _, split = _kinds()[preprocessing.label_kind]
    return split.unlabelled(store, classes)
