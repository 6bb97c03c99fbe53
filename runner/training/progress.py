"""Where a run stands, in plain numbers. All of it is checkpointed, so a resumed run logs the same rows."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

from runner.clock import Clock
from runner.machine import resident_mb
from runner.metrics import Metrics

# Enough halvings to bring any initial scale down to one that cannot overflow.
MAX_SKIPS_IN_A_ROW = 64
_RECENT_STEPS = 20


class Diverged(Exception):
    def __init__(self, step: int, what: str, terms: list[str] | None = None) -> None:
        super().__init__(f"Diverged at step {step}: {what}.")
        self.step, self.what, self.terms = step, what, terms or []


@dataclass(frozen=True)
class StepReading:
    step: int
    losses: dict[str, float]
    grad_norm: float
    loss_scale: float
    skipped: bool


@dataclass
class Progress:
    step: int = 0
    closed_step: int = 0  # the last step whose logging and evaluation are done
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    row_steps: int = 0  # steps since the last row
    row_sums: dict[str, float] = field(default_factory=dict)
    epoch_steps: int = 0
    epoch_sum: float = 0.0
    recent: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Any] | None = None
    evaluations_since_best: int = 0
    latest: Metrics = field(default_factory=dict)  # each metric's last value
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    seconds_at_row: dict[str, float] = field(default_factory=dict)
    peak_memory_mb: float = 0.0
    peak_gpu_memory_mb: float = 0.0

    def record(self, reading: StepReading) -> None:
        loss = sum(reading.losses.values())
        entry = {
            "step": reading.step,
            "loss": loss,
            "grad_norm": reading.grad_norm,
            "loss_scale": reading.loss_scale,
        }
        self.recent = [*self.recent[1 - _RECENT_STEPS :], entry]
        if not math.isfinite(loss):
            terms = [name for name, value in reading.losses.items() if not math.isfinite(value)]
            raise Diverged(reading.step, f"the loss is {loss} (in {', '.join(terms)})", terms)
        if not reading.skipped and not math.isfinite(reading.grad_norm):
            raise Diverged(reading.step, f"the loss is finite but the gradient norm is {reading.grad_norm}")
        self.skipped_steps += reading.skipped
        self.skips_in_a_row = self.skips_in_a_row + 1 if reading.skipped else 0
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise Diverged(reading.step, f"the gradient overflowed in {MAX_SKIPS_IN_A_ROW} steps in a row")

        parts = {f"train/loss_{k}": v for k, v in reading.losses.items()} if len(reading.losses) > 1 else {}
        for name, value in ({"train/loss": loss} | parts).items():
            self.row_sums[name] = self.row_sums.get(name, 0.0) + value
        self.row_steps += 1
        self.epoch_sum += loss
        self.epoch_steps += 1

    def take_row(self, clock: Clock, epoch_over: bool, gpu_memory_mb: float | None = None) -> Metrics:
        """The training metrics since the last row. Starts the next row's sums."""
        row: Metrics = {"step": self.step, "epoch": clock.fractional_epoch(self.step)}
        row |= {name: total / self.row_steps for name, total in self.row_sums.items()}
        if epoch_over:
            row["train/epoch_loss"] = self.epoch_sum / self.epoch_steps
            self.epoch_sum, self.epoch_steps = 0.0, 0
        row["train/grad_norm"] = self.recent[-1]["grad_norm"]
        row["train/loss_scale"] = self.recent[-1]["loss_scale"]
        row["train/skipped_steps"] = self.skipped_steps

        data, compute = (self.seconds.get(k, 0.0) - self.seconds_at_row.get(k, 0.0) for k in ("data", "compute"))
        row["perf/images_per_s"] = self.row_steps * clock.batch_size / max(data + compute, 1e-9)
        row["perf/data_wait"] = data / max(data + compute, 1e-9)
        row["perf/memory_mb"] = resident_mb()
        self.peak_memory_mb = max(self.peak_memory_mb, row["perf/memory_mb"])
        if gpu_memory_mb is not None:
            row["perf/gpu_memory_mb"] = gpu_memory_mb
            self.peak_gpu_memory_mb = max(self.peak_gpu_memory_mb, gpu_memory_mb)
        self.row_sums, self.row_steps, self.seconds_at_row = {}, 0, dict(self.seconds)
        return row

    @contextmanager
    def timer(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start

    def state_dict(self) -> dict[str, Any]:
        return {f.name: copy.deepcopy(getattr(self, f.name)) for f in fields(self)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for f in fields(self):
            setattr(self, f.name, copy.deepcopy(state.get(f.name, getattr(self, f.name))))
