"""A grid runs each job as it would run alone, and repeating its command finishes it."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from runner.jobs.job import Membership
from runner.sweeping.launching import free_slot
from runner.training.hardware import choose_device
from support import Process, alive, assert_same_run, cli, once, refused, rows_logged, train, wait_for
from support.data import PHOTOS, photo_folder
from support.formats import as_format_1
from support.parts import own
from support.sweeps import SHORT, SWEEP, jobs, manifest, seeds_by_arm, statuses, trained_by, verdict

GRID = ("-m", *SHORT, "name=sweep")


@once
def two_seeds():
    cli(*GRID, "seed=0,1")


@pytest.mark.charts
def test_a_job_equals_the_same_run_alone_and_data_is_read_once(monkeypatch):
    from runner.setup import data

    reads, real = [], data.read_source
    monkeypatch.setattr(data, "read_source", lambda config: reads.append(1) or real(config))
    noisy = ("seed=1", "model.dropout=0.2", "data.augment=strong")
    text = cli(*GRID, "sweeps=precision", *noisy).text
    assert len(reads) == 1 and len(jobs()) == 3 and verdict()["verdict"] in text and (SWEEP / "report.html").exists()
    assert_same_run(jobs()["trainer.amp=bf16"], train("trainer=bf16", *noisy, base=SHORT))


def test_a_repeat_runs_only_what_is_new_and_a_new_axis_renames_the_arms():
    two_seeds()
    assert not trained_by(*GRID, "seed=1,0") and not trained_by("resume", SWEEP)
    assert trained_by(*GRID, "seed=0,1", "optimizer=sgd,schedule_free") == {
        "optimizer=schedule_free,seed=0",
        "optimizer=schedule_free,seed=1",
    }
    assert jobs()["seed=0"].meta["sweep"]["arm"] == "optimizer=sgd"
    # That optimizer chooses its own scheduler, which is no part of the arm's name.
    assert seeds_by_arm() == {"optimizer=sgd": 2, "optimizer=schedule_free": 2}


def test_a_changed_sweep_is_refused_before_any_compute_or_set_aside():
    two_seeds()
    before = manifest()
    assert "trainer.epochs: 1 -> 3" in refused(*GRID, "seed=2,1,0", "trainer.epochs=3")
    assert len(jobs()) == 2 and manifest() == before
    assert str(SWEEP) in refused(*SHORT, "name=sweep")
    cli(*GRID, "seed=5,6", "restart=true")
    assert list(jobs()) == ["seed=5", "seed=6"] and seeds_by_arm("outputs") == {"all runs": 2}


def test_another_sweep_under_the_same_name_is_said_to_be_pooled():
    two_seeds()
    assert "seed=0, seed=1" in cli(*GRID, "optimizer=adam").text and len(seeds_by_arm()) == 2


def test_killed_three_times_equals_unbroken():
    steps = ("trainer.log_every_steps=1", "trainer.epochs=4")
    command = (*GRID, "optimizer=sgd,adamw", "trainer.amp=fp32,fp16", *steps)
    for started in (1, 2, 3):
        process = Process(*command)
        process.until(lambda started=started: sum(rows_logged(path) > 2 for path in SWEEP.glob("*")) >= started)
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
    shutil.move(SWEEP, "moved")
    assert 1 <= len(trained_by("resume", "moved")) <= 2
    cli(*command)
    assert jobs("moved").keys() == jobs().keys() and len(jobs()) == 4
    for name, job in jobs("moved").items():
        assert_same_run(job, jobs()[name])


def test_failures_are_all_shown_and_the_rest_go_on():
    text = cli("-m", *own(), "+model.fail=true,false", "+model.gain=1,2", "name=sweep", code=1).text
    assert statuses() == ["finished", "finished", "failed", "failed"]
    for gain in (1, 2):
        assert f"with gain {gain}" in text
        assert f"with gain {gain}" in jobs()[f"model.fail=true,model.gain={gain}"].summary["error"]
    assert len(verdict()["failed"]) == 2 and "--trust" in refused("resume", SWEEP)


def test_divergence_is_a_result():
    cli(*GRID, "model=mlp", "lr_scale=1e30,1")
    assert sorted(statuses()) == ["diverged", "finished"]
    assert [(arm["diverged"], arm["mean"] > 0) for arm in verdict()["arms"]] == [(0, True), (1, False)]


@pytest.mark.parametrize(
    ("joblib", "send"),
    [(False, os.killpg), (True, os.killpg), (True, os.kill)],
    ids=["basic", "joblib", "unheard by workers"],
)
def test_ctrl_c_stops_the_whole_sweep_and_a_repeat_finishes_it(joblib, send):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"] if joblib else []
    command = ("-m", *own(val=3), "seed=0,1,2", "trainer.epochs=8", "name=sweep")
    Path("slow").touch()
    process = Process(*command, *launcher)
    process.until(lambda: any(map(rows_logged, SWEEP.glob("seed=*"))))
    helpers = process.descendants()
    send(process.pid, signal.SIGINT)
    assert f"resume {SWEEP}" in process.finish(130)
    wait_for(lambda: not any(map(alive, helpers)), timeout=10)
    assert set(statuses()) == {"interrupted"} and "seed=2" not in jobs()
    Path("slow").unlink()
    cli(*command)
    assert_same_run(jobs()["seed=0"], train("trainer.epochs=8", base=own(val=3)))
    assert statuses() == ["finished"] * 3


def test_parallel_jobs_get_different_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.set_device", lambda device: None)
    member = Membership(Path(), "", "run", "", parallel=3)
    with free_slot(member) as first, free_slot(member) as second, free_slot(member) as third:
        assert [choose_device("cuda", slot).index for slot in (first, second, third)] == [0, 1, 0]


@pytest.mark.parametrize(
    "line",
    [
        "+hydra.callbacks.x._target_=os.mkdir",
        "model._target_=os.mkdir",
        "++seed=${oc.env:X}",
        "hydra.searchpath=[file://.]",
        "experiment=../x",
    ],
)
def test_a_strangers_sweep_cannot_run_code(line):
    two_seeds()
    saved = manifest()
    saved["command"]["overrides"].append(line)
    (SWEEP / "sweep.json").write_text(json.dumps(saved))
    assert "--trust" in refused("resume", SWEEP)


def test_moved_data_and_a_lone_new_seed_keep_the_arms_whole():
    command = ("-m", *PHOTOS, "trainer.epochs=1", "optimizer=sgd,adamw", "name=sweep")
    photo_folder("old")
    cli(*command, "data.root=old")
    Path("old").rename("new")
    assert not trained_by(*command, "data.root=new")
    assert len(trained_by(*command, "data.root=new", "seed=1")) == 2
    assert seeds_by_arm() == {"optimizer=sgd": 2, "optimizer=adamw": 2}


def test_a_paused_job_that_fails_in_set_up_is_listed_as_failed():
    command = ("-m", *PHOTOS, "seed=0,1", f"data.root={photo_folder('set')}", "name=sweep")
    cli(*command, "trainer.stop_after_steps=1")
    shutil.rmtree("set")
    cli(*command, code=1)
    assert len(verdict()["failed"]) == 2


@pytest.mark.parametrize("released", [False, True])
def test_every_job_that_was_asked_for_finishes(released):
    cli(*GRID, "seed=0,1", "optimizer=adam", "trainer.stop_after_steps=1")
    if released:
        as_format_1(SWEEP)
    assert f"resume {SWEEP}" in cli("resume", SWEEP, "seed=2", "trainer.stop_after_steps=1").text
    assert f"resume {SWEEP}" not in cli("resume", SWEEP).text and statuses() == ["finished"] * 3
