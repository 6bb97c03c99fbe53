"""Makes batches on the training device. A batch depends on its position alone, never on the workers."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import default_collate

from runner.clock import ceil_div
from runner.data.datasets import DRAWS_PER_SAMPLE, InMemory, Prepared
from runner.errors import UserError
from runner.loading.order import Order
from runner.loading.workers import Workers
from runner.seeds import derive, seed_globals

_SAMPLES_AT_ONCE = 2048  # An in-memory dataset is asked for about this many samples at a time.

Request = list[tuple[int, int]]  # a dataset index and a seed for each sample of a batch


def move(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, Mapping):
        return {key: move(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [move(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


class Loader:
    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any] | None, device: torch.device, workers: Workers
    ) -> None:
        """Without `collate`, a `Prepared` dataset collates its own samples, and torch collates any others."""
        self.dataset, self._device, self._workers = dataset, device, workers
        self._prepared = dataset if isinstance(dataset, Prepared) else None
        self._maker = _BatchMaker(dataset, collate or (default_collate if self._prepared is None else dataset.collate))
        self._number = None if isinstance(dataset, InMemory) or not workers.count else workers.add(self._maker)

    def load(self, requests: Iterable[Request], in_process: bool = False) -> Generator[Any, None, None]:
        """Yields a batch on the device for each request. With `in_process`, the workers are not used."""
        if in_process or self._number is None:
            made = _made_here(self._maker, requests)
        else:
            made = self._workers.made(self._number, requests)
        with closing(made):
            for batch in made:
                if isinstance(batch, UserError):
                    raise batch
                batch = batch if self._device.type == "cpu" else move(batch, self._device)
                if self._prepared is not None:
                    with _openmp().limit(limits=1):  # Idle OpenMP threads would spin on the workers' cores.
                        batch = self._prepared.finish(batch)
                yield batch


@dataclass
class TrainBatches:
    loader: Loader
    order: Order
    seed: int
    accumulate: int
    rank: int
    ranks: int
    name: Callable[[int], str]

    def from_step(self, start: int, in_process: bool = False) -> Generator[list[Any], None, None]:
        """Yields a list of this rank's micro-batches for each step, from `start` on."""
        steps = range(start, max(self.order.clock.total_steps, start + 1))
        if isinstance(self.loader.dataset, InMemory):
            made = self._from_memory(steps)
        else:
            made = self.loader.load(self._requests(steps), in_process)
        with closing(made) as batches:
            for _ in steps:
                yield [next(batches) for _ in range(self.accumulate)]

    def names(self, step: int) -> list[str]:
        """Returns the names of the step's samples, on all ranks."""
        return [self.name(index) for index in self.order.indices(step).tolist()]

    def _slices(self) -> list[slice]:
        """Returns the slice of the global batch that each of this rank's micro-batches takes."""
        size = self.order.clock.batch_size // (self.ranks * self.accumulate)
        first = self.rank * self.accumulate
        return [slice(part * size, (part + 1) * size) for part in range(first, first + self.accumulate)]

    def _from_memory(self, steps: range) -> Generator[Any, None, None]:
        slices, total, generator = self._slices(), self.order.clock.batch_size, torch.Generator()
        own, count = slice(slices[0].start, slices[-1].stop), ceil_div(_SAMPLES_AT_ONCE, total)
        for first in range(0, len(steps), count):
            indices, draws = [], []
            for step in steps[first : first + count]:
                # The numbers are drawn for the global batch, so that ranks and accumulation cannot change a sample's.
                generator.manual_seed(derive(self.seed, "augment batch", step))
                draws.append(torch.rand(total, DRAWS_PER_SAMPLE, generator=generator)[own])
                indices.append(self.order.indices(step)[own])
            yield from self.loader.dataset.batches(
                np.concatenate(indices), torch.cat(draws), slices[0].stop - own.start
            )

    def _requests(self, steps: range) -> Iterator[Request]:
        for step in steps:
            placed = list(enumerate(self.order.indices(step).tolist(), step * self.order.clock.batch_size))
            for part in self._slices():
                yield [(index, derive(self.seed, "augment", position)) for position, index in placed[part]]


@dataclass
class EvalBatches:
    loader: Loader
    batch_size: int

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    def __len__(self) -> int:
        return ceil_div(len(self.dataset), self.batch_size)

    def shard(self, rank: int = 0, ranks: int = 1) -> Generator[Any, None, None]:
        """Yields this rank's batches.

        The ranks take whole batches in turn. Nothing is padded, and a batch is the same for any number of ranks.
        """
        starts = range(rank * self.batch_size, len(self.dataset), ranks * self.batch_size)
        parts = (np.arange(start, min(start + self.batch_size, len(self.dataset))) for start in starts)
        if isinstance(self.dataset, InMemory):
            yield from map(self.dataset.batch, parts)
        elif starts:
            yield from self.loader.load(
                [(index, derive("evaluate", index)) for index in part.tolist()] for part in parts
            )


@dataclass
class _BatchMaker:
    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __call__(self, request: Request) -> Any:
        samples = []
        try:
            for index, seed in request:
                seed_globals(seed)
                samples.append(self.dataset[index])
        except UserError as error:
            return error  # If a worker raised it, it would arrive wrapped in a traceback.
        return self.collate(samples)


def _made_here(maker: _BatchMaker, requests: Iterable[Request]) -> Generator[Any, None, None]:
    for request in requests:
        # This uses one thread, as a worker does, because a parallel sum rounds differently.
        # torch.set_num_threads would empty oneDNN's kernel cache at every step.
        with _openmp().limit(limits=1):
            batch = maker(request)
        yield batch


@cache
def _openmp() -> Any:
    torch.get_num_threads()  # torch sets OpenMP's thread count on first use, which would undo a limit.
    return ThreadpoolController().select(user_api="openmp")
