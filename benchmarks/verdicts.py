"""Seeded simulations of the verdict's error rates: `python -m benchmarks.verdicts [SWEEPS]`.

Each sweep goes through the product's own rounds, and those with images through its jackknife too.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from runner.coco.subsets import ClassMatches, average_precisions
from runner.reports.arms import Arm
from runner.reports.block import Block
from runner.reports.comparison import Comparison
from runner.reports.scores import Measure
from runner.stats.rounds import Decision, DecisionRule, Finding, judge, level_of_each
from runner.stats.statistics import Sample, group_effects
from runner.training.jackknife import group_numbers

SEED_COUNTS = (5, 7, 10, 14, 20)
MARGIN = 1.5  # in standard deviations of a run

Random = np.random.Generator
Scores = tuple[float, np.ndarray | None]  # a run's score, and its scores with each group of images left out
Run = Callable[[int], Scores]  # This gives an arm's next run.
World = Callable[[Random], tuple[Run, int, float]]  # a sweep's runs, its number of arms and its margin


@dataclass(frozen=True)
class Rates:
    winner: float
    first_wins: float
    equivalent: float
    runs: float


def sweep(run: Run, arms: int, margin: float, images: bool = True) -> tuple[Decision, int]:
    """Returns the decision and the runs that it took. The rule reads a run only in the round that would train it."""
    done: dict[str, list[Scores]] = {str(arm): [] for arm in range(arms)}
    for count in (SEED_COUNTS[0], SEED_COUNTS[-1]):  # Runs take long to simulate, and many sweeps need only the first.
        for arm, runs in done.items():
            runs += [run(int(arm)) for _ in range(count - len(runs))]
        samples = {
            arm: Sample(
                {seed: score for seed, (score, _) in enumerate(runs)},
                {seed: group_effects(rest) for seed, (_, rest) in enumerate(runs) if images and rest is not None},
            )
            for arm, runs in done.items()
        }
        decision = judge(samples, DecisionRule(margin, SEED_COUNTS, level=level_of_each(SEED_COUNTS)), waiting=True)
        if not decision.is_open:
            break
    return decision, sum(decision.dropped.values()) + sum(len(one.scores) for one in decision.samples.values())


def rates(world: World, sweeps: int, images: bool = True) -> Rates:
    random = np.random.default_rng(0)
    results = [sweep(*world(random), images) for _ in range(sweeps)]
    won = [decision.survivors[0] for decision, _ in results if decision.finding is Finding.WINNER]
    # With an arm dropped, the claim is no longer that the arms at the margin are equivalent.
    equal = sum(
        decision.finding is Finding.EQUIVALENT and {"0", "1"} <= set(decision.survivors) for decision, _ in results
    )
    return Rates(len(won) / sweeps, won.count("0") / sweeps, equal / sweeps, sum(runs for _, runs in results) / sweeps)


def winners_over_blocks(leads: list[float], sweeps: int) -> float:
    """Returns how often the whole verdict names a winner, if the first of two arms has these leads in the blocks."""
    random, winners = np.random.default_rng(0), 0
    for _ in range(sweeps):
        blocks = []
        for lead in leads:
            decision, _ = sweep(*seeds_only([lead, 0.0], normal, random))
            labels = [*decision.survivors, *decision.dropped]
            arms = [Arm({}, sample=Sample({0: 0.0}), name=label) for label in labels]  # Only the decision is read.
            blocks.append(Block(Measure("val/top1", "max"), arms, [], DecisionRule(MARGIN), decision))
        winners += Comparison(blocks, []).winner is not None
    return winners / sweeps


def seeds_only(means: list[float], noise: Callable[[Random, int], float], random: Random) -> tuple[Run, int, float]:
    return (lambda arm: (means[arm] + noise(random, arm), None)), len(means), MARGIN


def normal(random: Random, arm: int) -> float:
    return random.normal()


def heavy_tailed(random: Random, arm: int) -> float:
    return random.standard_t(3) / 3**0.5


def unequal(random: Random, arm: int) -> float:
    return random.normal() * (2.0, 0.5, 1.0, 1.0, 1.0)[arm]


def rare_bad_runs(random: Random, arm: int) -> float:
    """The second arm loses five in a tenth of its runs, and keeps its mean."""
    return random.normal() + (arm == 1) * (0.5 - 5 * (random.random() < 0.1))


@cache
def _subsets(images: int) -> np.ndarray:
    """Returns a mask of all images, followed by the masks of the jackknife's subsets."""
    numbers = group_numbers(images)
    return numbers != np.arange(-1, numbers.max() + 1)[:, None]


def _skills(count: int, random: Random) -> np.ndarray:
    """Returns how easy each case is for two arms that are equal on average, but each have their own strengths."""
    return 1.2 + random.normal(size=count) + 0.4 * random.normal(size=(2, count))


def accuracy(images: int, random: Random) -> tuple[Run, int, float]:
    skills, kept = _skills(images, random), _subsets(images)
    weights = (kept / kept.sum(axis=1, keepdims=True)).astype(np.float32)

    def run(arm: int) -> tuple[float, np.ndarray]:
        right = skills[arm] + 0.01 * random.normal() + 0.5 * random.standard_normal(images, np.float32) > 0
        return float(right.mean()), weights[1:] @ right

    return run, 2, MARGIN * float(np.std([run(0)[0] for _ in range(20)]))


def detection(images: int, random: Random) -> tuple[Run, int, float]:
    """Each image has two objects with one detection each, which is a hit if its quality is above zero."""
    owners = np.arange(2 * images) // 2
    skills = _skills(images, random)[:, owners] - 0.5 + 0.5 * random.normal(size=2 * images)

    def run(arm: int, subsets: int | None = None) -> tuple[float, np.ndarray]:
        quality = skills[arm] + 0.5 * random.normal(size=len(owners))
        order = np.argsort(-(quality + random.normal(size=len(owners))))
        hits = quality[None, order] > 0
        matches = ClassMatches(owners[order], hits, ~hits, owners)
        scores = average_precisions([matches], _subsets(images)[:subsets])[:, 0]
        return float(scores[0]), scores[1:]

    return run, 2, MARGIN * float(np.std([run(0, 1)[0] for _ in range(20)]))


_TIED = [0.0, 0.0, -2.0, -4.0, -6.0]
WORLDS: dict[str, World] = {
    **{
        f"two tied leaders, {f.__name__}": partial(seeds_only, _TIED, f)
        for f in (normal, heavy_tailed, unequal, rare_bad_runs)
    },
    **{f"equal accuracy, {images} images": partial(accuracy, images) for images in (250, 1000, 10_000)},
    **{f"equal AP, {images} images": partial(detection, images) for images in (250, 1000, 10_000)},
    "a gap of one margin": partial(seeds_only, [MARGIN, 0.0], normal),
    "a gap of one margin, rare_bad_runs": partial(seeds_only, [MARGIN, 0.0], rare_bad_runs),
    "a lead of 2 among five": partial(seeds_only, [2.0, 0.0, 0.0, 0.0, 0.0], normal),
    "five equal arms": partial(seeds_only, [0.0] * 5, normal),
}


def main(sweeps: int = 4000) -> None:
    print("| Case | Sweeps | A winner | The first arm wins | Equivalent | Mean runs |\n|---|---|---|---|---|---|")
    for name, world in WORLDS.items():
        count = sweeps // (20 if "AP, 10000" in name else 10 if "AP" in name else 4 if "10000" in name else 1)
        found = rates(world, count)
        cells = " | ".join(f"{rate:.1%}" for rate in (found.winner, found.first_wins, found.equivalent))
        print(f"| {name} | {count} | {cells} | {found.runs:.1f} |", flush=True)
    for leads in ([0.0, 5.0, 5.0], [0.0, 0.0]):
        print(f"| blocks with leads of {leads} | {sweeps} | {winners_over_blocks(leads, sweeps):.1%} | | | |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
