"""A finished run's worst validation mistakes, kept for the loggers that show them."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from runner.storage.files import read_json, write_atomically

Mistake = tuple[str, str, bytes]  # the image's name, what went wrong, and a JPEG


def write_mistakes(run: Path, mistakes: Iterable[Mistake]) -> None:
    folder, rows = run / "mistakes", []
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for index, (name, text, picture) in enumerate(mistakes):
        (folder / f"{index}.jpg").write_bytes(picture)
        rows.append([name, text])
    write_atomically(folder / "table.json", json.dumps({"rows": rows}).encode())


def read_mistakes(run: Path) -> list[Mistake]:
    folder = run / "mistakes"
    rows = enumerate(read_json(folder / "table.json").get("rows", []))
    files = [(name, text, folder / f"{index}.jpg") for index, (name, text) in rows]
    # A link in a stranger's run could lead to a private file.
    return [
        (name, text, file.read_bytes()) for name, text, file in files if file.resolve().is_relative_to(run.resolve())
    ]
