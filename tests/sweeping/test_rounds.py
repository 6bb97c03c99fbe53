"""sweeps=decide and sweeps=study, with a model whose score is a known function of its settings."""

import os
import signal
from pathlib import Path

import pytest

import runner
from runner.sweeping.strategies.tuners import ArmTuning, Result, Span
from support import Process, assert_same_run, cli, refused, train
from support.data import write_files
from support.dial import ONLY_THE_LR, dial
from support.sweeps import SHORT, SWEEP, jobs, manifest, statuses, trained_by, verdict


def method():
    cli("compare", SWEEP, "--latex", "table.tex")
    return Path("table.tex").read_text().partition("{Method.}")[2]


def test_decide_drops_the_beaten_and_stops_when_it_knows():
    command = dial(
        "sweeps=decide", "task.skill=0,0.0001,-0.3", "decide.seeds=[3,6,12]", "decide.margin=0.02", "decide.baseline=0"
    )
    command += ("decide.equivalence_seeds=6",)
    text, document = cli(*command).text, verdict()
    assert {arm["label"]: (arm["n"], arm["difference"] == 0) for arm in document["arms"]} == {
        "task.skill=-0.3": (3, False),
        "task.skill=0": (6, True),
        "task.skill=0.0001": (6, False),
    }
    assert (document["outcome"], document["margin"], document["warnings"]) == ("equivalent", 0.02, [])
    assert document["verdict"] in text and "3, 6 and 12" in method() and "0.05/3" in method()
    assert not trained_by("resume", SWEEP, "--trust")
    assert "margin=0.02" in refused(*command, "decide.margin=0.5")
    assert "equivalence_seeds=6" in refused(*command, "decide.equivalence_seeds=3")
    cli(*command, "decide.margin=0.03", "allow_changes=true")
    assert manifest()["rounds"]["changed"] and len(verdict()["warnings"]) == 1


def test_arms_that_barely_differ_are_equivalent_given_enough_seeds():
    arms = ("lr_scale=1,1.0001", "decide.margin=0.05", "hydra/launcher=basic")
    command = (*SHORT, "sweeps=decide", *arms, "decide.seeds=[2,3]", "name=sweep")
    found = runner.sweep(*command)
    assert (found.outcome, found.document["counts_images"]) == ("undecided", True)
    assert [(arm["n"], arm["difference"]) for arm in found.arms] == [(3, 0), (3, 0)]
    assert runner.sweep(*command, "decide.equivalence_seeds=3", "allow_changes=true").outcome == "equivalent"


def test_a_paused_round_holds_back_the_next():
    text = cli(*dial("sweeps=decide", "task.skill=0,0.3", "decide.seeds=[2,4]", "trainer.stop_after_steps=1")).text
    assert statuses() == ["paused"] * 4 and f"resume {SWEEP}" in text and verdict()["winner"] is None


def test_a_sweep_keeps_the_strategy_that_it_began_with_if_its_file_names_none():
    file = "# @package _global_\nhydra: {mode: MULTIRUN}\ndecide: {seeds: [2]}\n"
    command = dial("sweeps=mine", "task.skill=0,0.3")
    write_files({"own/sweeps/mine.yaml": f"{file}strategy: decide\n"})
    cli(*command, "trainer.stop_after_steps=1")
    write_files({"own/sweeps/mine.yaml": file})
    assert len(trained_by(*command)) == 4 and statuses() == ["finished"] * 4


def test_a_study_finds_an_lr_that_looks_poor_at_the_cut():
    cli(*dial("sweeps=study", "+task.best_first_lr=0.012", "task.best_lr=0.15", "decide.seeds=[2]", ONLY_THE_LR))
    assert 0.15 / 1.7 < verdict()["arms"][0]["lr"] < 0.15 * 1.7
    trials = [job.summary["status"] for name, job in jobs().items() if name.startswith("trial")]
    assert trials.count("finished") / len(trials) == 3 / 8 and "Sobol" in method()


@pytest.mark.parametrize(("best", "chosen"), [(4, [2, 3]), (6, [8, 9]), (5, [7, 3])])
def test_the_last_trials_to_finish_lie_beyond_a_best_lr_at_an_end(best, chosen):
    spans = {"lr_scale": Span(1.0, -1, 1)}
    finished = [Result({"lr_scale": lr}, None, -abs(lr - best)) for lr in (4, 5, 6)]
    arm = ArmTuning(None, spans, spans, finished, paused=[{"lr_scale": lr} for lr in (7, 3, 8, 2, 9, 1)])
    assert [values["lr_scale"] for values in arm.second_choice(2)] == chosen


STUDY = ("sweeps=study", "task.best_lr=0.05,1.5", "tune.trials=8", "decide.seeds=[2,3]", ONLY_THE_LR)


def outline(folder):
    document = verdict(folder)
    arms = [{key: arm[key] for key in ("label", "scores", "lr", "difference_interval")} for arm in document["arms"]]
    cuts = {name: (job.summary["status"], job.summary["step"], job.meta["cut"]) for name, job in jobs(folder).items()}
    return document["outcome"], document["bound"], arms, cuts


def test_a_study_tunes_equally_widens_and_is_the_same_when_killed_three_times():
    cli(*dial(*STUDY, "name=whole"))
    whole, arms = jobs("outputs/whole"), {arm["label"]: arm for arm in verdict("outputs/whole")["arms"]}
    for best in (0.05, 1.5):  # The second lies beyond the first range, which ends at 0.5.
        trials = [job for name, job in whole.items() if name.startswith("trial") and name.endswith(f"={best}")]
        assert len(trials) == sum(name.startswith("trial") for name in whole) / 2 > 8
        assert sum(job.summary["step"] for job in trials) <= 0.6 * 3 * len(trials)
        assert {(job.summary["status"], job.summary["step"]) for job in trials} == {("pruned", 1), ("finished", 3)}
        arm = arms[f"task.best_lr={best}"]
        assert best / 2 < arm["lr"] < best * 2 and min(arm["scores"]) == "1"
    trial = next(job for name, job in whole.items() if name.startswith("trial") and any(job.path.glob("*/last.pt")))
    saved = trial.checkpoint()["config"]
    alone = train(f"lr_scale={saved['lr_scale']}", f"task.best_lr={saved['task']['best_lr']}", base=dial())
    assert_same_run(trial, alone)

    for reached in (5, 19, len(whole) - 3):  # before the cut, among the extra trials, and in the deciding runs
        process = Process(*dial(*STUDY))
        process.until(lambda reached=reached: len(list(SWEEP.glob("*/summary.json"))) >= reached)
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
    cli("resume", SWEEP, "--trust")
    expected = outline("outputs/whole")
    assert outline(SWEEP) == expected and len(manifest()["sobol_points"]["lr_scale"]) >= 16
    (SWEEP / "sweep.json").unlink()
    assert outline(SWEEP) == expected


def test_a_fixed_list_tunes_equally_and_decides_on_fresh_seeds():
    # The optimizers' own lrs are 0.05 and 0.002, and the best one is 1, so the highest factor always wins.
    lrs = ("optimizer=sgd", "optimizer.lr=0.05,0.002", "task.best_lr=1", "lr_scale=0.5", "tune.lr_factors=[0.01,1]")
    command = dial("sweeps=fair_optimizers", *lrs, "tune.seeds=2")
    cli(*command, "trainer.stop_after_steps=1")
    assert statuses() == ["paused"] * 4
    cli(*command)
    assert jobs().keys() == {
        name
        for lr in ("optimizer.lr=0.05", "optimizer.lr=0.002")
        for name in (f"trial,lr_scale=0.005,{lr}", f"trial,lr_scale=0.5,{lr}", f"{lr},seed=1", f"{lr},seed=2")
    }
    settings = [job.checkpoint()["config"] for job in jobs().values()]
    assert sorted((one["lr_scale"], one["seed"]) for one in settings) == sorted(
        [(0.005, 0), (0.5, 0), (0.5, 1), (0.5, 2)] * 2
    )
    document = verdict()
    assert sum("tune.lr_factors" in warning for warning in document["warnings"]) == 2 and "edge" in document["verdict"]
    assert not trained_by(*command) and "Sobol" not in method()

    cli(*command, "tune.lr_factors=[0.01,1,4]")  # A new best lr replaces the deciding runs.
    assert sorted((arm["lr"], list(arm["scores"])) for arm in verdict()["arms"]) == [
        (0.004, ["1", "2"]),
        (0.1, ["1", "2"]),
    ]
    cli("compare", SWEEP, "--html", "report.html")
    assert "val/score against lr" in Path("report.html").read_text()


def test_the_builtin_list_grows_past_a_best_lr_at_its_end():
    # The list ends at an lr of 0.5.
    cli(*dial("sweeps=fair_optimizers", "optimizer=sgd", "task.best_lr=0.05,1.5", "tune.seeds=2"))
    assert sum(name.startswith("trial") for name in jobs()) == 14 and verdict()["warnings"] == []
    assert {arm["label"]: arm["lr"] for arm in verdict()["arms"]} == {
        "task.best_lr=0.05": 0.05,
        "task.best_lr=1.5": 1.5,
    }
