"""Scores runs anew for `compare --on`: on the same images, and on the classes that they all know."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from runner.config import builtin, catalog
from runner.config.class_map import ClassMap, as_text
from runner.config.entries import Reader
from runner.config.schema import Config
from runner.config.trust import foreign_code, require_trust
from runner.config.values import absolute
from runner.data.assembly import Data, Splitting, assemble, with_distinct_splits
from runner.data.renaming import followed_by, new_name, require_classes, with_only
from runner.data.splits import Source, Split
from runner.errors import UserError, nearest, some
from runner.formats.downloads import download_folder
from runner.inference.evaluate import other_source, scored
from runner.inference.load import open_trained
from runner.inference.shared_classes import names_of, refuse_respelled, shared_classes, spelled_alike
from runner.reports.runs import RunResult, SharedSet
from runner.reports.shared_set import with_new_scores
from runner.setup.data import data_options, past_training, renames_of
from runner.status import Status
from runner.storage.checkpoints import find_checkpoint, read_checkpoint
from runner.storage.records import Checkpoint
from runner.training.jackknife import jackknife

log = logging.getLogger(__name__)

# Whatever the runs were made with, no copy of a training image may be scored, and no part of the set is left unscored.
_READING = {"drop_leaks": True, "near_copies": True, "group_copies": True, "eval_subset": None, "folds": None}


@dataclass(frozen=True)
class Rescorer:
    data: str  # a path, or an option of the data group
    split: str
    which: str  # the checkpoint: best or last
    trust: bool
    classes: ClassMap  # what --classes says, after the runs' own data.classes

    def rescore(self, runs: Sequence[RunResult]) -> tuple[list[RunResult], list[str | Path]]:
        """Returns the runs with their scores on the data, and the data's files. Tuning trials are left out."""
        runs = [run for run in runs if not run.is_trial]
        if not (finished := [run for run in runs if run.status == Status.FINISHED]):
            raise UserError("--on scores finished runs, and there is none here.")
        # The run whose own data this is knows best how to read it and what its classes are called, so it comes last.
        finished.sort(key=self._is_own_data)
        headers = {run.path: self._header(run) for run in finished}
        own = {old: new for header in headers.values() for old, new in renames_of(header.config).items()}
        renames = followed_by(own, self.classes)
        names = spelled_alike({path: names_of(header, renames) for path, header in headers.items()})

        config, source = self._read(finished[-1], renames)
        _require_one_task(config, headers)
        known = [name for header in headers.values() for name in header.classes]
        known += [name for split in source.splits.values() for name in split.classes]
        require_classes(self.classes, [*known, *filter(None, own.values())], "--classes")
        shared, unshared = shared_classes(names)
        data = self._assembled(config, source, renames, shared, unshared)
        split = self._unseen(data, config, headers)
        seen = len(data.splits[self.split]) - len(split)
        dropped = [name for name in data.read_classes if new_name(name, renames) is None]
        others = list(dict.fromkeys([*unshared, *data.unknown_classes, *dropped]))
        on = SharedSet(self.data, self.split, split.fingerprint(), len(split), seen, shared, others)
        rescored = {}
        for run in finished:
            log.info(f"Scoring {run.path.name} on {len(split):,} images.")
            kept = {old: new if new in shared else None for old, new in names[run.path].items()}
            rescored[run.path] = self._scored(run, split, kept, on)
        return [rescored.get(run.path) or with_new_scores(run, on) for run in runs], source.files()

    def _is_own_data(self, run: RunResult) -> bool:
        return self.data == (run.settings.get("data.root") or run.meta.choices.get("data"))

    def _header(self, run: RunResult) -> Checkpoint:
        """Returns the checkpoint without its tensors, so that a sweep's weights are never in memory together."""
        checkpoint = read_checkpoint(find_checkpoint(run.path, self.which))
        reader = checkpoint.config["data"] | {"transforms": []}  # Its signature says whose key data.classes is.
        require_trust(foreign_code(reader, "data"), run.path, self.trust, run.meta.cwd)
        checkpoint.model = checkpoint.ema = checkpoint.optimizer = checkpoint.training_model = None
        return checkpoint

    def _read(self, run: RunResult, renames: ClassMap) -> tuple[Config, Source]:
        """Reads the data as the run would. Data in another format than the run's own is recognised."""

        def read(*overrides: str) -> tuple[Config, Source]:
            trained = open_trained(run.path, self.which, overrides, self.trust)
            config = trained.config.with_values({"data.classes": as_text(renames)} if renames else {})
            return config, other_source(config, trained)

        if self._is_own_data(run):
            return read()
        if self.data in builtin.options("data"):
            return read(f"data={self.data}")
        own = catalog.entry_of("data", {"_target_": run.settings["data._target_"]})
        root = f"data.root={self.data}"
        if not isinstance(own, Reader) or own.is_general:
            return read(root)
        readers = (reader for reader in catalog.entries(Reader) if reader.is_general)
        general = next(reader for reader in readers if catalog.task_for(reader) is catalog.task_for(own))
        if own.format:
            with suppress(UserError):  # The general reader says what is wrong, if it cannot read the data either.
                return read(root)
        return read(f"data={general.file}", root)

    def _assembled(
        self, config: Config, source: Source, renames: ClassMap, shared: list[str], unshared: list[str]
    ) -> Data:
        options = data_options(Splitting, config, **_READING, classes=as_text(renames), allow_doubts=True)
        source = with_distinct_splits(source, options)
        if list(source.splits) == ["train"]:
            source = replace(source, splits={self.split: source.splits["train"]})
        data = assemble(source, options, classes=shared + unshared, only=self.split, cache=download_folder())
        refuse_respelled(data.unknown_classes, data.absent_classes(self.split))
        data.raise_errors()
        data.log_problems()
        if not unshared:
            return data
        split = with_only(data.splits[self.split], shared)
        if not split.class_counts().any():
            raise UserError(f"{self.data} has no label of the classes that the runs share: {some(shared, 10)}.")
        return replace(data, classes=shared, splits={self.split: split})

    def _unseen(self, data: Data, config: Config, headers: dict[Path, Checkpoint]) -> Split:
        """Returns the split without the images that any of the runs was trained on."""
        split = data.splits[self.split]
        if self.split not in data.content_keys:
            log.info("These images are not files, so they could not be compared with the runs' training images.")
            return split
        rules = {f"data.{key}": value for key, value in _READING.items() if key in config.node("data")}
        pasts = (past_training(config.with_values(rules), header, path) for path, header in headers.items())
        seen = np.any([past.seen(data, self.split) for past in pasts], axis=0)
        if seen.all():
            raise UserError(
                f"Each of the {len(split):,} images of {self.data} was a training image of one of the runs, or a copy "
                "of one, or in its group, so none is left to score. Give --on images that no run was trained on."
            )
        return split.take(np.flatnonzero(~seen))

    def _scored(self, run: RunResult, split: Split, names: ClassMap, on: SharedSet) -> RunResult:
        trained = open_trained(run.path, self.which, (), self.trust).renamed(names)
        split.require_details(trained.checkpoint.class_details)
        split = split if split.classes == trained.classes else with_only(split, trained.classes)
        if split.store:
            split.store.levels = trained.levels
        found = scored(trained, self.split, split, is_other_data=True)
        left_out = jackknife(found.trained.task, found.predictions, found.dataset, found.scores, split.groups)
        is_chosen = self.split == "val" and trained.checkpoint.step < run.summary.step
        return with_new_scores(run, on, found.scores, left_out, is_chosen)


def data_named(given: str) -> str:
    """Returns the absolute path that `--on` names, or else the option of the data group."""
    place, options = absolute(given), builtin.options("data")
    if given.strip() and Path(place).exists():
        return place
    if given not in options:
        raise UserError(
            f"--on {given}: there is no such file or folder, and no such option of data.{nearest(given, options)}"
        )
    return given


def _require_one_task(config: Config, headers: dict[Path, Checkpoint]) -> None:
    """The labels are read once, so every run must need the same ones."""

    def needs(one: Config) -> object:
        return one.entries.task.file, one.data.from_the_task(one)

    for path, header in headers.items():
        if needs(Config.of(header.config)) != needs(config):
            raise UserError(f"{path} has another task than the other runs, so --on cannot give them the same labels.")
