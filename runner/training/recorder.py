"""Puts what the loop reports into the run's files, the loggers and the terminal."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from runner.loggers.interface import Loggers
from runner.metrics import Metrics
from runner.status import Status
from runner.storage.checkpoints import Checkpoints
from runner.storage.directory import RunDirectory
from runner.storage.files import strict_json
from runner.storage.mistakes import Mistake
from runner.storage.outputs import Outputs, Refused
from runner.storage.records import Checkpoint, CheckpointHeader
from runner.tasks.drawing import as_jpeg
from runner.text import file_stem
from runner.training.display import Display
from runner.training.progress import Progress

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)


class Recorder:
    """Only rank 0's recorder writes. `header` is what every checkpoint carries beside the training state."""

    def __init__(
        self,
        run: RunDirectory,
        progress: Progress,
        header: CheckpointHeader,
        loggers: Loggers,
        display: Display,
        writes: bool,
    ) -> None:
        self._run = run
        self._progress = progress
        self._header = asdict(header)
        self._loggers = loggers
        self._display = display
        self._writes = writes
        self._outputs = Outputs("training")
        self._saved = (progress.step, progress.closed_step)

    def log(self, row: Metrics) -> None:
        self._progress.latest |= row
        if self._writes:
            self._run.history.append(row)
            self._loggers.log(strict_json(row))
            self._display.show_row(row)

    def log_test(self, scores: Metrics) -> None:
        self._progress.latest |= scores
        if self._writes:
            self._run.history.add_to_step(self._progress.step, scores)
            self._loggers.log(strict_json(scores) | {"step": self._progress.step})

    def log_pictures(self, pictures: Mapping[str, "Image"]) -> None:
        if not self._writes:
            return
        files = []
        for index, (name, picture) in enumerate(pictures.items()):
            file = self._run.path / "pictures" / f"{index}_{file_stem(name)}.jpg"
            try:
                self._outputs.write({file: as_jpeg(picture, quality=90)}, durable=False)
                files.append(file)
            except Refused:
                log.warning(f"{file} is not as the run wrote it, so it is left alone.")
        if files:
            self._loggers.log_images(self._progress.step, files)

    def log_mistakes(self, make: Callable[[], Iterable[Mistake]]) -> None:
        self._loggers.log_mistakes(make)

    def advance(self, progress: Progress) -> None:
        if self._writes:
            self._display.advance(progress)

    def save(self, state: Callable[[], dict[str, Any]], progress: Progress) -> None:
        # Saving one state twice would push the only older checkpoint out.
        if not self._writes or self._saved == (progress.step, progress.closed_step):
            return
        best, revision = progress.best, self._run.meta().defaults_revision
        checkpoint = Checkpoint(
            defaults_revision=revision, step=progress.step, best=best, selected="model", **self._header, **state()
        )
        if best and checkpoint.ema is not None:
            checkpoint.selected = best.selected
        self._run.history.flush_to_disk()  # A checkpoint must never be ahead of the history.
        Checkpoints(self._run.path).save(checkpoint, is_best=best is not None and best.step == progress.step)
        self._saved = (progress.step, progress.closed_step)
        self._run.write_summary(progress.summary(Status.RUNNING))
