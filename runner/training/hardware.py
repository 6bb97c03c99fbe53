"""Chooses the device, threads and loader workers, and sets torch's process-wide switches for one job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.data.workers import start_method
from runner.errors import UserError
from runner.machine import available_cores, free_mb, reusing_memory

_TORCH_THREADS = torch.get_num_threads()  # physical cores, or OMP_NUM_THREADS; read before any job changes it


def choose_device(name: str, place: int = 0) -> torch.device:
    """`place` numbers this process among those that share the machine's GPUs."""
    if name == "auto":
        alone = "WORLD_SIZE" not in os.environ
        name = "cuda" if torch.cuda.is_available() else "mps" if alone and torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        count = torch.cuda.device_count()
        if (device.index or 0) >= count:
            raise UserError(f"trainer.device={name}, but torch finds {count} CUDA device(s). Use trainer.device=auto.")
        device = torch.device("cuda", place % count if device.index is None else device.index)
        torch.cuda.set_device(device)
    elif device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("trainer.device=mps, but torch finds no MPS device. Use trainer.device=auto.")
    return device


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def choose_threads(sharers: int) -> int:
    return max(1, min(_TORCH_THREADS, available_cores() // sharers))


def choose_workers(device: torch.device, sharers: int, images: int) -> int:
    """For loading that many images in all, on a machine that `sharers` processes train on."""
    cores = available_cores() // sharers
    # On a CPU a worker takes its core from the model, so a small machine is faster with none.
    spare = cores // 4 if device.type == "cpu" else cores - 1
    # A spawned worker imports torch anew, which takes seconds and most of a gigabyte.
    least_work, megabytes = (200, 200) if start_method() == "fork" else (5000, 1000)
    return max(0, min(spare, images // least_work, int(free_mb() / 2 / sharers / megabytes)))


def choose_cache_mb(sharers: int) -> float:
    return free_mb() / 4 / sharers


@contextmanager
def torch_switches(threads: int, deterministic: bool) -> Iterator[None]:
    """Restored afterwards, because the jobs of a sweep share a process."""
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    _switch(threads, deterministic)
    try:
        with reusing_memory():
            yield
    finally:
        _switch(*before)


def _switch(threads: int, deterministic: bool) -> None:
    torch.set_num_threads(threads)
    if deterministic != torch.are_deterministic_algorithms_enabled():  # the setter imports the compiler
        torch.use_deterministic_algorithms(deterministic)
