"""Deciding sweeps run small jobs on one thread each, several at once."""

import json
from pathlib import Path

import pytest

from runner.sweeping import side_by_side
from support import TINY, Process, SavedRun, assert_same_run, cli
from support.parts import own

DECIDE = ("sweeps=decide", "optimizer=sgd,adamw", "decide.seeds=[2]")
TOGETHER = "run at once"


def jobs(name):
    return [SavedRun(path.parent) for path in sorted(Path("outputs", name).glob("*/summary.json"))]


@pytest.fixture
def many_threads(monkeypatch):
    monkeypatch.setattr("runner.training.hardware.choose_threads", lambda cores: 2)


def two_cores():
    side_by_side.available_cores = lambda: 2


def test_the_results_do_not_depend_on_the_cores(monkeypatch, many_threads):
    text = Process(*TINY, *DECIDE, "name=two", before=two_cores).finish()
    assert f"2 {TOGETHER}" in text and text.count("finished, val/top1") == 4 and "step 8/8" not in text
    assert "step 8/8" in (jobs("two")[0].path / "train.log").read_text()
    monkeypatch.setattr(side_by_side, "available_cores", lambda: 1)
    assert TOGETHER not in cli(*TINY, *DECIDE, "name=one").text
    assert [job.meta["threads"] for job in jobs("one")] == [1] * 4
    for first, second in zip(jobs("one"), jobs("two"), strict=True):
        assert_same_run(first, second)
    assert "Training" not in cli(*TINY, *DECIDE, "name=two", "hydra/launcher=basic").text


@pytest.mark.parametrize("base", [(*TINY, "hydra/launcher=basic"), (*TINY, "trainer.threads=2"), None])
def test_a_choice_or_own_code_keeps_one_job_at_a_time(base, many_threads):
    assert TOGETHER not in cli(*base or own(), *DECIDE, "trainer.max_steps=1", "name=sweep").text
    assert {job.meta["threads"] for job in jobs("sweep")} == {2}


def test_a_sweep_that_began_one_job_at_a_time_goes_on_so(many_threads):
    cli(*TINY, *DECIDE, "name=sweep", "hydra/launcher=basic")
    manifest = json.loads((file := Path("outputs/sweep/sweep.json")).read_text())
    file.write_text(json.dumps(manifest | {"new_defaults": [n for n in manifest["new_defaults"] if "side" not in n]}))
    assert TOGETHER not in cli(*TINY, *DECIDE, "optimizer=sgd,adamw,adam", "name=sweep").text
    assert [job.meta["threads"] for job in jobs("sweep")] == [2] * 6
