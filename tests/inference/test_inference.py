import csv
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import runner
from support import ROOT, TINY, TINY_DETECTOR, SavedRun, assert_same_run, cli, once, python, refused, train, trained
from support.data import COLOURS, PHOTOS, photo_folder, picture, write_coco, write_files
from support.parts import own

LEARNING = (*PHOTOS, "data.image_size=20", "trainer.epochs=12", "trainer.eval_every_epochs=4", "monitor.metric=loss")


@once
def photo_run():
    train(f"data.root={photo_folder('set')}", base=LEARNING)


@pytest.fixture
def photos():
    photo_run()
    return SavedRun(Path("outputs/run").absolute())


def of_ema(run):
    return {name.replace("_ema", ""): value for name, value in run.summary["best"]["metrics"].items() if "_ema" in name}


@pytest.mark.charts
def test_eval_reproduces_a_classifiers_best_after_a_move():
    overrides = ("data.image_size=24", "model=mlp", "trainer.ema_decay=0.9", "monitor.metric=val_ema/loss")
    run = train(f"data.root={photo_folder('set', [('', 10)])}", *overrides, base=PHOTOS)
    recorded = of_ema(run)
    shutil.move(run.path, "moved run")
    result = cli("eval", "moved run", "--json")
    assert (result.json["metrics"], result.json["images"], result.json["weights"]) == (
        recorded,
        3,
        "ema",
    ) and "Warning" not in result.err
    assert Image.open("moved run/eval/val-best/confusion.png").width > 300

    shutil.copy("moved run/checkpoints/best.pt", "alone.pt")
    Path("set").rename("elsewhere")
    assert "data.root=PATH" in refused("eval", "alone.pt")
    assert cli("eval", "alone.pt", "data.root=elsewhere", "--json").json["metrics"] == recorded


@pytest.mark.charts
def test_eval_reproduces_a_detectors_best_and_score_agrees():
    for split in ("train", "val"):
        write_coco(f"set/{split}.json", images="set")
    overrides = (
        "data=coco",
        "data.root=set",
        "data.drop_leaks=false",
        "data.image_size=56",
        "trainer.ema_decay=0.5",
        "monitor.metric=val_ema/bbox_AP50",
        "trainer.epochs=15",
        "model.options.box_score_thresh=0",
        "optimizer=adamw",
        "data.augment=none",
        "trainer.freeze_bn=stats",
        "model.min_stride=8",
    )
    run = train(*overrides, "model.detector=maskrcnn", "trainer.eval_every_epochs=15", base=TINY_DETECTOR)
    metrics = cli("eval", run.path, "--json").json["metrics"]
    assert metrics == of_ema(run) and metrics["val/bbox_AP50"] > 0
    assert (
        cli("score", "set/val.json", run.path / "eval/val-best/results.json", "--json").json["metrics"]["AP"]
        == metrics["val/bbox_AP"]
    )

    predicted = cli(
        "predict", run.path, "set/0.png", "--json", "--out", "boxes.csv", "--draw", "drawn", "--min-score", "0"
    ).json
    scored = [r for r in run.read("eval/val-best/results.json") if r["image_id"] == 0]
    assert [one["bbox"] for one in predicted[0]["detections"]] == [one["bbox"] for one in scored]
    assert (
        len(list(csv.DictReader(Path("boxes.csv").read_text().splitlines()))) == len(scored)
        and Path("drawn/0.predicted.jpg").exists()
    )


def test_eval_on_other_data_matches_classes_by_name_and_warns(photos):
    photo_folder("other", [("", 5)], {"red": COLOURS["red"], "green": COLOURS["blue"]}, seed=100)
    result = cli("eval", photos.path, "data.root=other", "--json")
    assert (result.json["metrics"]["val/top1"], result.json["images"]) == (0.5, 10) and "fingerprint" in result.err
    assert [(row["class"], row["images"], row["recall"]) for row in result.json["per_class"]] == [
        ("blue", 0, None),
        ("green", 5, 0),
        ("red", 5, 1),
    ]
    write_files({"other/labels.csv": "file,label\nred/0.jpg,red\n"})
    assert cli("eval", photos.path, "data=csv", "data.root=other", "--json").json["metrics"]["val/top1"] == 1
    assert "no test split" in refused("eval", photos.path, "--split", "test")
    assert "image size differs" in cli("eval", photos.path, "data.image_size=40").err


def test_predict_takes_files_and_folders_and_agrees_with_eval(photos):
    predictions = cli(
        "predict",
        photos.path,
        "set/val",
        picture("one.png", COLOURS["red"], (300, 20)),
        "--json",
        "--draw",
        "set/val/drawn",
    ).json
    assert [p["label"] for p in predictions] == [Path(p["file"]).parent.name or "red" for p in predictions]
    assert -torch.tensor([p["score"] for p in predictions[:6]]).log().mean() == pytest.approx(
        photos.summary["best"]["value"], rel=1e-3
    )
    assert len(list(Path("set/val/drawn").iterdir())) == 7  # equal names do not overwrite each other

    Path("bad.jpg").write_text("x")
    assert "bad.jpg" in refused("predict", photos.path, "bad.jpg", "one.png")
    cli("predict", photos.path, "bad.jpg", "set/val", "--skip-unreadable", "--out", "out/labels.json")
    assert len(json.loads(Path("out/labels.json").read_text())) == 6


def test_names_stay_text():
    nasty = {"=cmd|' calc'!A0": COLOURS["red"], "\x1b[2J[bold]$x^$": COLOURS["blue"]}
    run = train(f"data.root={photo_folder('set', classes=nasty)}", "trainer.epochs=9", base=PHOTOS)
    texts = [
        cli("eval", run.path).text,
        cli("predict", run.path, "set/val").text,
        cli("check", *PHOTOS, "data.root=set").text,
    ]
    assert all("\x1b" not in text and "[bold]" in text for text in texts)
    cli("predict", run.path, "set/val", "--out", "out.csv", "--draw", "drawn")
    for file in (Path("out.csv"), run.path / "eval/val-best/per_class.csv"):
        cells = [cell for row in csv.reader(file.read_text().splitlines()) for cell in row]
        assert "'=cmd|' calc'!A0" in cells and not any(cell.startswith("=") for cell in cells)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    "tamper",
    [
        lambda c: c["model"].update(_target_="os.mkdir", path="executed"),
        lambda c: c["model"].update(dropout={"_target_": "os.mkdir", "path": "executed"}),
        lambda c: c["model"].update(widths=[{"_target_": "os.mkdir", "path": "executed"}]),
        lambda c: c["task"].update(x={"_target_": "runner.components.cifar10", "root": "executed"}),
        lambda c: c["data"].update(root="${oc.env:HOME}"),
        lambda c: c["model"].update(_target_="runner.components.timm_classifier", name="hf-hub:someone/model"),
    ],
)
def test_a_strangers_run_cannot_run_code(tamper):
    run = trained("trainer.stop_after_steps=5")
    saved = run.checkpoint("best")
    tamper(saved["config"])
    torch.save(saved, run.path / "checkpoints/best.pt")
    for command in (["eval", run.path], ["predict", run.path, picture("a.jpg")]):
        assert "--trust" in refused(*command)
    (run.path / "config.yaml").write_text(json.dumps(saved["config"]))
    assert "--trust" in refused("resume", run.path) and not Path("executed").exists()


def test_pickled_objects_and_links_are_refused():
    run = trained("trainer.stop_after_steps=5")
    torch.save(run.checkpoint("best") | {"extra": Payload()}, "evil.pt")
    assert "not loaded" in refused("eval", "evil.pt", "--trust") and not Path("executed").exists()
    (run.path / "train.log").unlink()
    (run.path / "train.log").symlink_to(Path("precious").absolute())
    assert "train.log" in refused("resume", run.path) and not Path("precious").exists()


def needs_a_key(num_classes, api_key, mirror):
    assert (api_key, mirror) == ("s3cret", "https://me:s3cret@localhost/x?token=s3cret")
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, num_classes))


@pytest.mark.charts
def test_no_credential_is_written(monkeypatch):
    monkeypatch.setenv("KEY", "s3cret")
    monkeypatch.setitem(sys.modules, "keyed", sys.modules[__name__])
    secrets = ("+model.api_key=${oc.env:KEY}", "+model.mirror=https://me:s3cret@localhost/x?token=s3cret")
    overrides = (*own(), "model._target_=keyed.needs_a_key", *secrets, "logger=wandb")
    run = train("trainer.stop_after_steps=5", base=overrides)
    assert "model.api_key" in refused("resume", run.path, "--trust")
    assert train(base=overrides).summary["status"] == "finished"
    cli("-m", *overrides, "seed=0,1", "name=sweep")
    assert Path("outputs/sweep/report.html").exists()
    assert not [file for file in Path("outputs").rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]


def test_the_python_interface(photos):
    run = runner.train(*LEARNING, "data.root=set", "name=again")
    assert_same_run(SavedRun(run.path), photos)
    loaded = runner.load("outputs/again")
    assert loaded.classes == sorted(COLOURS) and not loaded.model.training and loaded.history[-1]["step"] == 36
    assert loaded.evaluate() == loaded.summary["best"]["metrics"]
    assert loaded.predict(Path("set/val")) == cli("predict", run.path, "set/val", "--json").json
    with pytest.raises(runner.UserError, match=r"trainer\.amp"):
        runner.train("trainer.ampp=1")
    with pytest.raises(runner.RunError, match="Diverged"):
        runner.train(*TINY, "model=mlp", "lr_scale=1e30")


def test_checkpoints_load_without_the_package(photos):
    assert torch.serialization.get_unsafe_globals_in_checkpoint(photos.path / "checkpoints/last.pt") == []


def test_the_example_project(monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/two_views", "project"))
    arguments = (
        "--config-dir",
        "conf",
        "experiment=discs",
        "trainer.device=cpu",
        "name=run",
        "logger=[csv,tensorboard]",
    )
    python("-m", "runner", *arguments, "trainer.stop_after_steps=21")
    assert "--trust" in refused("resume", "outputs/run")
    python("-m", "runner", "resume", "outputs/run", "--trust")
    run = SavedRun(Path("outputs/run").absolute())
    assert_same_run(run, train(base=arguments, name="whole"))
    assert run.summary["best"]["value"] == min(run.column("val/mae")) < 0.5  # the noisy reading alone gives 0.8
    assert "val/mae" in (run.path / "metrics.csv").read_text()
    monkeypatch.chdir("..")
    assert f"{run.summary['best']['value']:.4f}" in python("-m", "runner", "eval", run.path, "--trust").text
