import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from matplotlib.path import Path as Polygon
from PIL import Image, ImageDraw, ImageOps
from pycocotools.coco import COCO
from scipy import ndimage

import runner
from runner import components
from runner.coco import masks
from runner.formats.boxes.coco import coco
from runner.formats.boxes.labelme import labelme
from runner.formats.boxes.yolo import yolo
from runner.formats.recognition import formats_at
from runner.formats.writers.outlines import joined, outlines
from support import TINY_DETECTOR, cli, refused, train, trained
from support.data import picture, tagged, write_coco, write_files
from support.painted import CLASSES, THRESHOLD, finder, painted, save_painted  # noqa: F401

pytestmark = pytest.mark.quick
every_format = pytest.mark.parametrize("kind", ["yolo", "coco", "labelme"])

A = {"rectangle": [5, 7, 30, 20], "triangle": [60, 30, 36, 34]}
B = {"ellipse": [0, 0, 11, 50]}
ON_FILES = [line for line in TINY_DETECTOR if not line.startswith(("data=", "data.train", "data.val"))]
ON_FILES += ["data.near_copies=false", "trainer.max_steps=1"]


def yolo_labels(root):
    """Reads a set by Ultralytics' rules, as do the two below by those of their tools."""
    described = yaml.safe_load(Path(root, "data.yaml").read_text())
    assert Path(root, described["val"]).exists()
    for image in Path(root, described["train"]).resolve().rglob("*.[pj]*g"):
        label = Path("/labels/".join(str(image).rsplit("/images/", 1))).with_suffix(".txt")
        size, found = np.array(ImageOps.exif_transpose(Image.open(image)).size), {}
        for number, *values in map(str.split, label.read_text().splitlines()):
            centre, extent = np.array(values, float).reshape(2, 2) * size
            found[described["names"][int(number)]] = [*(centre - extent / 2), *extent]
        yield image, found


def coco_labels(root):
    (file,) = Path(root).glob("annotations/instances_*.json")
    read, base = COCO(file), Path(root, "images") if Path(root, "images").is_dir() else Path(root)
    assert 0 not in read.cats and len(read.anns) == len(read.dataset["annotations"])
    for record in read.imgs.values():
        image = base / record["file_name"]
        assert ImageOps.exif_transpose(Image.open(image)).size == (record["width"], record["height"])
        yield image, {read.cats[one["category_id"]]["name"]: one["bbox"] for one in read.imgToAnns[record["id"]]}


def labelme_labels(root):
    for file in Path(root).rglob("*.json"):
        document = json.loads(file.read_text())
        image, found = file.parent / document["imagePath"], {}
        assert document["imageData"] is None and image.with_suffix(".json") == file
        assert ImageOps.exif_transpose(Image.open(image)).size == (document["imageWidth"], document["imageHeight"])
        for shape in document["shapes"]:
            start, end = np.array(shape["points"])
            found[shape["label"]] = [*start, *(end - start)]
            assert shape["shape_type"] == "rectangle"
        yield image, found


def by_their_tool(kind, root):
    return rounded({"yolo": yolo_labels, "coco": coco_labels, "labelme": labelme_labels}[kind](root), root)


def read_back(root, iou_type="bbox"):
    """Returns the one split that the runner reads from the folder alone."""
    (reader,) = (one.file for one in formats_at(Path(root)) if one.file != "image_folder")
    read = {
        "yolo": lambda: yolo(root, None, iou_type),
        "coco": lambda: coco(root, None, None, None, None, None, iou_type),
        "labelme": lambda: labelme(root, iou_type),
    }
    source = read[reader]()
    assert [problem for problem in source.problems if problem.level != "info"] == []
    return source.splits["train"]


def by_the_runner(root):
    split = read_back(root)
    truth = split.annotations
    boxes = [
        {truth.classes[truth.labels[row]]: truth.boxes[row] for row in truth.objects(i)} for i in range(len(truth))
    ]
    return rounded(zip(map(split.store.file, range(len(split))), boxes, strict=True), root)


def rounded(labels, root):
    """Returns each image's boxes to a tenth of a pixel, by its name below any images/."""
    return {
        os.path.relpath(image, root).rpartition("images/")[2]: {c: np.round(box, 1).tolist() for c, box in own.items()}
        for image, own in labels
    }


def table(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and file.name != "unsure.csv"}


@every_format
@pytest.mark.parametrize("out", ["new", "other"])
def test_labels_are_read_back_by_their_tools_and_by_the_runner(finder, kind, out):  # noqa: F811
    save_painted("new/a.png", A | {"ellipse": [40, 3, 9, 9, THRESHOLD - 0.02]})
    save_painted("new/day 2/é/a.png", {"ellipse": [*B["ellipse"], THRESHOLD + 0.02]})
    (exif := Image.Exif())[274] = 6
    Image.fromarray(painted(A)).transpose(Image.Transpose.ROTATE_90).save("new/turned.png", exif=exif)
    empty = {save_painted(f"new/empty{index}.png", {}).name: {} for index in range(5)}
    write_files({"beside/data.yaml": "train: .\nnames: [unrelated]"})
    before = contents("new")
    assert "no split" not in cli("predict", finder(), "new", "--format", kind, "--out", out).err
    expected = {"a.png": A, "day 2/é/a.png": B, "turned.png": A} | empty
    assert by_their_tool(kind, out) == by_the_runner(out) == expected
    assert before.items() <= contents("new").items() and (out == "new" or before == contents("new"))
    assert all(Path(out, row["file"]).is_file() for row in table(f"{out}/unsure.csv"))


@every_format
def test_a_real_models_boxes_come_back_and_train_the_next_run(kind):
    run = runner.load(trained(base=TINY_DETECTOR, name="detector").path)
    for index in range(4):
        picture(f"new/{index}.jpg", (60 * index, 90, 200 - 50 * index), (200 + 31 * index, 150), seed=index)
    results = run.predict("new", format=kind, out="set", min_score=0)
    truth = read_back("set").annotations
    for index, result in enumerate(results):
        expected = sorted(result["detections"], key=lambda one: -one["score"])
        assert [truth.classes[truth.labels[row]] for row in truth.objects(index)] == [one["label"] for one in expected]
        assert expected and truth.boxes[truth.objects(index)] == pytest.approx(
            np.array([one["bbox"] for one in expected]), abs=0.02
        )
    assert cli("check", *ON_FILES, "data.root=set", "--json").json["classes"]


@every_format
@pytest.mark.parametrize("out", ["new", "other"])
def test_a_repeat_keeps_corrections_and_adds_only_the_new_images(finder, kind, out):  # noqa: F811
    command = ("predict", finder(), "new", "--format", kind, "--out", out)
    save_painted("new/deep/a.png", B)
    cli(*command)
    (label,) = (file for file in contents(out) if file.suffix in (".txt", ".json"))
    emptied = {"coco": {"annotations": []}, "labelme": {"shapes": []}}
    label.write_text("" if kind == "yolo" else json.dumps(json.loads(label.read_text()) | emptied[kind]))
    save_painted("new/b.png", A)
    cli(*command)
    assert by_their_tool(kind, out) == by_the_runner(out) == {"deep/a.png": {}, "b.png": A}
    before = contents(out)
    cli(*command, "--overwrite", "--min-score", 0.1)
    assert contents(out) == before


@every_format
def test_an_interrupted_command_leaves_a_set_that_a_repeat_completes(finder, kind, monkeypatch):  # noqa: F811
    command = ("predict", finder(), "new", "--format", kind, "--out", "set")
    expected = {
        save_painted(f"new/{x}.png", boxes).name: boxes for x in range(4) for boxes in [{"ellipse": [x, 1, 9, 9]}]
    }
    records, calls = components.Detection.prediction_records, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return records(*arguments)

    monkeypatch.setattr(components.Detection, "prediction_records", interrupted)
    cli(*command, code=130)
    assert by_the_runner("set") == {name: expected[name] for name in ("0.png", "1.png")}
    cli(*command)
    assert by_their_tool(kind, "set") == expected and len(table("set/unsure.csv")) == 4


@every_format
def test_images_of_one_name_keep_their_own_labels(finder, kind):  # noqa: F811
    run = finder()
    save_painted("day1/a.png", A), save_painted("day1/a.jpg", B), save_painted("day2/a.png", {"ellipse": [1, 2, 3, 4]})
    for folder in ("day1", "day2", "day2", "day1"):
        cli("predict", run, folder, "--format", kind, "--out", "set")
    assert by_their_tool(kind, "set") == {"a.jpg": B, "a-2.png": A, "a-3.png": {"ellipse": [1, 2, 3, 4]}}
    if kind == "coco":
        cli("predict", run, "day1", "--format", kind, "--out", "day1")
        assert by_the_runner("day1") == {"a.jpg": B, "a.png": A}
    else:
        assert "a.jpg" in refused("predict", run, "day1/a.png", "--format", kind, "--out", "day1")
        assert len(os.listdir("day1")) == 2


NAMES = "names: [triangle, other, ellipse, rectangle]"
OLD = {"other": [24, 16, 48, 32]}


@pytest.mark.parametrize(
    ("given", "out"),
    [("set", "set"), ("set/train/images",) * 2, ("set/train/images", "set/train/labels"), ("new", "set")],
)
def test_a_yolo_set_keeps_its_numbers_its_layout_and_its_labels(finder, given, out):  # noqa: F811
    write_files({"set/data.yaml": f"train: train/images\nval: valid/images\n{NAMES}"})
    for split, boxes in [("valid", B), ("train", B | A)]:
        save_painted(f"set/{split}/images/old.png", boxes)
        write_files({f"set/{split}/labels/old.txt": "1 .5 .5 .5 .5"})
    save_painted("new/a.png" if given == "new" else "set/train/images/a.png", A)
    before = contents("set")
    cli("predict", finder(), given, "--format", "yolo", "--out", out)
    assert by_their_tool("yolo", "set") == by_the_runner("set") == {"old.png": OLD, "a.png": A}
    assert before.items() <= contents("set").items()
    assert table(f"{out}/unsure.csv")[-1]["status"] == ("predicted" if given == "new" else "existing")


def test_yolo_labels_for_a_folder_named_images(finder):  # noqa: F811
    save_painted("set/images/a.png", A)
    cli("predict", finder(), "set/images", "--format", "yolo", "--out", "set/labels")
    assert by_their_tool("yolo", "set/labels") == by_the_runner("set/labels") == by_the_runner("set") == {"a.png": A}
    save_painted("alone/images/a.png", A)
    assert "Ultralytics" in cli("predict", finder(), "alone/images", "--format", "yolo", "--out", "alone/images").err
    assert by_the_runner("alone/images") == {"a.png": A}


def test_a_list_of_classes_that_does_not_fit_is_refused(finder):  # noqa: F811
    command = ("predict", finder(), "new", "--format", "yolo", "--out", "new")
    save_painted("new/a.png", A), save_painted("new/old.png", B)
    write_files({"new/old.txt": "3 .5 .5 .5 .5"})
    assert "classes.txt" in refused(*command)
    write_files({"new/old.txt": "1 .5 .5 .5 .5"})  # The run has a class 1, but nothing says that this is it.
    assert "classes.txt" in refused(*command) and not Path("new/data.yaml").exists()
    write_files({"new/old.txt": "3 .5 .5 .5 .5"})
    write_files({"new/classes.txt": "triangle\nrectangle\nx\nother\n"})
    assert "lacks ellipse" in refused(*command) and not Path("new/a.txt").exists()
    write_files({"new/classes.txt": "triangle\nrectangle\nx\nother\nellipse"})
    cli(*command)
    assert by_the_runner("new") == {"a.png": A, "old.png": OLD}
    assert "YOLO" in refused("predict", finder(), "new", "--format", "coco", "--out", "new")


@pytest.mark.parametrize("named_by", ["data.classes={0: rectangle, 1: ellipse, 2: triangle}", "data.root=set.yaml"])
def test_labels_without_a_list_are_added_to_by_a_run_that_was_trained_on_them(finder, named_by):  # noqa: F811
    write_files({"set.yaml": "train: set\nval: set\nnames: [rectangle, ellipse, triangle]"})
    for index in range(6):
        save_painted(f"set/{index}.png", {"ellipse": [index, 0, 4, 4]})
        write_files({f"set/{index}.txt": f"{index % 3} .5 .5 .5 .5"})
    run = train("data=yolo", named_by, *([] if "root" in named_by else ["data.root=set"]), base=ON_FILES)
    finder()
    cli("predict", run.path, save_painted("new/b.png", B), "--format", "yolo", "--out", "set", "--min-score", 0.5)
    assert Path("set/b.txt").read_text().split()[0] == "1"
    assert list(by_the_runner("set")["b.png"]) == ["ellipse" if "root" in named_by else "1"]


@every_format
def test_new_labels_take_the_sets_spelling_of_a_class(finder, kind):  # noqa: F811
    save_painted("set/old.png", A)
    cli("predict", finder(), "set", "--format", kind, "--out", "set")
    for file in [*Path("set").rglob("*.json"), *Path("set").glob("*.yaml")]:
        file.write_text(file.read_text().replace("triangle", "Tri_Angle"))
    cli("predict", finder(), save_painted("a.png", A), "--format", kind, "--out", "set")
    boxes = {"rectangle": A["rectangle"], "Tri_Angle": A["triangle"]}
    assert by_their_tool(kind, "set") == {"old.png": boxes, "a.png": boxes}


def test_a_coco_file_keeps_its_ids_and_all_that_it_holds(finder):  # noqa: F811
    old = {
        "info": {"by": "me"},
        "images": [{"id": "7", "file_name": "old.png", "width": 96, "height": 64}],
        "annotations": [{"id": 40, "image_id": "7", "category_id": 1, "bbox": OLD["other"], "attributes": {"a": 1}}],
        "categories": [{"id": 1, "name": "other"}, {"id": 2, "name": "triangle"}],
    }
    write_files({"set/labels.json": json.dumps(old)})
    save_painted("set/images/old.png", B), save_painted("set/more/a.png", A), save_painted("new/b.png", B)
    cli("predict", finder(), "set", "new", "--format", "coco", "--out", "set")
    assert by_the_runner("set") == {"old.png": OLD, "more/a.png": A, "b.png": B}
    new = json.loads(Path("set/labels.json").read_text())
    assert new["info"] == old["info"] and all(new[key][: len(old[key])] == old[key] for key in list(old)[1:])
    assert [one["id"] for one in new["annotations"]] == [40, 41, 42, 43]
    assert "--overwrite" in refused("predict", finder(), "new", "--out", "set/labels.json")


def test_the_coco_file_of_a_run_is_never_changed():
    write_coco("set/labels.json", images="set")
    run = train("data=coco", "data.root=set", base=ON_FILES)
    before = contents("set")
    cli("predict", run.path, "set", "--format", "coco", "--out", "set")
    assert "never" in refused("predict", run.path, picture("a.jpg"), "--format", "coco", "--out", "set", "--overwrite")
    assert contents("set") == before


def test_new_images_in_a_runs_own_yolo_set_are_labelled(finder):  # noqa: F811
    for index in range(3):
        save_painted(f"set/{index}.png", A | {"ellipse": [index, 0, 4, 4]})
    cli("predict", finder(), "set", "--format", "yolo", "--out", "set")
    run = train("data=yolo", "data.root=set", base=ON_FILES)
    for index in range(5):  # With so many unlabelled images, the run's reader now refuses the set.
        save_painted(f"set/new{index}.png", B)
    cli("predict", run.path, "set", "--format", "yolo", "--out", "set", "--min-score", 0.5)
    assert by_the_runner("set")["new4.png"] == B and len(table("set/unsure.csv")) == 8


@every_format
def test_masks_come_back_with_their_holes_and_parts(finder, kind):  # noqa: F811
    ImageDraw.Draw(image := Image.new("RGB", (96, 64))).ellipse([8, 6, 60, 56], outline="lime", width=12)
    image.paste("lime", (75, 10, 96, 30))
    runner.load(finder("maskrcnn")).predict(image, format=kind, out="set")
    truth, right = read_back("set", "segm").annotations, np.array(image)[..., 1] > 0
    mask = masks.decode(masks.to_rle(truth.segmentation(0), 96, 64)) > 0
    assert len(truth.boxes) == 1 and truth.boxes[0] == pytest.approx([8, 6, 88, 51], abs=0.7)
    assert (mask & right).sum() / (mask | right).sum() > (0.999 if kind == "coco" else 0.96)


def test_an_outline_stays_within_a_pixel_of_any_mask():
    random, centres = np.random.RandomState(0), np.indices((30, 20)).reshape(2, -1).T + 0.5
    for blur in np.linspace(0, 3, 30):
        mask = ndimage.gaussian_filter(random.randn(20, 30), blur) > 0
        points = joined(outlines({"segmentation": masks.encode(mask), "bbox": [0, 0, 1, 1]}))
        inside = Polygon([*points, points[0]]).contains_points(centres + np.array([1e-3, 1e-4])).reshape(30, 20).T
        assert (inside >= ndimage.binary_erosion(mask)).all() and (inside <= ndimage.binary_dilation(mask)).all()


@every_format
def test_only_visible_keypoints_become_labels(finder, kind):  # noqa: F811
    save_painted("new/a.png", {"rectangle": [10, 20, 30, 40]})
    cli("predict", finder("keypointrcnn"), "new", "--format", kind, "--out", "new")
    truth = read_back("new", "keypoints").annotations
    assert truth.keypoint_names == ["top", "left", "right"] and truth.boxes[0] == pytest.approx([10, 20, 30, 40], 1e-4)
    assert truth.keypoints[0] == pytest.approx(np.array([[25, 40, 2], [0, 0, 0], [0, 0, 0]]), abs=0.01)


def test_a_pose_set_takes_its_own_keypoints_or_none(finder):  # noqa: F811
    save_painted("set/a.png", A)
    write_files({"set/data.yaml": f"train: .\nval: .\n{NAMES}\nkpt_shape: [2, 2]"})
    assert "keypoints" in refused("predict", finder("keypointrcnn"), "set", "--format", "yolo", "--out", "set")
    cli("predict", finder(), "set", "--format", "yolo", "--out", "set")
    assert (
        by_the_runner("set") == {"a.png": A} and not read_back("set", "keypoints").annotations.keypoints[..., 2].any()
    )
    assert {len(line.split()) for line in Path("set/a.txt").read_text().splitlines()} == {9}


def test_a_detectors_images_are_ranked_by_the_mistakes_that_it_expects(finder):  # noqa: F811
    scores = {"none": [], "sure": [1.0], "faint": [0.4], "close": [0.6], "three": [0.8, 0.8, 0.8]}
    for name, own in scores.items():
        save_painted(
            f"new/{name}.png", {label: [0, 0, 9, 9, score] for label, score in zip(CLASSES, own, strict=False)}
        )
    cli("predict", finder(), "new", "--unsure", "unsure.csv")
    rows = table("unsure.csv")
    assert [Path(row["file"]).stem for row in rows] == ["three", "close", "faint", "none", "sure"]
    assert [float(row["uncertainty"]) for row in rows] == pytest.approx([0.75, 0.5, 1 / 3, 0, 0], abs=1e-4)
    cli("predict", finder(), "new", "--unsure", "unsure.csv", "--min-score", 0.8)  # What it drops still counts.
    assert [float(row["uncertainty"]) for row in table("unsure.csv")] == pytest.approx(
        [1.5, 0.375, 0.25, 0, 0], abs=1e-4
    )


def test_classifiers_rank_their_images_and_write_no_boxes():
    single, multiple = trained().path, train("trainer.max_steps=2", base=tagged(), name="tags").path
    shutil.copytree("set", "new", ignore=shutil.ignore_patterns("??.png", "*.csv"))
    mistakes = {
        single: lambda one: 1 - one["score"],
        multiple: lambda one: sum(min(score, 1 - score) for score in one["scores"].values()),
    }
    for run, expected in mistakes.items():
        results = runner.load(run).predict("new", unsure="unsure.csv", min_score=0.5)
        rows = table("unsure.csv")
        assert [row["file"] for row in rows] == [one["file"] for one in sorted(results, key=expected, reverse=True)]
        assert float(rows[0]["uncertainty"]) == pytest.approx(max(map(expected, results)), abs=1e-6)
        assert "--out labels.csv" in refused("predict", run, "new", "--format", "yolo", "--out", "labels")
    assert "--out DIR" in refused("predict", single, "new", "--format", "coco", "--out", "a.json")
    assert "--format" in refused("predict", single, "new", "--out", "labels") and not Path("labels").exists()
