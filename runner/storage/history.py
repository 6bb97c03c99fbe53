"""metrics.jsonl: the record of a run, one row for each logged step."""

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from runner.metrics import Metrics
from runner.storage.files import naming, strict_json, write_atomically

log = logging.getLogger(__name__)


class History:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._damaged: set[int] = set()

    def rows(self) -> list[Metrics]:
        """Skips damaged lines. It warns of each but the last, which a kill often cuts short."""
        if not self.path.exists():
            return []
        lines = [line for line in self.path.read_bytes().split(b"\n") if line.strip(b"\0\r ")]
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                if not isinstance(row, dict) or not isinstance(row.get("step"), int):
                    raise ValueError("no step")
                rows.append(row)
            except ValueError as error:
                if number < len(lines) and number not in self._damaged:
                    self._damaged.add(number)
                    log.warning(f"{self.path}, line {number} is damaged ({error}), so the history lacks that row.")
        return rows

    def append(self, row: Metrics) -> None:
        with naming(self.path), self.path.open("ab") as file:
            file.write(_line(row))

    def flush_to_disk(self) -> None:
        with naming(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Drops what a broken run logged after its checkpoint. Test scores belong to a run's end alone."""
        kept = (row for row in self.rows() if row["step"] <= step)
        self.rewrite({k: v for k, v in row.items() if not k.startswith("test/")} for row in kept)

    def add_to_step(self, step: int, metrics: Metrics) -> None:
        rows = {row["step"]: row for row in self.rows()}
        rows[step] = rows.get(step, {"step": step}) | metrics
        self.rewrite(rows.values())

    def rewrite(self, rows: Iterable[Metrics]) -> None:
        content = b"".join(map(_line, rows))
        write_atomically(self.path, content, self.path.with_suffix(".jsonl.damaged") if self._damaged else None)
        self._damaged.clear()


def _line(row: Metrics) -> bytes:
    return json.dumps(strict_json(row)).encode() + b"\n"
