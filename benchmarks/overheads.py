"""What a user waits for besides training, and memory."""

import contextlib
import io
import itertools
import json
import subprocess
import sys
import time
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import Rows, Setup, interleaved, ratio, row, seconds

RUNNER = [sys.executable, "-m", "runner"]


def run(*command: Any) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode and "trainer.ampp=1" not in command:
        raise RuntimeError(result.stderr)


def coco_document(images: int, boxes: int, polygons: bool) -> dict[str, Any]:
    random = np.random.RandomState(0)
    sides = np.hstack([random.uniform(0, 300, (boxes, 2)), random.uniform(8, 170, (boxes, 2))]).round(2).tolist()
    outline = [random.uniform(0, 480, 48).round(2).tolist()] if polygons else []  # COCO's have about 24 points
    columns = zip(
        random.randint(1, images + 1, boxes).tolist(), random.randint(1, 81, boxes).tolist(), sides, strict=True
    )
    return {
        "info": {},
        "images": [{"id": i, "file_name": f"{i:012}.jpg", "width": 640, "height": 480} for i in range(1, images + 1)],
        "categories": [{"id": i, "name": str(i)} for i in range(1, 81)],
        "annotations": [
            {
                "id": i,
                "image_id": image,
                "category_id": label,
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": 0,
                "segmentation": outline,
            }
            for i, (image, label, box) in enumerate(columns, 1)
        ],
    }


def _reference_scoring(truth: Path, results: Path) -> tuple[float, float]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(str(truth))
        evaluation = COCOeval(coco, coco.loadRes(str(results)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return time.perf_counter() - start, evaluation.stats[0]


def _our_scoring(truth: Path, results: Path) -> tuple[float, float | None]:
    from runner.coco import scoring
    from runner.coco.reading import read_coco
    from runner.coco.results import read_results

    start = time.perf_counter()
    annotations = read_coco(truth).annotations
    scores = scoring.score(annotations, read_results(results, annotations, "bbox"), "bbox", "hotcoco")
    return time.perf_counter() - start, scores.figures["AP"]


def scoring(setup: Setup) -> Rows:
    """From the two files to the figures: 5,000 images with 100 detections each."""
    document, random = coco_document(5000, 36_000, polygons=False), np.random.RandomState(1)
    guesses = [
        one | {"bbox": (one["bbox"] + random.uniform(0, 6, 4)).round(2).tolist()} for one in document["annotations"]
    ]
    guesses += coco_document(5000, 500_000 - len(guesses), polygons=False)["annotations"]
    results = [
        {key: one[key] for key in ("image_id", "category_id", "bbox")} | {"score": round(random.rand(), 4)}
        for one in guesses
    ]
    files = setup.scratch / "truth.json", setup.scratch / "results.json"
    for file, content in zip(files, (document, results), strict=True):
        file.write_text(json.dumps(content))
    found = interleaved(
        {"ours": partial(_our_scoring, *files), "theirs": partial(_reference_scoring, *files)}, setup.repeats
    )
    (ours, ap), (theirs, reference_ap) = (zip(*found[name], strict=True) for name in found)
    assert abs(ap[0] - reference_ap[0]) < 1e-9
    yield row("runner with hotcoco, s", ours)
    yield ratio("times as fast as pycocotools", theirs, ours)


def _twelve_runs(folder: Path) -> Path:
    run(*RUNNER, "-m", "optimizer=sgd,adam,adamw", "seed=0,1,2,3", "trainer.epochs=1", f"hydra.sweep.dir={folder}")
    return folder


def startup(setup: Setup) -> Rows:
    commands: dict[str, list[Any]] = {
        "import torch, torchvision": [sys.executable, "-c", "import torch, torchvision"],
        "--help": [*RUNNER, "--help"],
        "a config error": [*RUNNER, "trainer.ampp=1"],
        "compare of 12 runs": [*RUNNER, "compare", _twelve_runs(setup.scratch / "sweep")],
    }
    times = interleaved(
        {name: partial(seconds, partial(run, *command)) for name, command in commands.items()}, setup.repeats, False
    )
    imports = times.pop("import torch, torchvision")
    yield row("import torch, torchvision, s", imports)
    for name, values in times.items():
        yield ratio(f"{name}, over that import", values, imports)

    headline = [*RUNNER, "optimizer=adamw", f"output_root={setup.scratch}"]
    times = interleaved(
        {amp: partial(seconds, partial(run, *headline, f"trainer.amp={amp}")) for amp in ("fp32", "bf16")},
        setup.repeats,
        False,
    )
    yield row("the whole headline command, s", times["bf16"])
    yield ratio("the same, bf16 over fp32", times["bf16"], times["fp32"])


def sweep(setup: Setup) -> Rows:
    """From one job's start to the next one's, less the time that it trained, evaluated and saved."""
    folder = _twelve_runs(setup.scratch / "sweep")
    jobs = []
    for job in folder.glob("*/summary.json"):
        started = datetime.strptime((job.parent / "train.log").read_text()[:23], "%Y-%m-%d %H:%M:%S,%f").timestamp()
        jobs.append((started, json.loads(job.read_text())["perf"]["seconds"]))
    yield row(
        "set-up of each further job, s",
        [after[0] - job[0] - job[1] for job, after in itertools.pairwise(sorted(jobs)[1:])],
    )


def side_by_side(setup: Setup) -> Rows:
    """The whole command, for ten jobs."""
    fashion = ["data=fashion_mnist", "trainer.max_steps=40", "data.eval_subset=500", "trainer.eval_every_epochs=1000"]
    for name, work in [("digits", []), ("40 steps on Fashion-MNIST", fashion)]:
        sweep = [*RUNNER, "sweeps=decide", "optimizer=sgd,adamw", "decide.seeds=[5]", f"output_root={setup.scratch}"]
        commands = {"default": [*sweep, *work], "basic": [*sweep, *work, "hydra/launcher=basic"]}
        entrants = {key: partial(seconds, partial(run, *command)) for key, command in commands.items()}
        times = interleaved(entrants, setup.repeats, False)
        yield row(f"{name}, s", times["default"])
        yield ratio("times as fast as one job at a time", times["basic"], times["default"])


def _peak_memory(*command: Any) -> float:
    """Of the whole process tree, with shared pages counted once."""
    import psutil

    process, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    assert process.returncode == 0
    return peak / 2**20


def memory(setup: Setup) -> Rows:
    """The CNN's work. Lightning has no workers, which is its smallest."""
    peer = "from benchmarks import contenders, throughput; contenders.lightning(throughput.CNN, 0)"
    ours = [
        *RUNNER,
        "data=fashion_mnist",
        "optimizer=adamw",
        "trainer.stop_after_steps=60",
        f"output_root={setup.scratch}",
    ]
    peaks = interleaved(
        {"ours": partial(_peak_memory, *ours), "theirs": partial(_peak_memory, sys.executable, "-c", peer)},
        setup.repeats,
        False,
    )
    yield row("runner's peak with W&B's process, MB", peaks["ours"])
    yield ratio("over Lightning's", peaks["ours"], peaks["theirs"])
