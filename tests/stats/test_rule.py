import numpy as np
import pytest
from scipy import stats

from runner.stats.rounds import DecisionRule, Finding, judge, level_of_each
from runner.stats.statistics import Sample

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("counts", [[5], [5, 10, 20], [5, 7, 10, 14, 20], list(range(3, 31)), [2, 50]])
def test_all_comparisons_together_stay_within_the_level(counts):
    gaps = np.random.default_rng(0).normal(size=(10_000, counts[-1]))
    lowest = np.min([stats.ttest_1samp(gaps[:, :count], 0, axis=1).pvalue for count in counts], axis=0)
    assert 0.02 < np.mean(lowest < level_of_each(counts)) < 0.055


def test_an_arm_rests_while_the_leader_beats_it_and_then_catches_up():
    # On four seeds the leader's p against `behind` is 0.015, which is below the level, and above half of it.
    zeros = [0.0, 0.0, 0.0, 0.0]
    scores = {"leader": zeros, "level": [-1, 1, -1, 0.9], "behind": [-2, -4, -2, -4]}
    rule = DecisionRule(None, (4, 6, 8, 20), level=0.02)

    def judged(rule):
        return judge({arm: Sample(dict(enumerate(own))) for arm, own in scores.items()}, rule)

    assert 0.01 < stats.ttest_1samp(scores["behind"], 0).pvalue < 0.02
    assert (judged(rule).resting, len(judged(rule).survivors)) == ({"behind"}, 3)
    assert not judged(DecisionRule(None, (4, 20))).resting
    assert not judged(DecisionRule(None, (4, 6, 20), equivalence_seeds=6, level=0.02)).resting
    scores |= {"leader": [*zeros, -3, -3], "level": [*scores["level"], -3, -3]}
    assert (judged(rule).finding, judged(rule).resting, len(judged(rule).survivors)) == (Finding.UNDECIDED, set(), 3)
