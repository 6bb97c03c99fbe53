"""The watchers. A watcher's keys lie under its file's name, as in watch.sharpness.tolerance."""

from typing import Annotated

from pydantic import Field

from runner.config.entries import WatcherEntry
from runner.config.keys import Section
from runner.config.values import Numeric, OpenFraction


class SharpnessKeys(Section):
    tolerance: OpenFraction
    max_products: Numeric[Annotated[int, Field(ge=2, le=1000)]]


ENTRIES = [
    WatcherEntry("runner.training.norms.BlockNorms", "blocks"),
    WatcherEntry("runner.training.norms.LayerNorms", "layers"),
    WatcherEntry("runner.training.sharpness.Sharpness", "sharpness", SharpnessKeys),
]
