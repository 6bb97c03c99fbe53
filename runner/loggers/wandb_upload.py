"""Sends a run to W&B, online or into the client's offline files, and keeps the receipt for what the server has taken.

While a process is sending, the receipt has no digest, because a kill leaves the server's state unknown.
"""

import hashlib
import io
import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from PIL import Image, ImageOps

from runner.loggers import wandb_client
from runner.loggers.wandb_client import Patience
from runner.metrics import Metrics
from runner.status import Status
from runner.storage.directory import RunDirectory
from runner.storage.mistakes import read_mistakes
from runner.storage.records import Best, Receipt, WandbRun
from runner.text import printable

_PAUSES_TO_COUNT = (0, 0.5, 1, 2)  # in seconds


def unsent_rows(receipt: Receipt | None, rows: list[Metrics], lines: int | None) -> list[Metrics] | None:
    """Returns the rows that would complete the server's copy of that many lines, or None if no rows can."""
    if not lines:
        return rows if lines == 0 or receipt is None else None
    if receipt is None or receipt.digest != _digest(rows[: receipt.rows]):
        return None  # Without a receipt, `wandb sync` has sent the offline files, repeated steps included.
    # Pictures and test scores take a line each, so a copy has at least as many lines as rows.
    holds_them = lines >= receipt.rows if receipt.lines is None else lines == receipt.lines
    return rows[receipt.rows :] if holds_them else None


def whole_receipt(run: RunDirectory, status: str, log_model: bool, images: bool) -> Receipt:
    """Returns the receipt that a whole copy of the run would have, before the server has counted its lines."""
    rows, best, sweep = run.rows(), run.summary().best, run.meta().sweep
    has_model = log_model and status == Status.FINISHED and (run.checkpoints / "best.pt").is_file()
    model = best.step if best and has_model else None
    arm = sweep.arm if sweep else None
    return Receipt(False, len(rows), _digest(rows), status=status, arm=arm, model=model, images=images)


class ClientRun:
    """A run of W&B's client, which is all that an offline run needs."""

    def __init__(self, directory: RunDirectory, run: Any) -> None:
        self._directory, self.run = directory, run

    def send(self, make_row: Callable[[], Metrics]) -> None:
        self.run.log(make_row())

    def show_mistakes(self) -> None:
        import wandb

        rows: list[Any] = [
            [wandb.Image(Image.open(io.BytesIO(picture)), file_type="jpg"), printable(name), printable(text)]
            for name, text, picture in read_mistakes(self._directory.path)
        ]
        if rows:
            self.run.summary["val/mistakes"] = wandb.Table(["image", "file", "mistake"], rows)

    def finish(self, status: str, log_model: bool, images: bool) -> str:
        """Returns what the server's copy lacks, if anything. Raises TimeoutError if the server stops answering."""
        wandb_client.finish(self.run, status, self._directory.summary().best)
        return ""


class Upload(ClientRun):
    """Starts the run on the server, which holds `lines` lines of it, and sends what `unsent_rows` gave."""

    def __init__(
        self,
        directory: RunDirectory,
        identity: WandbRun,
        config: Mapping[str, Any],
        lines: int | None,
        unsent: list[Metrics] | None,
        patience: Patience,
        seconds: float,
    ) -> None:
        with patience.spending():
            run = wandb_client.start(directory.path, identity, config, "online", seconds, patience.left * 0.7)
        super().__init__(directory, run)
        self.url, self._patience, self._lines = run.url, patience, lines or 0
        self._identity = replace(identity, entity=run.entity)
        self._model = identity.uploaded.model if identity.uploaded else None
        self._is_whole = unsent is not None
        self._record(Receipt(clean=False))
        for row in unsent or []:
            self.send(row.copy)

    def send(self, make_row: Callable[[], Metrics]) -> None:
        is_whole, self._is_whole = self._is_whole, False  # If this raises, no more rows will come.
        super().send(make_row)
        self._is_whole, self._lines = is_whole, self._lines + 1

    def show_mistakes(self) -> None:
        """The client asks the server questions before it takes a table, and the history matters more."""
        with suppress(TimeoutError):
            self._patience.wait(super().show_mistakes, self._patience.left * 0.2)

    def finish(self, status: str, log_model: bool, images: bool) -> str:
        best, whole = self._directory.summary().best, whole_receipt(self._directory, status, log_model, images)
        lack = self._send_model(best) if best and whole.model not in (None, self._model) else ""
        sent = replace(whole, lines=self._lines) if self._is_whole else Receipt(clean=False)
        self._record(replace(sent, status=None, model=self._model))
        try:
            self._patience.wait(lambda: wandb_client.finish(self.run, status, best), self._patience.left * 0.8)
        except TimeoutError:
            if not lack:
                raise
            return lack  # The server answers, and it is the model's upload that holds the client up.
        if not self._is_whole:
            return "may have gaps or repeated steps"
        lines = self._lines_taken()
        self._record(replace(sent, clean=lines == self._lines, model=self._model))
        if lines != self._lines:
            return "could not be checked" if lines is None else f"has {lines} of the {self._lines} rows that were sent"
        return lack

    def _send_model(self, best: Best) -> str:
        """Returns a failure in words. The history matters more, and the receipt says that the model is owed."""
        file, seconds = self._directory.checkpoints / "best.pt", self._patience.left * 0.6
        try:
            self._patience.wait(lambda: wandb_client.upload_model(self.run, file, best, seconds), seconds)
        except Exception as error:
            return f"lacks the model ({' '.join(str(error).split())[:200] or 'it took too long'})"
        self._model = best.step
        return ""

    def _lines_taken(self) -> int | None:
        """The client drops what the server refuses, without a word. The server may need a moment to count."""
        lines = None
        for pause in _PAUSES_TO_COUNT:
            if self._patience.left > pause:
                with self._patience.spending():
                    time.sleep(pause)
                with suppress(Exception):
                    lines = wandb_client.lines_on_server(self._identity, self._patience, 20) or 0
            if lines == self._lines:
                break
        return lines

    def _record(self, receipt: Receipt) -> None:
        self._directory.update_meta(wandb=replace(self._identity, uploaded=receipt))


def images_of(files: Sequence[Path]) -> list[Any]:
    import wandb

    pictures = [Image.open(io.BytesIO(file.read_bytes())) for file in files]
    # W&B shows every picture of a list at the size of the first.
    size = max(picture.width for picture in pictures), max(picture.height for picture in pictures)
    return [
        wandb.Image(ImageOps.pad(picture, size, color="white"), caption=file.stem, file_type="jpg")
        for picture, file in zip(pictures, files, strict=True)
    ]


def _digest(rows: list[Metrics]) -> str:
    return hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()[:16]
