"""Seeded simulations of the speed-up's interval: `python -m benchmarks.speedups [SWEEPS]`.

Each sweep draws its own curve and its own true ratio, and goes through the product's estimator.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from runner.stats.rounds import ALPHA
from runner.stats.speedup import Curve, Speedup, geometric_mean, speedup
from runner.stats.statistics import Sample, group_effects

FULL_LENGTH = 8000  # steps
GROUPS = 50

Random = np.random.Generator
Shape = Callable[[float, float], float]  # the accuracy at a fraction of the full length, given a knob from 0 to 1

SHAPES: dict[str, Shape] = {
    "power law": lambda budget, knob: 1 - 0.1 * budget ** -(0.25 + 0.35 * knob),
    "flattening": lambda budget, knob: 0.9 - 0.5 * math.exp(-budget / (0.06 * 8**knob)),
    "S-shaped": lambda budget, knob: 0.1 + 0.8 / (1 + (budget / (0.06 * 8**knob)) ** -2.5),
    "turning down": lambda budget, knob: 1 - 0.06 * budget**-0.5 - (0.015 + 0.12 * knob) * budget,
}


@dataclass(frozen=True)
class Case:
    shape: str = "power law"
    seeds: int = 5
    sd: float = 0.004  # of a run's score
    budgets: int = 4  # Each is twice the last.
    images: int = 0  # With 0, the seeds are the only noise.
    diverging: float = 0.0  # the chance that a run diverges
    workloads: int = 1
    rivals: int = 1  # the arms besides the baseline


@dataclass(frozen=True)
class Rates:
    covered: float  # how often every arm's interval holds its true ratio
    faster: float  # how often any arm is called faster
    closed: float  # how often the first arm's interval has both ends
    width: float  # the median factor between those ends


CASES = {
    **{f"{shape}, large noise": Case(shape) for shape in SHAPES},
    **{f"{shape}, small noise": Case(shape, seeds=10, sd=0.001) for shape in SHAPES},
    **{f"flattening, small noise, {n} budgets": Case("flattening", seeds=10, sd=0.001, budgets=n) for n in (3, 2)},
    "1,000 images": Case(sd=0.001, images=1000),
    "2% of runs diverge": Case(diverging=0.02),
    "two workloads": Case(workloads=2),
    "four arms": Case(rivals=3),
}


def curves(case: Case, ratios: list[float], random: Random) -> list[Curve]:
    """Returns the runs of arms that follow one curve, each at its own speed. An arm's budgets share half their luck."""
    shape, knob = SHAPES[case.shape], random.random()
    found: list[Curve] = []
    difficulty = random.normal(size=case.images)
    for ratio in ratios:
        own_difficulty = 0.95 * difficulty + (1 - 0.95**2) ** 0.5 * random.normal(size=case.images)
        luck, curve = random.normal(size=case.seeds), {}
        for budget in 0.5 ** np.arange(case.budgets):
            scores = shape(ratio * budget, knob) + case.sd * (luck + random.normal(size=case.seeds)) / 2**0.5
            sample = _scored(scores, own_difficulty, random) if case.images else Sample(dict(enumerate(scores)))
            if diverged := frozenset(np.flatnonzero(random.random(case.seeds) < case.diverging).tolist()):
                sample = Sample({**sample.scores, **dict.fromkeys(diverged, 0.0)}, diverged=diverged)
            curve[round(budget * FULL_LENGTH)] = sample
        found.append(curve)
    return found


def _scored(accuracies: np.ndarray, difficulty: np.ndarray, random: Random) -> Sample:
    """Returns runs with these accuracies on all images, as they score on a sample of images with this difficulty."""
    felt = 0.95 * difficulty + (1 - 0.95**2) ** 0.5 * random.normal(size=(len(accuracies), len(difficulty)))
    by_group = (felt < special.ndtri(accuracies)[:, None]).reshape(len(accuracies), GROUPS, -1).mean(axis=2)
    left_out = (by_group.sum(axis=1, keepdims=True) - by_group) / (GROUPS - 1)
    groups = dict(enumerate(map(group_effects, left_out)))
    return Sample(dict(enumerate(by_group.mean(axis=1))), groups, resolution=1 / len(difficulty))


def sweep(case: Case, ratio: float, random: Random) -> list[Speedup]:
    """Returns each arm's speed-up over all workloads."""
    by_workload = []
    for _ in range(case.workloads):
        baseline, *arms = curves(case, [1.0, *[ratio] * case.rivals], random)
        by_workload.append([speedup(arm, baseline, ALPHA / case.rivals) or Speedup() for arm in arms])
    return [geometric_mean(own) for own in zip(*by_workload, strict=True)]


def rates(case: Case, sweeps: int, equal: bool = False) -> Rates:
    """The true ratio is 1 if the arms are `equal`, and otherwise lies between a third and three."""
    random, covered, faster, widths = np.random.default_rng(0), 0, 0, []
    for _ in range(sweeps):
        ratio = 1.0 if equal else 3 ** random.uniform(-1, 1)
        found = sweep(case, ratio, random)
        covered += all(one.interval[0] <= ratio <= one.interval[1] for one in found)
        faster += any(one.is_faster for one in found)
        low, high = found[0].interval
        if low > 0 and high < math.inf:
            widths.append(high / low)
    return Rates(covered / sweeps, faster / sweeps, len(widths) / sweeps, float(np.median(widths or [math.nan])))


def main(sweeps: int = 600) -> None:
    print("| Case | Covers the truth | Closed | Its width | Equal arms: called faster |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        found, equal = rates(case, sweeps), rates(case, sweeps, equal=True)
        cells = f"{found.covered:.1%} | {found.closed:.0%} | {found.width:.2f} | {equal.faster:.1%}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
