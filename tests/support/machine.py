"""A larger machine than the one that runs the tests."""

import multiprocessing
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from runner.training import hardware


@contextmanager
def large_machine(cores):
    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)  # Python 3.14's default is forkserver, whose workers cost more
    plenty = {"free_mb": lambda: 64_000, "free_shared_mb": lambda: 32_000, "open_file_limit": lambda: 1024}
    try:
        with (
            patch.object(os, "sched_getaffinity", lambda pid: range(cores)),
            patch.object(Path, "read_text", _without_quota),
            patch.multiple(hardware, create=True, **plenty),
        ):
            yield
    finally:
        multiprocessing.set_start_method(method, force=True)


def _without_quota(path, *arguments, read=Path.read_text, **options):
    if path.is_relative_to("/sys/fs/cgroup"):
        raise FileNotFoundError
    return read(path, *arguments, **options)
