"""Chooses a job's device, threads, loader workers and cache."""

import gc
import math
import os
import platform
import re
from dataclasses import dataclass, field

import torch

from runner.errors import UserError
from runner.loading.workers import batches_ahead, start_method
from runner.machine import available_cores, free_mb, free_shared_mb, open_file_limit
from runner.training.world import World

# This is the number of physical cores, or OMP_NUM_THREADS. It is read before any job changes it.
_TORCH_THREADS = torch.get_num_threads()
_FILES_FOR_A_WORKER = 16  # A worker needs its pipes, and a file for each tensor that it has made ahead.


@dataclass(frozen=True)
class Placement:
    device: torch.device
    world: World = World()  # noqa: RUF009
    processes: int = 1  # the processes that train on this machine at once
    cores: int = field(default_factory=available_cores)  # the cores that this process may use


def cores_per_process(world: World, jobs: int) -> int:
    """Every rank must call this. Only ranks with the same cores divide them, since Slurm gives each task its own."""
    mine = (platform.node(), sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None)
    return available_cores() // (jobs * world.gather(mine).count(mine))


def default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if "WORLD_SIZE" not in os.environ and torch.backends.mps.is_available() else "cpu"


def choose_device(name: str, place: int = 0) -> torch.device:
    """`place` numbers this process among those that share the machine's GPUs."""
    device = torch.device(default_device() if name == "auto" else name)
    if device.type == "cuda":
        count = torch.cuda.device_count()
        if (device.index or 0) >= count:
            raise UserError(f"trainer.device={name}, but torch finds {count} CUDA device(s). Use trainer.device=auto.")
        device = torch.device("cuda", place % count if device.index is None else device.index)
        torch.cuda.set_device(device)
        _require_kernels(device)
    elif device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("trainer.device=mps, but torch finds no MPS device. Use trainer.device=auto.")
    return device


def _require_kernels(device: torch.device) -> None:
    """torch calls a GPU available even if it has no code for it, and then fails at the first operator."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built or not torch.cuda.is_available():  # A build for AMD's GPUs lists none.
        return
    has = torch.cuda.get_device_capability(device)
    for kind, major, minor in built:
        # Machine code runs on later GPUs of its own generation, and PTX on all later ones.
        if (int(major), int(minor)) <= has and (kind == "compute" or int(major) == has[0]):
            return
    raise UserError(
        f"torch {torch.__version__} has no kernels for {device_name(device)}, whose compute capability is "
        f"{has[0]}.{has[1]}. It was built for {', '.join(torch.cuda.get_arch_list())}. Install a build for this GPU "
        "from pytorch.org (an older GPU needs one for an older CUDA, such as cu126), or set trainer.device=cpu."
    )


def require_a_gpu_each(world: World, device: torch.device) -> None:
    """Every rank must call this. GPUs are told apart by their ids, because Slurm may show each task its own as 0."""
    if world.size == 1 or device.type != "cuda":
        return
    gpus = world.gather((platform.node(), str(torch.cuda.get_device_properties(device).uuid)))
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) != rank:
            raise UserError(
                f"Ranks {first} and {rank} would share one GPU of {gpu[0]}, which NCCL refuses. Start no more ranks on "
                "a node than it has GPUs (Slurm: --gpus-per-node as large as --ntasks-per-node), and give "
                "trainer.device no number. trainer.accumulate splits a batch on one GPU."
            )


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def choose_threads(cores: int) -> int:
    return max(1, min(_TORCH_THREADS, cores))


def choose_workers(place: Placement, images: int, batch_mb: float) -> int:
    """Returns as many workers as are useful for that many images in all, and as fit with batches of that size."""
    # On a CPU a worker takes its core from the model, so a small machine is faster with none.
    spare = place.cores // 4 if place.device.type == "cpu" else place.cores - 1
    # A spawned worker imports torch anew, which takes seconds and most of a gigabyte.
    least_work, megabytes = (200, 200) if start_method() == "fork" else (5000, 1000)
    memory, shared_memory = free_mb() / 2 / place.processes, 0.8 * free_shared_mb() / place.processes

    def fit(count: int) -> bool:
        # Training's batches wait while those of an evaluation are made. A worker also holds one, and its samples.
        waiting = 2 * batches_ahead(count) * batch_mb
        return count * waiting <= shared_memory and count * (megabytes + waiting + 2 * batch_mb) <= memory

    most = min(spare, images // least_work, open_file_limit() // _FILES_FOR_A_WORKER)
    return max(filter(fit, range(1, most + 1)), default=0)


def choose_cache_mb(place: Placement) -> float:
    return free_mb() / 4 / place.processes


def release_memory() -> None:
    """Frees the models that are no longer used. One with a reference cycle would keep its part of a GPU for long."""
    gc.collect()
    torch.cuda.empty_cache()


def usable_mb(device: torch.device) -> float:
    """Returns the memory of a CUDA device that no other process holds."""
    if device.type != "cuda":
        return math.inf
    return (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) / 2**20


def peak_memory_mb(device: torch.device) -> float | None:
    """Returns the most that a GPU's tensors took since the last call. MPS keeps no peak, and gives its present use."""
    if device.type != "cuda":
        return torch.mps.driver_allocated_memory() / 2**20 if device.type == "mps" else None
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak / 2**20
