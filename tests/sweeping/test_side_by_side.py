"""Deciding sweeps run small jobs on one thread each, several at once."""

import json

import pytest

from runner.sweeping import side_by_side
from support import Process, assert_same_run, cli
from support.parts import own
from support.sweeps import SHORT, SWEEP, jobs, manifest, planned, trained_by

DECIDE = ("sweeps=decide", "optimizer=sgd,adamw", "decide.seeds=[2]", "name=sweep")


@pytest.fixture(autouse=True)
def _two_threads_by_default(monkeypatch):
    monkeypatch.setattr("runner.training.hardware.choose_threads", lambda cores: 2)


def threads():
    return [job.meta["threads"] for job in jobs().values()]


def two_cores():
    side_by_side.available_cores = lambda: 2


def test_the_results_do_not_depend_on_the_cores(monkeypatch, cold_starts):
    text = Process(*SHORT, *DECIDE, "name=two", before=two_cores).finish()
    assert "2 run at once" in text
    # The jobs' own lines would be interleaved, so they go only to their logs.
    assert "step 2/2" not in text and all(name in text for name in jobs("outputs/two"))
    assert all("step 2/2" in (job.path / "train.log").read_text() for job in jobs("outputs/two").values())
    monkeypatch.setattr(side_by_side, "available_cores", lambda: 1)
    cli(*SHORT, *DECIDE)
    assert threads() == [1] * 4
    for name, job in jobs("outputs/two").items():
        assert_same_run(job, jobs()[name])
    assert not trained_by(*SHORT, *DECIDE, "name=two", "hydra/launcher=basic")


@pytest.mark.parametrize(
    ("more", "suits"),
    [("", True), ("trainer.threads=2", False), ("hydra/launcher=basic", False), ("model=net", False)],
)
def test_a_choice_or_own_code_keeps_one_job_at_a_time(more, suits):
    own()
    assert side_by_side.suits(planned(f"sweeps=decide lr_scale=1,2 trainer.device=cpu {more}", "own").plan) == suits


def test_a_sweep_that_began_one_job_at_a_time_goes_on_so():
    cli(*SHORT, *DECIDE, "hydra/launcher=basic")
    (SWEEP / "sweep.json").write_text(json.dumps(manifest() | {"side_by_side": False}))
    cli(*SHORT, *DECIDE, "optimizer=sgd,adamw,adam")
    assert threads() == [2] * 6
