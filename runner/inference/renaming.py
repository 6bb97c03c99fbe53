"""Lets a trained model answer in classes that have been renamed, merged or dropped since it was trained."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch import nn

from runner.config.class_map import ClassMap
from runner.data.renaming import members_after, new_name
from runner.metrics import Metrics
from runner.storage.records import Checkpoint
from runner.tasks.builtin import BuiltinTask, require_builtin
from runner.tasks.task import Task


def rename_outputs(model: nn.Module, task: Task, checkpoint: Checkpoint, names: ClassMap) -> Checkpoint:
    """Changes what the model returns, and returns the checkpoint as it would be with those classes."""
    classes = checkpoint.classes
    if dropped := [name for name in classes if new_name(name, names) is None]:
        if not isinstance(task, BuiltinTask):  # Its outputs stay, and only the data loses those labels.
            names = {old: new for old, new in names.items() if new is not None}
        elif task.dropped_class:
            names = {**names, **dict.fromkeys(dropped, task.dropped_class)}
    members = members_after(classes, names)
    if len(members) < len(classes):
        merge = require_builtin(task, "Merging a trained model's classes").merged_output
        model.forward = partial(_merged, model.forward, partial(merge, members=members, count=len(classes)))

    details = dict(checkpoint.class_details)
    if ids := details.get("category_ids"):
        details["category_ids"] = [ids[former[0]] for former in members.values()]
    # A class's threshold is among the scores. Merged classes take that of the first.
    new_names = {classes[former[0]]: name for name, former in members.items()}

    def renamed(scores: Metrics) -> Metrics:
        prefixes = {"/".join(key.split("/")[:2]) for key in scores}
        keys = {f"{prefix}/{old}": f"{prefix}/{new}" for prefix in prefixes for old, new in new_names.items()}
        return scores | {keys[key]: value for key, value in scores.items() if key in keys}

    best, progress = checkpoint.best, checkpoint.progress
    if best:
        best = replace(best, metrics=renamed(best.metrics))
    if progress:
        progress = replace(progress, latest=renamed(progress.latest))
    return replace(checkpoint, classes=list(members), class_details=details, best=best, progress=progress)


def _merged(forward: Callable[..., Any], merge: Callable[[Any], Any], *inputs: Any) -> Any:
    return merge(forward(*inputs))
