"""Measures the time and memory that each reader takes as a set grows."""

import os
import resource
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks import label_sets
from benchmarks.label_sets import Sample, Writer, generated
from benchmarks.measuring import Rows, Setup, isolated, ratio, row, seconds
from runner.config.compose import Composer
from runner.jobs.single import make_job
from runner.machine import resident_mb
from runner.setup.data import read_source


def _start(root: Path, cache: Path, detecting: bool) -> tuple[float, float, dict[str, dict[str, int]]]:
    """Returns the seconds and the added peak memory that reading takes from data.root alone, and what it counts."""
    os.environ["XDG_CACHE_HOME"] = str(cache)
    composer, lines = Composer([]), [f"data={'coco' if detecting else 'image_folder'}", f"data.root={root}"]
    config, found = make_job(composer, composer.compose(lines), lines).config, []
    before = resident_mb()
    spent = seconds(lambda: found.append(read_source(config)))
    return spent, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before, found[0].counts


def _measured(setup: Setup, write: Writer, samples: list[Sample], detecting: bool, name: str) -> list[list[float]]:
    """Returns each round's time and memory with an empty cache, and its time with a full one. Counts must be exact."""
    write(root := setup.scratch / name, samples)
    images = Counter(sample.split for sample in samples)
    objects = Counter(sample.split for sample in samples for _ in sample.boxes) if detecting else images
    right = {split: {"images": images[split], "annotations": objects[split]} for split in images}
    results = []
    for repeat in range(setup.repeats):
        start = partial(_start, root, setup.scratch / f"cache-{name}-{repeat}", detecting)
        first, second = isolated(start), isolated(start)
        if not first[2] == second[2] == right:
            raise AssertionError(f"{name} is read as {first[2]} and then {second[2]}, not as {right}")
        results.append((first[0], first[1], second[0]))
    return [list(column) for column in zip(*results, strict=True)]


def readers(setup: Setup) -> Rows:
    for write in (*label_sets.OF_CLASSES, *label_sets.OF_BOXES):
        name, detecting = write.__name__, write in label_sets.OF_BOXES
        small, large, nested = (
            _measured(setup, write, generated(count, folders), detecting, f"{name}-{count}-{folders}")
            for count, folders in [(4000, 1), (40_000, 1), (40_000, 1000)]
        )
        yield row(f"{name}: 40,000 images, s", large[0])
        yield ratio(f"{name}: time over 4,000", large[0], small[0])
        yield row(f"{name}: 40,000 images, MB", large[1])
        yield ratio(f"{name}: memory over 4,000", large[1], small[1])
        yield row(f"{name}: in 1,000 folders, s", nested[0])


def large_sets(setup: Setup) -> Rows:
    first, _, second = _measured(setup, label_sets.yolo, generated(100_000, boxes=7), True, "yolo")
    yield row("100,000 YOLO files with seven boxes each, s", first)
    yield row("a second start, s", second)
    wide = partial(label_sets.one_hot, classes=[*label_sets.CLASSES, *(f"class {n}" for n in range(197))])
    yield row(
        "a one-hot table of 40,000 rows and 200 classes, s", _measured(setup, wide, generated(40_000), False, "wide")[0]
    )
