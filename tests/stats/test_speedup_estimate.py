import math

import numpy as np
import pytest
from scipy import stats

from benchmarks import speedups
from runner.stats.speedup import Speedup, geometric_mean, speedup
from runner.stats.statistics import Sample

pytestmark = pytest.mark.quick

BUDGETS = (100, 200, 400, 800)


def curve(scores, budgets=BUDGETS, sd=1e-4, seeds=5, luck=0):
    """`scores` is a list or a function of the steps. The noise averages to zero, and is the same at every budget."""
    noise = sd * np.random.RandomState(luck).randn(seeds)
    means = map(scores, budgets) if callable(scores) else scores
    return {
        steps: Sample(dict(enumerate(mean + noise - noise.mean()))) for steps, mean in zip(budgets, means, strict=True)
    }


def power_law(ratio):
    return lambda steps: 1 - (ratio * steps) ** -0.5


@pytest.mark.parametrize("ratio", [0.3, 0.8, 1, 1.4, 2.8, 7])
@pytest.mark.parametrize("budgets", [BUDGETS, (50, 120, 300, 500, 700)])
def test_an_arm_that_follows_the_same_curve_faster_gets_that_ratio(ratio, budgets):
    found = speedup(curve(power_law(ratio), budgets, luck=1), curve(power_law(1)), 0.05)
    assert found.ratio == pytest.approx(ratio, rel=0.015) and found.interval[0] < ratio < found.interval[1]
    assert (found.is_faster, found.is_slower) == (ratio > 1, ratio < 1)
    assert found.match.baseline_steps / found.match.steps == pytest.approx(found.ratio)
    assert found.match.baseline_steps == pytest.approx(min(800, ratio * budgets[-1]), rel=0.015)
    assert found.match.score == pytest.approx(power_law(1)(found.match.baseline_steps), abs=1e-3)


def test_on_straight_curves_the_interval_is_that_of_a_paired_t_test():
    arm, baseline = (curve(lambda n, r=r: math.log2(r * n), sd=0.1, luck=r) for r in (3, 1))
    doublings = stats.ttest_rel(*(list(one[800].scores.values()) for one in (arm, baseline))).confidence_interval()
    assert speedup(arm, baseline, 0.05).interval == pytest.approx(np.exp2(doublings))


def test_it_never_reaches_past_the_budgets():
    fast, slow = curve(power_law(20)), curve(power_law(1), luck=1)
    assert speedup(fast, slow, 0.05) == Speedup(None, (pytest.approx(8), math.inf))
    assert speedup(slow, fast, 0.05) == Speedup(None, (0, pytest.approx(1 / 8)))
    near_the_end = speedup(curve(power_law(7.5), sd=0.005), slow, 0.05)
    assert near_the_end.is_faster and near_the_end.ratio < 8 and near_the_end.interval[1] == math.inf


@pytest.mark.parametrize("later", [[0.9, 0.9], [0.89, 0.85]], ids=["flat", "falling"])
def test_steps_in_which_the_baseline_gains_nothing_are_not_counted(later):
    found = speedup(curve([0.8, 0.9, 0.92, 0.93], luck=1), curve([0.8, 0.9, *later]), 0.05)
    assert found.ratio == pytest.approx(1) and not found.is_faster
    assert (found.match.score, found.match.baseline_steps) == pytest.approx((0.9, 200))


@pytest.mark.parametrize(("plateau", "is_faster"), [(0.88, False), (0.9001, False), (0.92, True)])
def test_an_arm_that_flattens_early_is_faster_only_if_it_is_shown_to_reach_the_baseline(plateau, is_faster):
    arm, baseline = curve([0.8, *[plateau] * 3], sd=0.002, luck=1), curve([0.7, 0.8, 0.86, 0.9], sd=0.002)
    assert speedup(arm, baseline, 0.05).is_faster == speedup(baseline, arm, 0.05).is_slower == is_faster


def test_a_curve_that_never_rises_shows_no_ratio():
    flat, rising = curve([0.85] * 4), curve([0.7, 0.8, 0.9, 0.95], luck=1)
    assert speedup(curve([0.95] * 4, luck=1), flat, 0.05) == Speedup()
    found = speedup(flat, rising, 0.05)  # The other arm passes 0.85 between 200 and 400 steps.
    assert found.ratio is None and 1 / 4 < found.interval[0] < 1 / 2 and found.interval[1] == math.inf


def test_a_budget_with_a_diverged_run_is_left_out():
    arm, baseline = curve(power_law(3), luck=1), curve(power_law(1))
    baseline[800] = Sample({**baseline[800].scores, 0: 0.0}, diverged=frozenset({0}))
    found = speedup(arm, baseline, 0.05)
    assert (found.ratio, found.match.baseline_steps) == pytest.approx((3, 400), rel=0.015)
    assert speedup(arm, {steps: baseline[steps] for steps in (400, 800)}, 0.05) is None


def test_one_seed_gives_a_ratio_and_no_interval():
    found = speedup(curve(power_law(2), seeds=1), curve(power_law(1), seeds=1), 0.05)
    assert (found.ratio, found.interval) == (pytest.approx(2), (0, math.inf))


def test_identical_arms_are_never_faster():
    same = curve(power_law(1), (29, 57, 113, 225), sd=0)
    assert speedup(same, same, 0.05).interval[0] <= 1 <= speedup(same, same, 0.05).interval[1]


def test_the_geometric_mean_is_open_where_any_workload_is():
    first = Speedup(2, (1, 4))
    mean = geometric_mean([first, Speedup(8, (4, 9))])
    assert (mean.ratio, *mean.interval) == pytest.approx((4, 2, 6))
    assert geometric_mean([first, Speedup(None, (9, math.inf))]) == Speedup(None, (pytest.approx(3), math.inf))
    assert geometric_mean([first, Speedup()]) == Speedup()


@pytest.mark.parametrize(
    "case", ["power law, large noise", "flattening, small noise", "turning down, small noise", "1,000 images"]
)
def test_coverage_in_simulation(case):
    """A short form, whose limits allow for its size. `python -m benchmarks.speedups` is the long one."""
    found = speedups.rates(speedups.CASES[case], 40)
    assert found.covered >= 0.9 and found.closed >= 0.8 and found.width < (7 if "turning" in case else 3)


def test_equal_arms_are_rarely_called_faster():
    assert speedups.rates(speedups.Case(), 80, equal=True).faster <= 0.075
