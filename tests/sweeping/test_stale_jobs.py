"""A sweep never pools stale jobs with fresh ones, and neither does `compare`."""

import shutil
from pathlib import Path

import pytest
import torch

import runner
from runner.reports.alike import Unlike
from support import Process, SavedRun, assert_same_run, cli, refused, train
from support.data import photo_folder
from support.projects import PROJECT, contents, edit_the_code, mend_a_label, own_modules, project  # noqa: F401
from support.sweeps import SWEEP, seeds_by_arm, trained_by

pytestmark = pytest.mark.usefixtures("project")
GRID = ("-m", *PROJECT, "name=sweep")


def trained(*arguments):
    return len(trained_by(*arguments))


def test_mended_labels_stop_a_third_arm_before_it_trains():
    cli(*GRID, "lr_scale=1,2")
    mend_a_label()
    before = contents()
    for more in (["lr_scale=1,2,1.01"], ["lr_scale=1.01"], ["lr_scale=1.01", "allow_changes=true"]):
        assert "redo_stale=true" in refused(*GRID, *more)
    refused("resume", SWEEP, "seed=1", "--trust")
    assert contents() == before
    assert trained(*GRID, "lr_scale=1.01,3", "redo_stale=true") == 4
    assert len(seeds_by_arm()) == 4 and len(list(SWEEP.glob("*.old-*"))) == 2
    assert_same_run(SavedRun(SWEEP / "lr_scale=2"), train("lr_scale=2", base=PROJECT))


def test_a_mended_copy_of_the_data_is_a_change_too():
    cli(*GRID, "lr_scale=1,2")
    mend_a_label(shutil.copytree("set", "copy"))
    refused(*GRID, "lr_scale=1,2,3", "data.root=copy")
    assert not (SWEEP / "lr_scale=3").exists()


def test_an_edited_import_makes_only_its_own_arm_stale():
    arms = (*GRID, "optimizer=sgd,mine")
    cli(*arms)
    edit_the_code()
    kept = contents(SWEEP / "optimizer=sgd")
    assert "descent.rates" in refused(*arms, "seed=0,1") and "descent.rates" in refused("resume", SWEEP, "--trust")
    assert trained(*arms, "seed=0,1", "redo_stale=true") == 3
    assert contents(SWEEP / "optimizer=sgd") == kept
    assert seeds_by_arm() == {"optimizer=sgd": 2, "optimizer=mine": 2}
    assert_same_run(SavedRun(SWEEP / "optimizer=mine"), train("optimizer=mine", base=PROJECT))


def test_jobs_in_other_processes_record_the_same_ingredients():
    command = (*GRID, "optimizer=mine", "seed=0,1")
    Process(*command, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2").finish()
    alone = train("optimizer=mine", base=PROJECT)
    assert SavedRun(SWEEP / "seed=1").read("ingredients.json") == alone.read("ingredients.json")
    assert trained(*command) == 0


def test_an_allowed_edit_is_pooled_and_not_asked_for_again():
    cli(*GRID, "optimizer=mine", "seed=0,1")
    edit_the_code()
    assert trained(*GRID, "optimizer=mine", "seed=2", "allow_changes=true") == 1
    assert trained(*GRID, "optimizer=mine", "seed=3") == 1
    assert seeds_by_arm() == {"all runs": 4}


def test_replaced_weights_are_refused_and_moved_ones_keep_their_arm():
    torch.save(dict(train(base=PROJECT).weights), "start.pt")
    tuned = (*GRID, "sweeps=fair_optimizers", "optimizer=sgd", "tune.lr_factors=[1,2]")
    cli(*tuned, "model.pretrained=start.pt", "tune.seeds=2")
    Path("start.pt").rename("moved.pt")
    assert trained(*tuned, "model.pretrained=moved.pt", "tune.seeds=3") == 1
    assert seeds_by_arm() == {"all runs": 3}
    torch.save(dict(train("seed=1", base=PROJECT, name="other").weights), "moved.pt")
    assert "weights (model.pretrained)" in refused(*tuned, "model.pretrained=moved.pt", "tune.seeds=4")


@pytest.mark.parametrize(
    "kind",
    [
        "sweeps=decide decide.seeds=[2]",
        "sweeps=study decide.seeds=[2] tune.trials=3 tune.space.optimizer.weight_decay=null",
        "sweeps=search hydra.sweeper.n_trials=4",
    ],
)
def test_every_strategy_redoes_exactly_its_stale_jobs(kind, monkeypatch):
    monkeypatch.setattr("runner.sweeping.strategies.tuners._WIDENINGS", 0)
    command = (*GRID, *kind.split(), "optimizer=sgd,mine")
    cli(*command)
    mine = list(SWEEP.glob("*optimizer=mine*"))
    kept = {path: path.stat().st_mtime_ns for path in SWEEP.glob("*optimizer=sgd*/metrics.jsonl")}
    edit_the_code()
    assert not trained_by(*command, code=2)
    cli("resume", SWEEP, "redo_stale=true", "--trust")
    assert sorted(path.name.partition(".old-")[0] for path in SWEEP.glob("*.old-*")) == sorted(p.name for p in mine)
    assert mine and kept and all(path.stat().st_mtime_ns == stamp for path, stamp in kept.items())
    assert trained(*command) == 0


def test_a_saved_jobs_reader_is_not_run_without_trust():
    command = ("-m", *PROJECT[2:], "name=sweep")
    cli(*command, "seed=0,1")
    Path("their_reader.py").write_text("open('ran', 'w')\ndef read(root): ...\n")
    config = SWEEP / "seed=1/config.yaml"
    config.write_text(config.read_text().replace("runner.components.image_folder", "their_reader.read"))
    cli(*command, "seed=0", code=2)
    cli("resume", SWEEP, "seed=0", "redo_stale=true")
    assert not Path("ran").exists()


def test_folds_and_varied_data_are_ranked_and_stay_current():
    photo_folder("other", [("train", 4), ("val", 1)])
    command = (*GRID, "data.root=set,other", "data.folds=2")
    cli(*command)
    assert len(seeds_by_arm()) == 2 and trained(*command) == 0
    mend_a_label("other")
    assert trained(*command, "redo_stale=true") == 2


@pytest.mark.parametrize("other", ["seed=1", "optimizer=adam", "data.flip=false", "data.eval_subset=3"])
def test_compare_refuses_data_that_differs_for_no_varied_key(other):
    train(base=PROJECT, name="a")
    mend_a_label()
    train(other, base=PROJECT, name="b")
    refused("compare", "outputs")
    with pytest.raises(Unlike):
        runner.compare("outputs", by="optimizer")


def test_compare_refuses_a_run_that_changed_its_data_in_mid_run():
    train("trainer.stop_after_steps=1", base=PROJECT, name="a")
    mend_a_label()
    train("allow_changes=true", base=PROJECT, name="a")
    train("seed=1", base=PROJECT, name="b")
    with pytest.raises(Unlike):
        runner.compare("outputs")


@pytest.mark.parametrize("splits", [[("train", 4)], [("train", 3), ("val", 1)]])
def test_compare_refuses_folds_that_were_dealt_from_other_labels(splits):
    photo_folder("whole", splits)
    folds = (*PROJECT, "data.root=whole", "data.folds=2")
    train("data.fold=0", base=folds, name="a")
    mend_a_label("whole")
    train("data.fold=1", base=folds, name="b")
    with pytest.raises(Unlike):
        runner.compare("outputs")


def test_compare_pools_runs_of_different_code_only_once_that_is_allowed():
    mine = (*PROJECT, "optimizer=mine")
    train(base=mine, name="a")
    edit_the_code()
    train("seed=1", base=mine, name="b")
    with pytest.raises(Unlike):
        runner.compare("outputs")
    train("allow_changes=true", base=mine, name="a")
    assert seeds_by_arm("outputs") == {"all runs": 2}
