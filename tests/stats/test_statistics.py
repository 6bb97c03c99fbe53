import numpy as np
import pytest
from scipy import stats

from benchmarks import verdicts
from runner.stats.statistics import Sample, difference, group_effects, level

pytestmark = pytest.mark.quick


def sample(values, first_seed=0, groups=None, images=""):
    return Sample(dict(enumerate(values, first_seed)), dict(enumerate([] if groups is None else groups)), images)


def test_on_seeds_alone_it_equals_scipy():
    for seed in range(20):
        first, second = np.random.RandomState(seed).randn(2, 2 + seed)
        paired, unpaired = stats.ttest_rel(first, second), stats.ttest_ind(first, [*second, 3], equal_var=False)
        for ours, theirs in [(sample(second), paired), (sample([*second, 3], 100), unpaired)]:
            gap = difference(sample(first), ours)
            assert gap.p() == pytest.approx(theirs.pvalue) and gap.interval(0.05) == pytest.approx(
                theirs.confidence_interval()
            )
        assert level(sample(first)).interval(0.05) == pytest.approx(stats.ttest_1samp(first, 0).confidence_interval())


def test_image_noise_equals_a_two_way_analysis_of_variance():
    random = np.random.RandomState(0)
    first, second = random.randn(2, 6, 50) + random.randn(2, 1, 50) + random.randn(2, 6, 1)
    arms = [
        sample(m.mean(axis=1), groups=[group_effects([np.delete(row, g).mean() for g in range(50)]) for row in m])
        for m in (first, second)
    ]
    gaps = first - second
    residual = gaps - gaps.mean(axis=0) - gaps.mean(axis=1, keepdims=True) + gaps.mean()
    from_images = (gaps.mean(axis=0).var(ddof=1) - (residual**2).sum() / (5 * 49) / 6) / 50
    from_seeds = gaps.mean(axis=1).var(ddof=1) / 6
    half = (stats.t.ppf(0.975, 5) ** 2 * from_seeds + stats.t.ppf(0.975, 49) ** 2 * from_images) ** 0.5
    assert difference(*arms).half_width(0.05) == pytest.approx(half)


def test_images_that_both_arms_find_hard_cancel_only_if_they_are_the_same_images():
    effects = np.tile(group_effects(np.random.RandomState(0).rand(50)), (3, 1))
    same, other = (sample([1, 2, 4], groups=effects, images=name) for name in ("", "another set"))
    assert difference(same, same).image_variance == 0
    assert difference(same, other).image_variance == pytest.approx(2 * effects[0].var(ddof=1) / 50)


@pytest.mark.parametrize("shared", [0, 2, 5, 9])
@pytest.mark.parametrize("correlation", [0, 0.8])
def test_all_runs_count_however_many_seeds_are_shared(shared, correlation):
    random, found = np.random.RandomState(0), []
    for _ in range(1000):
        luck = correlation**0.5 * random.randn(20)
        first, second = (
            own + (1 - correlation) ** 0.5 * random.randn(10) for own in (luck[:10], luck[10 - shared :][:10])
        )
        gap = difference(sample(first), sample(second, 10 - shared))
        found.append([abs(gap.value + lead) > gap.half_width(0.05) for lead in (0, 3)])
    false, true = np.mean(found, axis=0)
    assert false < 0.07 and true > 0.99


@pytest.mark.parametrize(
    ("case", "sweeps", "rate", "low", "high"),
    [
        ("two tied leaders, normal", 600, "winner", 0, 0.065),
        ("two tied leaders, heavy_tailed", 300, "winner", 0, 0.065),
        ("two tied leaders, unequal", 600, "winner", 0, 0.065),
        ("equal accuracy, 250 images", 300, "winner", 0, 0.075),
        ("equal AP, 250 images", 40, "winner", 0, 0.1),
        ("a gap of one margin", 600, "equivalent", 0, 0.05),
        ("a gap of one margin, rare_bad_runs", 1000, "equivalent", 0, 0.05),
        ("a lead of 2 among five", 300, "first_wins", 0.98, 1),
        ("a lead of 2 among five", 200, "runs", 25, 46),
        ("five equal arms", 300, "equivalent", 0.78, 1),
    ],
)
def test_error_rates_in_simulation(case, sweeps, rate, low, high):
    """A short form, whose limits allow for its size. `python -m benchmarks.verdicts` is the long one."""
    assert low <= getattr(verdicts.rates(verdicts.WORLDS[case], sweeps), rate) <= high


def test_the_simulation_finds_false_winners_where_images_are_not_counted():
    assert verdicts.rates(verdicts.WORLDS["equal accuracy, 250 images"], 100, images=False).winner > 0.2


def test_an_arm_wins_over_all_blocks_only_if_it_leads_in_each():
    assert verdicts.winners_over_blocks([0.0, 5.0], 200) <= 0.055 and verdicts.winners_over_blocks([3.0, 5.0], 20) == 1
