"""A right result is only information. What is probably wrong is refused, unless the user or a stored run allows it."""

import json
from pathlib import Path

import pytest

from runner.data.assembly import Splitting, assemble
from support import cli, refused, train
from support.data import PHOTOS, coco_document, photo_folder, picture, write_coco, write_files
from support.formats import as_format_1
from support.labels import read

TWINS = {"dog": (200, 30, 30), "Dog": (30, 30, 200)}


def levels(detecting=True):
    data = assemble(read("set", detecting=detecting), Splitting(0.5, None, allow_doubts=False))
    return {problem.level for problem in data.problems}


def edited_coco(edit):
    document = coco_document(6)
    write_coco("set/labels.json", document, "set")
    edit(document)
    Path("set/labels.json").write_text(json.dumps(document))


def flatten_boxes(count):
    return lambda document: [one.update(bbox=[4, 5, 0, 9]) for one in document["annotations"][:count]]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("edit", "is_refused"),
    [
        (flatten_boxes(4), False),
        (flatten_boxes(5), True),
        (lambda document: document["annotations"][0].update(bbox=[50, 5, 20, 9]), False),
        (lambda document: document["annotations"][0].update(attributes={"rotation": 30}), True),
        (lambda document: document["images"][1].update(file_name="0.png"), True),
        (lambda document: document["categories"][1].update(name="Cat"), True),
        (lambda document: document["categories"].append({"id": 5, "name": "Cat"}), False),
    ],
)
def test_repairs_of_boxes_are_information_and_doubts_are_errors(edit, is_refused):
    edited_coco(edit)
    assert levels() - {"info"} == ({"error"} if is_refused else set())


@pytest.mark.quick
def test_stray_files_are_information_and_classes_that_may_be_cameras_are_doubted():
    photo_folder("set")
    write_files({"set/train/red/notes.md": "", "set/train/empty/.keep": ""})
    picture("set/train/loose.jpg", seed=99), picture("set/extra/red/0.jpg", seed=98)
    assert levels(detecting=False) == {"info"}
    Path("set").rename("first")
    photo_folder("set", [("north", 2), ("south", 2)])
    assert "error" in levels(detecting=False)


def test_a_doubt_is_refused_before_training_but_a_stored_run_continues():
    base = (*PHOTOS, f"data.root={photo_folder('set', classes=TWINS)}", "data.resize=crop")
    text = refused(*base)
    assert "'Dog' and 'dog'" in text and "allow_doubts=true" in text
    run = train("allow_doubts=true", "trainer.stop_after_steps=1", base=base)
    as_format_1(run.path)
    assert "Warning" in run.text and "Warning" in cli("resume", run.path).text
    assert run.summary["status"] == "finished" and "Warning" in cli("eval", run.path).text


@pytest.mark.quick
@pytest.mark.parametrize("shared", [4, 5])
def test_many_of_roboflows_copies_across_the_users_splits_are_doubted(shared):
    for number in range(16):
        split, photograph = ("train", number) if number < 8 else ("val", number - 8 if number < 8 + shared else number)
        picture(f"set/{split}/{'ab'[number % 2]}/p{photograph}_jpg.rf.{number:032x}.jpg", seed=number)
    options = Splitting(0.5, None, near_copies=True, drop_leaks=True, allow_doubts=False)
    (problem,) = assemble(read("set", detecting=False), options).problems
    assert problem.level == ("error" if shared == 5 else "info")


@pytest.mark.quick
def test_half_of_a_small_split_without_labels_is_doubted():
    edited_coco(lambda document: document.update(annotations=document["annotations"][:6]))
    assert "error" in levels()
