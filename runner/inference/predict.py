"""Predicts on the inputs, and sends each result to its files as soon as it is known."""

import os
import re
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from runner.data.images import read_image
from runner.data.listing import DRAWN
from runner.data.stores import ListStore
from runner.errors import UserError
from runner.formats.writers import WRITERS
from runner.inference.answers import Answers
from runner.inference.evaluate import calibrated
from runner.inference.inputs import Inputs
from runner.inference.labels_out import labels_out
from runner.inference.load import Trained
from runner.inference.writing import Prediction, file_of_results, ranking
from runner.storage.outputs import require_writable
from runner.tasks.builtin import BuiltinTask, require_builtin
from runner.tasks.drawing import as_jpeg
from runner.text import file_stem
from runner.training.display import progress_bar

_RESULT_FILES = (".json", ".csv")


@dataclass(frozen=True)
class Options:
    """The options of `predict`. Bad values are refused here, before any work is done."""

    min_score: float | None = None
    top_k: int | str | None = None
    skip_unreadable: bool = False
    out: Path | None = None  # a file of results, or with `format` a folder of labels
    draw: Path | None = None
    overwrite: bool = False
    format: str | None = None
    unsure: Path | None = None
    every: int = 1

    def __post_init__(self) -> None:
        if self.min_score is not None and not (isinstance(self.min_score, int | float) and 0 <= self.min_score <= 1):
            raise UserError(f"--min-score is a score from 0 to 1, not {self.min_score!r}.")
        if self.top_k not in (None, "all") and not (str(self.top_k).isdecimal() and int(self.top_k or 0)):
            raise UserError(f"--top-k is a whole number of at least 1, or all, not {self.top_k!r}.")
        if not isinstance(self.every, int) or self.every < 1:
            raise UserError(f"--every is a whole number of at least 1, not {self.every!r}.")
        if self.format is not None and self.format not in WRITERS:
            raise UserError(f"--format is one of {', '.join(WRITERS)}, not {self.format!r}.")
        if self.format and (not self.out or self.out.is_file() or self.out.suffix.lower() in _RESULT_FILES):
            raise UserError(f"--format {self.format} needs --out DIR: the folder of the images, or another one.")
        if self.results and self.results.suffix.lower() not in _RESULT_FILES:
            raise UserError(f"--out must name a .json or .csv file, not {self.results.name}. A folder needs --format.")
        if self.unsure and (self.unsure.suffix.lower() != ".csv" or self.unsure == self.out):
            raise UserError(f"--unsure must name a .csv file of its own, not {self.unsure.name}.")
        if self.draw and self.draw.is_file():
            raise UserError(f"--draw must name a folder, but {self.draw} is a file.")
        if self.out:
            require_writable(self.out / "label" if self.format else self.out, "--out")
        if self.unsure:
            require_writable(self.unsure, "--unsure")
        if self.draw:
            require_writable(self.draw / "picture", "--draw")

    @property
    def results(self) -> Path | None:
        return None if self.format else self.out

    @property
    def ranking(self) -> Path | None:
        """The table of the images by their uncertainty. Labels always come with one."""
        return self.unsure or (self.out / "unsure.csv" if self.format and self.out else None)


def predict(trained: Trained, inputs: Inputs, options: Options) -> Generator[Prediction, None, None]:
    """Yields one result for each image or frame, in order. A file that is skipped has only its `file` and `error`."""
    trained, store = _suited_to(trained, options), inputs.store
    outputs = trained.outputs("predict", options.overwrite, store.names)
    # No reader takes the ranking for data, so unlike the results it may be replaced inside a run's data folder.
    ranking_outputs = trained.outputs("predict --unsure", options.overwrite, store.names)
    outputs.check([options.results] if options.results else [])
    ranking_outputs.check([options.ranking] if options.ranking else [])
    context = trained.context(min_score=options.min_score)
    answers = Answers(trained, store, context, options.every, options.skip_unreadable, ranks=bool(options.ranking))
    stems = list(_picture_stems(store)) if options.draw else []
    if options.draw:
        outputs.check(_drawings(options.draw, stems, answers.clips))
    with ExitStack() as stack:
        rank, write, label = None, None, None
        if options.ranking:
            rank = stack.enter_context(ranking(options.ranking, ranking_outputs))
        if options.results:
            write = stack.enter_context(file_of_results(options.results, trained.task, outputs))
        if options.format and options.out:
            label = stack.enter_context(labels_out(trained, inputs, context, options.format, options.out))
        bar = stack.enter_context(progress_bar(len(store)))
        for answer in stack.enter_context(closing(iter(answers))):
            index, frame = answer.index, answer.frame
            place: Prediction = {"file": None if index in store.blobs else store.names[index], **answer.frame_cells}
            result = place | answer.record
            if answer.is_error:
                yield result
                continue
            if write:
                write(result)
            if rank:
                rank(label(answer) if label else place | {"file": store.names[index]}, answer.uncertainty)
            if options.draw:
                picture = trained.task.draw_prediction(read_image(answer.image, levels=store.levels), result, context)
                name = f"{stems[index]}@{frame.number:06}{DRAWN}" if frame else f"{stems[index]}{DRAWN}"
                outputs.write({options.draw / name: as_jpeg(picture, quality=90)}, durable=False)
            done, doing = (index, f"frame {frame.number:,}") if frame else (index + 1, "")
            bar.update(bar.task_ids[0], completed=done, description=doing)
            yield result


def _suited_to(trained: Trained, options: Options) -> Trained:
    """Returns the run with a task that can give what the options ask for, or refuses."""
    if not trained.preprocessing.is_known:
        raise UserError(
            "This run has a dataset of your own, so the runner does not know how to prepare files for it. In Python, "
            "runner.load(RUN, trust=True).model is the trained module."
        )
    if options.top_k:
        count = len(trained.classes) if options.top_k == "all" else int(options.top_k)
        trained = replace(trained, task=require_builtin(trained.task, "--top-k").with_top(count))
    if options.format:
        require_builtin(trained.task, "--format").label_threshold(trained.context(min_score=options.min_score))
    if options.unsure:
        require_builtin(trained.task, "--unsure")
    if not isinstance(trained.task, BuiltinTask) or options.min_score is not None:
        return trained
    return calibrated(trained) if trained.task.records_need_calibration or options.ranking else trained


def _picture_stems(store: ListStore) -> Iterator[str]:
    """Yields a name of its own for each input's drawings."""
    used: dict[str, int] = {}
    for index in range(len(store)):
        stem = file_stem(Path(store.names[index]).stem)
        count = used[stem.casefold()] = used.get(stem.casefold(), 0) + 1
        yield f"{stem}~{count}" if count > 1 else stem


def _drawings(folder: Path, stems: list[str], clips: Collection[int]) -> Iterator[Path]:
    """Yields the name of each image's drawing. Of frames, whose number is not known yet, it yields those that exist."""
    yield from (folder / f"{stem}{DRAWN}" for index, stem in enumerate(stems) if index not in clips)
    if not clips or not folder.is_dir():
        return
    of_clips = {stems[index] for index in clips}
    for name in os.listdir(folder):
        if (match := re.fullmatch(rf"(.*)@\d+{re.escape(DRAWN)}", name)) and match[1] in of_clips:
            yield folder / name
