"""Checks data and tries one real step. It writes nothing but the sheets that are asked for."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runner import build
from runner.config import targets
from runner.config.schema import Config
from runner.data.advice import unequal_classes
from runner.data.assembly import Data, Splitting, assemble
from runner.errors import Problem, RunError, UserError, describe, explained
from runner.jobs.sheets import draw_sheets
from runner.machine import available_cores
from runner.models.earlier import EarlierRun
from runner.terminal import collected_log
from runner.text import file_stem
from runner.training import hardware
from runner.training.evaluation import predictions_of
from runner.training.hardware import Placement
from runner.training.loop import take_step
from runner.training.progress import Diverged

Report = dict[str, Any]


class Checker:
    """Reads each distinct data set once, however many jobs use it."""

    def __init__(self, draw: Path | None = None) -> None:
        self._draw = draw
        self.report: Report = {"classes": [], "splits": {}, "problems": []}
        self._data: dict[str, Data | None] = {}

    def note(self, level: str, message: str) -> None:
        problem = asdict(Problem(level, message))
        if problem not in self.report["problems"]:
            self.report["problems"].append(problem)

    @contextmanager
    def noting(self, prefix: str = "") -> Iterator[None]:
        """Turns the block's warnings and its refusal into problems."""
        with collected_log() as records:
            try:
                yield
            except Diverged as error:
                self.note("error", f"{prefix}{error}")
            except Exception as error:
                if not isinstance(explained(error), UserError | RunError):
                    raise
                self.note("error", f"{prefix}{describe(error)}")
            for record in records:
                if record.levelno >= logging.WARNING:
                    self.note("warning", record.getMessage())

    def check(self, config: Config, prefix: str = "") -> None:
        with self.noting(prefix):
            earlier = build.earlier_run(config)
            config = build.settle_start(config, earlier)
            key = build.data_identity(config)
            if key not in self._data:
                self._data[key] = None
                self._data[key] = self._check_data(config)
            if data := self._data[key]:
                if earlier:
                    build.past_training(config, earlier.checkpoint, earlier.folder).warn_of_overlap(data)
                for problem in [*build.advice_on(config, data), *unequal_classes(data, config.settings)]:
                    self.note(problem.level, problem.message)
                self._try_step(config, data, earlier, prefix)

    def _check_data(self, config: Config) -> Data | None:
        source = build.read_source(config)
        first = not self.report["splits"]
        if first:
            self.report["classes"] = next((split.classes for split in source.splits.values()), [])
            self.report |= {"splits": source.counts, "format": source.format}
        data = assemble(source, build.data_options(Splitting, config), thorough=True)
        for problem in data.problems:
            self.note(problem.level, problem.message)
        if first:
            self.report["used"] = {name: {"images": len(split)} for name, split in data.splits.items()}
            for name, split in data.splits.items():
                if split.label_kind:
                    self.report["used"][name]["per_class"] = dict(
                        zip(data.classes, split.class_counts().tolist(), strict=True)
                    )
        return None if any(problem.level == "error" for problem in data.problems) else data

    def _try_step(self, config: Config, data: Data, earlier: EarlierRun | None, prefix: str) -> None:
        trainer = config.trainer
        # One process takes every rank's share in turn, so that a micro-batch has its real size.
        alone = config.with_values(
            {"trainer.accumulate": trainer.accumulate * trainer.processes, "trainer.compile": False}
        )
        for name, node in config.node("logger").items():
            targets.locate(node, f"logger.{name}")
        with build.build_switches(
            config, trainer.threads or hardware.choose_threads(available_cores()), False
        ).applied():
            experiment = build.build_experiment(alone, data, Placement(hardware.choose_device(trainer.device)), earlier)
            if self._draw:  # a sweep's arms may augment differently
                drawn = self.report.setdefault("drawn", [])
                drawn += map(str, draw_sheets(experiment, self._draw / (prefix and file_stem(prefix.rstrip(": ")))))
            t = experiment.state
            start = time.perf_counter()
            with closing(experiment.train_batches.from_step(0, in_process=True)) as batches:
                take_step(t, next(batches))
            t.check_finite()
            seconds = time.perf_counter() - start
            with (
                closing(experiment.workers),
                closing(
                    predictions_of(t.model, t.task, experiment.eval_batches["val"], experiment.eval_precision, t.world)
                ) as predictions,
            ):
                next(predictions)
        groups = [
            {
                "name": group.name,
                "tensors": len(group.parameters),
                "values": sum(p.numel() for p in group.parameters.values()),
                "lr": lr,
                "weight_decay": own.get("weight_decay"),
            }
            for group, lr, own in zip(
                t.optimizer.groups, t.optimizer.base_lrs, t.optimizer.inner.param_groups, strict=True
            )
        ]
        self.report.setdefault("param_groups", groups)
        self.report.setdefault(
            "step", {"loss": t.progress.recent[-1]["loss"], "seconds": seconds, "of": t.clock.total_steps}
        )
