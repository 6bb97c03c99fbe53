"""Reads the run that `init_from` names, and loads its weights into a new model."""

import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from runner.config.changes import differences
from runner.config.class_map import class_map
from runner.data.preprocessing import Preprocessing
from runner.errors import UserError, doubt, some
from runner.models.probe import Probe, without_probe
from runner.models.weights import State, load_weights
from runner.storage.checkpoints import find_checkpoint, home_of, read_checkpoint
from runner.storage.records import Checkpoint

log = logging.getLogger(__name__)

_LEAVES_THE_FUNCTION = re.compile(r"^model\.(pretrained|revision|loss|multiscale|box_voting)$|drop|stochastic_depth")


def is_of(checkpoint: Checkpoint, model: dict[str, Any]) -> bool:
    """Returns whether the checkpoint's model has the same `_target_` and `name` as these model settings."""
    return all(checkpoint.config["model"].get(key) == model.get(key) for key in ("_target_", "name"))


class InitialRun:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = find_checkpoint(path, "best" if (path / "checkpoints/best.pt").is_file() else "last")
        self.checkpoint = read_checkpoint(self.file)
        self.folder = home_of(self.file)
        self.preprocessing = Preprocessing(**self.checkpoint.preprocessing)
        self.is_probe = bool(self.checkpoint.config["trainer"]["probe"])
        self.renames: dict[str, str | None] = {}
        with suppress(ValueError):  # A user's reader may have had the key to itself.
            self.renames = class_map(self.checkpoint.config["data"].get("classes"))

    @property
    def class_names(self) -> list[str]:
        """Every name by which the run knew a class, before and after its own `data.classes`."""
        return [*self.checkpoint.classes, *self.renames]

    def has_classes(self, classes: list[str], details: dict[str, Any]) -> bool:
        """Returns whether the run was trained on the same classes and keypoints, in the same order."""
        keypoints = self.checkpoint.class_details.get("keypoints")
        return self.checkpoint.classes == classes and keypoints == details.get("keypoints")

    def compare_settings(self, model: dict[str, Any], allow_doubts: bool) -> None:
        """Names the model settings that differ, since one can change what weights compute although they fit.

        A setting that has another value was chosen, but one that is missing has probably been forgotten.
        """
        changes = differences({"model": self.checkpoint.config["model"]}, {"model": model})
        changes = [change for change in changes if not _LEAVES_THE_FUNCTION.search(change.key)]
        if lost := [f"{change.key}={json.dumps(change.old)}" for change in changes if change.new is None]:
            message = (
                f"{self.path} was trained with {some(lost)}, without which its weights may compute something else."
            )
            doubt(f"{message} Give the same model settings.", allow_doubts, log)
        elif changes:
            log.info(f"{self.path} was trained with other model settings: {some(changes)}.")

    def load_into(
        self,
        model: nn.Module,
        head: Callable[[], set[str]],
        carry: Callable[[State], State] | None,
        convert: Callable[[State], State] | None,
    ) -> None:
        """Loads the run's weights into the model.

        `head` returns the state dict's keys that depend on the classes. If the classes differ, `carry` gives those
        of them that it can fill from the weights, and the others keep the model's own initial values.
        """
        weights, own, new_head = self.checkpoint.selected_weights, model.state_dict(), set[str]()
        if self.is_probe and not isinstance(model, Probe):
            weights = without_probe(weights, model, head())
            if new_head := head() - weights.keys():
                log.info("A probe's head does not fit this model's last layers, so they start anew.")
        if carry and not new_head:
            carried = carry(weights)
            weights, new_head = weights | carried, head() - carried.keys()
        if unused := [name for name in weights if name not in own and not name.endswith("num_batches_tracked")]:
            raise UserError(
                f"init_from={self.path} has weights that this model lacks, such as {unused[0]}. It was trained with "
                f"model: {self.checkpoint.config['model']}"
            )
        load_weights(model, weights, f"init_from={self.path}", new_head, convert=convert)
