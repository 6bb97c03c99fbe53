from fractions import Fraction

import pytest

from runner.clock import Clock

pytestmark = pytest.mark.quick


def test_the_clock_agrees_with_counting_samples_one_by_one():
    for length in range(1, 14):
        for batch in range(1, 9):
            clock = Clock.plan(length, batch, epochs=3, max_steps=None, steps_per_epoch=None)
            passes = [epoch for epoch in range(3 + 2 * batch) for _ in range(length)]
            epochs = passes[::batch]  # of each step's first sample
            assert clock.total_steps == sum(epoch < 3 for epoch in epochs)
            for step in range(clock.total_steps + 1):
                assert clock.epoch(step) == epochs[step]
                assert clock.fractional_epoch(step) == float(Fraction(step * batch, length))
                assert step == 0 or clock.completes_epochs(step) == (epochs[step] > epochs[step - 1])


def test_it_stays_exact_where_floats_do_not():
    clock = Clock(pass_length=3, batch_size=1, total_steps=1)
    assert clock.epoch(3 * 10**17 - 1) == 10**17 - 1


def test_the_cap_only_shortens_and_max_steps_wins():
    assert Clock.plan(100, 10, epochs=2, max_steps=None, steps_per_epoch=3).total_steps == 6
    assert Clock.plan(25, 10, epochs=2, max_steps=None, steps_per_epoch=9).steps_per_epoch == 2.5
    assert Clock.plan(100, 10, epochs=2, max_steps=7, steps_per_epoch=None).total_steps == 7
