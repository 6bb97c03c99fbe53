"""Writes files so that a kill or a full disk cannot leave them half done."""

import csv
import errno
import hashlib
import io
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.text import inert_cell

_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # in seconds
_PIECE = 2**20


class Damaged(UserError):
    """A file of a run cannot be read."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds the path to an OSError, because a failed write or flush does not say which file it was."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def replace_path(source: str | Path, target: str | Path) -> None:
    """Renames a file or a folder, as `os.replace` does.

    Windows refuses while a viewer, a virus scanner or an indexer holds either path open, so there it is tried again
    for about six seconds.
    """
    if sys.platform == "win32":
        for pause in _PAUSES:
            with suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(pause)
    return os.replace(source, target)


def hash_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def numbered_names(path: Path) -> Iterator[Path]:
    """Yields the path, and then ever more names like it."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def set_aside(file: Path, name: str) -> Path:
    """Renames the file, with a number if that name is taken, and returns its new path."""
    aside = next(path for path in numbered_names(file.with_name(name)) if not os.path.lexists(path))
    replace_path(file, aside)
    return aside


def write_atomically(
    path: Path,
    content: bytes | memoryview,
    keep_old_as: Path | None = None,
    draft: Path | None = None,
    durable: bool = True,
) -> None:
    """After a crash `path` holds either its old content or the new, in full.

    The default `draft` suits only the runner's own folders: it has a fixed name, so that kills cannot pile drafts up.
    A `durable` file is on the disk, and has been read back, before it replaces anything.
    """
    draft = draft or path.with_name(f".{path.name}.part")
    try:
        with naming(path):
            draft.unlink(missing_ok=True)  # A stranger's run could hold a link of this name.
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            if durable and not _holds(draft, memoryview(content)):
                raise OSError(errno.EIO, "The disk did not give back what was written")
            if keep_old_as is not None and path.exists():
                _keep(path, keep_old_as)
            replace_path(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink(missing_ok=True)
    if not durable:
        return
    with suppress(OSError):  # Windows and some network file systems cannot flush a directory.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _holds(file: Path, content: memoryview) -> bool:
    with file.open("rb") as stream:
        pieces = (content[start : start + _PIECE].tobytes() for start in range(0, len(content) + _PIECE, _PIECE))
        return all(stream.read(_PIECE) == piece for piece in pieces)


def _keep(path: Path, name: Path) -> None:
    link = name.with_name(f".{name.name}.part")
    link.unlink(missing_ok=True)
    try:
        os.link(path, link)  # With a link, `path` never goes missing.
    except OSError:
        link = path
    replace_path(link, name)


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(strict_json(value), indent=2) + "\n").encode())


def csv_bytes(header: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([header, *([inert_cell(row.get(name)) for name in header] for row in rows)])
    return text.getvalue().encode(errors="backslashreplace")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the file's object, or an empty one if there is no file."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({error}).") from error
    if not isinstance(value, dict):
        raise Damaged(f"{path} is damaged: it holds no JSON object.")
    return value
