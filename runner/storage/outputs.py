"""The one writer of the tables, pages, pictures and models that the runner makes for the user."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from runner.errors import RunError, UserError, some
from runner.storage.authorship import Authorship, enclosing_home, real_place
from runner.storage.files import hash_of, numbered_names, replace_path, set_aside, write_atomically

log = logging.getLogger(__name__)

_RECORD_FILES = (
    "config.yaml",
    "meta.json",
    "summary.json",
    "metrics.jsonl",
    "jackknife.json",
    "ingredients.json",
    "divergence.json",
    "trained-images.bin",
    "trained-signatures.bin",
    "train.log",
    "sweep.json",
)
_LABELLING = ("predict", "eval")  # the commands whose own output can become a run's data


class Refused(UserError):
    """An output would take the place of a file that is not the runner's to replace."""


def record_files(home: Path) -> list[Path]:
    """Returns the files that a run or sweep consists of, whether or not each exists. Other folders have none."""
    if enclosing_home(home) != home:
        return []
    return [*(home / name for name in _RECORD_FILES), *home.glob("checkpoints/*")]


def require_writable(file: Path, option: str) -> None:
    """Call it before the work whose result would go there. It makes no folder."""
    folder = next(parent for parent in file.absolute().parents if os.path.lexists(parent))
    try:
        if file.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{option} cannot be written at {file}: {error.strerror}.") from error


@contextmanager
def writing(file: Path) -> Iterator[None]:
    """Names the output and the cause when the disk refuses it."""
    try:
        yield
    except OSError as error:
        remedy = "Mend that, or choose another place."
        raise RunError(f"Cannot write {file}: {error.strerror or error}. {remedy}") from error


class Outputs:
    """Writes one command's files, and replaces only what that command wrote before.

    `overwrite` lets it replace other files too, but never one that was read. `read_among` picks those from a list of
    existing files. It can be slow, so it is asked once about each. `run` is the run that the command works from.
    """

    def __init__(
        self,
        command: str,
        overwrite: bool = False,
        read_among: Callable[[Sequence[Path]], Sequence[Path]] = lambda files: (),
        run: Path | None = None,
    ) -> None:
        self._command, self._overwrite, self._read_among = command, overwrite, read_among
        self._authorship = Authorship(command, run)
        self._cleared: set[Path] = set()

    def check(self, files: Iterable[Path]) -> None:
        """Refuses unless all of the files may be written. Call it before the work starts."""
        existing = []
        for file in files:
            if _is_record_file(file):
                raise Refused(f"{file} belongs to the record of a run or sweep. Choose another name.")
            if os.path.exists(file) and not file.is_file():
                raise Refused(f"{file} is a folder or a device, not a file. Choose another name.")
            if os.path.lexists(file):
                existing.append(file)
        own = set(filter(self._authorship.is_ours, existing))
        harmless = set() if self._command in _LABELLING else own
        doubtful = [file for file in existing if file.exists() and file not in self._cleared and file not in harmless]
        if doubtful and (read := self._read_among(doubtful)):
            raise Refused(
                f"{some(read)} holds data or weights that a run or this command reads, so it is never written, even "
                "with --overwrite. Choose another name."
            )
        self._cleared.update(doubtful)
        others = [file for file in existing if file not in own and not self._authorship.predates_record(file)]
        if others and not self._overwrite:
            raise Refused(
                f"{some(others)} would be replaced, but is not as {self._command} wrote it: it is someone else's, or "
                "was changed since. Choose another name, or add --overwrite (in Python, overwrite=True)."
            )

    def are_read(self, files: Sequence[Path]) -> bool:
        """Returns whether the run or the command reads every one of these existing files."""
        return len(set(self._read_among(files))) == len(set(files))

    def write(self, files: Mapping[Path, bytes], durable: bool = True) -> None:
        """Writes each file whole, or none if one is refused. Without `durable` it does not wait for the disk."""
        self.check(files)
        for file, content in files.items():
            content_hash = hashlib.sha256(content).digest()
            with writing(file):
                file.parent.mkdir(parents=True, exist_ok=True)
                self._keep_unrecorded(file, content_hash)
                # The record comes first, so that a kill cannot leave the runner's file looking like the user's.
                self._authorship.note(file, content_hash)
                draft = file.with_name(f".{os.urandom(8).hex()}.part")
                write_atomically(file, content, draft=draft, durable=durable)

    def _keep_unrecorded(self, file: Path, new_hash: bytes) -> None:
        """Keeps a file that no record speaks of, since nothing tells whether the user has edited it."""
        if self._overwrite or not (file.exists() and self._authorship.predates_record(file)):
            return
        if hash_of(file) != new_hash:
            aside = set_aside(file, f"{file.name}.old")
            log.info(f"The earlier {file.name} is kept as {aside}")

    def remove(self, files: Iterable[Path]) -> None:
        """Deletes those of the files that are this command's own."""
        own = list(filter(self._authorship.is_ours, files))
        for file in set(own).difference(self._read_among(own) if own else ()):
            file.unlink()

    @contextmanager
    def growing(self, file: Path) -> Iterator[Path]:
        """Gives an empty file to fill, which takes the name of `file` if the block succeeds and otherwise stays."""
        self.check([file])
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            for partial in numbered_names(file.with_name(f"{file.stem}.partial{file.suffix}")):
                self.remove([partial])
                if not os.path.lexists(partial):
                    break
            partial.touch(exist_ok=False)
        try:
            yield partial
            try:
                self.check([file])  # The user may have saved a file there during the work.
            except Refused as error:
                raise Refused(f"{error} The new results are in {partial}.") from error
            with writing(file):
                self._authorship.note(file, hash_of(partial))
                replace_path(partial, file)
        finally:
            if partial.exists():
                self._authorship.note(partial, hash_of(partial))


def _is_record_file(file: Path) -> bool:
    file = real_place(file)
    if file.name.lower() in _RECORD_FILES:
        return enclosing_home(file.parent) == file.parent
    if file.parent.name == "checkpoints" and file.suffix == ".pt":
        return enclosing_home(file.parent) == file.parent.parent
    return False
