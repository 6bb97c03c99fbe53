"""sweeps=decide and sweeps=study, with a model whose score is a known function of its settings."""

import json
import os
import signal
from pathlib import Path

import pytest

import runner
from support import TINY, Process, SavedRun, assert_same_run, cli, refused, train
from support.data import write_files
from support.parts import own

SWEEP = Path("outputs/sweep")


def dial(*overrides):
    write_files({"own/task/dial.yaml": "_target_: support.parts.Dial\nskill: 0.0\nbest_lr: null\n"})
    short = ("task=dial", "trainer.epochs=1", "data.batch_size=16", "scheduler=constant", "name=sweep")
    return (*own(val=3), "model._target_=support.parts.Knob", "optimizer.momentum=0", *short, *overrides)


def jobs(folder=SWEEP):
    return {path.parent.name: SavedRun(path.parent) for path in sorted(folder.glob("*/summary.json"))}


def verdict(folder=SWEEP):
    return cli("compare", folder, "--json").json


def test_decide_drops_the_beaten_and_stops_when_it_knows():
    command = dial(
        "sweeps=decide", "task.skill=0,0.0001,-0.3", "decide.seeds=[3,6,12]", "decide.margin=0.02", "decide.baseline=0"
    )
    text = cli(*command).text
    assert "at most 36 job(s)" in text.partition("Training")[0] and "Beaten and dropped: task.skill=-0.3" in text
    document = verdict()
    assert [(arm["n"], arm["difference"] == 0) for arm in sorted(document["arms"], key=lambda arm: arm["label"])] == [
        (3, False),
        (6, True),
        (6, False),
    ]
    assert (document["outcome"], document["margin"]) == ("equivalent", 0.02) and document["verdict"] in text
    assert "Training" not in cli("resume", SWEEP, "--trust").text
    assert "began with margin=0.02" in refused(*command, "decide.margin=0.5")
    assert "changed after the sweep began" in cli(*command, "decide.margin=0.5", "allow_changes=true").text


def test_arms_that_differ_only_in_how_often_they_evaluate_are_equivalent():
    found = runner.sweep(*TINY, "sweeps=decide", "trainer.eval_every_epochs=1,2", "decide.seeds=[3,6]", "name=sweep")
    assert (found.outcome, found.document["counts_images"]) == ("equivalent", True)
    assert [(arm["n"], arm["difference"]) for arm in found.arms] == [(3, 0), (3, 0)]


def test_a_paused_round_gives_no_verdict():
    text = cli(*dial("sweeps=decide", "task.skill=0,0.3", "decide.seeds=[2]", "trainer.stop_after_steps=1")).text
    assert "next round waits" in text and "To finish the sweep" in text and verdict()["winner"] is None


@pytest.mark.parametrize(("at_the_cut", "at_the_end"), [(0.012, 0.15), (0.2, 0.017)])
def test_a_study_finds_an_lr_that_looks_poor_at_the_cut(at_the_cut, at_the_end):
    lrs = (f"+task.best_first_lr={at_the_cut}", f"task.best_lr={at_the_end}")
    cli(*dial("sweeps=study", *lrs, "decide.seeds=[2]", "tune.space.optimizer.weight_decay=null"))
    assert at_the_end / 1.7 < verdict()["arms"][0]["lr"] < at_the_end * 1.7
    statuses = [job.summary["status"] for name, job in jobs().items() if name.startswith("trial")]
    assert statuses.count("finished") / len(statuses) == 3 / 8


STUDY = (
    "sweeps=study",
    "task.best_lr=0.05,1.5",
    "tune.trials=8",
    "decide.seeds=[2,3]",
    "tune.space.optimizer.weight_decay=null",
)


def outline(folder):
    document = verdict(folder)
    arms = [{key: arm[key] for key in ("label", "scores", "lr")} for arm in document["arms"]]
    cuts = {
        name: (job.summary["status"], job.summary["step"], job.meta.get("cut")) for name, job in jobs(folder).items()
    }
    return document["outcome"], document["verdict"].partition(" times as")[0][:80], arms, cuts


def test_a_study_tunes_equally_widens_and_is_the_same_when_killed_three_times():
    text = cli(*dial(*STUDY, "name=whole")).text
    whole = jobs(Path("outputs/whole"))
    assert "at most 38 job(s)" in text and "task.best_lr=1.5: the best lr_scale is at an edge" in text
    for best in (0.05, 1.5):
        trials = [job for name, job in whole.items() if name.startswith("trial") and name.endswith(f"={best}")]
        assert len(trials) == sum(name.startswith("trial") for name in whole) / 2 > 8
        assert sum(job.summary["step"] for job in trials) <= 0.6 * 3 * len(trials)
        assert {(job.summary["status"], job.summary["step"]) for job in trials} == {("pruned", 1), ("finished", 3)}
        (arm,) = [arm for arm in verdict("outputs/whole")["arms"] if arm["label"] == f"task.best_lr={best}"]
        assert best / 2 < arm["lr"] < best * 2 and min(arm["scores"]) == "1"
    trial = next(job for name, job in whole.items() if name.startswith("trial") and any(job.path.glob("*/last.pt")))
    saved = trial.checkpoint()["config"]
    assert_same_run(
        trial, train(f"lr_scale={saved['lr_scale']}", f"task.best_lr={saved['task']['best_lr']}", base=dial())
    )

    for reached in (5, 19, len(whole) - 3):  # before the cut, among the extra trials, and in the deciding runs
        process = Process(*dial(*STUDY))
        process.until(lambda reached=reached: len(list(SWEEP.glob("*/summary.json"))) >= reached)
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
    cli("resume", SWEEP, "--trust")
    assert outline(SWEEP) == outline(Path("outputs/whole"))
    assert len(json.loads((SWEEP / "sweep.json").read_text())["notes"]["points"]["lr_scale"]) >= 16
    (SWEEP / "sweep.json").unlink()
    assert outline(SWEEP) == outline(Path("outputs/whole"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweeps=decide", "Add an axis"),
        ("sweeps=decide optimizer=sgd,adam seed=0,1", "decide.seeds"),
        ("sweeps=decide optimizer=sgd,adam decide.seeds=[1]", "at least 2"),
        ("sweeps=decide optimizer=sgd,adam decide.baseline=adamw", "fits 0 arms"),
        ("sweeps=decide optimizer=sgd,adam decide.margin=0.1,0.2", "cannot vary"),
        ("sweeps=decide monitor.metric=loss,top1", "same monitor.metric"),
        ("sweeps=study lr_scale=1,2", "tune.space"),
        ("sweeps=study tune.space.lr_scale=[10,1]", "lowest and highest"),
        ("sweeps=study tune.space.optimizer.momentun=[0.5,1]", "Did you mean optimizer.momentum?"),
        ("sweeps=study tune.space.optimizer.momentum=[0.5,2]", "optimizer.momentum=1.8"),
        ("sweeps=search ++hydra.sweeper.custom_search_space=my.space", "not supported"),
        ("-m optimizer=sgd,adam name=${hydra:runtime.choices.optimizer}_s${seed}", "names the whole sweep"),
    ],
)
def test_refused_before_anything_runs(arguments, message):
    assert message in refused(*arguments.split()) and not Path("outputs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweeps=study optimizer=sgd,adam", "optimizer.weight_decay is not tuned for optimizer=adam"),
        ("sweeps=search optimizer=adamw", "leaves out the 0.05 that optimizer=adamw"),
    ],
)
def test_warned_of_before_anything_runs(arguments, message):
    assert message in cli("check", *TINY, *arguments.split()).text
