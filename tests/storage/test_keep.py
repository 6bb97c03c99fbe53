from pathlib import Path

import pytest

from support import TINY, SavedRun, assert_same_weights, cli, refused, train


def files(run):
    return sorted(file.name for file in Path(run, "checkpoints").iterdir())


@pytest.mark.parametrize(("keep", "kept"), [("last", ["best.pt", "last.pt"]), ("best", ["best.pt"]), ("none", [])])
def test_only_a_finished_run_drops_checkpoints(keep, kept):
    run = train(f"trainer.keep={keep}", "trainer.stop_after_steps=6")
    assert "last.previous.pt" in files(run.path)
    assert files(train(f"trainer.keep={keep}").path) == kept
    assert (
        "nothing was trained" in train(f"trainer.keep={keep}").text and cli("compare", run.path, "--json").json["arms"]
    )
    if "last.pt" not in kept:
        assert "trainer.keep" in refused("resume", run.path, "trainer.epochs=3", "allow_changes=true")


def test_a_finished_run_can_be_shrunk_later():
    run = train("trainer.keep=all")
    assert "last.previous.pt" in files(train().path)
    cli("resume", run.path, "trainer.keep=best")
    assert files(run.path) == ["best.pt"]


def test_a_study_keeps_only_its_winning_trial_and_a_lost_one_can_still_go_on():
    study = (*TINY, "sweeps=study", "optimizer=sgd,adamw", "tune.trials=3", "decide.seeds=[2]", "name=study")
    cli(*study)
    trials = list(map(SavedRun, Path("outputs/study").glob("trial*")))
    assert [trial.summary["status"] for trial in trials if files(trial.path)] == ["finished"] * 2
    assert "Training" not in cli(*study).text
    lost = next(trial for trial in trials if trial.summary["status"] == "pruned")
    cli("rerun", lost.path, "name=whole")
    cli("resume", lost.path)
    assert_same_weights(lost.weights, SavedRun(next(Path("outputs").rglob("whole"))).weights)
