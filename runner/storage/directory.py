"""A run's directory: its small files and its lock. No torch import."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from runner.config.builtin import GROUPS, load_yaml
from runner.config.released import completed
from runner.errors import UserError
from runner.metrics import Metrics
from runner.status import Status
from runner.storage import repair
from runner.storage.files import Damaged, read_json, replace_path, strict_json, write_atomically, write_json
from runner.storage.format import FORMAT_VERSION, check_format
from runner.storage.history import History
from runner.storage.occupancy import LOCK_FILE, SWEEP_FILE, note_failed_start, occupant
from runner.terminal import LogFormat
from runner.text import read_text

log = logging.getLogger(__name__)

_SET_ASIDE = re.compile(r".+\.old-\d{8}-\d{6}(-\d+)?")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.history = History(path / "metrics.jsonl")
        self.checkpoints = path / "checkpoints"

    def holds_run(self) -> bool:
        return (self.path / "meta.json").is_file() and (self.path / "config.yaml").is_file()

    def settings(self) -> dict[str, Any]:
        """With the keys that were added since."""
        return completed(self._read("config.yaml", _read_yaml, repair.settings, self.write_settings))

    def write_settings(self, settings: dict[str, Any]) -> None:
        settings = dict(sorted(settings.items(), key=lambda item: item[0] == "logger"))  # last, so that a cut shows
        text = yaml.dump(settings, Dumper=_PlainDumper, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", text.encode())

    def meta(self) -> dict[str, Any]:
        meta = self._read("meta.json", read_json, repair.meta, partial(write_json, self.path / "meta.json"))
        if meta:
            check_format(meta.get("format_version"), self.path / "meta.json")
        return meta

    def update_meta(self, **entries: Any) -> None:
        write_json(self.path / "meta.json", {"format_version": FORMAT_VERSION} | self.meta() | entries)

    def summary(self) -> dict[str, Any]:
        def rebuild(path: Path) -> dict[str, Any]:
            return repair.summary(path, self.settings(), self.history.rows())

        summary = self._read("summary.json", read_json, rebuild, self.write_summary)
        return {"status": Status.RUNNING, "step": 0, "metrics": {}, "best": None} | summary

    def rows(self) -> list[Metrics]:
        """The history. If it ends before the summary's last row, that is said, and what is known is put back."""
        rows = self.history.rows()
        if lost := repair.lost_rows(rows, self.summary()):
            first, last = rows[-1]["step"] + 1 if rows else 1, lost[-1]["step"]
            log.warning(
                f"{self.history.path} was cut short, and lacks the rows of steps {first} to {last}. What the summary "
                f"holds of step {' and '.join(str(row['step']) for row in lost)} is put back. No weight is affected."
            )
        return rows + lost

    def mend_history(self) -> None:
        """For the holder of the lock."""
        if len(rows := self.rows()) > len(self.history.rows()):
            self.history.rewrite(rows)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", summary)

    def jackknife(self) -> dict[str, Any]:
        """Under `last` and `best`, each metric's value with each group of images left out. Older runs have none."""
        try:
            return read_json(self.path / "jackknife.json")
        except Damaged as error:
            log.warning(f"{error} Without it, this run says nothing of the luck of the images.")
            return {}

    def write_jackknife(self, scores: dict[str, Any]) -> None:
        write_atomically(self.path / "jackknife.json", json.dumps(strict_json(scores)).encode())

    def trained_images(self) -> bytes | None:
        """Eight bytes for each image that the run's weights were trained on, here or before `init_from`."""
        file = self.path / "trained-images.bin"
        content = file.read_bytes() if file.is_file() else b""
        return content if content and len(content) % 8 == 0 else None

    def write_trained_images(self, content: bytes) -> None:
        if content and content != self.trained_images():
            write_atomically(self.path / "trained-images.bin", content)

    def has_progress(self) -> bool:
        with suppress(FileNotFoundError):
            if self.history.path.stat().st_size:
                return True
        return any(self.checkpoints.glob("*.pt"))

    def _read(
        self,
        name: str,
        read: Callable[[Path], dict[str, Any]],
        rebuild: Callable[[Path], dict[str, Any] | None],
        write: Callable[[dict[str, Any]], None],
    ) -> dict[str, Any]:
        """A damaged file is rebuilt from the checkpoint, and kept beside the new one."""
        try:
            return read(self.path / name)
        except Damaged as error:
            if (content := rebuild(self.path)) is None:
                raise Damaged(f"{error} No checkpoint can replace it. restart=true starts the run over.") from error
            log.warning(f"{error} It is rebuilt from the run's other files, as far as they tell.")
        with suppress(OSError):  # a run that cannot be written can still be read
            write_atomically(self.path / f"{name}.damaged", (self.path / name).read_bytes())
            write(content)
        return content

    @contextmanager
    def keeping_log(self, earlier: Sequence[logging.LogRecord]) -> Iterator[None]:
        handler = _LogFile(self.path / "train.log", encoding="utf-8", delay=True)
        handler.setFormatter(LogFormat("%(asctime)s %(kind)s%(message)s"))
        for record in earlier:
            handler.emit(record)
        logging.getLogger("runner").addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger("runner").removeHandler(handler)
            with suppress(OSError):
                handler.close()


def _read_yaml(path: Path) -> dict[str, Any]:
    """As plain YAML, so that nothing in it is resolved or run."""
    text = read_text(path, 2**20)
    try:
        if "*" in text and any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise yaml.YAMLError("a saved config has no aliases")
        settings = load_yaml(text)
    except yaml.YAMLError as error:
        raise Damaged(f"{path} is damaged: {error}") from error
    if not isinstance(settings, dict):
        raise Damaged(f"{path} is damaged: it holds no settings.")
    # A cut file is still YAML, but it lacks a section that every run has saved, or its last line's end.
    if not text.startswith("{") and not (settings.keys() >= set(GROUPS) and text.endswith("\n")):
        raise Damaged(f"{path} is cut short.")
    return settings


def read_sweep(folder: Path) -> dict[str, Any]:
    """The folder's sweep.json, or nothing if it holds no sweep."""
    try:
        sweep = read_json(folder / SWEEP_FILE)
    except Damaged as error:
        log.warning(f"{error} Each run still knows its place, and repeating the sweep's command writes it anew.")
        return {}
    if sweep:
        check_format(sweep.get("format_version"), folder / SWEEP_FILE)
    return sweep


def find_runs(folders: Sequence[Path], allow_none: bool = False) -> list[Path]:
    """The runs at or below the folders, each once. Runs that were set aside count only if named."""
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
    """Until no process is running the folder, or the time is up."""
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
        lock.acquire(timeout=1)  # a killed run's loader workers need a moment to notice and let go
    except Timeout:
        raise UserError(
            f"{folder} is locked: another process is running it. Wait for it, or choose another name."
        ) from None
    try:
        yield
    finally:
        lock.release()


class _PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _LogFile(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the write that matters."""
