import shutil
import unicodedata
from pathlib import Path

import pytest

from runner.formats.folders import image_folder
from support import cli, refused, train
from support.data import COLOURS, PHOTOS, photo_folder, picture, write_files
from support.labels import refusal

pytestmark = pytest.mark.quick


def labelled(split):
    return {split.name(index): split.classes[label] for index, label in enumerate(split.targets)}


@pytest.mark.parametrize(
    "names", [("Train", "VAL", "Test"), ("train", "valid", "testing"), ("TRAINING", "Validation", "test")]
)
def test_split_names(names):
    root = photo_folder("set/unpacked", list(zip(names, (3, 2, 1), strict=True)))
    assert {name: len(split) for name, split in image_folder(str(root.parent)).splits.items()} == {
        "train": 9,
        "val": 6,
        "test": 3,
    }


def test_nesting_links_case_accents_and_litter():
    for name in (
        "car/a.JPG",
        "car/deep/er/b.jpeg",
        "train/c.png",
        "../elsewhere/d.jpg",
        "car/.ipynb_checkpoints/e.jpg",
        "car/@eaDir/f.jpg",
    ):
        picture(Path("set", name).resolve())
    write_files(
        dict.fromkeys(
            [
                "set/car/._a.JPG",
                "set/.DS_Store",
                "set/car/Thumbs.db",
                "set/__MACOSX/car/g.jpg",
                "set/car/a.JPG:Zone.Identifier",
            ],
            "x",
        )
    )
    decomposed = unicodedata.normalize("NFD", "vélo")
    Path("set", decomposed).symlink_to("../elsewhere")
    Path("set/car/loop").symlink_to("..")
    source = image_folder("set")
    assert labelled(source.splits["train"]) == {
        "car/a.JPG": "car",
        "car/deep/er/b.jpeg": "car",
        "train/c.png": "train",
        f"{decomposed}/d.jpg": "vélo",
    }
    assert not source.problems


@pytest.mark.parametrize("remove_folder", [False, True])
def test_a_class_absent_from_validation_shifts_no_label(remove_folder):
    root = photo_folder("set")
    shutil.rmtree(root / "val/blue")
    if not remove_folder:
        (root / "val/blue").mkdir()
    run = train(f"data.root={root}", "trainer.epochs=10", base=PHOTOS)
    assert run.rows[-1]["val/top1"] == 1 and "no sample of blue" in run.text


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("val/Red2/0.jpg", "'Red2'. Did you mean red?"),
        ("valid/red/0.jpg", "both val/ and valid/"),
        ("val/red/x.heic", "x.heic is not an image"),
    ],
)
def test_refusals_name_the_cause(extra, message):
    root = photo_folder("set")
    write_files({root / extra: "x"})
    assert message in refused(*PHOTOS, f"data.root={root}")
    assert not list(Path("outputs").iterdir())


def test_folders_with_no_classes_or_one():
    picture("flat/a.jpg")
    assert "data=csv" in refusal("flat")
    assert "two classes" in refused(*PHOTOS, f"data.root={photo_folder('one', classes={'red': COLOURS['red']})}")


def test_a_cut_jpeg_is_named_before_training_and_skipping_is_counted():
    root = photo_folder("set")
    damaged = root / "train/red/1.jpg"
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert str(damaged) in refused(*PHOTOS, f"data.root={root}")
    data = train(f"data.root={root}", "data.skip_unreadable=true", base=PHOTOS).meta["data"]
    assert (data["skipped_images"], data["images"]["train"]) == (1, 11)


def test_check_reports_counts_leaks_and_groups_and_writes_nothing():
    root = photo_folder("set")
    shutil.copy(root / "train/red/0.jpg", root / "val/red/copy.jpg")
    report = cli("check", *PHOTOS, f"data.root={root}", "param_groups.norm_weight_decay=0", "--json").json
    assert report["classes"] == ["blue", "green", "red"] and report["splits"]["train"] == {
        "images": 12,
        "annotations": 12,
    }
    assert report["used"]["val"]["per_class"] == {"blue": 2, "green": 2, "red": 3}
    assert [group["name"] for group in report["param_groups"]] == ["default", "norm"] and report["step"]["loss"] > 0
    assert "red/0.jpg" in report["problems"][0]["message"] and report["used"]["train"]["images"] == 11
    assert "Ready to train" in cli("check", *PHOTOS, f"data.root={root}").out and not Path("outputs").exists()

    (root / "train/red/0.jpg").write_text("x")
    assert cli("check", *PHOTOS, f"data.root={root}", "--json", code=2).json["problems"][0]["level"] == "error"
    assert "ampp" in cli("check", "trainer.ampp=1", "--json", code=2).json["problems"][0]["message"]


@pytest.mark.parametrize(
    "names", [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("train", "TestImages")]
)
def test_split_names_among_other_words(names):
    splits = image_folder(str(photo_folder("set", list(zip(names, (2, 1), strict=True))))).splits
    assert {name: (len(split), split.classes) for name, split in splits.items()} == {
        "train": (6, sorted(COLOURS)),
        "test": (3, sorted(COLOURS)),
    }


def test_classes_that_sound_like_splits_stay_classes():
    for name in ("steam_train/old/a.jpg", "test_tube/glass/a.jpg", "cup/a.jpg"):
        picture(Path("set", name))
    assert image_folder("set").splits["train"].classes == ["cup", "steam_train", "test_tube"]


def test_classes_that_all_hold_the_same_folders_are_doubted():
    (problem,) = image_folder(str(photo_folder("folds", [("one", 1), ("two", 1)]))).problems
    assert "taken to be one, two, but each holds blue, green, red" in problem.message
    root = photo_folder("inverted", [("cat", 1), ("dog", 1)], dict.fromkeys(["train", "val"], COLOURS["red"]))
    assert "splits outside" in refusal(root)


def test_outputs_inside_the_data_are_not_data(monkeypatch):
    monkeypatch.chdir(photo_folder("set", [("", 3)]))
    run = train("data.root=.", base=PHOTOS)
    cli("eval", run.path)
    write_files({"red/no-extension": "x"})
    assert "no-extension" in cli("predict", run.path, "red", "--draw", "red").err
    assert train("data.root=.", base=PHOTOS, name="second").meta["data"] == run.meta["data"]


def test_eval_at_another_size_drops_the_saved_crop():
    run = train(f"data.root={photo_folder('set')}", "data.eval_size=24", base=PHOTOS)
    loss = {
        more: cli("eval", run.path, *more.split(), "--json").json["metrics"]["val/loss"]
        for more in ("", "data.image_size=8", "data.eval_size=8")
    }
    assert loss[""] != loss["data.image_size=8"] == loss["data.eval_size=8"]
