"""Collects the splits of any reader of files, and what it has noticed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runner.data.listing import Listing
from runner.data.splits import Source, Split
from runner.data.stores import Store
from runner.errors import Problem, some
from runner.tasks.classification.split import ClassSplit
from runner.tasks.multilabel.split import TagSplit


class SourceBuilder(Listing):
    """Lists a data set, and holds all that a reader has made of it so far."""

    def __init__(self, root: str | Path) -> None:
        super().__init__(Path(root))
        self.source = Source({})
        self.notes: dict[str, list[str]] = {}

    def add(self, name: str, split: Split, counts: dict[str, int] | None = None) -> None:
        """Adds a split. `counts` gives the images and annotations of its files, if repairs have changed those."""
        self.source.add(name, split)
        if counts:
            self.source.counts[name] = counts

    def doubt(self, message: str) -> None:
        """Reports a reading that is probably wrong. It is refused unless allow_doubts is set."""
        self.source.problems.append(Problem("warning", message))

    def inform(self, message: str) -> None:
        """Reports a choice or a repair after which the result is right."""
        self.source.problems.append(Problem("info", message))

    def note(self, what: str, *places: object) -> None:
        """Notes a repair that may occur at many places. It becomes one line: their number, `what`, and a few."""
        if places:
            self.notes.setdefault(what, []).extend(map(str, places))

    def finish(self) -> Source:
        for what, places in self.notes.items():
            self.inform(f"{len(places):,} {what}: {some(places)}.")
        return self.source


def labelled_split(store: Store, labels: Sequence[Sequence[str]], classes: list[str], is_multi: bool) -> Split:
    """Returns the split in which each image has the classes of those names. Unless `is_multi`, each has just one."""
    if is_multi:
        return TagSplit.of(store, labels, classes)
    indices = {name: index for index, name in enumerate(classes)}
    return ClassSplit(store, np.array([indices[name] for (name,) in labels], np.int64), classes)
