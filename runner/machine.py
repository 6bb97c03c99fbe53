"""What this machine gives the process: cores, memory, addresses and a parent."""

import atexit
import contextlib
import ctypes
import gc
import ipaddress
import math
import multiprocessing
import os
import platform
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def available_cores() -> int:
    """Returns the cores that this process may use. A container or Slurm often grants fewer than exist."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", f).read_text() for f in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def in_threads(work: Callable[[int], T], indices: range) -> Iterator[T]:
    """Yields the results in order. Use it for work that mostly waits for files."""
    threads, size = min(16, available_cores()), 64
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(indices), threads * size):  # Ctrl-C then waits for one round only.
            parts = [indices[start + thread * size :][:size] for thread in range(threads)]
            for results in pool.map(lambda part: [work(index) for index in part], parts):
                yield from results


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 2**20


def free_mb() -> float:
    """Returns the memory that this process may still take. A container or Slurm often grants less than is free."""
    free = psutil.virtual_memory().available / 2**20
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            if controllers not in ("", "memory"):
                continue
            for folder in [group, *group.parents]:
                file = "memory.limit_in_bytes" if controllers else "memory.max"
                with contextlib.suppress(OSError, ValueError):  # There is no such level, or it has no limit.
                    limit = int(Path("/sys/fs/cgroup", controllers, folder, file).read_text())
                    free = min(free, limit / 2**20 - resident_mb())
    return max(0, free)


@contextlib.contextmanager
def memory_limit(megabytes: float) -> Iterator[None]:
    """On Linux, makes an allocation fail if the block would then have taken more memory than this."""
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    wanted = process.memory_info().data + int(megabytes * 2**20)
    process.rlimit(psutil.RLIMIT_DATA, (wanted if soft == psutil.RLIM_INFINITY else min(wanted, soft), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))


def free_shared_mb() -> float:
    """Returns the room in /dev/shm, where Linux keeps the tensors that processes share. Docker gives it 64 MB."""
    if sys.platform != "linux":
        return math.inf
    return shutil.disk_usage("/dev/shm").free / 2**20 if os.access("/dev/shm", os.W_OK) else 0


def open_file_limit() -> int:
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else sys.maxsize


def host_name_is_loopback() -> bool:
    """Debian gives the host name 127.0.1.1. A name that has no address counts too, since gloo then takes loopback."""
    try:
        return ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    except OSError:
        return True


def network_addresses() -> list[str]:
    cards = psutil.net_if_addrs().values()
    return sorted(entry.address for card in cards for entry in card if entry.family == socket.AF_INET)


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Has glibc keep freed memory until the block ends.

    By default it returns a step's activations to the system, and the next step faults every page in again.
    """
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if libc:
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # It accepts no more.
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(_M_TRIM_THRESHOLD, 2**26)  # Its own adjustment would end up here.
            libc.malloc_trim(0)


def collect_garbage_seldom() -> None:
    """Call this only in a process that is the runner's own, before it imports torch.

    The import makes a million objects which live on. Searching them for cycles, also at exit, takes seconds.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def exit_with_parent(parent: int | None = None) -> None:
    """Ends this helper process when its parent is killed, so that it holds no lock and no core.

    Given the `parent`'s id, it also notices a parent that was killed before this call.
    """
    parent = parent or os.getppid()
    starter = multiprocessing.parent_process()  # Under forkserver this is not the parent.

    def watch() -> None:
        while os.getppid() == parent and (starter is None or psutil.pid_exists(starter.pid or 0)):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
