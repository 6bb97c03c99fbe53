"""A run's directory, with its small files and its lock. Importing this does not import torch."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from msgspec.structs import replace

from runner.config.tree import Settings
from runner.errors import UserError
from runner.metrics import Metrics
from runner.status import Status
from runner.storage import repair
from runner.storage.files import Damaged, read_json, replace_path, strict_json, write_atomically
from runner.storage.history import History
from runner.storage.ingredients import Fingerprints, Ingredients
from runner.storage.occupancy import LOCK_FILE, SWEEP_FILE, note_failed_start, occupant
from runner.storage.records import Meta, Summary, Sweep, read_record, write_record
from runner.storage.settings_file import read_settings, write_settings
from runner.storage.upgrade import REVISION, upgrade
from runner.terminal import LogFormat

log = logging.getLogger(__name__)

T = TypeVar("T")
_SET_ASIDE = re.compile(r".+\.old-\d{8}-\d{6}(-\d+)?")


class RunDirectory:
    def __init__(self, path: Path, read_only: bool = False) -> None:
        """With `read_only`, a damaged file is rebuilt in memory alone."""
        self.path, self._read_only = path, read_only
        self.history = History(path / "metrics.jsonl")
        self.checkpoints = path / "checkpoints"

    def holds_run(self) -> bool:
        return (self.path / "meta.json").is_file() and (self.path / "config.yaml").is_file()

    def settings(self) -> Settings:
        def read(file: Path) -> Settings:
            return upgrade("Settings", read_settings(file), file)

        return self._read("config.yaml", read, lambda: repair.settings(self.path), write_settings)

    def write_settings(self, settings: Settings) -> None:
        write_settings(self.path / "config.yaml", settings)

    def meta(self) -> Meta:
        meta = self._read("meta.json", lambda file: read_record(file, Meta), lambda: repair.meta(self.path))
        return meta or Meta(defaults_revision=REVISION)

    def update_meta(self, **fields: Any) -> None:
        write_record(self.path / "meta.json", replace(self.meta(), **fields))

    def summary(self) -> Summary:
        def rebuild() -> Summary:
            return repair.summary(self.path, self.settings(), self.history.rows())

        return self._read("summary.json", lambda file: read_record(file, Summary), rebuild) or Summary()

    def write_summary(self, summary: Summary) -> None:
        write_record(self.path / "summary.json", summary)

    def record_failure(self, error: str) -> None:
        self.write_summary(replace(self.summary(), status=Status.FAILED, error=error))

    def ingredients(self) -> Ingredients:
        """If ingredients.json cannot be read, the fingerprints in meta.json are all that is known."""
        try:
            if recorded := read_record(self.path / "ingredients.json", Ingredients):
                return recorded
        except Damaged as error:
            log.warning(f"{error} The run's data is still known, but its code and weight files are not.")
        data = self.meta().data
        return Ingredients(Fingerprints(data.fingerprint if data else {}))

    def write_ingredients(self, ingredients: Ingredients) -> None:
        write_record(self.path / "ingredients.json", ingredients)

    def rows(self) -> list[Metrics]:
        """Returns the history. If it ends before the summary's last row, this warns and adds what is known."""
        rows = self.history.rows()
        if lost := repair.lost_rows(rows, self.summary()):
            first, last = rows[-1]["step"] + 1 if rows else 1, lost[-1]["step"]
            log.warning(
                f"{self.history.path} was cut short, and lacks the rows of steps {first} to {last}. What the summary "
                f"holds of step {' and '.join(str(row['step']) for row in lost)} is put back. No weight is affected."
            )
        return rows + lost

    def mend_history(self) -> None:
        """Saves the rows that `rows` puts back. Only the holder of the lock may call it."""
        if len(rows := self.rows()) > len(self.history.rows()):
            self.history.rewrite(rows)

    def jackknife(self) -> dict[str, Any]:
        """Returns, under `last` and `best`, each metric's value with each group of images left out."""
        try:
            return read_json(self.path / "jackknife.json")
        except Damaged as error:
            log.warning(f"{error} Without it, this run says nothing of the luck of the images.")
            return {}

    def write_jackknife(self, scores: dict[str, Any]) -> None:
        write_atomically(self.path / "jackknife.json", json.dumps(strict_json(scores)).encode())

    def trained_images(self) -> bytes | None:
        """Returns eight bytes for each image that the run's weights were trained on, here or before `init_from`."""
        file = self.path / "trained-images.bin"
        content = file.read_bytes() if file.is_file() else b""
        return content if content and len(content) % 8 == 0 else None

    def trained_signatures(self) -> bytes | None:
        """Returns what those images look like, by which their near copies are found."""
        file = self.path / "trained-signatures.bin"
        return file.read_bytes() if file.is_file() else None

    def write_trained_images(self, keys: bytes, signatures: bytes) -> None:
        if keys and keys != self.trained_images():
            write_atomically(self.path / "trained-images.bin", keys)
        if signatures and signatures != self.trained_signatures():
            write_atomically(self.path / "trained-signatures.bin", signatures)

    def awaits_its_past(self) -> bool:
        """Returns whether the run is a fork that has yet to get the checkpoint that it starts from."""
        meta = self.meta()
        return bool(meta.origin and not meta.resumes and not (self.checkpoints / "last.pt").exists())

    def has_progress(self) -> bool:
        with suppress(FileNotFoundError):
            if self.history.path.stat().st_size:
                return True
        return any(self.checkpoints.glob("*.pt"))

    def _read(
        self,
        name: str,
        read: Callable[[Path], T],
        rebuild: Callable[[], T | None],
        write: Callable[[Path, Any], None] = write_record,
    ) -> T:
        """A damaged file is rebuilt from the checkpoint, and kept beside the new one."""
        file = self.path / name
        try:
            return read(file)
        except Damaged as error:
            if (content := rebuild()) is None:
                raise Damaged(f"{error} No checkpoint can replace it. restart=true starts the run over.") from error
            log.warning(f"{error} It is rebuilt from the run's other files, as far as they tell.")
        if not self._read_only:
            with suppress(OSError):  # A run that cannot be written can still be read.
                write_atomically(self.path / f"{name}.damaged", file.read_bytes())
                write(file, content)
        return content

    @contextmanager
    def keeping_log(self, so_far: Sequence[logging.LogRecord]) -> Iterator[None]:
        """Appends the records `so_far`, and all that is logged in the block, to train.log."""
        handler = _LogFile(self.path / "train.log", encoding="utf-8", delay=True)
        handler.setFormatter(LogFormat("%(asctime)s %(kind)s%(message)s"))
        for record in so_far:
            handler.emit(record)
        logging.getLogger("runner").addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger("runner").removeHandler(handler)
            with suppress(OSError):
                handler.close()


def load_sweep(folder: Path) -> Sweep | None:
    """Returns the folder's sweep.json, or None if that is missing or damaged."""
    try:
        return read_record(folder / SWEEP_FILE, Sweep)
    except Damaged as error:
        log.warning(f"{error} Each run still knows its place, and repeating the sweep's command writes it anew.")
        return None


def jobs_in(folder: Path) -> list[RunDirectory]:
    """Returns the readable runs in the folder that know themselves to be jobs of a sweep."""
    jobs = []
    for run in (RunDirectory(file.parent) for file in sorted(folder.glob("*/meta.json"))):
        with suppress(UserError):
            if run.holds_run() and not _SET_ASIDE.fullmatch(run.path.name) and run.meta().sweep:
                jobs.append(run)
    return jobs


def defaults_revision(folder: Path) -> int:
    """Returns the revision of the defaults that the folder's run or sweep was made with."""
    if occupant(folder) == "run":
        return RunDirectory(folder).meta().defaults_revision
    if sweep := load_sweep(folder):
        return sweep.defaults_revision
    return min((job.meta().defaults_revision for job in jobs_in(folder)), default=REVISION)


def find_runs(folders: Sequence[Path], allow_none: bool = False) -> list[Path]:
    """Returns the runs at or below the folders, each once. Runs that were set aside count only if named."""
    found: dict[str, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}.")
        for place, inner, files in os.walk(folder):
            if "meta.json" in files and "config.yaml" in files:
                found.setdefault(os.path.realpath(place), Path(place))
                inner.clear()
            inner[:] = sorted(name for name in inner if not name.startswith(".") and not _SET_ASIDE.fullmatch(name))
    if not found and not allow_none:
        raise UserError(f"There are no runs in {', '.join(map(str, folders))}.")
    return list(found.values())


@contextmanager
def claimed(folder: Path, restart: bool) -> Iterator[None]:
    """Holds the folder's lock. The system releases it when the process dies, however it dies.

    The folder has passed `require_room`. `restart` first sets an earlier run or sweep aside. A folder that ends up
    empty is removed.
    """
    if restart and occupant(folder):
        log.info(f"The earlier run was set aside as {set_aside(folder)}")
    with _locked(folder):
        try:
            yield
        finally:
            with suppress(OSError):
                note_failed_start(folder)
                if os.listdir(folder) == [LOCK_FILE]:
                    (folder / LOCK_FILE).unlink()
                    folder.rmdir()


def set_aside(folder: Path) -> Path:
    """Renames a run or sweep that no process is running to NAME.old-TIME, and returns its new path."""
    with _locked(folder):
        aside = stem = f"{folder}.old-{time.strftime('%Y%m%d-%H%M%S')}"
        count = 1
        while os.path.exists(aside):
            aside, count = f"{stem}-{count}", count + 1
        with suppress(PermissionError):
            os.rename(folder, aside)
            return Path(aside)
    # Windows renames no folder that holds an open file. So there, another process's lock still prevents this.
    replace_path(folder, aside)
    return Path(aside)


def wait_for_lock(folder: Path, seconds: float) -> None:
    """Waits until no process is running the folder, or the time is up."""
    if (folder / LOCK_FILE).exists():
        with suppress(Timeout), FileLock(folder / LOCK_FILE, timeout=max(0, seconds)):
            pass


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError) as error:
        raise UserError(
            f"Cannot make the folder {folder}: a file is in the way. Choose another name or output_root."
        ) from error
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(timeout=1)  # A killed run's loader workers need a moment to notice and let go.
    except Timeout:
        raise UserError(
            f"{folder} is locked: another process is running it. Wait for it, or choose another name."
        ) from None
    try:
        yield
    finally:
        lock.release()


class _LogFile(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the write that matters."""
