"""Proves a GPU in under eight minutes, on generated data and with no network. Without one it runs in a small form."""

import json
import os
import platform
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch

import runner
from benchmarks import contenders
from benchmarks.contenders import Work
from benchmarks.measuring import hardware, isolated
from benchmarks.recipes import CHECKOUT, RECIPES, try_recipe, write_objects
from benchmarks.throughput import photographs

_SECONDS = 450
_SECONDS_FOR_SPEEDS = 100  # The checks leave this much time for one round of measurements.
_ROUNDS = 3
_AMPS = ("fp32", "bf16", "fp16")

Part = dict[str, Any]  # its `result` is passed, failed or skipped
_NO_TIME: Part = {"result": "skipped", "detail": "no time was left"}
_TOO_SLOW: Part = {"result": "failed", "detail": "it ran out of time"}


def prove(scratch: Path, out: Path) -> bool:
    """Writes `out` after each part, so that a crash loses nothing, and prints a table. True if nothing failed."""
    start, gpus = time.monotonic(), torch.cuda.device_count()
    checks: dict[str, Part] = {}
    speeds: dict[str, dict[str, list[float]]] = {}
    record = {"hardware": hardware(), "python": platform.python_version(), "gpus": gpus}

    def left() -> float:
        return start + _SECONDS - time.monotonic()

    def save() -> None:
        seconds = round(time.monotonic() - start)
        out.write_text(json.dumps(record | {"seconds": seconds, "checks": checks, "images_per_s": speeds}, indent=2))

    works = _works(scratch, small=not gpus)
    for name, (check, seconds) in _checks(scratch, works["ResNet-50"], small=not gpus).items():
        allowed = min(seconds, left() - _SECONDS_FOR_SPEEDS)
        checks[name] = _attempt(partial(check, allowed)) if allowed > 0 else _NO_TIME
        if allowed < seconds and checks[name] == _TOO_SLOW:  # It did not get its full time.
            checks[name] = _NO_TIME
        save()

    for name, amp, entrants in _rounds(works, scratch, left, _ROUNDS if gpus else 1):

        def measure(entrants: dict[str, Callable[[], float]] = entrants) -> Part:
            return {"result": "passed", "speeds": {who: isolated(one, left()) for who, one in entrants.items()}}

        part = _attempt(measure) if left() > 0 else {}
        if left() <= 0 and part.get("result") != "passed":
            part = dict(_NO_TIME)
        for who, speed in part.pop("speeds", {}).items():
            speeds.setdefault(f"{name}, {amp}", {}).setdefault(who, []).append(speed)
        if part["result"] != "passed":
            checks[f"throughput of {name}, {amp}"] = part
        save()
    print(_table(record, checks, speeds), f"\nWrote {out}", sep="\n")
    return all(part["result"] != "failed" for part in checks.values())


def _checks(scratch: Path, resnet: Work, small: bool) -> dict[str, tuple[Callable[[float], Part], float]]:
    """Returns each check, which takes its time limit, and the seconds after which it counts as stuck."""
    write_objects(scratch / "objects", 4 if small else 24)

    def alone(check: Callable[..., Part], *arguments: Any) -> Callable[[float], Part]:
        return partial(isolated, partial(check, *arguments))

    return {
        "exact resume": (alone(_resume, scratch, resnet), 70),
        "fork and diff": (alone(_fork_and_diff, scratch, resnet), 70),
        **{f"experiment={recipe}": (alone(try_recipe, recipe, scratch, small), 60) for recipe in RECIPES},
        "gloo on two ranks" if small else "NCCL on two GPUs": (alone(_two_ranks, scratch), 100),
        "CUDA tests": (partial(_cuda_tests, scratch), 180),
    }


def _rounds(
    works: dict[str, Work], scratch: Path, left: Callable[[], float], most: int
) -> Iterator[tuple[str, str, dict[str, Callable[[], float]]]]:
    """Whole rounds, while there is time for another."""
    for number in range(most):
        before = left()
        for name, work in works.items():
            for amp in _AMPS:
                entrants: list[tuple[str, Callable[[], float]]] = [
                    ("runner", partial(contenders.the_runner, work, scratch, f"trainer.amp={amp}")),
                    ("bare loop", partial(contenders.floor, work, amp)),
                ]
                yield name, amp, dict(entrants[:: -1 if number % 2 else 1])
        if left() < 1.2 * (before - left()):
            return


def _attempt(part: Callable[[], Part]) -> Part:
    try:
        return part()
    except (TimeoutError, subprocess.TimeoutExpired):
        return dict(_TOO_SLOW)
    except Exception as error:
        return {"result": "failed", "detail": f"{type(error).__name__}: {error}"}


def _works(scratch: Path, small: bool) -> dict[str, Work]:
    random = np.random.RandomState(0)
    for split, count in [("train", 600 if small else 60_000), ("t10k", 10)]:
        for kind, values in [
            ("images-idx3", random.randint(256, size=(count, 28, 28), dtype=np.uint8)),
            ("labels-idx1", random.randint(10, size=count, dtype=np.uint8)),
        ]:
            header = struct.pack(f">I{values.ndim}I", 0x800 + values.ndim, *values.shape)
            (scratch / f"{split}-{kind}-ubyte").write_bytes(header + values.tobytes())
    side, photos = 32 if small else 224, photographs(scratch / "photos", 20 if small else 640)
    cnn = Work("small_cnn", (1, 28, 28), 10, 128, 40, 400, ("data=fashion_mnist", f"data.root={scratch}"))
    settings = ("data=image_folder", f"data.root={photos}", f"data.image_size={side}")
    resnet = Work("resnet50", (3, side, side), 5, 64, 20, 40, settings, saves=False)
    if small:
        cnn, resnet = replace(cnn, batch=8, warm_steps=1, steps=2), replace(resnet, batch=2, warm_steps=1, steps=1)
    return {"small CNN": cnn, "ResNet-50": resnet}


def _weights(scratch: Path, name: str, *overrides: str) -> dict[str, torch.Tensor]:
    fixed = ("logger=none", "trainer.deterministic=true", "trainer.max_steps=6", "trainer.initial_loss_scale=128")
    run = runner.train(*fixed, "data.eval_subset=4", *overrides, f"output_root={scratch}", f"name={name}")
    return _last_weights(run.path)


def _last_weights(run: Path) -> dict[str, torch.Tensor]:
    return torch.load(run / "checkpoints/last.pt", weights_only=True)["model"]


def _gap(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> float:
    return max(float((first[name].double() - second[name].double()).abs().max()) for name in first)


def _gap_after_a_pause(scratch: Path, name: str, *overrides: str) -> float:
    _weights(scratch, name, *overrides, "trainer.stop_after_steps=3")
    return _gap(_weights(scratch, name, *overrides), _weights(scratch, f"{name}-whole", *overrides))


def _resume(scratch: Path, resnet: Work) -> Part:
    noisy = ("model.dropout=0.3", "trainer.ema_decay=0.9", "task.mixup_alpha=1")
    gaps = {f"small CNN, {amp}": _gap_after_a_pause(scratch, amp, *noisy, f"trainer.amp={amp}") for amp in _AMPS}
    photos = (*resnet.overrides, "model=resnet50", "trainer.amp=bf16", "data.batch_size=4", "lr_scale=0.01")
    gaps["ResNet-50, bf16"] = _gap_after_a_pause(scratch, "resnet", *photos)
    return {"result": "failed" if any(gaps.values()) else "passed", "largest_difference": gaps}


def _fork_and_diff(scratch: Path, resnet: Work) -> Part:
    """A fork with no change must equal its parent, and `diff` must find where one with another lr parts from it."""
    photos = (*resnet.overrides, "model=resnet18", "data.batch_size=4", "lr_scale=0.01", "data.workers=2")
    _weights(scratch, "parent", *photos)
    for name, overrides in {"twin": (), "branch": ("lr_scale=0.005",)}.items():
        runner.fork(scratch / "parent", *overrides, f"name={name}", at=3)
    gap = _gap(_last_weights(scratch / "parent"), _last_weights(scratch / "twin"))
    found = runner.diff(scratch / "parent", scratch / "branch")
    is_right = gap == 0 and (found["first_step"], found["stage"]) == (4, "update")
    return {"result": "passed" if is_right else "failed", "largest_difference": gap, "diff": found}


def _two_ranks(scratch: Path) -> Part:
    if torch.cuda.device_count() == 1:
        return {"result": "skipped", "detail": "there is one GPU"}
    # With synchronised BatchNorm, or none, two ranks compute what one does.
    model = ("trainer.sync_bn=true", "trainer.tf32=false") if torch.cuda.is_available() else ("model=mlp",)
    resumed = _gap_after_a_pause(scratch, "two", *model, "trainer.processes=2")
    alone = _gap(_weights(scratch, "two", *model, "trainer.processes=2"), _weights(scratch, "one", *model))
    gaps = {"after a pause": resumed, "from one rank": alone}
    return {"result": "passed" if resumed == 0 and alone < 1e-3 else "failed", "largest_difference": gaps}


def _cuda_tests(scratch: Path, seconds: float) -> Part:
    if not torch.cuda.is_available():
        return {"result": "skipped", "detail": "there is no GPU"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "tests/training/test_cuda.py",
        f"--junitxml={scratch / 'tests.xml'}",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_MODE"}
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True, timeout=seconds)
    cases = ElementTree.parse(scratch / "tests.xml").iter("testcase") if (scratch / "tests.xml").exists() else ()
    failures = {case.get("name"): bad.text for case in cases for bad in case if bad.tag in ("failure", "error")}
    last_line = (done.stdout.strip() or done.stderr.strip()).splitlines()[-1]
    return {"result": "failed" if done.returncode else "passed", "detail": last_line, "failures": failures}


def _table(record: dict[str, Any], checks: dict[str, Part], speeds: dict[str, dict[str, list[float]]]) -> str:
    lines = [f"{record['hardware']}, Python {record['python']}"]
    if not record["gpus"]:
        lines.append("There is no GPU. This small form tries the command itself, and its speeds mean nothing.")
    lines += ["", "| Check | Result |", "|---|---|"]
    for name, part in checks.items():
        detail = part.get("detail", "").partition("\n")[0]  # The file has all of it.
        lines.append(f"| {name} | {part['result']}{detail and f': {detail}'} |")
    lines += ["", "| Work | Images/s | Times the bare loop | Range | Rounds |", "|---|---|---|---|---|"]
    for name, own in speeds.items():
        ratios = [ours / bare for ours, bare in zip(own["runner"], own["bare loop"], strict=True)]
        lines.append(
            f"| {name} | {statistics.median(own['runner']):,.0f} | {statistics.median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} | {len(ratios)} |"
        )
    return "\n".join(lines)
