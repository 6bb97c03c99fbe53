"""Sweeps whose arms run under several conditions: data sets, budgets and the keys of decide.across."""

import json

import pytest

from runner.storage.upgrade import FORMAT_VERSION, REVISION
from support import cli, refused
from support.data import write_files
from support.dial import ONLY_THE_LR, dial
from support.parts import own
from support.sweeps import SWEEP, jobs, manifest, trained_by, verdict


def seeds_by_block():
    return [sorted(arm["n"] for arm in block["arms"]) for block in verdict()["blocks"]]


def test_each_block_has_its_own_rounds():
    # The arm with the best lr leads by 30 points where the task has a best lr, and is level where it has none.
    axes = ("task.best_lr=0.05,null", "lr_scale=1,0.001", "decide.across=task.best_lr", "decide.seeds=[3,4]")
    cli(*dial("sweeps=decide", *axes, "decide.baseline=lr_scale=1"))
    blocks = verdict()["blocks"]
    assert [block["winner"] for block in blocks] == ["lr_scale=1.0", None] and verdict()["winner"] is None
    assert seeds_by_block() == [[3, 3], [4, 4]] and not trained_by("resume", SWEEP, "--trust")


def test_a_sweep_that_began_without_blocks_goes_on_without_them():
    # The arms are level, and far worse after one step. In blocks they would all get a fourth seed.
    axes = ("task.skill=0,0.0001", "trainer.max_steps=1,2", "task.best_lr=0.05", "+task.best_first_lr=0.0001")
    command = dial("sweeps=decide", *axes, "decide.seeds=[3,4]")
    rounds = {"margin": None, "seeds": [3, 4], "baseline": None, "first_seed": 0}
    saved = {"format_version": FORMAT_VERSION, "defaults_revision": REVISION, "rounds": rounds}
    write_files({f"{SWEEP}/sweep.json": json.dumps(saved)})
    cli(*command)
    assert manifest()["rounds"] == rounds and seeds_by_block() == [[3, 3, 4, 4]]
    (SWEEP / "sweep.json").unlink()
    assert not trained_by(*command) and manifest()["rounds"] == rounds


def test_a_study_tunes_within_each_block():
    axes = ("task.skill=0,0.2", "task.best_lr=0.05,1.5", "decide.across=[task.best_lr]")
    cli(*dial("sweeps=study", *axes, "tune.trials=4", "decide.seeds=[2]", ONLY_THE_LR))
    trials = [job.meta["sweep"]["arm"] for name, job in jobs().items() if name.startswith("trial")]
    near, far = (
        [trials.count(f"task.best_lr={best} task.skill={skill}") for skill in (0, 0.2)] for best in (0.05, 1.5)
    )
    assert near == [4, 4] and far[0] == far[1] > 4  # Only the second best lr lies beyond the first range.
    assert [block["winner"] for block in verdict()["blocks"]] == ["task.skill=0.2"] * 2 == [verdict()["winner"]] * 2


def test_plain_descent_with_twice_the_lr_needs_half_the_steps():
    descent = ("optimizer.momentum=0", "optimizer.weight_decay=0", "scheduler=wsd", "scheduler.warmup_steps=0")
    axes = ("optimizer.lr=0.002,0.004", "trainer.max_steps=8,16,32,64", "seed=0,1,2")
    cli("-m", *own(val=30), *descent, *axes, "monitor.metric=val/loss", "trainer.eval_every_epochs=99", "name=sweep")
    document = cli("compare", SWEEP, "--baseline", "0.002", "--json").json
    found = next(arm["speedup"] for arm in document["arms"] if arm["label"] == "optimizer.lr=0.004")
    assert found["ratio"] == pytest.approx(2, rel=0.05) and 1 < found["interval"][0] < 2


def test_speedup_tunes_once_and_runs_every_budget_on_each_workload():
    # An epoch has 4 steps on the first training set and 8 on the second, and half as many with the larger batch.
    workloads = ("data.train.size=48,96", "decide.across=[data.train.size]", "trainer.epochs=5")
    small = ("tune.trials=3", ONLY_THE_LR, "decide.seeds=[2]", "speedup.budgets=[0.25,1]", "task.best_lr=0.05")
    command = (*dial("sweeps=speedup", *workloads, *small), "scheduler=wsd", "data.batch_size=24,12")
    cli(*command)
    finals = {name: job.checkpoint()["config"] for name, job in jobs().items() if not name.startswith("trial")}
    found = [
        (one["data"]["train"]["size"], one["trainer"]["max_steps"], one["scheduler"]["warmup_steps"], one["seed"])
        for one in finals.values()
    ]
    lengths = [(48, 5, 1), (48, 20, 1), (96, 10, 2), (96, 40, 2)]
    assert sorted(found) == sorted([(*length, seed) for length in lengths for seed in (1, 2)] * 2)
    tuned = {(one["data"]["train"]["size"], one["data"]["batch_size"], one["lr_scale"]) for one in finals.values()}
    assert len(tuned) == 4
    document = verdict()
    assert len(document["blocks"]) == 4 and "data.batch_size=24" in manifest()["rounds"]["baseline"]
    assert "25% and 100%" in jobs()[next(iter(finals))].meta["sweep"]["method"] and not trained_by(*command)
    assert "trainer.max_steps" in refused(*command, "trainer.epochs=6")


def test_samplers_get_equal_steps():
    command = ("sweeps=samplers", *own(), "sampler=epoch_subset,epoch", "seed=0", "name=sweep")
    assert "Warning" not in cli(*command).text
    assert [job.summary["step"] for job in jobs().values()] == [8, 8] and not trained_by("resume", SWEEP, "--trust")
