"""A stored run's steps are taken again, and compared with the weights of runs that were paused there."""

import contextlib
import json

import pytest

from runner.jobs.past import Past
from runner.jobs.replay import Differs, Replay
from support import assert_same_weights, cli, train, trained
from support.projects import contents

pytestmark = pytest.mark.quick


class Counter:
    def __init__(self):
        self.steps = []

    @contextlib.contextmanager
    def step(self, state):
        before = state.progress.step
        yield
        self.steps.append((before, state.progress.step))


def test_each_step_is_replayed_with_the_settings_that_it_had():
    run = train("trainer.stop_after_steps=2", "trainer.log_every_steps=3")
    cli("resume", run.path, "lr_scale=0.5", "trainer.amp=bf16", "allow_changes=true", "trainer.stop_after_steps=3")
    at_five = run.weights
    cli("resume", run.path, "param_groups.lr_factors={head:2}", "allow_changes=true", "trainer.log_every_steps=1")
    before, past = contents(run.path), Past.of(run.path, trust=False)

    middle = Replay(past).to(5).checkpoint
    assert_same_weights(middle.model, at_five)
    reached = Replay(past, Counter()).to(8, middle)
    assert_same_weights(reached.checkpoint.model, run.weights)
    assert reached.observer.steps == [(5, 6), (6, 7), (7, 8)]
    assert_same_weights(middle.model, at_five)
    assert contents(run.path) == before


def test_a_run_that_recorded_only_its_changed_keys_is_replayed_too():
    run = train("trainer.stop_after_steps=2")
    cli("resume", run.path, "lr_scale=0.5", "scheduler=constant", "allow_changes=true")
    (run.path / "meta.json").write_text(json.dumps({key: value for key, value in run.meta.items() if key != "past"}))
    assert_same_weights(Replay(Past.of(run.path, trust=False)).to(8).checkpoint.model, run.weights)


def test_steps_before_the_first_row_are_checked_by_that_row():
    past = Past.of(trained().path, trust=False)
    past.rows[0]["train/loss"] *= 1 + 1e-9
    with pytest.raises(Differs) as raised:
        Replay(past).to(2)
    assert raised.value.step == 4


def test_equal_weights_have_equal_digests():
    same, other = train("trainer.log_every_steps=1", name="same"), train("lr_scale=1.01", name="other")
    assert trained().summary["weights"] == same.summary["weights"] != other.summary["weights"]
