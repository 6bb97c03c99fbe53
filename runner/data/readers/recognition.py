"""Tells the format of the data at a path. A reader takes part through a `recognises(survey)` in its module."""

from importlib import import_module
from pathlib import Path

from runner.config.catalog import ENTRIES, Entry
from runner.data.readers.archives import lone_archive, unpacked
from runner.data.readers.survey import Survey, unwrapped
from runner.data.readers.webdataset import is_shard
from runner.errors import UserError
from runner.terminal import command

_RECIPES = {"class": "probe", "objects": "detect"}


def opened(root: Path) -> Path:
    """The data itself, or the folder into which its archive is unpacked. Shards are read where they are."""
    archive = lone_archive(root)
    return (
        root
        if archive is None or (archive.suffix.lower() != ".zip" and is_shard(archive))
        else unwrapped(unpacked(archive))
    )


def formats_at(root: Path) -> list[Entry]:
    survey, readers = Survey(root), (entry for entry in ENTRIES.values() if entry.format)
    return [entry for entry in readers if import_module(entry.home.rpartition(".")[0]).recognises(survey)]


def reader_for(root: Path, typed: str, labels: str | None) -> Entry | None:
    """The one reader of that kind of label for the data, or None if no reader knows it. `typed` is the user's path."""
    found = formats_at(root)
    fitting = [entry for entry in found if entry.labels == labels]
    fitting = [entry for entry in fitting if not entry.is_general] or fitting
    if len(fitting) > 1:
        choices = "".join(f"\n  data={entry.file}  for {entry.format}" for entry in fitting)
        raise UserError(f"{typed} holds labels in several formats. Choose one:{choices}")
    if others := [entry for entry in found if not fitting]:
        what = {"class": "classification", "objects": "detection"}[str(others[0].labels)]
        fits = command(f"experiment={_RECIPES[str(others[0].labels)]}", f"data.root={typed}")
        raise UserError(f"{typed} holds {others[0].format}, for {what}. This command fits it:\n  {fits}")
    return fitting[0] if fitting else None
