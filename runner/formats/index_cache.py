"""Keeps what was read from many or large files, for as long as none of them changes."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from runner.coco.json_file import collector_paused
from runner.formats.downloads import download_folder
from runner.storage.files import write_atomically
from runner.storage.provenance import code_fingerprint


def remembered(
    name: object,
    files: Iterable[str | Path],
    read: Callable[[], Any],
    options: str = "",
    keep: Callable[[], bool] = lambda: True,
) -> Any:
    """Returns what `read` gives, which must be plain data. Each `name` has one file, with its last reading."""
    hashed = hashlib.sha256((code_fingerprint([]) + options).encode(errors="backslashreplace"))
    for file in files:
        try:
            status = os.stat(file)
            hashed.update(ascii((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        except OSError:
            hashed.update(ascii(str(file)).encode())
    cached = download_folder() / "indexes" / hashlib.sha256(ascii(name).encode()).hexdigest()[:24]
    stamp = hashed.digest()
    with suppress(OSError, msgspec.MsgspecError), collector_paused():
        saved = memoryview(cached.read_bytes())
        if saved[:32] == stamp and saved[32:64] == hashlib.sha256(saved[64:]).digest():
            return msgspec.msgpack.decode(saved[64:])
    with collector_paused():
        result = read()
    if not keep():
        return result
    with suppress(OSError, UnicodeError):  # it only saves time
        content = msgspec.msgpack.encode(result)
        cached.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cached, stamp + hashlib.sha256(content).digest() + content)
    return result
