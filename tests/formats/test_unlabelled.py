"""Images that the labels say nothing about are not taken for empty ones, unless they are few or the user says so."""

import json
from pathlib import Path

import pytest

from support.data import picture, write_files
from support.labels import read, refusal

pytestmark = pytest.mark.quick

SET = Path("set")
XML = "<annotation><object><name>cat</name><bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object></annotation>"  # noqa: E501


def yolo(names, labelled):
    return {f"{name}.txt": "0 .5 .5 .2 .2" for name in labelled} | {"classes.txt": "cat"}


def coco(names, labelled):
    images = [{"id": name, "file_name": f"{name}.jpg"} for name in names]
    objects = [{"image_id": name, "category_id": 1, "bbox": [1, 2, 9, 9]} for name in labelled]
    return {"a.json": json.dumps({"images": images, "annotations": objects, "categories": [{"id": 1, "name": "cat"}]})}


def table(names, labelled):
    return {"boxes.csv": "\n".join(["file,label,xmin,ymin,xmax,ymax", *(f"{n}.jpg,cat,1,2,9,9" for n in labelled)])}


def voc(names, labelled):
    return {f"{name}.xml": XML for name in labelled}


def labelme(names, labelled):
    shapes = [{"label": "cat", "shape_type": "rectangle", "points": [[1, 2], [9, 9]]}]
    return {f"{name}.json": json.dumps({"shapes": shapes}) for name in labelled}


def made(labels, labelled, folder="train", total=20, ending=""):
    names = [f"i{number:02}{ending}" for number in range(total)]
    for seed, name in enumerate(names):
        picture(SET / folder / f"{name}.jpg", seed=seed)
    write_files({SET / folder / file: text for file, text in labels(names, names[:labelled]).items()})


def objects_in_each_image(*overrides, split="train"):
    return list(map(len, read(SET, *overrides).splits[split].labels()))


@pytest.mark.parametrize("labels", [yolo, coco, table])
def test_many_are_refused_until_the_user_says_what_they_mean(labels):
    made(labels, 2)
    message = refusal(SET, detecting=True)
    assert "18 of the 20" in message and "data.unlabelled=empty" in message and "data.unlabelled=skip" in message
    assert objects_in_each_image("data.unlabelled=skip") == [1, 1]
    for setting in ("empty", "usual"):
        assert objects_in_each_image(f"data.unlabelled={setting}") == [1, 1] + [0] * 18


@pytest.mark.parametrize("labels", [yolo, coco, table])
def test_a_few_are_empty_and_nothing_warns(labels):
    made(labels, 16)
    assert objects_in_each_image() == [1] * 16 + [0] * 4
    assert {problem.level for problem in read(SET).problems} == {"info"}


@pytest.mark.parametrize(("labels", "folder"), [(voc, "train"), (labelme, "train"), (table, ".")])
def test_formats_that_leave_them_out_take_them_only_when_asked(labels, folder):
    made(labels, 2, folder)
    assert objects_in_each_image() == objects_in_each_image("data.unlabelled=usual") == [1, 1]
    assert objects_in_each_image("data.unlabelled=empty") == [1, 1] + [0] * 18


def test_empty_label_files_say_that_there_is_no_object():
    made(yolo, 2)
    write_files({SET / f"train/i{number:02}.txt": "" for number in range(2, 20)})
    assert objects_in_each_image() == objects_in_each_image("data.unlabelled=skip") == [1, 1] + [0] * 18


@pytest.mark.parametrize("labels", [coco, table])
def test_roboflow_lists_empty_images_on_purpose(labels):
    made(labels, 2, ending="_jpg.rf.0f")
    assert objects_in_each_image() == [1, 1] + [0] * 18


def test_each_split_is_judged_alone_and_images_to_predict_are_no_obstacle():
    made(yolo, 40, total=40)
    made(yolo, 0, "test", total=6)
    made(yolo, 0, "samples", total=20)
    assert {name: len(split) for name, split in read(SET).splits.items()} == {"train": 40}
    made(yolo, 1, "val", total=6)
    assert "5 of the 6 val" in refusal(SET, detecting=True)


def test_an_empty_image_keeps_the_split_that_lists_it():
    made(voc, 2, "JPEGImages", total=4)
    write_files({"set/ImageSets/Main/train.txt": "i00\ni02", "set/ImageSets/Main/val.txt": "i01\ni03"})
    splits = read(SET, "data.unlabelled=empty").splits
    assert list(splits["val"].store.names) == ["JPEGImages/i01.jpg", "JPEGImages/i03.jpg"]


def test_an_image_of_the_validation_table_never_trains_as_an_empty_one():
    made(table, 2, ".", total=4)
    write_files({SET / "val.csv": table([], ["i03"])["boxes.csv"]})
    assert list(read(SET, "data.unlabelled=empty").splits["train"].store.names) == ["i00.jpg", "i01.jpg", "i02.jpg"]
