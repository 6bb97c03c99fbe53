"""What the runner knows about a shipped component without importing it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from runner.config.keys import Key
from runner.config.tree import Settings

# For each case: whether it applies, the keys that then do nothing, and the end of "... has no effect".
IneffectiveKeys = list[tuple[object, str, str]]


@dataclass(frozen=True)
class Entry:
    group: str
    home: str  # where the class or function lives today
    file: str  # the YAML of the group that gives the keys which a config leaves out
    keys: Mapping[str, Key] = field(default_factory=dict)
    labels: str | None = None  # the kind of label that it reads, takes or predicts: class or objects
    settle: Callable[[Settings], None] = lambda settings: None  # refuses combinations, and fills in what follows
    ineffective: Callable[[Settings], IneffectiveKeys] = lambda settings: []
    alias: str | None = None  # a name in runner.components for another library's class
    extra: tuple[str, str] | None = None  # the module that it needs, and the extra that provides it
    released_file: str | None = None  # the YAML that version 0.1.0 took the left-out keys from, if not `file`
    is_small: bool = False  # of a model and a reader: whether together they gain little from more threads
    channels_last: bool = True  # of a model: whether that layout is its default
    fixed_graph: bool = True  # of a model: whether every step uses the same parameters
    # Of a model, given its node: whether naming pretrained weights also changes what is built.
    shaped_by_weights: Callable[[Settings], bool] = lambda node: False
    predicts: Callable[[Settings], str] | None = None  # of a detector: its iou type, given its node
    uses_bf16: bool = False  # of an optimizer: whether it multiplies matrices in bf16, whatever trainer.amp is
    format: str | None = None  # of a reader that can recognise its data: what that is called
    is_general: bool = False  # of a reader: whether it hands data that is not its own to the one that recognises it
    as_given: bool = False  # of a reader: whether its items are the user's own, of any shape
    shareable: bool = True  # of a reader: whether a sweep's jobs may share what it read

    @property
    def name(self) -> str:
        return self.alias or self.home.rpartition(".")[2]

    @property
    def target(self) -> str:
        """The name that saved configs hold, which outlives any move of `home`."""
        return f"runner.components.{self.name}" if self.alias or self.home.startswith("runner.") else self.home


def rank_count(settings: Settings) -> int:
    return int(os.environ.get("WORLD_SIZE", 0)) or settings["trainer"]["processes"]
