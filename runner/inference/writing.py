"""Writes predictions one by one, so that memory stays flat and a failure keeps those so far."""

import csv
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TextIO

from runner.storage.files import naming, strict_json
from runner.tasks.task import Task
from runner.terminal import shell_path
from runner.text import inert_cell

log = logging.getLogger(__name__)

Prediction = dict[str, Any]


def rows_of(task: Task, prediction: Prediction) -> list[dict[str, Any]]:
    return [{"file": prediction["file"]} | row for row in task.prediction_rows(prediction)]


class JsonList:
    """With a line for each item."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.count = stream, 0

    def add(self, prediction: Prediction) -> None:
        self._stream.write((",\n" if self.count else "[") + json.dumps(strict_json(prediction)))
        self.count += 1

    def close(self) -> None:
        self._stream.write("]\n" if self.count else "[]\n")


class _Table:
    def __init__(self, stream: TextIO, task: Task) -> None:
        self._stream, self._task, self.count = stream, task, 0
        self._header: list[str] = []

    def add(self, prediction: Prediction) -> None:
        for row in rows_of(self._task, prediction):
            if new := [name for name in row if name not in self._header]:
                self._widen(new)
            csv.writer(self._stream).writerow([inert_cell(row.get(name)) for name in self._header])
        self.count += 1

    def _widen(self, names: list[str]) -> None:
        """A task of the user's own may bring a new column late."""
        self._stream.seek(0)
        rows = list(csv.reader(self._stream))[1:]
        self._header += names
        self._stream.seek(0)
        csv.writer(self._stream).writerows([self._header, *(row + [""] * len(names) for row in rows)])

    def close(self) -> None:
        if not self._header:
            self._widen(["file"])


@contextmanager
def file_of_results(out: Path, task: Task) -> Iterator[Callable[[Prediction], None]]:
    """The file gets its own name only when it is whole."""
    draft = out.with_name(f"{out.stem}.partial{out.suffix}")
    out.parent.mkdir(parents=True, exist_ok=True)
    draft.unlink(missing_ok=True)
    with draft.open("w+", buffering=1, encoding="utf-8", errors="backslashreplace", newline="") as stream:
        writer: JsonList | _Table = _Table(stream, task) if out.suffix.lower() == ".csv" else JsonList(stream)

        def write(prediction: Prediction) -> None:
            with naming(draft):
                writer.add(prediction)

        try:
            with closing(writer):
                yield write
        except BaseException:
            if writer.count:
                log.warning(f"The results for the first {writer.count:,} image(s) are kept in {shell_path(draft)}.")
            else:
                draft.unlink()
            raise
    os.replace(draft, out)
