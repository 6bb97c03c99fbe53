"""What this machine gives the process: cores, memory and a parent."""

import contextlib
import ctypes
import math
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def available_cores() -> int:
    """The cores this process may really use: a container or Slurm often grants fewer than exist."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", f).read_text() for f in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def in_threads(work: Callable[[int], T], indices: range) -> Iterator[T]:
    """The results in order, for work that mostly waits for files."""
    threads, size = min(16, available_cores()), 64
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(indices), threads * size):  # in rounds, so that Ctrl-C does not wait for all
            parts = [indices[start + thread * size :][:size] for thread in range(threads)]
            for results in pool.map(lambda part: [work(index) for index in part], parts):
                yield from results


def resident_mb() -> float:
    """The process's memory now, or its peak where the system does not tell the present figure."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    if sys.platform == "win32":
        return math.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Has glibc keep freed memory until the block ends.

    By default it returns a step's activations to the system, and the next step faults every page in again.
    """
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if libc:
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it takes
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(_M_TRIM_THRESHOLD, 2**26)  # where its own adjustment would end up
            libc.malloc_trim(0)


def exit_with_parent() -> None:
    """Ends this helper process when its parent is killed, so that it holds no lock and no core."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
