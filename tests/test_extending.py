"""A user's subclass behaves as its parent, and a user's reader feeds a built-in task."""

import re
from pathlib import Path

import pytest

from support import TINY_DETECTOR, assert_same_run, cli, refused, train
from support.data import PHOTOS, photo_folder, picture, write_coco, write_files
from support.formats import as_format_1


def outputs(run):
    scored = cli("eval", run.path, "--trust", "--json").json
    predicted = cli("predict", run.path, picture("a.jpg"), "--trust", "--json", "--draw", run.path / "drawn").json
    files = {Path(file).name: Path(file).read_bytes() for file in scored["files"]}
    files["report.html"] = re.findall(rb"data:image/jpeg[^\"]+", files["report.html"])  # its text names the run
    files["predictions.csv"] = re.sub(rb"(?m)^[^,]*", b"", files["predictions.csv"])  # a reader names its own files
    assert files["report.html"] or scored["metrics"]["val/top1"] == 1
    return scored["per_class"], files, predicted, (run.path / "drawn/a.predicted.jpg").read_bytes()


@pytest.mark.parametrize("name", ["MyClassification", "MyDetection"])
def test_a_subclass_of_a_task_behaves_as_its_parent(name):
    write_files({"own/task/mine.yaml": f"_target_: support.extensions.{name}\n"})
    base = (*PHOTOS, f"data.root={photo_folder('set')}")
    if name == "MyDetection":
        base = (*TINY_DETECTOR, "model.detector=maskrcnn", "trainer.max_steps=1")
    parent = train(base=base, name="parent")
    expected = outputs(parent)
    assert len(expected[0]) == 3
    for spelling in ("task=mine", f"task._target_=support.extensions.{name}"):
        child = train(spelling, "restart=true", base=("--config-dir", "own", *base))
        assert_same_run(child, parent)
        assert outputs(child) == expected


def test_a_subclass_keeps_its_own_defaults_and_predictions():
    write_files({"own/task/mine.yaml": "_target_: support.extensions.Smoothed\n"})
    base = ("--config-dir", "own", *PHOTOS, f"data.root={photo_folder('set')}")
    run = train("task=mine", base=base)
    assert run.column("train/loss") == train("task.label_smoothing=0.25", base=base, name="plain").column("train/loss")
    assert cli("eval", run.path, "--trust", "--json").json["metrics"] == run.summary["best"]["metrics"]
    assert "needs a prediction_records" in refused("predict", run.path, picture("a.jpg"), "--trust")
    assert "kind class" in refused(*base[:2], *TINY_DETECTOR, "task=mine")


@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_own_reader_feeds_classification(as_bytes):
    base = (*PHOTOS, f"data.root={photo_folder('set')}")
    write_files({"own/data/mine.yaml": f"_target_: support.extensions.read_pairs\nas_bytes: {as_bytes}\n"})
    run, builtin = train("data=mine", base=("--config-dir", "own", *base)), train(base=base, name="builtin")
    assert_same_run(run, builtin)
    assert outputs(run) == outputs(builtin) and run.meta["data"] == builtin.meta["data"]
    assert "Did you mean as_bytes?" in refused("--config-dir", "own", *base, "data=mine", "+data.as_byte=1")


def test_an_own_reader_feeds_detection():
    for split in ("train", "val"):
        write_coco(f"set/{split}.json", images="set")
    base = (*TINY_DETECTOR[:2], *TINY_DETECTOR[5:], "data=coco", "data.root=set", "model.detector=keypointrcnn")
    base += ("data.drop_leaks=false",)
    assert_same_run(train("data._target_=support.extensions.read_document", base=base), train(base=base, name="coco"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1]", "returned a list"),
        ("{training:[]}", "the keys ['training']"),
        ("{train:[a.jpg]}", "no (image, label) pairs"),
        ("{train:[[a.jpg,null]]}", "a.jpg the label None"),
        ("{train:[[1,a]]}", "neither all paths nor all bytes"),
        ("{train:[[a.jpg,a],[b.jpg,b]],val:[[c.jpg,a]]}", "a.jpg is missing"),
    ],
)
def test_what_a_reader_cannot_return(content, message):
    assert message in refused(*PHOTOS, "data._target_=support.extensions.read_this", f"+data.content={content}")


def test_a_subclass_that_the_first_release_left_unsettled_continues_so():
    base = (*TINY_DETECTOR, "task._target_=support.extensions.Boxes")
    # In that release the data's default model left these options to any other that was chosen.
    base += ("++model.options={rpn_pre_nms_top_n_train:600,rpn_pre_nms_top_n_test:400,box_positive_fraction:0.5}",)
    run = train("trainer.clip.mode=none", "trainer.stop_after_steps=1", base=base)
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("iou_type: bbox", "iou_type: null"))
    as_format_1(run.path, revision=0)
    assert "Changed" not in cli("resume", run.path, "--trust", "trainer.stop_after_steps=1").text
    assert "from step 2" in train(base=base).text
