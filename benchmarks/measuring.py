"""Interleaved measurements, each in a process of its own."""

import multiprocessing
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from runner.machine import available_cores

Row = tuple[str, str, str]
Rows = Iterator[Row]


@dataclass(frozen=True)
class Setup:
    scratch: Path
    repeats: int
    photos: Path | None
    coco: Path | None


def hardware() -> str:
    import torch

    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    cpu = model.group(1) if model else platform.processor()
    return (
        f"{cpu}, {available_cores()} cores, {torch.backends.cpu.get_cpu_capability()}{gpu}, torch {torch.__version__}"
    )


def isolated(work: Callable[[], Any], timeout: float | None = None) -> Any:
    """So that one contender's allocator, caches and threads cannot touch the next one's."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["benchmarks.contenders", "runner.components", "runner.jobs.session", "runner.api", "wandb"]
    )
    with ProcessPoolExecutor(1, context) as pool:
        worker = pool.submit(os.getpid).result()
        try:
            return pool.submit(_quietly, work).result(timeout)
        except TimeoutError:
            psutil.Process(worker).kill()
            raise


def _quietly(work: Callable[[], Any]) -> Any:
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    return work()


def interleaved(
    contenders: Mapping[str, Callable[[], Any]], repeats: int, isolate: bool = True
) -> dict[str, list[Any]]:
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name in list(contenders)[:: -1 if repeat % 2 else 1]:
            results[name].append(isolated(contenders[name]) if isolate else contenders[name]())
    return results


def at_best_workers(name: str, contender: Callable[..., Any]) -> dict[str, partial[Any]]:
    """The peer with the worker count at which a trial run was fastest."""
    cores = available_cores()
    counts = sorted({0, 1, max(1, cores // 2), cores})
    best = max(counts, key=lambda count: isolated(partial(contender, workers=count)))
    return {f"{name} (workers: {best})": partial(contender, workers=best)}


def row(measure: str, values: Sequence[float]) -> Row:
    def text(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    return measure, text(statistics.median(values)), f"{text(min(values))} to {text(max(values))}"


def ratio(measure: str, above: Sequence[float], below: Sequence[float]) -> Row:
    """Of the runs of one round, which saw the machine in the same state."""
    return row(measure, [a / b for a, b in zip(above, below, strict=True)])


def against_others(results: Mapping[str, Sequence[float]]) -> Rows:
    ours = [name for name in results if name.startswith("runner")]
    for own in ours:
        yield row(f"{own}, images/s", results[own])
        yield from (ratio(f"times {name}", results[own], results[name]) for name in results if name not in ours)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
