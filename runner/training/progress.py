"""Keeps count of a run's steps, losses and times, and turns them into rows of metrics."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from runner.clock import Clock
from runner.machine import resident_mb
from runner.metrics import Metrics
from runner.storage.records import ProgressRecord
from runner.training.trend import follow

# This many halvings bring any initial scale down to one that cannot overflow.
MAX_SKIPS_IN_A_ROW = 64
_RECENT_STEPS = 20


class Diverged(Exception):
    def __init__(self, step: int, what: str, terms: list[str] | None = None) -> None:
        super().__init__(f"Diverged at step {step}: {what}.")
        self.step, self.what, self.terms = step, what, terms or []


@dataclass(frozen=True)
class StepResult:
    step: int
    losses: dict[str, float]
    grad_norm: float
    loss_scale: float
    skipped: bool


class Progress(ProgressRecord):
    def record(self, result: StepResult) -> None:
        loss = sum(result.losses.values())
        entry = {
            "step": result.step,
            "loss": loss,
            "grad_norm": result.grad_norm,
            "loss_scale": result.loss_scale,
        }
        self.recent = [*self.recent[1 - _RECENT_STEPS :], entry]
        if not math.isfinite(loss):
            terms = [name for name, value in result.losses.items() if not math.isfinite(value)]
            raise Diverged(result.step, f"the loss is {loss} (in {', '.join(terms)})", terms)
        follow(self.trend, result.step, loss, result.grad_norm)
        if not result.skipped and not math.isfinite(result.grad_norm):
            raise Diverged(result.step, f"the loss is finite but the gradient norm is {result.grad_norm}")
        self.skipped_steps += result.skipped
        self.skips_in_a_row = self.skips_in_a_row + 1 if result.skipped else 0
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise Diverged(result.step, f"the gradient overflowed in {MAX_SKIPS_IN_A_ROW} steps in a row")

        parts = {f"train/loss_{k}": v for k, v in result.losses.items()} if len(result.losses) > 1 else {}
        for name, value in ({"train/loss": loss} | parts).items():
            self.row_sums[name] = self.row_sums.get(name, 0.0) + value
        self.row_steps += 1
        self.epoch_sum += loss
        self.epoch_steps += 1

    def take_row(self, clock: Clock, epoch_over: bool, gpu_memory_mb: float | None = None) -> Metrics:
        """Returns the training metrics since the last row, and starts the next row's sums."""
        row: Metrics = {"step": self.step, "epoch": clock.fractional_epoch(self.step)}
        row |= {name: total / self.row_steps for name, total in self.row_sums.items()}
        if epoch_over:
            row["train/epoch_loss"] = self.epoch_sum / self.epoch_steps
            self.epoch_sum, self.epoch_steps = 0.0, 0
        row["train/grad_norm"] = self.recent[-1]["grad_norm"]
        row["train/loss_scale"] = self.recent[-1]["loss_scale"]
        row["train/skipped_steps"] = self.skipped_steps
        row |= self.watched

        data, compute = (self.seconds.get(k, 0.0) - self.seconds_at_row.get(k, 0.0) for k in ("data", "compute"))
        row["perf/images_per_s"] = self.row_steps * clock.batch_size / max(data + compute, 1e-9)
        row["perf/data_wait"] = data / max(data + compute, 1e-9)
        row["perf/memory_mb"] = resident_mb()
        self.peak_memory_mb = max(self.peak_memory_mb, row["perf/memory_mb"])
        if gpu_memory_mb is not None:
            row["perf/gpu_memory_mb"] = gpu_memory_mb
            self.peak_gpu_memory_mb = max(self.peak_gpu_memory_mb, gpu_memory_mb)
        self.row_sums, self.row_steps, self.seconds_at_row = {}, 0, dict(self.seconds)
        self.watched = {}
        return row

    @contextmanager
    def timer(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start

    def restore(self, saved: ProgressRecord) -> None:
        """Takes over the saved values in place, because other objects hold this one."""
        for name in saved.__struct_fields__:
            setattr(self, name, copy.deepcopy(getattr(saved, name)))
