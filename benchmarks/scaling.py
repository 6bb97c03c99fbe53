"""How time and memory grow with the size of the work."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from benchmarks.measuring import Rows, Setup, interleaved, isolated, ratio, row, seconds
from benchmarks.overheads import RUNNER, coco_document, run


def _write_large_file(file: Path) -> None:
    file.write_text(json.dumps(coco_document(118_000, 860_000, polygons=True)))


def _load_with_pycocotools(file: Path) -> float:
    from pycocotools.coco import COCO

    start = time.perf_counter()
    kept = COCO(str(file))  # freeing it is not part of loading
    elapsed = time.perf_counter() - start
    assert len(kept.anns) == 860_000
    return elapsed


def _load(file: Path) -> tuple[float, float, float]:
    """Seconds, the size of what is held, and what a forked worker copies by reading all of it."""
    import pickle

    import psutil

    from runner.coco.reading import read_coco

    start = time.perf_counter()
    truth = read_coco(file).annotations
    elapsed = time.perf_counter() - start
    reader, writer = os.pipe()
    if os.fork() == 0:
        before = psutil.Process().memory_full_info().uss
        for image in range(len(truth)):
            _ = truth.files[image], truth.boxes[truth.objects(image)], truth.labels[truth.objects(image)]
        os.write(writer, str((psutil.Process().memory_full_info().uss - before) / 2**20).encode())
        os._exit(0)
    return elapsed, len(pickle.dumps(truth)) / 2**20, float(os.read(reader, 100))


def annotations(setup: Setup) -> Rows:
    """A file of COCO train's size, read for boxes."""
    file = setup.scratch / "train.json"
    isolated(partial(_write_large_file, file))
    found = interleaved({"ours": partial(_load, file), "theirs": partial(_load_with_pycocotools, file)}, setup.repeats)
    ours, held, copied = zip(*found["ours"], strict=True)
    yield row("loading 118,000 images and 860,000 boxes, s", ours)
    yield ratio("over pycocotools' time", ours, found["theirs"])
    yield row("held, MB", held)
    yield row("copied by a worker that reads it all, MB", copied)


def _index(folder: Path) -> tuple[float, float, float]:
    from runner.components import image_folder
    from runner.data.listing import listing_once

    read = listing_once()(image_folder)  # A run reads its data so.
    read(str(folder))  # The first call also imports the reader.
    elapsed = seconds(partial(read, str(folder)))
    tracemalloc.start()
    source = read(str(folder))
    held, peak = (size / len(source.splits["train"]) for size in tracemalloc.get_traced_memory())
    return elapsed, held, peak


def indexing(setup: Setup) -> Rows:
    for count in (10_000, 100_000):
        for index in range(count):
            file = setup.scratch / f"{count}/class_{index % 100}/image_{index:07}.jpg"
            if index < 100:
                file.parent.mkdir(parents=True)
            file.touch()
    found = interleaved({name: partial(_index, setup.scratch / name) for name in ("10000", "100000")}, setup.repeats)
    times, held, peak = zip(*found["100000"], strict=True)
    yield row("100,000 images, s", times)
    yield ratio("over 10,000", times, [result[0] for result in found["10000"]])
    yield row("bytes held for each image (a name has 26)", held)
    yield row("bytes at the peak", peak)


def _split_seconds(count: int, classes: int) -> float:
    from runner.data.stores import DiskStore
    from runner.data.subsets import hold_out
    from runner.packed import Names
    from runner.tasks.classification.split import ClassSplit

    store = DiskStore(Path(), Names(f"n{index % classes:08}/image_{index:07}.jpg" for index in range(count)))
    split = ClassSplit(store, np.arange(count) % classes, list(map(str, range(classes))))
    return seconds(partial(hold_out, split, 0.1))


def splitting(setup: Setup) -> Rows:
    """By name. Splitting by content first reads a piece of each file."""
    sizes = {"whole": (1_300_000, 21_000), "tenth": (130_000, 2100)}
    times = interleaved({name: partial(_split_seconds, *size) for name, size in sizes.items()}, setup.repeats)
    yield row("1.3 million names in 21,000 classes, s", times["whole"])
    yield ratio("over a tenth of both", times["whole"], times["tenth"])


def _plan_seconds(quickly: bool) -> float:
    """For a job of 1,000. Without `quickly`, Hydra composes each of the first 50 from the files."""
    from hydra.types import RunMode

    from runner.config import job_configs
    from runner.config.compose import Composer
    from runner.sweeping.plan import Plan
    from runner.sweeping.strategies import choose_strategy

    seeds = 200 if quickly else 10
    config = (composer := Composer()).compose([f"seed=range({seeds})", "lr_scale=1,2,3,4,5"], RunMode.MULTIRUN)
    with patch.object(job_configs, "_needs_hydra", lambda _: not quickly):
        return seconds(lambda: choose_strategy(Plan(composer, config))) / (5 * seeds)


def planning(setup: Setup) -> Rows:
    times = interleaved({"ours": partial(_plan_seconds, True), "anew": partial(_plan_seconds, False)}, setup.repeats)
    yield row("1,000 jobs, s", [1000 * one for one in times["ours"]])
    yield ratio("a job's time, over composing it anew", times["ours"], times["anew"])


def _resume_seconds(folder: Path) -> float:
    from runner.cli.main import main

    return seconds(partial(main, ["resume", str(folder), "trainer.stop_after_steps=1"]))


def long_run(setup: Setup) -> Rows:
    common = [
        *RUNNER,
        "model=mlp",
        "data=fashion_mnist",
        "data.batch_size=4",
        "lr_scale=0.02",
        f"output_root={setup.scratch}",
    ]
    for name, steps in [("early", 10), ("late", 10_000)]:  # of an epoch of 13,500
        run(*common, f"name={name}", f"trainer.stop_after_steps={steps}")
    rows = map(json.loads, (setup.scratch / "late/metrics.jsonl").read_text().splitlines())
    resident = {one["step"]: one["perf/memory_mb"] for one in rows}
    yield row("memory gained from step 1,000 to 10,000, MB (one run)", [resident[10_000] - resident[1000]])
    times = interleaved(
        {name: partial(_resume_seconds, setup.scratch / name) for name in ("early", "late")}, setup.repeats
    )
    yield ratio("resuming at step 10,000 of an epoch, over step 10", times["late"], times["early"])


def _peak_mb(*command: object) -> float:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def predict(setup: Setup) -> Rows:
    """With all ten probabilities of each image."""
    run(*RUNNER, "trainer.epochs=1", "logger=none", f"hydra.run.dir={setup.scratch / 'run'}")
    Image.new("RGB", (64, 48)).save(image := io.BytesIO(), "JPEG")
    for count in (5000, 50_000):
        (setup.scratch / str(count)).mkdir()
        for index in range(count):
            (setup.scratch / f"{count}/image_{index:07}.jpg").write_bytes(image.getvalue())
    command = [*RUNNER, "predict", setup.scratch / "run", "--top-k", "all", "--out", setup.scratch / "out.json"]
    peaks = interleaved({n: partial(_peak_mb, *command, setup.scratch / n) for n in ("5000", "50000")}, setup.repeats)
    yield row("peak memory for 50,000 files, MB", peaks["50000"])
    yield ratio("over 5,000", peaks["50000"], peaks["5000"])


def compare(setup: Setup) -> Rows:
    one = setup.scratch / "one"
    run(*RUNNER, "trainer.epochs=1", "logger=none", f"hydra.run.dir={one}")
    config = (one / "config.yaml").read_text()
    for count in (100, 1000):
        for index in range(count):
            folder = shutil.copytree(
                one, setup.scratch / f"{count}/{index}", ignore=shutil.ignore_patterns("checkpoints")
            )
            varied = config.replace("\nseed: 0", f"\nseed: {index % 5}").replace(
                "lr_scale: 1.0", f"lr_scale: {1.0 + index // 5}"
            )
            (folder / "config.yaml").write_text(varied)
    commands = {
        name: partial(seconds, partial(run, *RUNNER, "compare", setup.scratch / name)) for name in ("100", "1000")
    }
    times = interleaved(commands, setup.repeats, False)
    yield row("1,000 runs, s", times["1000"])
    yield ratio("over 100 runs", times["1000"], times["100"])
