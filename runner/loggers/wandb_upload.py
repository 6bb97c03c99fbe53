"""One stretch of sending a run to W&B, and the receipt for it.

meta.json's "wandb" entry holds the run's identity and, under "uploaded", None if nothing was ever sent. Otherwise the
receipt says what was: the first "rows" rows of the history, with their "digest", as "lines" lines. It is "clean" once
the server has said that it holds them. While a process is sending there is no digest, because a kill leaves the
server's state unknown.
"""

import hashlib
import io
import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from runner.loggers import wandb_client
from runner.loggers.wandb_client import Patience
from runner.loggers.wandb_identity import Identity, config_for
from runner.metrics import Metrics
from runner.status import Status
from runner.storage.directory import RunDirectory
from runner.storage.mistakes import read_mistakes
from runner.text import printable


def unsent_rows(identity: Identity, rows: list[Metrics], lines: int | None) -> list[Metrics] | None:
    """The rows that would complete the server's copy of that many lines, or None if no rows can."""
    receipt = identity["uploaded"]
    if not lines:
        return rows if lines == 0 or receipt is None else None
    if receipt is None or "digest" not in receipt or receipt["digest"] != _digest(rows[: receipt["rows"]]):
        return None  # without a receipt, `wandb sync` has sent the offline files, repeated steps included
    # Version 0.1.0 did not count the lines, and pictures and test scores take one each.
    holds_them = lines == receipt["lines"] if "lines" in receipt else lines >= receipt["rows"]
    return rows[receipt["rows"] :] if holds_them else None


def contents_of(run: RunDirectory, status: str, log_model: bool, images: bool) -> dict[str, Any]:
    """The part of a receipt that says what a whole copy of the run holds."""
    rows, best = run.rows(), run.summary()["best"]
    has_model = log_model and status == Status.FINISHED and best and (run.checkpoints / "best.pt").is_file()
    return {
        "rows": len(rows),
        "digest": _digest(rows),
        "status": status,
        "arm": run.meta().get("sweep", {}).get("arm"),
        "model": best["step"] if has_model else None,
        "images": images,
    }


class Upload:
    """Starts the run on the server, which holds `lines` lines of it, and sends `unsent`: see `unsent_rows`."""

    def __init__(
        self,
        directory: RunDirectory,
        identity: Identity,
        config: Mapping[str, Any],
        lines: int | None,
        unsent: list[Metrics] | None,
        patience: Patience,
        seconds: float,
    ) -> None:
        self._directory, self._patience, self._lines = directory, patience, lines or 0
        self._model = (identity["uploaded"] or {}).get("model")
        self._is_whole = unsent is not None
        sent = config_for(identity, config)
        with patience.spending():
            self.run = wandb_client.start(directory.path, identity, sent, "online", seconds, patience.left * 0.7)
        self.url = self.run.url
        self._identity = identity | {"entity": self.run.entity}
        self._record({"clean": False})
        for row in unsent or []:
            self.send(row.copy)

    def send(self, make_row: Callable[[], Metrics]) -> None:
        is_whole, self._is_whole = self._is_whole, False  # if this raises, no more rows will come
        self.run.log(make_row())
        self._is_whole, self._lines = is_whole, self._lines + 1

    def show(self, pictures: Sequence[Path]) -> None:
        self.run.summary["val/predictions"] = images_of(pictures)

    def show_mistakes(self) -> None:
        """The client asks the server questions before it takes a table, and the history matters more."""
        with suppress(TimeoutError):
            self._patience.wait(lambda: show_mistakes(self.run, self._directory.path), self._patience.left * 0.2)

    def finish(self, status: str, log_model: bool, images: bool) -> str:
        """What the server's copy lacks, or nothing. Raises TimeoutError if the server has stopped answering."""
        summary, contents = self._directory.summary(), contents_of(self._directory, status, log_model, images)
        sent = {"clean": False} | (contents | {"lines": self._lines} if self._is_whole else {})
        why = ""
        if contents["model"] not in (None, self._model):
            file, seconds = self._directory.checkpoints / "best.pt", self._patience.left * 0.6
            try:
                self._patience.wait(
                    lambda: wandb_client.upload_model(self.run, file, summary["best"], seconds), seconds
                )
                self._model = contents["model"]
            except Exception as error:  # the history matters more, and the receipt says that the model is owed
                why = " ".join(str(error).split())[:200] or "it took too long"
        self._record(sent | {"status": None, "model": self._model})
        try:
            self._patience.wait(lambda: wandb_client.finish(self.run, status, summary), self._patience.left * 0.8)
        except TimeoutError:
            if not why:
                raise
            return f"lacks the model ({why})"  # whose upload holds the client up, though the server answers
        if not self._is_whole:
            return "may have gaps or repeated steps"
        lines = self._lines_taken()
        self._record(sent | {"clean": lines == self._lines, "model": self._model})
        if lines != self._lines:
            return "could not be checked" if lines is None else f"has {lines} of the {self._lines} rows that were sent"
        return why and f"lacks the model ({why})"

    def _lines_taken(self) -> int | None:
        """The client drops what the server refuses, without a word. The server may need a moment to count."""
        lines = None
        for pause in (0, 0.5, 1, 2):
            if self._patience.left > pause:
                with self._patience.spending():
                    time.sleep(pause)
                with suppress(Exception):
                    lines = lines_of(self._identity, self._patience, 20) or 0
            if lines == self._lines:
                break
        return lines

    def _record(self, receipt: dict[str, Any]) -> None:
        self._directory.update_meta(wandb=self._identity | {"uploaded": receipt})


def lines_of(identity: Identity, patience: Patience, seconds: float) -> int | None:
    return patience.wait(lambda: wandb_client.lines_on_server(identity, seconds), seconds)


def images_of(files: Sequence[Path]) -> list[Any]:
    import wandb

    pictures = [Image.open(io.BytesIO(file.read_bytes())) for file in files]
    # W&B shows every picture of a list at the size of the first.
    size = max(picture.width for picture in pictures), max(picture.height for picture in pictures)
    return [
        wandb.Image(ImageOps.pad(picture, size, color="white"), caption=file.stem, file_type="jpg")
        for picture, file in zip(pictures, files, strict=True)
    ]


def show_mistakes(run: Any, folder: Path) -> None:
    import wandb

    rows = [
        [wandb.Image(Image.open(io.BytesIO(picture)), file_type="jpg"), printable(name), printable(text)]
        for name, text, picture in read_mistakes(folder)
    ]
    if rows:
        run.summary["val/mistakes"] = wandb.Table(["image", "file", "mistake"], rows)


def _digest(rows: list[Metrics]) -> str:
    return hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()[:16]
