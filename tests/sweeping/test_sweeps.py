import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from runner.config import builtin
from runner.training.hardware import choose_device
from support import TINY, Process, SavedRun, alive, assert_same_run, cli, refused, rows_logged, train, wait_for
from support.data import PHOTOS, photo_folder
from support.parts import own

SWEEP = Path("outputs/study")


def sweep(*arguments, base=TINY, name="study", code=0):
    return cli(*base, *arguments, f"name={name}", code=code).text


def jobs(folder=SWEEP):
    return {path.parent.name: SavedRun(path.parent) for path in sorted(folder.glob("*/summary.json"))}


def statuses():
    return [job.summary["status"] for job in jobs().values()]


def stamps():
    return {path: path.stat().st_mtime_ns for path in SWEEP.glob("*/checkpoints/*.pt")}


@pytest.mark.parametrize(
    ("name", "count"),
    [("optimizers", 15), ("precision", 9), ("samplers", 15), ("seeds", 5), ("fair_optimizers", 50), ("search", 20)],
)
def test_every_shipped_sweep_checks(name, count):
    assert len(list(builtin.SWEEPS.iterdir())) == 8  # decide and study need an axis, and are tested with their rounds
    report = cli("check", *TINY, f"sweeps={name}", "--json").json
    assert report["jobs"] == count and [p for p in report["problems"] if p["level"] != "info"] == []


def test_a_job_equals_the_same_run_alone_and_data_is_read_once(monkeypatch):
    from runner.setup import data

    reads, real = [], data.read_source
    monkeypatch.setattr(data, "read_source", lambda config: reads.append(1) or real(config))
    text = sweep("sweeps=precision", "seed=0,1", "model.dropout=0.2", "data.augment=strong")
    assert len(reads) == 1 and "6 job(s)" in text and "Verdict" in text and (SWEEP / "report.html").exists()
    assert_same_run(
        jobs()["seed=1,trainer.amp=bf16"], train("seed=1", "trainer=bf16", "model.dropout=0.2", "data.augment=strong")
    )


def test_a_repeat_runs_only_what_is_new():
    sweep("-m", "optimizer=sgd,adamw")
    before = stamps()
    assert "Training" not in sweep("-m", "optimizer=adamw,sgd") and "Training" not in cli("resume", SWEEP).text
    assert (
        sweep("-m", "optimizer=sgd,adamw,adam", "seed=0,1").count("Training") == 4
        and before.items() <= stamps().items()
    )
    assert {arm["label"]: arm["n"] for arm in cli("compare", SWEEP, "--json").json["arms"]} == {
        f"optimizer={n}": 2 for n in ("sgd", "adam", "adamw")
    }


def test_a_changed_sweep_is_refused_before_any_compute_or_set_aside():
    sweep("-m", "seed=0,1")
    manifest = (SWEEP / "sweep.json").read_text()
    assert "trainer.epochs: 2 -> 3" in sweep("-m", "seed=2,1,0", "trainer.epochs=3", code=2)
    assert len(jobs()) == 2 and (SWEEP / "sweep.json").read_text() == manifest
    assert "holds a sweep" in refused(*TINY, "name=study")
    sweep("-m", "seed=5,6", "restart=true")
    assert list(jobs()) == ["seed=5", "seed=6"] and cli("compare", "outputs", "--json").json["arms"][0]["n"] == 2


def test_killed_three_times_equals_unbroken():
    arguments = (
        "-m",
        *TINY,
        "optimizer=sgd,adamw",
        "trainer.amp=fp32,fp16",
        "seed=0,1,2",
        "trainer.log_every_steps=1",
        "trainer.epochs=4",
    )
    for started in (3, 6, 10):
        process = Process(*arguments, "name=study")
        process.until(lambda started=started: sum(rows_logged(path) > 5 for path in SWEEP.glob("*")) >= started)
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
    shutil.move(SWEEP, "moved")
    assert "9 job(s) are over already" in cli("resume", "moved").text
    sweep(base=arguments, name="whole")
    whole = jobs(Path("outputs/whole"))
    assert len(whole) == 12
    for name, job in jobs(Path("moved")).items():
        assert_same_run(job, whole.pop(name))
    assert not whole


def test_failures_are_all_shown_and_the_rest_go_on():
    text = sweep("-m", "+model.fail=true,false", "+model.gain=1,2", base=own(), code=1)
    assert statuses() == ["finished", "finished", "failed", "failed"]
    for gain in (1, 2):
        assert (
            f"with gain {gain}" in text
            and f"with gain {gain}" in jobs()[f"model.fail=true,model.gain={gain}"].summary["error"]
        )
    assert len(cli("compare", SWEEP, "--json").json["failed"]) == 2
    assert "--trust" in refused("resume", SWEEP)


def test_divergence_is_a_result():
    assert "diverged in 1 run" in sweep("-m", "model=mlp", "lr_scale=1e30,1")
    assert sorted(statuses()) == ["diverged", "finished"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer=adam,adamw optimizer.weight_decay=0", "AdamW is Adam"),
        ("optimizer=sgd,adamw optimizer.lr=0.01", "ranks the lr"),
        ("trainer.amp=fp32,off", "runs once"),
        ("trainer.clip.threshold=1,2", "are equivalent"),
    ],
)
def test_unfair_or_pointless_arms_are_flagged_first(arguments, message):
    assert message in sweep("-m", *arguments.split()).partition("Training")[0]


@pytest.mark.parametrize(
    ("joblib", "send"),
    [(False, os.killpg), (True, os.killpg), (True, os.kill)],
    ids=["basic", "joblib", "unheard by workers"],
)
def test_ctrl_c_stops_the_whole_sweep_and_a_repeat_finishes_it(joblib, send):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"] if joblib else []
    arguments = ("-m", *own(), "seed=0,1,2", "trainer.epochs=8", *launcher)
    Path("slow").touch()
    process = Process(*arguments, "name=study")
    process.until(lambda: any(map(rows_logged, SWEEP.glob("seed=*"))))
    helpers = process.descendants()
    send(process.pid, signal.SIGINT)
    assert "To continue" in process.finish(130)
    wait_for(lambda: not any(map(alive, helpers)), timeout=10)
    assert set(statuses()) == {"interrupted"} and "seed=2" not in jobs()
    Path("slow").unlink()
    Process(*arguments, "name=study").finish()
    assert_same_run(jobs()["seed=0"], train("trainer.epochs=8", base=own()))
    assert statuses() == ["finished"] * 3


def test_parallel_jobs_get_different_gpus(monkeypatch):
    from runner.jobs.job import Membership
    from runner.sweeping.launching import _slot

    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.set_device", lambda device: None)
    member = Membership(Path(), "", "run", "", parallel=3)
    with _slot(member) as first, _slot(member) as second, _slot(member) as third:
        assert [choose_device("cuda", slot).index for slot in (first, second, third)] == [0, 1, 0]


def test_fair_optimizers_tunes_equally_and_decides_on_fresh_seeds():
    arguments = (
        "sweeps=fair_optimizers",
        "optimizer=sgd,adamw",
        "lr_scale=0.5",
        "tune.lr_factors=[0.001,0.01,1]",
        "tune.seeds=2",
        "monitor.metric=loss",
    )
    assert "deciding runs wait" in sweep(*arguments, "trainer.stop_after_steps=3", base=own())
    text = sweep(*arguments, base=own())
    settings = {name: job.checkpoint()["config"] for name, job in jobs().items()}
    trials = [
        (s["optimizer"]["lr"], s["lr_scale"], s["seed"]) for name, s in settings.items() if name.startswith("trial")
    ]
    assert sorted(trials) == [(lr, scale, 0) for lr in (0.002, 0.05) for scale in (0.0005, 0.005, 0.5)]
    assert (
        sorted((s["lr_scale"], s["seed"]) for name, s in settings.items() if not name.startswith("trial"))
        == [(0.5, 1)] * 2 + [(0.5, 2)] * 2
    )
    assert (
        text.count("not bracketed") == 2
        and "at the edge of its range" in text
        and "against lr" in (SWEEP / "report.html").read_text()
    )
    assert "Training" not in sweep(*arguments, base=own())

    sweep(*arguments, "tune.lr_factors=[0.001,0.01,1,4]", base=own())  # a new best lr replaces the deciding runs
    arms = cli("compare", SWEEP, "--json").json["arms"]
    assert {arm["label"]: (list(arm["scores"]), arm["lr"]) for arm in arms} == {
        "optimizer=sgd": (["1", "2"], 0.1),
        "optimizer=adamw": (["1", "2"], 0.004),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweeps=search task.label_smoothing=interval(0,2)", "task.label_smoothing=2"),
        ("sweeps=search trainer.ampp=choice(a,b)", "trainer.amp"),
        ("-m lr_scale=interval(1,2)", "sweeps=search"),
        ("sweeps=fair_optimizers seed=0,1", "tune.seeds"),
        ("sweeps=fair_optimizers tune.seeds=1", "at least 2"),
    ],
)
def test_a_bad_space_is_refused_first(arguments, message):
    assert message in refused(*arguments.split()) and not Path("outputs").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "sweeps=study optimizer=sgd,adamw tune.trials=100000000",
        "sweeps=fair_optimizers tune.seeds=2001",
        "sweeps=decide optimizer=sgd,adamw decide.seeds=[5,5001]",
        "sweeps=search hydra.sweeper.n_trials=10001",
    ],
)
def test_no_kind_of_sweep_may_exceed_ten_thousand_jobs(arguments):
    assert "10,000" in refused("check", *arguments.split())
    assert "10,000" in refused(*arguments.split()) and not Path("outputs").exists()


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
    sweep("-m", "seed=0")
    manifest = json.loads((SWEEP / "sweep.json").read_text())
    manifest["command"]["overrides"].append(line)
    (SWEEP / "sweep.json").write_text(json.dumps(manifest))
    assert "--trust" in refused("resume", SWEEP)


def test_moved_data_and_a_lone_new_seed_keep_the_arms_whole():
    photo_folder("old")
    sweep("-m", "optimizer=sgd,adamw", "data.root=old", base=PHOTOS)
    Path("old").rename("new")
    assert "Training" not in sweep("-m", "optimizer=sgd,adamw", "data.root=new", base=PHOTOS)
    assert sweep("-m", "optimizer=sgd,adamw", "data.root=new", "seed=1", base=PHOTOS).count("Training") == 2
    assert [arm["n"] for arm in cli("compare", SWEEP, "--json").json["arms"]] == [2, 2]


def test_a_new_axis_renames_the_arms_of_finished_jobs():
    sweep("-m", "seed=0,1")
    sweep("-m", "seed=0,1", "optimizer=sgd,adam")
    assert jobs()["seed=0"].meta["sweep"]["arm"] == "optimizer=sgd"


def test_a_paused_job_that_fails_in_set_up_is_listed_as_failed():
    arguments = ("-m", "seed=0,1", f"data.root={photo_folder('set')}")
    sweep(*arguments, "trainer.stop_after_steps=1", base=PHOTOS)
    shutil.rmtree("set")
    sweep(*arguments, base=PHOTOS, code=1)
    assert len(cli("compare", SWEEP, "--json").json["failed"]) == 2


@pytest.mark.parametrize("released", [False, True])
def test_every_job_that_was_asked_for_finishes(released):
    sweep("-m", "seed=0,1", "optimizer=adam", "trainer.stop_after_steps=1")
    if released:
        manifest = json.loads((SWEEP / "sweep.json").read_text())
        for job in manifest["jobs"].values():
            del job["overrides"]
        (SWEEP / "sweep.json").write_text(json.dumps(manifest))
    assert "To finish" in cli("resume", SWEEP, "seed=2,3", "trainer.stop_after_steps=1").text
    text = cli("resume", SWEEP).text
    assert statuses() == ["finished"] * 4 and "To finish" not in text


def test_another_sweep_under_the_same_name_is_said_to_be_pooled():
    sweep("-m", "optimizer=sgd,adam")
    assert "also counts 2 job(s) of an earlier command" in sweep("-m", "trainer.amp=bf16,fp16")


def test_a_name_may_interpolate_what_does_not_vary():
    cli(*TINY, "-m", "seed=0,1", "name=${hydra:runtime.choices.optimizer}_x")
    assert len(jobs(Path("outputs/sgd_x"))) == 2


def test_an_optimizers_own_schedule_is_part_of_its_arm():
    sweep("-m", "optimizer=sgd,schedule_free")
    labels = {arm["label"] for arm in cli("compare", SWEEP, "--json").json["arms"]}
    assert labels == {"optimizer=sgd", "optimizer=schedule_free"}


def test_an_interpolation_on_the_command_line_follows_each_job():
    sweep("-m", "seed=1,2", "sampler=epoch_subset", "sampler.subset_seed=${seed}")
    assert [job.checkpoint()["config"]["sampler"]["subset_seed"] for job in jobs().values()] == [1, 2]
