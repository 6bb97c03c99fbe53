"""The Python interface, for notebooks and scripts."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

from runner.config.compose import Composer
from runner.errors import MAIN_GUARD, Interrupted, RunError, UserError, explained
from runner.jobs.composing import compose_command, is_sweep
from runner.jobs.job import Outcome
from runner.jobs.single import train_composed
from runner.status import Status
from runner.storage.directory import RunDirectory
from runner.storage.files import strict_json
from runner.storage.records import as_document
from runner.terminal import logging_to_terminal

if TYPE_CHECKING:
    import torch
    from torch import nn

    from runner.inference.load import Trained
    from runner.reports.comparison import Comparison
    from runner.sweeping.sweep import SweepResult

PathLike = str | os.PathLike[str]


class Run:
    """A run on disk, as `train` and `load` return it. The model is built when it is first needed."""

    def __init__(self, path: PathLike, checkpoint: str = "best", trust: bool = False, device: str = "auto") -> None:
        from runner.storage.checkpoints import home_of

        self.path = Path(path).expanduser().absolute()
        self._checkpoint, self._trust, self._device = checkpoint, trust, device
        self._directory = RunDirectory(home_of(self.path))

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json: the status, the last metrics and the best."""
        return as_document(self._record().summary())

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings, as nested dicts."""
        if self._directory.holds_run():
            return self._directory.settings()
        return copy.deepcopy(self._trained.checkpoint.config)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return self._record().rows()

    @property
    def classes(self) -> list[str]:
        return list(self._trained.classes)

    @property
    def model(self) -> "nn.Module":
        """The trained module in eval mode on the run's device, with the EMA weights if those scored best."""
        return self._trained.model

    def predict(
        self,
        *paths: Any,
        top_k: int | str | None = None,
        min_score: float | None = None,
        skip_unreadable: bool = False,
        out: PathLike | None = None,
        format: str | None = None,
        unsure: PathLike | None = None,
        every: int = 1,
        draw: PathLike | None = None,
        overwrite: bool = False,
    ) -> list[dict[str, Any]]:
        """Returns what `runner predict --json` prints: a result for each image, in order. The keywords are its options.

        It takes files, folders, PIL images, RGB arrays and tensors, encoded bytes, and lists or batches of those, and
        overrides such as `data.image_size=320`. A video gives a result for each frame. The `file` of an image in memory
        is None. An image that is skipped has an `error` in place of its result.
        """
        from runner.inference.inputs import find_inputs, without_overrides
        from runner.inference.predict import Options, predict

        options = Options(
            min_score=min_score,
            top_k=top_k,
            skip_unreadable=skip_unreadable,
            out=_absolute(out),
            draw=_absolute(draw),
            overwrite=overwrite,
            format=format,
            unsure=_absolute(unsure),
            every=every,
        )
        given, overrides = without_overrides(paths)
        with _as_a_command():
            trained = self._open(overrides) if overrides else self._trained
            return list(predict(trained, find_inputs(given, trained.levels), options))

    def export(
        self,
        path: PathLike,
        *,
        raw: bool = False,
        shape: tuple[int, int] | str | None = None,
        precision: str = "fp32",
        overwrite: bool = False,
    ) -> dict[str, Any]:
        """Writes an ONNX model, and returns what `runner export --json` prints. `shape` is a height and a width."""
        from runner.inference.export import AS_EXPORTED, export, requested

        request = requested(Path(path).expanduser().absolute(), raw, shape, precision, overwrite)
        with _as_a_command():
            return export(self._open(AS_EXPORTED), request)

    def evaluate(self, *overrides: str, split: str = "val") -> dict[str, float | None]:
        """Returns the metrics that `runner eval` gives. Overrides such as `data.root=PATH` point at other data."""
        from runner.inference.evaluate import evaluate_trained

        with _as_a_command():
            return evaluate_trained(self._open(overrides) if overrides else self._trained, split).metrics

    @cached_property
    def _trained(self) -> "Trained":
        return self._open(())

    def _open(self, overrides: Sequence[str]) -> "Trained":
        from runner.inference.load import open_trained

        return open_trained(self.path, self._checkpoint, [f"trainer.device={self._device}", *overrides], self._trust)

    def _record(self) -> RunDirectory:
        if not self._directory.holds_run():
            raise UserError(
                f"{self.path} is a checkpoint without its run's directory, so it has no summary or history."
            )
        return self._directory


class Verdict:
    """What `compare` and `sweep` return. It shows as tables in a notebook."""

    def __init__(self, comparison: "Comparison") -> None:
        self._comparison = comparison

    @cached_property
    def document(self) -> dict[str, Any]:
        """What `runner compare --json` prints."""
        from runner.reports import document

        return json.loads(json.dumps(strict_json(document.as_document(self._comparison))))

    @property
    def outcome(self) -> str:
        """One of winner, equivalent, undecided and none."""
        return self.document["outcome"]

    @property
    def winner(self) -> str | None:
        return self.document["winner"]

    @property
    def arms(self) -> list[dict[str, Any]]:
        """A row for each arm, the leader first, as pandas.DataFrame takes them."""
        return self.document["arms"]

    @property
    def blocks(self) -> list[dict[str, Any]]:
        """The verdict and the arms under each condition, such as a data set or a budget."""
        return self.document["blocks"]

    def __str__(self) -> str:
        return self.document["verdict"]

    def __repr__(self) -> str:
        return f"Verdict({str(self)!r})"

    def _repr_html_(self) -> str:
        from runner.reports.report import tables_as_html

        return tables_as_html(self._comparison)


def train(*overrides: str, config_dir: PathLike | None = None) -> Run:
    """Trains, or continues, the run that the overrides describe, as the command line would.

    Raises UserError for bad config or data, and RunError if the run diverges. An interrupt saves a
    checkpoint and then raises KeyboardInterrupt.
    """
    with _as_a_command():
        composer, config = compose_command(_composer(config_dir), overrides, multirun=False)
        if is_sweep(config):
            raise UserError("train() trains one run. Use runner.sweep().")
        return _run_of(train_composed(composer, config, overrides))


def fork(
    run: PathLike | Run, *overrides: str, at: int, trust: bool = False, config_dir: PathLike | None = None
) -> Run | Verdict:
    """Trains a new run that shares the first `at` steps of `run`, and goes on with the overrides.

    It ends as `train` does. A list of values, or a sweep's folder, makes branches, which end as `sweep` does.
    """
    from runner.sweeping.branches import start_fork

    trust = trust or (isinstance(run, Run) and run._trust)
    with _as_a_command():
        result = start_fork(_folder_of(run), at, overrides, trust, _composer(config_dir).config_dirs)
    return _run_of(result) if isinstance(result, Outcome) else _verdict_of(result)


def _run_of(outcome: Outcome) -> Run:
    if outcome.status == Status.INTERRUPTED:
        raise KeyboardInterrupt
    if outcome.status == Status.DIVERGED:
        raise RunError(outcome.summary.error)
    return Run(outcome.directory, "best" if outcome.summary.best else "last", trust=True)


def load(
    path: PathLike, *, checkpoint: str = "best", trust: bool = False, device: "str | torch.device" = "auto"
) -> Run:
    """Opens a run's directory (its `best` or `last` checkpoint) or a checkpoint file.

    Without `trust`, a run that names code from outside the runner is refused. The model goes to `device`:
    auto (a GPU if there is one), cpu, cuda, cuda:N or mps.
    """
    if checkpoint not in ("best", "last"):
        raise UserError(f"checkpoint must be 'best' or 'last', not {checkpoint!r}.")
    run = Run(path, checkpoint, trust, str(device))
    # A pruned trial or a diverged run has its record, though it may have no weights.
    if not RunDirectory(run.path).holds_run() or (run.path / "checkpoints" / f"{checkpoint}.pt").exists():
        _ = run.model  # A bad path should fail here, and not at the first use.
    return run


def sweep(*overrides: str, config_dir: PathLike | None = None) -> Verdict:
    """Runs, or continues, the sweep that the overrides describe, as `runner -m` would.

    Raises RunError if a job failed, once the others have run. A diverged job is a result, not a failure.
    """
    from runner.sweeping.sweep import run_sweep

    with _as_a_command():
        composer, config = compose_command(_composer(config_dir), overrides, multirun=True)
        result = run_sweep(composer, config, ["-m", *overrides])
    return _verdict_of(result)


def _verdict_of(result: "SweepResult") -> Verdict:
    if result.exit_code:
        raise RunError(f"Jobs of {result.directory} failed. runner.compare() gives the verdict of the others.")
    return Verdict(result.comparison) if result.comparison else compare(result.directory)


def compare(
    *directories: PathLike | Run,
    on: PathLike | None = None,
    classes: dict[str, str | None] | str | None = None,
    by: str | Sequence[str] = (),
    metric: str | None = None,
    mode: str | None = None,
    at: str | None = None,
    baseline: str | None = None,
    margin: float | None = None,
    across: str | Sequence[str] = (),
    label: Mapping[str, str] | str | Sequence[str] = (),
    html: PathLike | None = None,
    csv: PathLike | None = None,
    latex: PathLike | None = None,
    figures: PathLike | None = None,
    overwrite: bool = False,
    trust: bool = False,
) -> Verdict:
    """Compares the runs in these folders. The keywords are the options of `runner compare`.

    `label` also takes a dict, of new names by their old ones. With `on`, a run that names code from outside the runner
    needs `trust`, unless each is a `Run` that was trained here or opened with trust.
    """
    from runner.inference.comparing import Exports, compare_and_export
    from runner.reports.question import Question

    if not directories or not all(isinstance(one, str | os.PathLike | Run) for one in directories):
        raise UserError("compare() takes one or more folders or runs, each as an argument of its own.")
    folders = list(map(_folder_of, directories))
    exports = Exports(_absolute(html), _absolute(csv), _absolute(latex), _absolute(figures), overwrite)
    trust = trust or all(isinstance(one, Run) and one._trust for one in directories)
    with _as_a_command():
        question = Question(by, metric, mode, at, baseline, margin, across, label)
        data = None if on is None else os.fspath(on)
        comparison, _ = compare_and_export(folders, question, exports, data, trust, classes)
    return Verdict(comparison)


def diff(a: PathLike | Run, b: PathLike | Run, *, trust: bool = False) -> dict[str, Any]:
    """Returns what `runner diff --json` prints: the settings that differ, and where the two runs' weights part.

    Raises UserError if a run cannot be replayed exactly. A run that names code from outside the runner needs `trust`,
    unless it is a `Run` that was trained here or opened with trust.
    """
    from runner.jobs.diffing import diff_runs

    trust = trust or all(isinstance(one, Run) and one._trust for one in (a, b))
    with _as_a_command():
        return strict_json(diff_runs(_folder_of(a), _folder_of(b), trust).as_document())


def _folder_of(run: PathLike | Run) -> Path:
    return run._directory.path if isinstance(run, Run) else Path(os.path.abspath(os.path.expanduser(run)))


def _absolute(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser().absolute()


def _composer(config_dir: PathLike | None) -> Composer:
    if any(
        frame.f_globals.get("__name__") == "__mp_main__" and frame.f_code.co_name == "<module>"
        for frame, _ in walk_stack(None)
    ):
        # Otherwise the message would be about the lock, which the parent process holds.
        raise UserError(MAIN_GUARD)
    return Composer([Path(config_dir)] if config_dir else [])


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Logs to the terminal, and raises errors with their remedy, as the command line would show them."""
    try:
        with logging_to_terminal():
            yield
    except Interrupted:
        raise KeyboardInterrupt from None
    except Exception as error:
        if (clearer := explained(error)) is error:
            raise
        raise clearer from error
