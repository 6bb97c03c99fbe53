"""Checks data and tries one real step. It writes nothing but the sheets that are asked for."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from runner.config import targets
from runner.config.schema import Config
from runner.data.assembly import Data, Splitting, assemble
from runner.data.groups import members_of
from runner.data.overlap import PastTraining
from runner.errors import Problem, RunError, UserError, describe, explained
from runner.formats.downloads import download_folder
from runner.jobs.contact_sheets import draw_sheets, sheets_in
from runner.machine import available_cores
from runner.setup.accumulation import rehearsed
from runner.setup.data import advice_on, data_identity, data_options, past_training, read_source
from runner.setup.experiment import build_experiment
from runner.setup.resolve import Resolved, resolve
from runner.setup.sources import read_among
from runner.setup.state import build_torch_flags
from runner.storage.outputs import Outputs
from runner.terminal import collected_log
from runner.text import file_stem
from runner.training import hardware
from runner.training.evaluation import predictions_of
from runner.training.hardware import Placement
from runner.training.loop import take_step
from runner.training.optimizer import Optimizer
from runner.training.progress import Diverged


class Step(Struct):
    loss: float
    seconds: float
    of: int  # the run's number of steps


class Report(Struct, omit_defaults=True):
    """What `check --json` prints. With several arms, it describes the first one's data and step."""

    classes: list[str]
    splits: dict[str, dict[str, int]]  # what the files hold
    problems: list[Problem]
    format: str | UnsetType | None = UNSET
    used: dict[str, dict[str, Any]] = {}  # each split's number of images and summary
    groups: dict[str, list[list[str]]] = {}  # the names in each group of each split that has any, largest first
    drawn: list[str] = []
    param_groups: list[dict[str, Any]] = []
    step: Step | None = None


class _UnusableData(Exception):
    """The data has errors, which the report holds already."""


class Checker:
    """Reads each distinct data set once, however many jobs use it."""

    def __init__(self, jobs: Mapping[str, Config], draw: Path | None = None, overwrite: bool = False) -> None:
        """`jobs` holds a config for each arm, by its label. Sheets that may not be replaced are refused here."""
        self._jobs = jobs
        self._folders = {label: draw / (label and file_stem(label)) for label in jobs} if draw else {}
        configs = [config.settings for config in jobs.values()]
        self._outputs = Outputs("check", overwrite, partial(read_among, configs=configs, trusted=True))
        self._outputs.check(file for folder in self._folders.values() for file in sheets_in(folder))
        self.report = Report([], {}, [])
        self._data: dict[str, Data | None] = {}

    def note(self, level: str, message: str) -> None:
        problem = Problem(level, message)
        if problem not in self.report.problems:
            self.report.problems.append(problem)

    @contextmanager
    def noting(self, prefix: str = "") -> Iterator[None]:
        """Turns the block's warnings and its refusal into problems."""
        with collected_log() as records:
            try:
                yield
            except _UnusableData:
                pass
            except Diverged as error:
                self.note("error", f"{prefix}{error}")
            except Exception as error:
                if not isinstance(explained(error), UserError | RunError):
                    raise
                self.note("error", f"{prefix}{describe(error)}")
            for record in records:
                if record.levelno >= logging.WARNING:
                    self.note("warning", record.getMessage())
                elif record.name in (PastTraining.__module__, rehearsed.__module__):
                    self.note("info", record.getMessage())

    def check_all(self) -> None:
        threads = hardware.choose_threads(available_cores())
        for label, config in self._jobs.items():
            with self.noting(f"{label}: " if label else ""):
                resolved = resolve(config, self._read, threads)
                if initial := resolved.initial:
                    past = past_training(resolved.config, initial.checkpoint, initial.folder)
                    resolved = replace(resolved, data=past.unseen(resolved.data))
                self._advise(resolved)
                self._try_step(resolved, self._folders.get(label))

    def _read(self, config: Config) -> Data:
        key = data_identity(config)
        if key not in self._data:
            self._data[key] = None  # If reading fails, it is not tried for the next arm.
            self._data[key] = self._check_data(config)
        if not (data := self._data[key]):
            raise _UnusableData
        return data

    def _advise(self, resolved: Resolved) -> None:
        config, data = resolved.config, resolved.data
        for problem in advice_on(config, data) + data.splits["train"].suggestions(config.settings):
            self.note(problem.level, problem.message)
        for hint in config.data.hints():
            self.note("info", hint)

    def _check_data(self, config: Config) -> Data | None:
        source = read_source(config)
        first = not self.report.splits
        if first:
            self.report.classes = next((split.classes for split in source.splits.values()), [])
            self.report.splits, self.report.format = source.counts, source.format
        data = assemble(source, data_options(Splitting, config), thorough=True, cache=download_folder())
        for problem in data.problems:
            self.note(problem.level, problem.message)
        if first:
            self.report.classes = data.classes
            self.report.used = {name: {"images": len(split)} | split.summary() for name, split in data.splits.items()}
            self.report.groups = {name: found for name, split in data.splits.items() if (found := members_of(split))}
        return None if any(problem.level == "error" for problem in data.problems) else data

    def _try_step(self, resolved: Resolved, draw: Path | None) -> None:
        config, trainer = resolved.config, resolved.config.trainer
        for name, node in config.node("logger").items():
            targets.locate(node, f"logger.{name}")
        with build_torch_flags(config, trainer.threads or 1, training=False).applied():
            place = Placement(hardware.choose_device(trainer.device))
            if trainer.accumulate == "auto":
                config = rehearsed(resolved, place).config
            # One process takes every rank's part in turn, so that a micro-batch has its real size.
            alone = {"trainer.accumulate": config.trainer.micro_batches * trainer.processes, "trainer.compile": False}
            if trainer.head_fit_images:  # One batch shows whether the fit works.
                alone["trainer.head_fit_images"] = config.data.batch_size
            experiment = build_experiment(replace(resolved, config=config.with_values(alone)), place)
            if draw:  # Each arm has its own sheets, because the arms may augment differently.
                sheets = {draw / name: content for name, content in draw_sheets(experiment).items()}
                self._outputs.write(sheets, durable=False)
                self.report.drawn += map(str, sheets)
            state, start = experiment.state, time.perf_counter()
            with closing(experiment.train_batches.from_step(0, in_process=True)) as batches:
                take_step(state, next(batches))
            state.check_finite()
            seconds = time.perf_counter() - start
            val, precision = experiment.eval_batches["val"], experiment.eval_precision
            predictions = predictions_of(state.model, state.task, val, precision, state.world)
            with closing(experiment.workers), closing(predictions):
                next(predictions)
        if not self.report.step:
            self.report.step = Step(state.progress.recent[-1]["loss"], seconds, state.clock.total_steps)
            self.report.param_groups = list(_param_groups(state.optimizer))


def _param_groups(optimizer: Optimizer) -> Iterator[dict[str, Any]]:
    for group, lr, settings in zip(optimizer.groups, optimizer.base_lrs, optimizer.inner.param_groups, strict=True):
        yield {
            "name": group.name,
            "tensors": len(group.parameters),
            "values": sum(parameter.numel() for parameter in group.parameters.values()),
            "lr": lr,
            "weight_decay": settings.get("weight_decay"),
        }
