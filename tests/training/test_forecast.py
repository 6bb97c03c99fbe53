import itertools
import re
import time

import pytest
import torch

from runner.clock import Clock
from runner.training.cadence import Cadence
from support import assert_same_run, train
from support.parts import Net, own

pytestmark = pytest.mark.quick


def test_evaluations_are_counted_as_the_loop_makes_them():
    for length, epochs, steps, total in itertools.product([3, 8, 21], [1, 2, 5], [None, 1, 4], [1, 8, 13]):
        clock, cadence = Clock(length, 8, total), Cadence(20, epochs, steps, None)
        counts = itertools.accumulate(cadence.evaluates(clock, step) for step in range(1, total + 1))
        assert [cadence.evaluations_until(clock, step) for step in range(1, total + 1)] == list(counts)


def test_a_run_says_early_how_long_it_will_take_with_its_evaluations(monkeypatch):
    """On this clock an image takes 0.1 s to train on and 0.2 s to evaluate, and the first step a minute more."""
    now, base = (
        [0.0],
        (*own(train=120, val=50), "trainer.epochs=3", "trainer.ema_decay=0.9", "trainer.channels_last=false"),
    )
    plain = train(base=base, name="plain")

    def tick(module, inputs):
        if isinstance(module, Net):
            now[0] += len(inputs[0]) * (0.1 if module.training else 0.2) + (0 if now[0] else 60)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    with torch.nn.modules.module.register_module_forward_pre_hook(tick):
        run = train(base=base)
    # After four steps there are 26 more of 1.2 s, and three evaluations of two models on 50 images.
    assert re.findall(r"will take about (.*) more, (.*) of it", run.text) == [("91.2 s", "60.0 s")]
    assert run.text.index("will take") < run.text.index("step 10/30") and "64.0 s left" in run.text
    assert "will take" not in plain.text
    assert_same_run(run, plain)
