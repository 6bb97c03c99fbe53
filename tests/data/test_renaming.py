"""data.classes renames, merges and drops."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from runner import components
from runner.config.class_map import as_text, class_map
from runner.data.assembly import Splitting, assemble
from runner.data.custom import custom_data
from support import assert_same_run, cli, refused, train
from support.data import COLOURS, PHOTOS, coco_document, photo_folder, picture, write_coco
from support.labels import read

pytestmark = pytest.mark.quick


def splits(source, classes=None, **options):
    data = assemble(source, Splitting(0.3, None, classes=classes, **options))
    data.raise_errors()
    return data.splits


def labelled(split):
    return {split.name(index): split.classes[label] for index, label in enumerate(split.labels())}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("{rose:roses,junk:null}", {"rose": "roses", "junk": None}),
        ("{ 007: 1_2 , no: St. Bernard, }", {"007": "1_2", "no": "St. Bernard"}),
        ("{Jack o' lantern: 猫 (cat), A+: ~}", {"Jack o' lantern": "猫 (cat)", "A+": None}),
        ("""{'tench, Tinca': "a:{\\"b\\"}", x: 'null'}""", {"tench, Tinca": 'a:{"b"}', "x": "null"}),
        ({1: 2, "cafe\u0301": None}, {"1": "2", "caf\u00e9": None}),
    ],
)
def test_names_stay_text_and_survive_saving(typed, meant):
    assert class_map(typed) == meant == class_map(as_text(meant))


@pytest.mark.parametrize("typed", ["a:b", "{a}", "{a: b, a: c}", "{a: None}", "{a: }", "{a: b", "[a,b]", "{a: {b: c}}"])
def test_other_values_are_refused(typed):
    assert "data.classes" in refused("check", *PHOTOS, f"data.root={photo_folder('set')}", f"data.classes={typed}")


@pytest.mark.parametrize("options", [{}, {"folds": 3, "fold": 1}])
def test_no_image_changes_sides(options):
    source = components.image_folder(str(photo_folder("set", [(".", 9)], COLOURS | {"junk": (9, 9, 9)})))
    plain, mapped = splits(source, **options), splits(source, "{blue: green, junk: null, red: rouge}", **options)
    names = {"blue": "green", "green": "green", "red": "rouge"}
    for name in ("train", "val"):
        assert mapped[name].classes == ["green", "rouge"]
        assert labelled(mapped[name]) == {
            file: names[one] for file, one in labelled(plain[name]).items() if one != "junk"
        }


@pytest.mark.parametrize("options", [{}, {"folds": 2}])
def test_it_mends_a_class_that_only_validation_has(options):
    Path(photo_folder("set"), "val/red").rename("set/val/rouge")
    found = splits(components.image_folder("set"), "{rouge: red}", **options)
    assert sum(split.class_counts() for split in found.values()).tolist() == [6, 6, 6]


def test_tags_merge_and_an_image_outlives_its_dropped_tags():
    rows = {"a": "x|y", "b": "y", "c": "z", "d": "w|z", "e": "w"}
    for name in rows:
        picture(f"set/{name}.png", seed=ord(name))
    Path("set/labels.csv").write_text("file,labels\n" + "".join(f"{name}.png,{tags}\n" for name, tags in rows.items()))
    found = splits(read("set", detecting=False), "{y: x, z: null}").values()
    tags = {one.name(i): [one.classes[c] for c in own] for one in found for i, own in enumerate(one.labels())}
    assert tags == {"a.png": ["x"], "b.png": ["x"], "c.png": [], "d.png": ["w"], "e.png": ["w"]}


@pytest.mark.parametrize("model", ["maskrcnn_resnet18", "keypointrcnn_resnet18"])
def test_dropped_objects_give_the_set_that_never_had_them(model):
    document = coco_document(4)
    gone, *kept = document["categories"]
    cleaned = document | {"categories": kept}
    cleaned["annotations"] = [one for one in document["annotations"] if one["category_id"] != gone["id"]]
    assert 0 < len(cleaned["annotations"]) < len(document["annotations"])
    found = []
    for root, content, classes in [("whole", document, {gone["name"]: None}), ("cleaned", cleaned, {})]:
        for seed, name in enumerate(["train", "val"]):
            file = write_coco(f"{root}/{name}/_annotations.coco.json", document, f"{root}/{name}", seed=10 * seed)
            write_coco(file, content)
        found.append(splits(read(root, f"model={model}", detecting=True), as_text(classes))["train"])
    assert len(found[0]) == 4
    assert (found[0].fingerprint(), found[0].details()) == (found[1].fingerprint(), found[1].details())


def test_a_dropped_shape_stays_in_its_picture():
    source = components.shapes(4, 4, 0, "bbox")
    plain, mapped = splits(source)["val"], splits(source, "{ellipse: round, rectangle: null}")["val"]
    assert mapped.annotation_count() < plain.annotation_count()
    assert all(torch.equal(mapped.pixels(index), plain.pixels(index)) for index in range(4))


def test_a_dataset_of_ones_own_is_relabelled():
    dataset = TensorDataset(torch.arange(8.0).view(8, 1, 1, 1), torch.arange(8) % 4)
    dataset.classes = list("abcd")
    found = splits(custom_data(dataset, dataset), "{a: null, b: d}")["val"]
    items = [found.samples[index] for index in range(len(found))]
    assert [(int(image), found.classes[label]) for image, label in items] == list(
        zip([1, 2, 3, 5, 6, 7], "dcddcd", strict=True)
    )


def test_a_run_equals_one_on_folders_sorted_by_hand_and_keeps_its_mapping():
    photo_folder("set", classes=COLOURS | {"St. Blue, 2": (0, 0, 255), "token": (9, 9, 9)})
    shutil.copytree("set", "clean", ignore=shutil.ignore_patterns("St.*", "token"))
    mapping = "data.classes={'St. Blue, 2': null, token: null}"
    train("data.root=set", mapping, "trainer.stop_after_steps=2", base=PHOTOS)
    assert "data.classes" in refused("resume", "outputs/run", "data.classes=null", "allow_changes=true")
    run = train("data.root=set", mapping, base=PHOTOS)
    assert "drops St. Blue, 2, token" in run.text
    assert_same_run(run, train("data.root=clean", base=PHOTOS, name="clean"))
    assert cli("eval", run.path, "--json").json["metrics"]["val/loss"] == run.summary["best"]["metrics"]["val/loss"]


@pytest.mark.charts
def test_a_file_gives_a_mapping_and_a_sweep_a_list_of_them():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\ndata:\n  classes: {0: even, 2: even, 3: null}\n")
    base = ("--config-dir", "conf", "experiment=mine", "logger=none", "model=mlp", "trainer.max_steps=1")
    cli(*base, "name=run")
    cli("rerun", "outputs/run", "name=again")
    cli("-m", *base, "data.classes=null,{1: null, 2: null}", "name=sweep")
    counts = {file.parts[1]: [] for file in Path().glob("outputs/**/meta.json")}
    for file in Path().glob("outputs/**/meta.json"):
        counts[file.parts[1]].append(json.loads(file.read_text())["data"]["classes"])
    assert {name: sorted(own) for name, own in counts.items()} == {"run": [8], "again": [8], "sweep": [8, 10]}


def test_typos_are_refused_and_merged_twins_are_not():
    base = ("check", *PHOTOS, f"data.root={photo_folder('set', classes=COLOURS | {'Red': (250, 0, 0)})}")
    assert "data.classes" in refused(*base)
    assert "Did you mean green?" in refused(*base, "data.classes={Red: red, gren: null}")
    assert "every class" in refused(*base, "data.classes={Red: null, red: null, green: null, blue: null}")
    assert cli(*base, "data.classes.Red=red", "--json").json["classes"] == ["blue", "green", "red"]


def test_a_reader_of_ones_own_keeps_its_classes_argument():
    Path("choosing.py").write_text(
        "from pathlib import Path\n"
        "def read(root, classes=('red', 'green')):\n"
        "    return {'train': [(file, name) for name in classes for file in Path(root, 'train', name).iterdir()]}\n"
    )
    base = ("check", "--json", *PHOTOS, f"data.root={photo_folder('set')}", "data._target_=choosing.read")
    assert cli(*base).json["classes"] == ["green", "red"]
    assert cli(*base, "+data.classes=[blue,red]").json["classes"] == ["blue", "red"]
