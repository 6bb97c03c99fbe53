"""Keeps a finished run's worst validation mistakes for the loggers that show them."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path

from runner.storage.files import read_json
from runner.storage.outputs import Outputs, Refused

log = logging.getLogger(__name__)

Mistake = tuple[str, str, bytes]  # the image's name, what went wrong, and a JPEG


def write_mistakes(run: Path, mistakes: Iterable[Mistake]) -> None:
    folder, outputs = run / "mistakes", Outputs("training")
    files, rows = {}, []
    for index, (name, text, picture) in enumerate(mistakes):
        files[folder / f"{index}.jpg"] = picture
        rows.append([name, text])
    try:
        outputs.write(files | {folder / "table.json": json.dumps({"rows": rows}).encode()})
    except Refused:
        log.warning(f"{folder} holds files that the run did not write, so its mistakes are not saved there.")
        return
    outputs.remove(file for file in folder.glob("*.jpg") if file not in files)


def read_mistakes(run: Path) -> list[Mistake]:
    folder = run / "mistakes"
    rows = enumerate(read_json(folder / "table.json").get("rows", []))
    files = [(name, text, folder / f"{index}.jpg") for index, (name, text) in rows]
    # A link in a stranger's run could lead to a private file.
    return [
        (name, text, file.read_bytes()) for name, text, file in files if file.resolve().is_relative_to(run.resolve())
    ]
