"""Sends a run to W&B, online or into the client's offline files, and keeps the receipt for what the server has taken.

While a process is sending, the receipt has no digest, because a kill leaves the server's state unknown.
"""

import io
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from PIL import Image, ImageOps

from runner.loggers import wandb_client
from runner.loggers.wandb_client import Held, Patience, Server
from runner.loggers.wandb_identity import new_id
from runner.loggers.wandb_labels import Labels, config_of, digest_of, own_conditions, peak_lr
from runner.loggers.wandb_model import upload_model
from runner.loggers.wandb_sweep import sweep_id
from runner.metrics import Metrics
from runner.status import Status
from runner.storage.directory import SWEEP_FILE, RunDirectory
from runner.storage.mistakes import read_mistakes
from runner.storage.records import Best, Receipt, WandbRun
from runner.text import printable

_PAUSES_TO_COUNT = (0, 0.5, 1, 2)  # in seconds
_SECONDS_TO_ABANDON = 5  # The client ends no run while a file of it is on its way, until this much time has passed.


def is_anothers(identity: WandbRun, held: Held | None) -> bool:
    """Returns whether another copy of the run's folder has written to its W&B run since this one did."""
    if not (held and held.lines):
        return False
    if mark := held.label("upload_id"):
        return mark not in identity.uploads
    receipt = identity.uploaded
    return bool(receipt and receipt.lines is not None and held.lines > receipt.lines)


def unsent_rows(receipt: Receipt | None, rows: list[Metrics], lines: int | None) -> list[Metrics] | None:
    """Returns the rows that would complete the server's copy of that many lines, or None if no rows can."""
    if not lines:
        return rows if lines == 0 or receipt is None else None
    if receipt is None or receipt.digest != digest_of(rows[: receipt.rows]):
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
    return Receipt(False, len(rows), digest_of(rows), status=status, arm=arm, model=model, images=images)


def relabel(run: RunDirectory, identity: WandbRun, labels: Labels, sweep: str, server: Server) -> None:
    """Changes the labels of a run that has ended, and notes that in `identity`. Another sweep's run is left alone."""
    if not (identity.uploaded and (held := server.held(identity))):
        return
    identity.member_of = held.label("sweep_id") or sweep
    if identity.member_of == sweep:
        facts = {key: value for key, value in config_of(run).items() if key in ("lr", "resolved")}
        server.relabel(held, facts | labels.config | {"sweep_id": sweep}, labels.summary)
        receipt, place = identity.uploaded, run.meta().sweep
        receipt.labels, receipt.arm = labels.digest, place.arm if place else None
        receipt.status = receipt.status and labels.summary["status"]  # An upload that did not end has none.
    run.update_meta(wandb=identity)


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
        self._end(status)
        return ""

    def _end(self, status: str) -> None:
        best = self._directory.summary().best
        scores = {f"best/{name}": value for name, value in ({"step": best.step} | best.metrics).items()} if best else {}
        summary = scores | Labels.alone(self._directory, status).summary
        wandb_client.finish(self.run, status, summary, peak_lr(self._directory))


class Upload(ClientRun):
    """Starts the run on the server, which holds `lines` lines of it, and sends what `unsent_rows` gave."""

    def __init__(
        self,
        directory: RunDirectory,
        identity: WandbRun,
        lines: int | None,
        unsent: list[Metrics] | None,
        patience: Patience,
        seconds: float,
    ) -> None:
        home = directory.path.parent
        self._identity = replace(
            identity,
            uploads=[*identity.uploads, new_id()],
            member_of=sweep_id(home) if directory.meta().sweep and (home / SWEEP_FILE).is_file() else None,
            axes=identity.axes if lines else own_conditions(directory),
        )
        super().__init__(directory, None)
        with patience.spending():
            self._start(seconds, patience.left * 0.7)
        self.url, self._patience, self._lines = self.run.url, patience, lines or 0
        self._identity.entity = self.run.entity
        self._model = identity.uploaded.model if identity.uploaded else None
        self._is_whole = unsent is not None
        self._record(Receipt(clean=False))
        for row in unsent or []:
            self.send(row.copy)

    def _start(self, seconds: float, finish_seconds: float) -> None:
        config = config_of(self._directory)
        self.run = wandb_client.start(self._directory.path, self._identity, config, "online", seconds, finish_seconds)

    def send(self, make_row: Callable[[], Metrics]) -> None:
        is_whole, self._is_whole = self._is_whole, False  # If this raises, no more rows will come.
        row = make_row()
        self.run.log(row | {f"step/{condition}": row["step"] for condition in self._identity.axes})
        self._is_whole, self._lines = is_whole, self._lines + 1

    def show_mistakes(self) -> None:
        """The client asks the server questions before it takes a table, and the history matters more."""
        with suppress(TimeoutError):
            self._patience.wait(super().show_mistakes, self._patience.left * 0.2)

    def finish(self, status: str, log_model: bool, images: bool) -> str:
        """The run ends before its model goes up, so that a kill or a stall in that upload costs nothing else."""
        best, whole = self._directory.summary().best, whole_receipt(self._directory, status, log_model, images)
        sent = replace(whole, lines=self._lines) if self._is_whole else Receipt(clean=False)
        self._record(replace(sent, status=None))
        self._patience.wait(lambda: self._end(status), self._patience.left * 0.8)
        sent.labels, lack = Labels.alone(self._directory, status).digest, "may have gaps or repeated steps"
        if self._is_whole:
            lines = self._lines_taken()
            sent.clean = lines == self._lines
            lack = "could not be checked" if lines is None else f"has {lines} of the {self._lines} rows that were sent"
        self._record(sent)
        lacks = [] if sent.clean else [lack]
        if best and whole.model not in (None, self._model):
            try:
                self._send_model(best, sent)
            except Exception as error:
                lacks.append(f"lacks the model ({' '.join(str(error).split())[:200] or 'no answer in time'})")
        return " and ".join(lacks)

    def _send_model(self, best: Best, sent: Receipt) -> None:
        def end() -> None:
            Patience(15).wait(lambda: self._end(Status.FINISHED), 15)

        self._start(10, _SECONDS_TO_ABANDON)
        try:
            upload_model(self.run, self._directory.checkpoints / "best.pt", best)
            self._model = best.step
            self._record(sent)
        finally:
            try:
                end()
            except TimeoutError:  # The client has dropped the run's end too, which W&B would show as a crash.
                with suppress(Exception):
                    self._start(10, 10)
                    end()

    def _lines_taken(self) -> int | None:
        """The client drops what the server refuses, without a word. The server may need a moment to count."""
        lines, server = None, Server(self._patience, 20)
        for pause in _PAUSES_TO_COUNT:
            if self._patience.left > pause:
                with self._patience.spending():
                    time.sleep(pause)
                with suppress(Exception):
                    held = server.held(self._identity)
                    lines = held.lines if held else 0
            if lines == self._lines:
                break
        return lines

    def _record(self, receipt: Receipt) -> None:
        self._directory.update_meta(wandb=replace(self._identity, uploaded=replace(receipt, model=self._model)))


def images_of(files: Sequence[Path]) -> list[Any]:
    import wandb

    pictures = [Image.open(io.BytesIO(file.read_bytes())) for file in files]
    # W&B shows every picture of a list at the size of the first.
    size = max(picture.width for picture in pictures), max(picture.height for picture in pictures)
    return [
        wandb.Image(ImageOps.pad(picture, size, color="white"), caption=file.stem, file_type="jpg")
        for picture, file in zip(pictures, files, strict=True)
    ]
