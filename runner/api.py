"""The Python interface, for notebooks and scripts."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.types import RunMode

from runner.config.compose import Composer
from runner.config.overrides import prepare
from runner.errors import Interrupted, RunError, UserError, explained
from runner.jobs.single import show_outcome, train_composed
from runner.storage.directory import RunDirectory
from runner.terminal import logging_to_terminal

if TYPE_CHECKING:
    from torch import nn

    from runner.inference.load import Trained

PathLike = str | os.PathLike[str]


class Run:
    """A run on disk, as `train` and `load` return it. The model is built when it is first needed."""

    def __init__(self, path: PathLike, checkpoint: str = "best", trust: bool = False) -> None:
        self.path = Path(path).expanduser().absolute()
        self._checkpoint, self._trust = checkpoint, trust
        self._directory = RunDirectory(self.path.parent.parent if self.path.is_file() else self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def summary(self) -> dict[str, Any]:
        """summary.json: the status, the last metrics and the best."""
        return self._record().summary()

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return self._record().rows()

    @property
    def classes(self) -> list[str]:
        return list(self._trained.classes)

    @property
    def model(self) -> "nn.Module":
        """The trained module in eval mode, with the EMA weights if those scored best."""
        return self._trained.model

    def predict(self, *paths: PathLike | Sequence[PathLike]) -> list[dict[str, Any]]:
        """What `runner predict --json` prints for these image files and folders."""
        from runner.inference.predict import image_files, predict_files

        flat = [one for path in paths for one in ([path] if isinstance(path, str | os.PathLike) else path)]
        with logging_to_terminal():
            return predict_files(self._trained, image_files([os.fspath(path) for path in flat]))

    def evaluate(self, *overrides: str, split: str = "val") -> dict[str, float | None]:
        """The metrics that `runner eval` gives. Overrides such as `data.root=PATH` point at other data."""
        from runner.inference.evaluate import evaluate_trained

        with logging_to_terminal():
            return evaluate_trained(self._open(overrides) if overrides else self._trained, split).metrics

    @cached_property
    def _trained(self) -> "Trained":
        return self._open(())

    def _open(self, overrides: Sequence[str]) -> "Trained":
        from runner.inference.load import open_trained

        return open_trained(self.path, self._checkpoint, overrides, self._trust)

    def _record(self) -> RunDirectory:
        if not self._directory.holds_run():
            raise UserError(
                f"{self.path} is a checkpoint without its run's directory, so it has no summary or history."
            )
        return self._directory


def train(*overrides: str, config_dir: PathLike | None = None) -> Run:
    """Trains, or continues, the run that the overrides describe, as the command line would.

    Raises UserError for bad config or data, and RunError if the run diverges. An interrupt saves a
    checkpoint and then raises KeyboardInterrupt.
    """
    composer = Composer([Path(config_dir)] if config_dir else [])
    with logging_to_terminal():
        config = composer.compose(prepare(overrides, sweeping=False))
        if config.hydra.mode == RunMode.MULTIRUN:
            raise UserError("train() trains one run. Start sweeps from the command line.")
        try:
            outcome = train_composed(composer, config, overrides)
        except Interrupted:
            raise KeyboardInterrupt from None
        except Exception as error:
            if (clearer := explained(error)) is error:
                raise
            raise clearer from error
        show_outcome(outcome)
    if outcome.status == "interrupted":
        raise KeyboardInterrupt
    if outcome.status == "diverged":
        raise RunError(outcome.summary["error"])
    return Run(outcome.directory, "best" if outcome.summary["best"] else "last", trust=True)


def load(path: PathLike, *, checkpoint: str = "best", trust: bool = False) -> Run:
    """Opens a run's directory (its `best` or `last` checkpoint) or a checkpoint file.

    Without `trust`, a run that names code from outside the runner is refused.
    """
    if checkpoint not in ("best", "last"):
        raise UserError(f"checkpoint must be 'best' or 'last', not {checkpoint!r}.")
    run = Run(path, checkpoint, trust)
    _ = run.model  # so that a bad path fails here, and not at the first use
    return run
