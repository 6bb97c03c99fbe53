import random
from collections import Counter

import numpy as np
import pytest

from runner.clock import Clock
from runner.loading import samplers
from runner.loading.order import Order

pytestmark = pytest.mark.quick


def cases(count=60):
    draw = random.Random(0)
    return [(draw.randint(1, 60), draw.randint(1, 17), draw.randint(0, 99)) for _ in range(count)]


def test_epoch_and_stream_are_permutations():
    for size, batch, seed in cases():
        padded, stream = samplers.EpochSampler(size, batch, seed), samplers.StreamSampler(size, seed)
        assert len(padded) % batch == 0 and 0 <= len(padded) - size < batch and len(stream) == size
        order = padded.order(3).tolist()
        assert sorted(order[:size]) == list(range(size)) == sorted(stream.order(3))
        assert order == [order[position % size] for position in range(len(padded))]


def test_orders_differ_by_seed_and_epoch_without_colliding():
    orders = {tuple(samplers.StreamSampler(50, seed).order(epoch)) for seed in range(6) for epoch in range(6)}
    assert len(orders) == 36


def test_a_subset_is_fixed_nested_and_free_of_the_runs_seed():
    def members(seed, epoch, ratio=0.29, size=None, subset_seed=0):
        return set(samplers.StreamSubsetSampler(100, seed, ratio, size, subset_seed).order(epoch))

    assert len(members(0, 0)) == 29 and members(0, 0) == members(5, 7) != members(0, 0, subset_seed=1)
    assert members(0, 0, size=10) < members(0, 0)
    padded = samplers.EpochSubsetSampler(100, 8, 0, 0.29, None, 0)
    assert len(padded) == 32 and set(padded.order(1)) == members(0, 0)


def test_balanced_evens_out_classes_and_their_samples():
    for size, batch, seed in cases():
        labels = np.random.RandomState(seed).choice([0, 3, 4], size, p=[0.8, 0.15, 0.05])
        sampler = samplers.BalancedSampler(size, batch, seed, labels)
        order = sampler.order(1)
        assert len(order) == len(sampler) and len(order) % batch == 0
        assert np.ptp([np.sum(labels[order] == label) for label in set(labels)]) <= 1
        assert all(np.ptp(np.bincount(order, minlength=size)[labels == label]) <= 1 for label in set(labels))


def test_repeat_factors_follow_the_formula_with_a_fixed_length():
    labels = [[0]] * 90 + [[0, 1]] * 8 + [[]] * 2
    sampler = samplers.RepeatFactorSampler(100, 1, 0, labels, threshold=0.5)  # sqrt(0.5 / 0.08) = 2.5
    counts = np.array([np.bincount(sampler.order(epoch), minlength=100) for epoch in range(300)])
    assert len(sampler) == 112 and (counts.sum(axis=1) == 112).all()
    assert (counts[:, :90] == 1).all() and (counts[:, 98:] == 1).all()
    assert counts[:, 90:98].mean(axis=0) == pytest.approx(2.5, abs=0.12)


@pytest.mark.parametrize("grouped", [False, True])
def test_any_step_can_be_had_directly(grouped):
    for size, batch, seed in cases():
        ratios = np.random.RandomState(seed).choice([0.5, 2.5], size) if grouped else None
        for sampler in (samplers.EpochSampler(size, batch, seed), samplers.StreamSampler(size, seed)):
            clock = Clock.plan(len(sampler), batch, epochs=3, max_steps=None, steps_per_epoch=seed % 4 or None)
            order, steps = Order(sampler, clock, size, ratios), range(clock.total_steps)
            backwards = [order.indices(step).tolist() for step in reversed(steps)][::-1]
            assert backwards == [order.indices(step).tolist() for step in steps] and {len(b) for b in backwards} == {
                batch
            }
            flat, length = [index for indices in backwards for index in indices], clock.pass_length
            for epoch in range(3):
                seen, wanted = flat[epoch * length : (epoch + 1) * length], sampler.order(epoch)[:length].tolist()
                assert Counter(seen) == Counter(wanted) and (grouped or seen == wanted)
            if grouped:
                assert sum(len(set(ratios[indices])) > 1 for indices in backwards) <= 2 * 3


def test_nine_wide_images_and_one_tall():
    ratios = np.array([2.0] * 9 + [0.5])
    sampler = samplers.EpochSampler(10, 2, 0)
    order = Order(sampler, Clock(len(sampler), 2, 5), 10, ratios)
    assert sorted(index for step in range(5) for index in order.indices(step)) == list(range(10))
