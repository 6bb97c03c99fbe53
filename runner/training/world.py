"""The ranks of a run. A single process is a world of one, so that nothing else needs a branch."""

import inspect
import json
import os
import platform
import time
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runner.errors import UserError, some
from runner.machine import host_name_is_loopback, network_addresses

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, value: T) -> T:
        """Returns rank 0's value."""
        if self.size == 1:
            return value
        holder = [value]
        dist.broadcast_object_list(holder, src=0, device=torch.device("cpu"))
        return holder[0]

    def lead(self, work: Callable[[], T]) -> T:
        """Does the work on rank 0, and gives every rank its result or its refusal."""
        result: Any = None
        if self.leads:
            try:
                result = work()
            except UserError as error:
                result = error
        result = self.share(result)
        if isinstance(result, UserError):
            raise result
        return result

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def largest(self, *flags: int) -> list[int]:
        if self.size == 1:
            return list(flags)
        tensor = torch.tensor(flags)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def mean(self, values: torch.Tensor) -> list[float]:
        if self.size == 1:
            return values.tolist()
        # The values are gathered and then summed, because all_reduce's order of addition depends on the length.
        parts = [torch.empty(len(values), dtype=torch.float64) for _ in range(self.size)]
        dist.all_gather(parts, values.cpu().double())
        return (sum(parts[1:], parts[0]) / self.size).tolist()

    def average(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the mean of a large tensor over the ranks, and overwrites the tensor."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor.div_(self.size)

    def align(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrites the tensors with rank 0's."""
        if self.size > 1:
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, src=0)
                tensor.detach().copy_(dense)

    def replicate(self, model: nn.Module, device: torch.device, find_unused: bool) -> nn.Module:
        if self.size == 1:
            return model
        # Buffers are aligned before evaluation instead of before every forward pass.
        takes = inspect.signature(DistributedDataParallel).parameters
        no_buffers: Any = {"forward_sync_buffers" if "forward_sync_buffers" in takes else "broadcast_buffers": False}
        warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
        devices = [device] if device.type == "cuda" else None
        return DistributedDataParallel(model, devices, find_unused_parameters=find_unused, **no_buffers)


def join_world(cuda: bool, timeout: timedelta) -> World:
    """Joins the ranks that the environment names, as torchrun sets it."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        return World()
    world = World(
        int(os.environ["RANK"]),
        size,
        int(os.environ.get("LOCAL_RANK", 0)),
        int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )
    if not dist.is_initialized():
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_fresh_prefix(store, world), store)
        _require_reachable_nodes(store, world)
        # Numbers and objects always travel over gloo, so that agreeing on them never stalls a GPU.
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=size, timeout=timeout)
    return world


def _require_reachable_nodes(store: Any, world: World) -> None:
    """gloo tells the other ranks the address of this node's host name, and they would wait at a loopback one."""
    if world.size == world.local_size:
        return
    unreachable = "GLOO_SOCKET_IFNAME" not in os.environ and host_name_is_loopback()
    # Machines that were cloned from one image have the same name, but not the same addresses.
    store.set(f"node/{world.rank}", json.dumps([platform.node(), network_addresses(), unreachable]))
    nodes = {store.get(f"node/{rank}") for rank in range(world.size)}
    names = sorted(name for name, _, is_loopback in map(json.loads, nodes) if is_loopback)
    if len(nodes) > 1 and names:
        raise UserError(
            f"The host name of {some(names)} stands for a loopback address there, so the other nodes cannot reach it. "
            "On every node, set GLOO_SOCKET_IFNAME to the network interface that joins them (`ip address` lists them), "
            "or mend /etc/hosts."
        )


def leave_world() -> None:
    if dist.is_available() and dist.is_initialized():
        with suppress(RuntimeError):  # A signal may have ended another rank since the run was saved.
            dist.barrier()
        dist.destroy_process_group()


def _fresh_prefix(store: Any, world: World) -> str:
    """Returns a key prefix for this attempt alone.

    The launcher's store outlives a restart, and gloo would connect to the dead ranks' addresses in it.
    The restart count cannot serve: it differs between nodes.
    """
    token = uuid.uuid4().hex
    if not world.leads:
        store.set(f"hello/{world.rank}", token)
        prefix = store.get(f"reply/{token}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"{token}/joined", 0) < world.size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("Not every rank joined the run.")
        for rank in range(1, world.size):
            store.set(f"reply/{store.get(f'hello/{rank}').decode()}", token)
        time.sleep(0.02)
    return token
