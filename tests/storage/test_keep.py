import os
from pathlib import Path

import pytest
import torch

import runner
from runner.storage.checkpoints import Checkpoints, read_checkpoint
from support import TINY, SavedRun, assert_same_weights, cli, refused, train, trained


def files(run):
    return sorted(file.name for file in Path(run, "checkpoints").iterdir())


@pytest.mark.parametrize(("keep", "kept"), [("last", ["best.pt", "last.pt"]), ("best", ["best.pt"]), ("none", [])])
def test_only_a_finished_run_drops_checkpoints(keep, kept):
    run = train(f"trainer.keep={keep}", "trainer.stop_after_steps=5")
    assert "last.previous.pt" in files(run.path)
    assert files(train(f"trainer.keep={keep}").path) == kept
    assert len(train(f"trainer.keep={keep}").meta["resumes"]) == 1 and runner.compare(run.path).arms
    if "last.pt" not in kept:
        assert "trainer.keep" in refused("resume", run.path, "trainer.epochs=3", "allow_changes=true")


def test_a_finished_run_can_be_shrunk_later():
    run = trained("trainer.keep=all")
    assert "last.previous.pt" in files(train().path)
    cli("resume", run.path, "trainer.keep=best")
    assert files(run.path) == ["best.pt"]


def test_a_study_keeps_only_its_winning_trial_and_a_lost_one_can_still_go_on():
    study = (*TINY, "trainer.max_steps=3", "sweeps=study", "tune.trials=3", "decide.seeds=[2]", "name=study")
    cli(*study)
    trials = list(map(SavedRun, Path("outputs/study").glob("trial*")))
    assert [trial.summary["status"] for trial in trials if files(trial.path)] == ["finished"]
    assert "Training" not in cli(*study).text
    lost = next(trial for trial in trials if trial.summary["status"] == "pruned")
    cli("rerun", lost.path, "name=whole")
    cli("resume", lost.path)
    assert_same_weights(lost.weights, SavedRun(next(Path("outputs").rglob("whole"))).weights)


def cut(best):
    best.write_bytes(best.read_bytes()[:1000])


def link_to_last(best):
    best.unlink()
    best.symlink_to("last.pt")


def take_an_earlier_step(best):
    torch.save(torch.load(best) | {"step": 1}, best)


@pytest.mark.parametrize("harm", [cut, Path.unlink, link_to_last, take_an_earlier_step])
def test_nothing_is_deleted_unless_the_best_reads_back(harm):
    run = trained("trainer.keep=all")
    harm(run.path / "checkpoints/best.pt")
    before = files(run.path)
    assert "best.pt" in cli("resume", run.path, "trainer.keep=best").err
    assert files(run.path) == before


def test_the_fallback_stays_unless_the_last_reads_back():
    run = trained("trainer.keep=all")
    cut(run.path / "checkpoints/last.pt")
    Checkpoints(run.path).keep_only("last")
    assert run.checkpoint("last.previous")["step"] == 4


def test_a_checkpoint_that_the_disk_garbles_replaces_nothing(monkeypatch):
    run = trained("trainer.keep=all")
    before = {file: file.read_bytes() for file in run.path.glob("checkpoints/*")}
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.ftruncate(descriptor, 100))
    with pytest.raises(OSError, match=r"last\.pt"):
        Checkpoints(run.path).save(read_checkpoint(run.path / "checkpoints/last.pt"), is_best=True)
    assert {file: file.read_bytes() for file in run.path.glob("checkpoints/*")} == before


def test_weights_that_were_set_aside_are_not_replaced_by_later_ones():
    saved = Checkpoints(Path())
    saved.best.parent.mkdir()
    for content in (b"first", b"second"):
        saved.best.write_bytes(content)
        saved.reconcile(None)
    assert sorted(file.read_bytes() for file in saved.best.parent.iterdir()) == [b"first", b"second"]
