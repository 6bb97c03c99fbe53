"""Finds out which files a run or a command reads, so that no output takes their place."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from runner.config.changes import DATA_PATHS
from runner.config.schema import Config
from runner.config.tree import Settings, flatten, get, under
from runner.config.trust import foreign_code
from runner.errors import UserError
from runner.setup.data import data_files_among, file_identity, reader_node
from runner.storage.directory import SWEEP_FILE, RunDirectory
from runner.storage.outputs import record_files

_MODEL_FILES = ("*config.json", "*.safetensors*", "*.bin*")  # the model's files in a Hugging Face folder


def read_among(
    files: Sequence[Path],
    configs: Iterable[Settings] = (),
    runs: Iterable[Path] = (),
    given: Iterable[str | Path] = (),
    trusted: bool = False,
) -> list[Path]:
    """Returns those of the existing files that the configs or the runs read, or that were given to the command.

    A user's own reader is asked only if the runs are `trusted`, since that runs its code. Otherwise every file in its
    data's folders counts as read.
    """
    runs = list(runs)
    saved = [(settings, Path.cwd()) for settings in configs] + list(_saved(runs))
    # One run's predictions are often the next run's labels, so the runs beside these count too.
    neighbours = list(_saved(_runs_beside([settings for settings, _ in saved], runs)))
    named = [file for run in runs for file in record_files(run)]
    named += [file for settings, folder in saved + neighbours for file in _named_in(settings, folder)]
    identities = {file_identity(file) for file in files} - {None}
    taken = {identity for group in (named, given) for identity in map(file_identity, group) if identity in identities}
    found = {file for file in files if file_identity(file) in taken}

    asked: set[str] = set()

    def ask_reader(settings: Settings, candidates: Sequence[Path]) -> None:
        left, config = [file for file in candidates if file not in found], Config.of(settings)
        if left and (reader := repr(reader_node(config))) not in asked:
            asked.add(reader)
            found.update(data_files_among(config, left))

    for settings, _ in saved:
        if trusted or _has_builtin_reader(settings):
            ask_reader(settings, files)
        else:
            found.update(_inside_data(settings, files))
    for settings, _ in neighbours:
        if _has_builtin_reader(settings):
            ask_reader(settings, _inside_data(settings, files))
    return [file for file in files if file in found]


def _has_builtin_reader(settings: Settings) -> bool:
    return not any(foreign_code(settings["data"] | {"transforms": []}, "data"))


def _runs_beside(configs: Sequence[Settings], runs: Sequence[Path]) -> list[Path]:
    """Returns the other runs, and jobs of sweeps, in the same output roots."""
    roots = {Path(settings["output_root"]) for settings in configs}
    roots |= {run.parent for run in runs if RunDirectory(run).holds_run()}
    roots |= {root.absolute().parent for root in (*roots, *runs) if (root / SWEEP_FILE).is_file()}
    found = {file.parent for root in roots for depth in ("*", "*/*") for file in root.glob(f"{depth}/meta.json")}
    return sorted(found.difference(runs))


def _saved(runs: Iterable[Path]) -> Iterator[tuple[Settings, Path]]:
    """Yields the settings and the working folder of each run that can be read."""
    for run in map(RunDirectory, runs):
        with suppress(UserError, OSError):
            if run.holds_run():
                yield run.settings(), Path(run.meta().cwd or "")


def _named_in(settings: Settings, working_folder: Path) -> Iterator[Path]:
    """Yields every value that could be a path, because the user's own components take paths under any key."""
    for key, value in flatten(settings).items():
        values = value if isinstance(value, list) else [value]
        for text in values:
            if not (isinstance(text, str) and text and under(key, "data", "model", "task", "sampler", "init_from")):
                continue
            path = working_folder / os.path.expanduser(text)
            yield path
            if key == "init_from" and os.path.isdir(path):
                yield from record_files(path)
            elif under(key, "model") and os.path.isdir(path):
                yield from (file for pattern in _MODEL_FILES for file in path.glob(pattern))


def _inside_data(settings: Settings, files: Sequence[Path]) -> list[Path]:
    places = [os.path.realpath(place) for key in DATA_PATHS if (place := get(settings, key))]
    return [file for file in files if any(file.resolve().is_relative_to(place) for place in places)]
