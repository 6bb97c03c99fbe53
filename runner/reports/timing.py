"""Compares how long the arms take: to train, and to reach the reference arm's score."""

import math
from dataclasses import dataclass

import numpy as np

from runner.metrics import is_finite
from runner.reports.arms import Arm
from runner.reports.block import Block
from runner.reports.runs import RunResult
from runner.reports.scores import Measure
from runner.stats.rounds import ALPHA
from runner.stats.statistics import Sample, difference

_NOTABLE = 1.05  # the smallest ratio of speeds that is reported


@dataclass(frozen=True)
class Reach:
    runs: int  # how many runs reached the score
    seconds: float | None  # the median time of the runs that reached it


def _seconds_by_run(arm: Arm) -> list[tuple[int, float]]:
    """Returns each finished run's seed, and the time that it spent on data and compute.

    Evaluating and saving are left out, because they depend on settings that are seldom what is compared.
    """
    phases = [(run.seed, run.summary.perf.phases) for run in arm.finished if run.summary.perf]
    return [(seed, seconds) for seed, own in phases if (seconds := own.get("data", 0) + own.get("compute", 0))]


def typical_seconds(arm: Arm) -> float | None:
    """Returns the median training time of the arm's finished runs."""
    seconds = [seconds for _, seconds in _seconds_by_run(arm)]
    return float(np.median(seconds)) if seconds else None


def typical_steps(arm: Arm) -> int | None:
    """Returns the median number of steps of the arm's finished runs."""
    return round(np.median([run.summary.step for run in arm.finished])) if arm.finished else None


def step_seconds(arm: Arm) -> float | None:
    seconds, steps = typical_seconds(arm), typical_steps(arm)
    return seconds / steps if seconds and steps else None


def step_cost(arm: Arm, other: Arm) -> float | None:
    """Returns how many times as long a step of `arm` takes as one of `other`, if they ran on the same hardware."""
    own, others = step_seconds(arm), step_seconds(other)
    return own / others if own and others and _share_hardware(arm, other) else None


def _share_hardware(*arms: Arm) -> bool:
    return len({(run.meta.device, run.meta.ranks, run.meta.threads) for arm in arms for run in arm.finished}) == 1


def speed_ratio(arm: Arm, other: Arm) -> float | None:
    """Returns how many times as fast `arm` trains as `other`.

    The result is None unless they ran on the same hardware, and the difference is both significant and notable.
    """
    if not _share_hardware(arm, other):
        return None
    logs = [Sample({seed: math.log(seconds) for seed, seconds in _seconds_by_run(one)}) for one in (other, arm)]
    if not all(sample.scores for sample in logs):
        return None
    gap, ratio = difference(*logs), (typical_seconds(other) or 1) / (typical_seconds(arm) or 1)
    is_clear = abs(gap.value) > gap.half_width(ALPHA) and gap.value * math.log(ratio) > 0
    return ratio if is_clear and max(ratio, 1 / ratio) >= _NOTABLE else None


def emulator(*arms: Arm) -> str:
    """Returns "CPU" or "GPU" for the device that emulated any arm's 16-bit arithmetic, or "" if none did."""
    devices = (str(run.meta.device) for arm in arms for run in arm.finished if run.meta.emulated)
    return next(("GPU" if device.startswith("cuda") else "CPU" for device in devices), "")


def in_tf32(arm: Arm) -> list[str]:
    """Returns the kinds of operation that an fp32 arm's GPU computed in TF32."""
    plain = [run for run in arm.finished if run.settings.get("trainer.amp") == "fp32"]
    return sorted({kind for run in plain for kind in run.meta.tf32})


def was_evaluated_on_the_way(run: RunResult, measure: Measure) -> bool:
    name = measure.name_in(run)
    return any(name in row and row["step"] < run.summary.step for row in run.history)


def time_to_reach(block: Block, arm: Arm) -> Reach | None:
    """Returns how long the arm trains until an evaluation is first as good as the reference arm's mean score."""
    measure, reference = block.measure, block.reference.sample
    if measure.split != "val" or not reference.scores or not arm.finished:
        return None
    if len({run.fold for run in arm.finished}) > 1:  # A fold's score is not comparable with a pooled one.
        return None
    averaged, times = measure.prefers_average(arm.runs), []
    for run in arm.finished:
        name, seconds, step = measure.name_in(run, averaged), 0.0, 0
        for row in run.history:
            images = (row["step"] - step) * run.settings.get("data.batch_size", 0)
            seconds += images / (row.get("perf/images_per_s") or math.inf)
            step = row["step"]
            if is_finite(row.get(name)) and measure.sign * (row[name] - reference.mean) >= -1e-12:
                times.append(seconds)
                break
    return Reach(len(times), float(np.median(times)) if times else None)
