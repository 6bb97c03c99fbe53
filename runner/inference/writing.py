"""Writes predictions one by one, so that memory stays flat and a failure keeps those so far."""

import csv
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from runner.storage.files import strict_json
from runner.storage.outputs import Outputs, writing
from runner.tasks.task import Task
from runner.terminal import shell_path
from runner.text import inert_cell

log = logging.getLogger(__name__)

Prediction = dict[str, Any]


def rows_of(task: Task, prediction: Prediction) -> list[dict[str, Any]]:
    return [{"file": prediction["file"]} | row for row in task.prediction_rows(prediction)]


def _item(prediction: Prediction, place: int) -> str:
    return (",\n" if place else "[") + json.dumps(strict_json(prediction))


class JsonList:
    """Writes a JSON list to a stream, with a line for each item."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.count = stream, 0

    def add(self, prediction: Prediction) -> None:
        self._stream.write(_item(prediction, self.count))
        self.count += 1

    def close(self) -> None:
        self._stream.write("]\n" if self.count else "[]\n")


class _File:
    """A file that is whole after every change, or else as it was before."""

    def __init__(self, stream: io.FileIO) -> None:
        self._stream = stream

    def text(self) -> str:
        self._stream.seek(0)
        return self._stream.readall().decode()

    def extend(self, text: str, over: int = 0) -> None:
        """Writes the text at the end, in place of the last `over` bytes, which are no more than the text's."""
        start = self._stream.seek(-over, os.SEEK_END)
        before = self._stream.read(over)
        try:
            self._write_at(start, text.encode(errors="backslashreplace"))
        except BaseException:
            with suppress(OSError):
                self._stream.truncate(start + over)
                self._write_at(start, before)
            raise

    def _write_at(self, start: int, content: bytes) -> None:
        self._stream.seek(start)
        while content:  # A disk that fills up takes a part, and only the next write fails.
            content = content[self._stream.write(content) :]


class _JsonFile:
    def __init__(self, file: _File) -> None:
        self._file, self.count = file, 0
        file.extend("[]\n")

    def add(self, prediction: Prediction) -> None:
        self._file.extend(_item(prediction, self.count) + "]\n", over=len("]\n" if self.count else "[]\n"))
        self.count += 1


class _CsvFile:
    def __init__(self, file: _File, task: Task) -> None:
        self._file, self._task, self.count = file, task, 0
        self._header = ["file"]
        file.extend(_lines([self._header]))

    def add(self, prediction: Prediction) -> None:
        rows = rows_of(self._task, prediction)
        if new := [name for name in dict.fromkeys(name for row in rows for name in row) if name not in self._header]:
            self._widen(new)
        self._file.extend(_lines([inert_cell(row.get(name)) for name in self._header] for row in rows))
        self.count += 1

    def _widen(self, names: list[str]) -> None:
        """Adds columns to the rows so far, because a task of the user's own may bring a new one late."""
        text = self._file.text()
        _, *rows = csv.reader(io.StringIO(text, newline=""))
        self._header += names
        wider = _lines([self._header, *(row + [""] * len(names) for row in rows)])
        self._file.extend(wider, over=len(text.encode()))


def _lines(rows: Iterable[Iterable[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


@contextmanager
def file_of_results(out: Path, task: Task, outputs: Outputs) -> Iterator[Callable[[Prediction], None]]:
    """Gives a function that adds a result. The file takes the name `out` only when it holds them all."""
    writer: _JsonFile | _CsvFile | None = None
    with outputs.growing(out) as partial:
        try:
            with io.FileIO(partial, "r+") as stream:
                with writing(out):
                    writer = _CsvFile(_File(stream), task) if out.suffix.lower() == ".csv" else _JsonFile(_File(stream))
                yield writing(out)(writer.add)
        except BaseException:
            if writer and writer.count:
                log.warning(f"The results for the first {writer.count:,} image(s) are kept in {shell_path(partial)}.")
            else:
                partial.unlink(missing_ok=True)
            raise
