"""Writes predictions one by one, so that memory stays flat and a failure keeps those so far."""

import csv
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.storage.files import csv_bytes, strict_json
from runner.storage.outputs import Outputs, writing
from runner.tasks.task import Task
from runner.terminal import shell_path
from runner.text import inert_cell

log = logging.getLogger(__name__)

Prediction = dict[str, Any]


def rows_of(task: Task, prediction: Prediction) -> list[dict[str, Any]]:
    place = {key: prediction[key] for key in ("file", "frame", "time") if key in prediction}
    return [place | row for row in task.prediction_rows(prediction)]


def json_item(prediction: Prediction, place: int) -> str:
    """Returns the text that continues a JSON list with a line for this item."""
    return (",\n" if place else "[") + json.dumps(strict_json(prediction))


class _ResultFile:
    """A JSON or CSV file that is whole after every change, or else as it was before."""

    def __init__(self, stream: io.FileIO, task: Task, is_table: bool) -> None:
        self._stream, self._task, self._header, self.count = stream, task, ["file"], 0
        self.add = self._add_rows if is_table else self._add_item
        self._extend(_lines([self._header]) if is_table else "[]\n")

    def _add_item(self, prediction: Prediction) -> None:
        self._extend(json_item(prediction, self.count) + "]\n", over=len("]\n" if self.count else "[]\n"))
        self.count += 1

    def _add_rows(self, prediction: Prediction) -> None:
        rows = rows_of(self._task, prediction)
        if new := [name for name in dict.fromkeys(name for row in rows for name in row) if name not in self._header]:
            # A video or a task of the user's own may bring a new column late, so the rows so far are widened.
            self._stream.seek(0)
            content = self._stream.readall()
            _, *old = csv.reader(io.StringIO(content.decode(), newline=""))
            self._header += new
            self._extend(_lines([self._header, *(row + [""] * len(new) for row in old)]), over=len(content))
        self._extend(_lines([inert_cell(row.get(name)) for name in self._header] for row in rows))
        self.count += 1

    def _extend(self, text: str, over: int = 0) -> None:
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


def _lines(rows: Iterable[Iterable[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


@contextmanager
def file_of_results(out: Path, task: Task, outputs: Outputs) -> Iterator[Callable[[Prediction], None]]:
    """Gives a function that adds a result. The file takes the name `out` only when it holds them all."""
    writer: _ResultFile | None = None
    with outputs.growing(out) as partial:
        try:
            with io.FileIO(partial, "r+") as stream:
                with writing(out):
                    writer = _ResultFile(stream, task, is_table=out.suffix.lower() == ".csv")
                yield writing(out)(writer.add)
        except BaseException:
            if writer and writer.count:
                log.warning(f"The results for the first {writer.count:,} image(s) are kept in {shell_path(partial)}.")
            else:
                partial.unlink(missing_ok=True)
            raise


@contextmanager
def ranking(out: Path, outputs: Outputs) -> Iterator[Callable[[dict[str, Any], float | None], None]]:
    """Gives a function that takes an image's cells and uncertainty. The table is written when it has them all."""
    rows: dict[object, dict[str, Any]] = {}

    def add(cells: dict[str, Any], uncertainty: float | None) -> None:
        # With labels, a frame is a file of its own, which may also be among the inputs.
        key = (cells["file"], None if "status" in cells else cells.get("frame"))
        rows[key] = rows.get(key, {}) | cells | {"uncertainty": uncertainty}

    yield add
    # Nobody needs to start with an image that someone has labelled already.
    ranked = sorted(rows.values(), key=lambda row: (row.get("status") == "existing", -row["uncertainty"]))
    columns = [name for name in ("frame", "time", "status") if any(name in row for row in ranked)]
    table = (row | {"rank": rank} for rank, row in enumerate(ranked, 1))
    outputs.write({out: csv_bytes(["rank", "file", "uncertainty", *columns], table)})
    log.info(f"{shell_path(out)} ranks the images, with those that the model is least sure of first.")
