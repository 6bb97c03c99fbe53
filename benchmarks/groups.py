"""Measures the search for near copies as a set grows, and simulates a verdict on the frames of a few scenes."""

import resource
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import Rows, Setup, isolated, ratio, row, seconds
from benchmarks.verdicts import MARGIN, Random, Run, _skills, rates
from runner import components
from runner.data.assembly import Splitting, assemble
from runner.machine import resident_mb
from runner.training.jackknife import group_numbers

OPTIONS = Splitting(0.1, None, near_copies=True, drop_leaks=True)
_PAIRED = 50  # One image in this many has a near copy.


def frames(scene: int, count: int, side: int = 64) -> Iterator[Image.Image]:
    """Yields views of a random scene, each with its own light and noise, and shifted by up to a pixel."""
    random = np.random.RandomState(scene)
    coarse = Image.fromarray(random.randint(40, 200, (12, 12, 3), np.uint8))
    pixels = np.asarray(coarse.resize((side + 1, side + 1), Image.Resampling.BICUBIC))
    for _ in range(count):
        left = random.randint(2)
        view = pixels[:side, left : left + side] * random.uniform(0.9, 1.1) + random.normal(0, 4, (side, side, 1))
        yield Image.fromarray(view.clip(0, 255).astype(np.uint8))


def write_scenes(folder: Path, counts: dict[int, int]) -> None:
    """Writes that many frames of each scene, in two classes."""
    for label in "ab":
        (folder / label).mkdir(parents=True, exist_ok=True)
    for scene, count in counts.items():
        for number, frame in enumerate(frames(scene, count)):
            frame.save(folder / "ab"[scene % 2] / f"{scene}_{number}.jpg")


def scenes(owners: np.ndarray, found: np.ndarray | None, random: Random) -> tuple[Run, int, float]:
    """Two equal arms are scored on frames that are as easy as their scene. The jackknife knows the `found` groups."""
    skills = _skills(owners.max() + 1, random)[:, owners]
    numbers = group_numbers(len(owners), found)
    kept = numbers != np.arange(numbers.max() + 1)[:, None]
    weights = kept / kept.sum(axis=1, keepdims=True)

    def run(arm: int) -> tuple[float, np.ndarray]:
        right = skills[arm] + 0.01 * random.normal() + 0.5 * random.normal(size=len(owners)) > 0
        return float(right.mean()), weights @ right

    return run, 2, MARGIN * float(np.std([run(0)[0] for _ in range(20)]))


def false_winners(root: Path, sweeps: int) -> tuple[float, float]:
    """Returns how often one of two equal arms wins on 25 scenes of 10 frames: with the groups found, and without."""
    write_scenes(root / "train", {100: 1, 101: 1})
    write_scenes(root / "val", dict.fromkeys(range(25), 10))
    val = assemble(components.image_folder(str(root)), OPTIONS).splits["val"]
    owners = np.array([int(Path(val.name(index)).name.partition("_")[0]) for index in range(len(val))])
    grouped, alone = (rates(partial(scenes, owners, found), sweeps).winner for found in (val.groups, None))
    return grouped, alone


def _start(root: Path, cache: Path | None) -> tuple[float, float, int]:
    """Returns the seconds and the added peak memory that splitting takes, and the pairs that it finds.

    Without a `cache`, near copies are not looked for.
    """
    source, found, before = components.image_folder(str(root)), [], resident_mb()
    options = OPTIONS if cache else Splitting(0.1, None)
    spent = seconds(lambda: found.append(assemble(source, options, cache=cache)))
    pairs = sum(
        len(split) - len(np.unique(split.groups)) for split in found[0].splits.values() if split.groups is not None
    )
    return spent, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before, pairs


def groups(setup: Setup, sizes: tuple[int, int] = (10_000, 100_000)) -> Rows:
    added = []
    for size in sizes:
        pairs, root = size // _PAIRED, setup.scratch / str(size)
        write_scenes(root, {scene: 1 + (scene < pairs) for scene in range(size - pairs)})
        rounds = []
        for repeat in range(setup.repeats):
            cache = setup.scratch / f"cache-{size}-{repeat}"
            plain, first, second = (isolated(partial(_start, root, one)) for one in (None, cache, cache))
            rounds.append((first[0] - plain[0], second[0] - plain[0], first[1], 100 * first[2] / pairs))
        names = "added to the first start, s", "added to a second, s", "MB for splitting", "% of the pairs found"
        yield from (
            row(f"{size:,} images: {name}", column)
            for name, column in zip(names, zip(*rounds, strict=True), strict=True)
        )
        added.append([one[0] for one in rounds])
    yield ratio(f"time for {sizes[1]:,} over {sizes[0]:,}", added[1], added[0])
    for name, rate in zip(("found", "ignored"), false_winners(setup.scratch / "scenes", 2000), strict=True):
        yield row(f"25 scenes of 10 frames, with the groups {name}: % false winners", [100 * rate])
