"""Keeps what was read from many or large files, for as long as none of them changes."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from runner.coco.json_file import collector_paused
from runner.formats.downloads import download_folder
from runner.storage.files import write_atomically
from runner.storage.provenance import runner_digest

T = TypeVar("T")


def cached(
    name: object,
    files: Iterable[str | Path],
    read: Callable[[], T],
    kind: type[T],
    options: object = None,
    may_keep: Callable[[], bool] = lambda: True,
) -> T:
    """Returns what `read` gives, which is of a `kind` that msgspec can store.

    Each `name` has one entry. It is valid until the `files`, the `options` or the runner's code change.
    """
    hashed = hashlib.sha256((runner_digest() + repr(options)).encode(errors="backslashreplace"))
    for file in files:
        try:
            status = os.stat(file)
            hashed.update(ascii((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        except OSError:
            hashed.update(ascii(str(file)).encode())
    entry = download_folder() / "indexes" / hashlib.sha256(ascii(name).encode()).hexdigest()[:24]
    stamp = hashed.digest()
    with collector_paused():
        with suppress(OSError, msgspec.MsgspecError):
            saved = memoryview(entry.read_bytes())
            if saved[:32] == stamp and saved[32:64] == hashlib.sha256(saved[64:]).digest():
                return msgspec.msgpack.decode(saved[64:], type=kind)
        result = read()
    if may_keep():
        with suppress(OSError, UnicodeError):  # The entry only saves time.
            content = msgspec.msgpack.encode(result)
            entry.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(entry, stamp + hashlib.sha256(content).digest() + content)
    return result
