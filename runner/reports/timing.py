"""Compares how long the arms take: to train, and to reach the reference arm's score."""

import math
from dataclasses import dataclass

import numpy as np

from runner.config.tree import get
from runner.metrics import is_finite
from runner.reports.comparison import Arm, Comparison
from runner.reports.runs import Record
from runner.stats.rounds import ALPHA
from runner.stats.statistics import Sample, difference

_NOTABLE = 1.05
_HARDWARE = ("device", "ranks", "threads")


@dataclass(frozen=True)
class Reach:
    runs: int  # that reached the score
    of: int
    seconds: float | None  # their median


def training_seconds(record: Record) -> float | None:
    """Without evaluating and saving, which depend on settings that are seldom what is compared."""
    return sum(get(record.summary, f"perf.phases.{phase}") or 0 for phase in ("data", "compute")) or None


def typical_seconds(arm: Arm) -> float | None:
    seconds = list(filter(None, map(training_seconds, arm.finished)))
    return float(np.median(seconds)) if seconds else None


def speed_ratio(arm: Arm, other: Arm) -> float | None:
    """How many times as fast the arm trains, if the runs show that it differs and their hardware was the same."""
    records = [*arm.finished, *other.finished]
    if len({str([record.meta.get(key) for key in _HARDWARE]) for record in records}) != 1:
        return None
    logs = [
        Sample({r.seed: math.log(seconds) for r in one.finished if (seconds := training_seconds(r))})
        for one in (other, arm)
    ]
    if not all(sample.scores for sample in logs):
        return None
    gap, ratio = difference(*logs), (typical_seconds(other) or 1) / (typical_seconds(arm) or 1)
    is_clear = abs(gap.value) > gap.half_width(ALPHA) and gap.value * math.log(ratio) > 0
    return ratio if is_clear and max(ratio, 1 / ratio) >= _NOTABLE else None


def is_emulated(arm: Arm) -> bool:
    """Whether its 16-bit arithmetic ran in fp32. Version 0.1.0 did not record that, so on a CPU it is assumed."""
    return any(
        record.meta.get("emulated", record.meta.get("device") == "cpu" and record.settings.get("trainer.amp") != "fp32")
        for record in arm.finished
    )


def emulator(*arms: Arm) -> str:
    """CPU or GPU, if any of the arms' 16-bit arithmetic was emulated."""
    devices = [str(record.meta.get("device")) for arm in arms if is_emulated(arm) for record in arm.finished]
    return "" if not devices else "GPU" if devices[0].startswith("cuda") else "CPU"


def in_tf32(arm: Arm) -> list[str]:
    """The kinds of operation that an fp32 arm's GPU computed in TF32."""
    plain = [record for record in arm.finished if record.settings.get("trainer.amp") == "fp32"]
    return sorted({str(kind) for record in plain for kind in record.meta.get("tf32", ())})


def time_to_reach(comparison: Comparison, arm: Arm) -> Reach | None:
    """Training time up to the first evaluation that is as good as the reference arm's mean score."""
    measure, reference = comparison.measure, comparison.reference.sample
    if measure.split != "val" or not reference.scores or not arm.finished:
        return None
    if len({record.fold for record in arm.finished}) > 1:  # one fold's score is not comparable with that of all
        return None
    averaged, times = measure.prefers_average(arm.records), []
    for record in arm.finished:
        name, seconds, step = measure.name_in(record, averaged), 0.0, 0
        for row in record.history:
            seconds += (
                (row["step"] - step)
                * record.settings.get("data.batch_size", 0)
                / (row.get("perf/images_per_s") or math.inf)
            )
            step = row["step"]
            if is_finite(row.get(name)) and measure.sign * (row[name] - reference.mean) >= -1e-12:
                times.append(seconds)
                break
    return Reach(len(times), len(arm.sample.scores), float(np.median(times)) if times else None)
