"""What a release wrote must open in every later one. tests/fixtures/README.md says how the fixtures were made."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import runner
from runner.storage.directory import RunDirectory, load_sweep
from runner.storage.records import Receipt, Tuning
from runner.storage.upgrade import FORMAT_VERSION, REVISION
from support import ROOT, SavedRun, assert_same_run, cli, refused, train, trained
from support.data import picture
from support.formats import AS_MADE, FAIR, FOLDER, as_format_1, failing_each_write, fixture
from support.projects import contents

FORMATS = range(1, FORMAT_VERSION + 1)


def formats_in(run):
    records = [run.meta, run.summary, run.read("ingredients.json"), run.checkpoint()]
    return {record["format_version"] for record in records}


@pytest.mark.parametrize(
    ("version", "name", "steps"), [*((version, "classifier", 12) for version in FORMATS), (1, "detector", 4)]
)
def test_a_run_is_read_without_a_write_and_continues_in_todays_format(version, name, steps):
    run = SavedRun(fixture(version) / name)
    best, rows, before = run.summary["best"], run.rows, contents(run.path)
    prefix = "val_ema/" if best["selected"] == "ema" else "val/"
    recorded = {
        f"val/{key.removeprefix(prefix)}": value for key, value in best["metrics"].items() if key.startswith(prefix)
    }
    loaded = runner.load(run.path)
    scored = loaded.evaluate()
    assert {key: scored[key] for key in recorded} == pytest.approx(recorded, abs=1e-3)
    assert len(loaded.predict(picture("a.jpg"))) == 1 and loaded.summary["best"] == best
    cli("ls", "saved")
    assert contents(run.path) == before

    cli("resume", run.path)
    assert (run.summary["status"], run.summary["step"]) == ("finished", steps) and run.rows[: len(rows)] == rows
    assert formats_in(run) == {FORMAT_VERSION}


@pytest.mark.parametrize("version", FORMATS)
def test_a_sweep_starts_only_its_missing_job(version):
    folder = fixture(version) / "sweep"
    finished = contents(folder / "seed=0/checkpoints")
    cli("resume", folder)
    assert contents(folder / "seed=0/checkpoints") == finished
    assert [arm["n"] for arm in runner.compare(folder).arms] == [2]
    assert json.loads((folder / "sweep.json").read_text())["format_version"] == FORMAT_VERSION


@pytest.mark.parametrize(("name", "run"), [("classifier", "classifier"), ("sweep", "sweep/seed=1")])
def test_a_kill_at_any_write_of_an_upgrade_loses_nothing(name, run):
    saved = fixture(1)
    shutil.copytree(saved, "unbroken")
    cli("resume", Path("unbroken", name))
    kills = 0
    for _ in failing_each_write(saved / name, lambda: cli("resume", saved / name)):
        cli("resume", saved / name)
        assert_same_run(SavedRun(saved / run), SavedRun(Path("unbroken", run)))
        assert SavedRun(saved / run).meta["defaults_revision"] == 0
        kills += 1
    assert kills >= 8


def test_a_repeated_command_continues_a_detector_with_the_first_releases_options():
    command = (
        *("name=detector", "data=shapes", "data.train_images=4", "data.val_images=2", "data.batch_size=2"),
        *("data.image_size=64", "model=timm_detector", "model.backbone=lcnet_035", "model.fpn_channels=8"),
        *("model.head_width=8", "model.options={box_batch_size_per_image:16,rpn_post_nms_top_n_test:16}"),
        *("optimizer.momentum=0", "trainer.epochs=2", *AS_MADE),
    )
    run = SavedRun(fixture(1) / "detector")
    assert "model.options.rpn_pre_nms_top_n_train" in refused(*command, "model.options.rpn_pre_nms_top_n_train=5")
    cli(*command)
    assert [resume["step"] for resume in run.meta["resumes"]] == [3] and not run.meta["changes"]
    assert run.checkpoint()["config"]["model"]["options"]["box_positive_fraction"] == 0.5


@pytest.mark.parametrize(
    ("command", "loses_meta"),
    [(FOLDER, False), (FOLDER, True), (("resume", "saved/folder", "data.root=saved/photos"), False)],
)
def test_a_run_keeps_its_automatic_split(command, loses_meta):
    run = SavedRun(fixture(1) / "folder")
    before = run.meta["data"]
    if loses_meta:
        (run.path / "meta.json").write_text("")
    cli(*command)
    cli(*command)
    assert [resume["step"] for resume in run.meta["resumes"]] == [4]
    assert (run.meta["data"], run.meta["changes"][1:], run.summary["step"]) == (before, [], 9)
    scored, recorded = runner.load(run.path).evaluate(), run.summary["best"]["metrics"]
    assert {name: scored[name] for name in recorded} == pytest.approx(recorded, rel=1e-6)  # Another CPU recorded them.


def test_a_tuned_sweep_keeps_its_jobs_and_its_verdict_and_can_grow():
    folder = fixture(1) / "fair"
    before, weights = runner.compare(folder).document, {k: v for k, v in contents(folder).items() if k.suffix == ".pt"}
    means = {arm["label"]: arm["mean"] for arm in before["arms"]}
    assert means == {"optimizer=sgd": 37 / 359, "optimizer=adamw": 36 / 359} and not before["counts_images"]
    cli("resume", folder)
    assert runner.compare(folder).document == before
    cli(*FAIR, "tune.seeds=3")
    assert weights.items() <= contents(folder).items() and len(list(folder.glob("*/meta.json"))) == 8 + 2
    assert [arm["n"] for arm in runner.compare(folder).arms] == [3, 3]


def test_the_upgrade_writes_down_what_format_1_left_unsaid():
    saved = fixture(1)
    assert RunDirectory(saved / "classifier").meta().emulated  # It ran in fp16 on a CPU.
    place = RunDirectory(saved / "fair/optimizer=sgd,seed=1").meta().sweep
    assert (place.untuned, place.tuning) == ({"lr_scale": 1.0}, Tuning("tune.lr_factors", 0))
    assert "++seed=1" in load_sweep(saved / "sweep").jobs["seed=1"].overrides

    outputs = ROOT / "tests/fixtures/project-1af8034/outputs"
    sweeps = {name: load_sweep(outputs / name) for name in ("grid", "search", "study")}
    assert all((sweep.strategy, sweep.defaults_revision) == (name, 1) for name, sweep in sweeps.items())
    assert [list(trial) for trial in sweeps["search"].search_trials] == [["lr_scale", "optimizer.weight_decay"]] * 3

    file = saved / "classifier/meta.json"
    uploaded = {"clean": True, "rows": 2, "digest": "abc", "status": "paused", "arm": None}
    wandb = {"id": "a1", "uploaded": uploaded, "name": "classifier", "project": "p", "entity": None, "group": None}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"command": ["--config-dir=own"], "wandb": wandb}))
    meta = RunDirectory(file.parent).meta()
    assert meta.config_dirs == ["own"] and meta.wandb.uploaded == Receipt(True, 2, "abc", None, "paused")


def test_a_run_that_format_1_left_half_lengthened_continues():
    run = trained()
    summary = (run.path / "summary.json").read_text()
    cli("resume", run.path, "trainer.epochs=3", "allow_changes=true", "trainer.stop_after_minutes=1e-9")
    (run.path / "summary.json").write_text(summary)
    as_format_1(run.path)
    assert train("trainer.epochs=3").summary["step"] == 12


@pytest.mark.parametrize("newer", [{"format_version": FORMAT_VERSION + 1}, {"defaults_revision": REVISION + 1}])
def test_what_a_newer_runner_wrote_is_refused_and_left_alone(newer):
    saved = fixture(FORMAT_VERSION)
    for file in (saved / "classifier/meta.json", saved / "sweep/sweep.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | newer))
    torch.save(SavedRun(saved / "classifier").checkpoint() | newer, "alone.pt")
    before = contents(saved)
    for command in [
        ("resume", saved / "classifier"),
        ("resume", saved / "sweep"),
        ("-m", *AS_MADE, "name=sweep"),
        ("eval", "alone.pt"),
    ]:
        assert "newer vision-runner" in refused(*command)
    assert contents(saved) == before


def test_a_checkpoint_has_the_documented_fields_as_plain_values():
    run = trained()
    shared = {"format_version", "step", "selected", "config", "classes", "preprocessing", "model"}
    assert run.checkpoint().keys() >= shared | {"optimizer", "scaler"}
    assert run.checkpoint("best").keys() & (shared | {"optimizer", "scaler", "progress", "ema"}) == shared
    assert run.weights._metadata  # torch reads each module's version from it.
