"""Knows which files the runner wrote and nobody has changed since.

Each write adds a line to a record: a hash of the file's place, and a hash of the command and the content. The record
of a file inside a run or sweep lies in that folder, so that it moves with it. Other files are recorded in the user's
state folder and in the run that made them, so that nothing is left beside them and either record is enough.
"""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from runner.storage.directory import SWEEP_FILE, RunDirectory
from runner.storage.files import hash_of
from runner.storage.upgrade.outputs import vouching_file

RECORD = ".written"


def real_place(file: Path) -> Path:
    """Returns the one spelling of the file's path. A link stands for itself, since a write replaces the link."""
    return Path(os.path.realpath(file.parent), file.name)


def enclosing_home(folder: Path) -> Path | None:
    """Returns the nearest run or sweep that is this folder or holds it."""
    for home in (folder, *folder.parents):
        with suppress(OSError):
            if RunDirectory(home).holds_run() or (home / SWEEP_FILE).is_file():
                return home
    return None


class Authorship:
    """What one command has written. `run` is the run that it works from, if any."""

    def __init__(self, command: str, run: Path | None = None) -> None:
        self._command, self._run = command, run
        self._homes: dict[Path, Path | None] = {}
        self._records: dict[Path, dict[str, set[str]]] = {}

    def note(self, file: Path, content_hash: bytes) -> None:
        """Records a file with this SHA-256. If no record can be written, replacing the file will need --overwrite."""
        place, records = self._where(file)
        stamp = self._stamp(content_hash)
        for record in records:
            stamps = self._read(record).setdefault(place, set())
            if stamp in stamps:
                continue
            stamps.add(stamp)
            with suppress(OSError):
                if not record.is_symlink():  # A link in a stranger's run could lead to any file.
                    record.parent.mkdir(parents=True, exist_ok=True)
                    with record.open("a", encoding="ascii") as stream:
                        stream.write(f"\n{place} {stamp}")

    def is_ours(self, file: Path) -> bool:
        """Returns whether this command wrote the file as it is now. One that was made read-only is the user's."""
        try:
            mode = file.lstat().st_mode
            if not (stat.S_ISREG(mode) and mode & stat.S_IWUSR and (stamps := self._stamps(file))):
                return False
            return self._stamp(hash_of(file)) in stamps
        except OSError:
            return False

    def predates_record(self, file: Path) -> bool:
        """Returns whether this command seems to have left the file in a run or sweep without a record of it."""
        file = real_place(file)
        home = self._home(file.parent)
        if home is None or file.is_symlink() or self._stamps(file):
            return False
        voucher = vouching_file(self._command, file, RunDirectory(home).holds_run())
        return voucher is not None and not self._stamps(voucher)

    def _stamp(self, content_hash: bytes) -> str:
        return _short_hash(self._command.encode() + content_hash)

    def _stamps(self, file: Path) -> set[str]:
        place, records = self._where(file)
        return {stamp for record in records for stamp in self._read(record).get(place, ())}

    def _where(self, file: Path) -> tuple[str, list[Path]]:
        """Returns the hash of the file's place, and the records that it belongs in."""
        file = real_place(file)
        if home := self._home(file.parent):
            return _short_hash(os.fsencode(file.relative_to(home).as_posix())), [home / RECORD]
        state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
        records = [state / "vision-runner" / "written" / _short_hash(os.fsencode(file.parent))]
        if self._run:
            records.append(self._run / RECORD)
        return _short_hash(os.fsencode(file)), records

    def _home(self, folder: Path) -> Path | None:
        if folder not in self._homes:
            self._homes[folder] = enclosing_home(folder)
        return self._homes[folder]

    def _read(self, record: Path) -> dict[str, set[str]]:
        if record not in self._records:
            found = self._records[record] = {}
            with suppress(OSError):
                text = record.read_text(encoding="ascii", errors="replace") if record.is_file() else ""
                for line in text.splitlines():
                    place, _, stamp = line.partition(" ")
                    found.setdefault(place, set()).add(stamp)
        return self._records[record]


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
