"""Checkpoint files, written in an order that a kill at any point leaves recoverable.

A save writes `last.pt` and then, if the step is the best so far, `best.pt`. Each keeps the file that
it replaces. So whichever of `last.pt` and `last.previous.pt` is resumed, the best weights that it
knows of are in itself, in `best.pt` or in `best.previous.pt`.
"""

import io
import itertools
import logging
import pickle
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch

from runner.errors import UserError
from runner.status import Status
from runner.storage.files import Damaged, replace_path, set_aside, write_atomically
from runner.storage.records import Checkpoint, Summary, parsed, read_record
from runner.storage.upgrade import FORMAT_VERSION

log = logging.getLogger(__name__)

_TRAINING_ONLY = ("optimizer", "scaler", "progress", "ema_updates", "training_model")


def read_file(path: Path) -> Any:
    """Loads tensors and plain containers only, so that a file can never run code."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not look at the checksums.
                    raise zipfile.BadZipFile("a checksum is wrong")
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Damaged(f"{path} is damaged, or holds Python objects besides tensors, so it was not loaded.") from error
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # A cut file raises whatever the reader trips over first.
        raise Damaged(f"{path} is damaged or cut short ({str(error).partition('. ')[0]}).") from error


def read_checkpoint(path: Path) -> Checkpoint:
    return parsed(read_file(path), Checkpoint, path)


def find_checkpoint(run: Path, which: str) -> Path:
    """`run` is a run's directory or a checkpoint file."""
    if run.is_file():
        return run
    path = run / "checkpoints" / f"{which}.pt"
    if path.is_file():
        return path
    if not run.exists():
        raise UserError(f"There is no run or checkpoint at {run}.")
    if path.with_name("last.pt").is_file():
        raise UserError(f"{run} has no best checkpoint yet. Give the last one instead: {path.with_name('last.pt')}")
    raise UserError(
        f"{run} holds no checkpoint, as after trainer.keep=none. Give a run's directory (for a sweep, one of its "
        "jobs) or a .pt file."
    )


def home_of(path: Path) -> Path:
    """Returns the directory of the run that a checkpoint file belongs to, or else the folder that it lies in.

    A link to a run's checkpoint belongs to that run. A directory is its own home.
    """
    if not path.is_file():
        return path
    homes = [file.parent.parent for file in (path, path.resolve()) if file.parent.name == "checkpoints"]
    return next((home for home in homes if (home / "meta.json").is_file()), homes[0] if homes else path.parent)


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._last_is_damaged = False
        self.last, self.best = run / "checkpoints/last.pt", run / "checkpoints/best.pt"

    def save(self, checkpoint: Checkpoint, is_best: bool) -> None:
        self.last.parent.mkdir(exist_ok=True)
        _write(self.last, checkpoint, _previous(self.last))
        if is_best:
            _write(self.best, _for_inference(checkpoint), _previous(self.best))

    def keep_only(self, which: str) -> None:
        """Deletes a finished run's other checkpoints, but only once those that stay have been read back.

        `which` is a value of trainer.keep.
        """
        files = [_previous(self.last), _previous(self.best), self.last, self.best]
        count = {"all": 0, "last": 2, "best": 3, "none": 4}[which]
        if not (going := [file for file in files[:count] if file.exists()]):
            return
        try:
            for file in files[count:]:
                self._read_back(file, going)
        except (UserError, OSError) as error:
            log.warning(f"{error} So no checkpoint of {self._run} is deleted, despite trainer.keep={which}.")
            return
        for file in going:
            file.unlink(missing_ok=True)

    def _read_back(self, file: Path, going: list[Path]) -> None:
        step = read_checkpoint(file).step
        if file.is_symlink() and any(map(file.samefile, going)):
            raise Damaged(f"{file} is only a link to another checkpoint.")
        best = (read_record(self._run / "summary.json", Summary) or Summary()).best
        if file == self.best and best and step != best.step:
            raise Damaged(f"{file} holds step {step}, but the best step is {best.step}.")

    def latest(self, summary: Summary) -> Checkpoint | None:
        """Returns the newest good checkpoint, or None to start from the first step. It changes no file."""
        previous = _previous(self.last)
        if self.last.exists():
            try:
                return read_checkpoint(self.last)
            except Damaged as error:
                fallback = f"the previous checkpoint, {previous}" if previous.exists() else "the first step"
                log.warning(f"{error} Resuming from {fallback}.")
                self._last_is_damaged = True
        elif (
            not previous.exists()
            and (self.best.exists() or summary.status in (Status.FINISHED, Status.PAUSED))
            and summary.step
        ):
            other = f"Start another from its best weights with init_from={self._run}, or add"
            raise UserError(
                f"{self.last} is missing, as it is after trainer.keep=best or none, so the run cannot continue. "
                f"{other if self.best.exists() else 'Add'} restart=true to set it aside and start over."
            )
        try:
            return read_checkpoint(previous) if previous.exists() else None
        except Damaged as error:
            raise UserError(
                f"{error} No good checkpoint is left. restart=true sets this run aside and starts over."
            ) from error

    def at_or_before(self, step: int) -> list[Checkpoint]:
        """Returns the newest checkpoint to train on from, and then the best that it knows of, or else nothing.

        It changes no file, and the run may be saving meanwhile.
        """
        for last in _readable(self.last, _previous(self.last)):
            if last.step <= step and last.progress:
                if not last.best:
                    return [last]
                for best in itertools.chain([last], _readable(self.best, _previous(self.best))):
                    if best.step == last.best.step:
                        return [last, best]
        return []

    def start_from(self, last: Checkpoint, best: Checkpoint | None = None) -> None:
        """Writes checkpoints that come from elsewhere. Until `last` is there, the run has none to resume."""
        self.last.parent.mkdir(parents=True, exist_ok=True)
        if best:
            _write(self.best, _for_inference(best))
        _write(self.last, last)

    def any_good(self) -> Checkpoint | None:
        """Returns the newest checkpoint that can be read, without a word about the others."""
        return next(_readable(self.last, _previous(self.last), self.best), None)

    def reconcile(self, checkpoint: Checkpoint | None) -> bool:
        """Makes the files agree with the checkpoint that `latest` gave. Returns False if its best weights are lost."""
        if self._last_is_damaged:
            history = self._run / "metrics.jsonl"
            if history.exists():  # More of it is about to be dropped than a kill would cost.
                shutil.copyfile(history, self._run / "metrics.before-fallback.jsonl")
            set_aside(self.last, "last.damaged")
        if checkpoint is not None and not self.last.exists():
            _write(self.last, checkpoint)

        if checkpoint is None or (best := checkpoint.best) is None:
            if self.best.exists():
                set_aside(self.best, "best.unused")
        elif _step_of(self.best) == best.step:
            pass
        elif best.step == checkpoint.step:
            _write(self.best, _for_inference(checkpoint), _previous(self.best))
        elif _step_of(_previous(self.best)) == best.step:
            replace_path(_previous(self.best), self.best)
        else:
            log.warning(
                f"{self.best} (step {best.step}) is missing or damaged, so the best is chosen anew "
                "from the evaluations to come."
            )
            return False
        return True


def _previous(path: Path) -> Path:
    return path.with_suffix(".previous.pt")


def _readable(*files: Path) -> Iterator[Checkpoint]:
    for file in files:
        with suppress(UserError):
            yield read_checkpoint(file)


def _step_of(path: Path) -> int | None:
    try:
        return read_checkpoint(path).step if path.exists() else None
    except Damaged:
        return None


def _for_inference(checkpoint: Checkpoint) -> Checkpoint:
    return msgspec.structs.replace(checkpoint, **dict.fromkeys(_TRAINING_ONLY))


def _write(path: Path, checkpoint: Checkpoint, keep_old_as: Path | None = None) -> None:
    """Saves a plain dict, so that the file loads with `weights_only=True` and without this package."""
    document: dict[str, Any] = {"format_version": FORMAT_VERSION, "best": None}
    for name, value in msgspec.structs.asdict(checkpoint).items():
        if value is not None:
            document[name] = msgspec.to_builtins(value) if isinstance(value, msgspec.Struct) else value
    buffer = io.BytesIO()  # torch.save would report a full disk as an obscure RuntimeError.
    torch.save(document, buffer)
    write_atomically(path, buffer.getbuffer(), keep_old_as)
