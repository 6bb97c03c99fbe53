"""One generated set reads the same in every format, at any size and whatever lies beside it."""

import ntpath
import os
import random
import re
import shutil
import sys
import unicodedata
from pathlib import Path

import pytest

from benchmarks import label_sets
from benchmarks.label_sets import CLASSES, OF_BOXES, OF_CLASSES, generated
from runner.errors import UserError
from support import cli, refused
from support.data import picture, write_files
from support.labels import read

SET = Path("set")
CLUTTER = {
    "README.txt": "Exported on a Tuesday\n",
    "LICENSE.md": "CC BY 4.0\n",
    ".DS_Store": "\0",
    "__MACOSX/._labels.csv": "\0",
    "sample_submission.csv": "id,label\n1,cat\n",
    "pom.xml": "<project/>",
    "package.json": '{"name": "viewer"}',
    "environment.yml": "name: vision\n",
    "venv/pyvenv.cfg": "",
    "venv/lib/labels.csv": "file,label\nchina.jpg,temple\n",
}


def samples_in(source):
    """Returns each image's split and labels, by the number that is written inside the image's file."""
    found = {}
    for name, split in source.splits.items():
        for index in range(len(split)):
            with split.store.file(index).open("rb") as stream:
                number = int(re.search(rb"number\0(\d+)(?s:.){16}\Z", stream.read()).group(1))
            if split.label_kind == "class":
                labels = split.classes[split.targets[index]]
            else:
                truth = split.annotations
                labels = [(truth.classes[truth.labels[r]], *truth.boxes[r].tolist()) for r in truth.objects(index)]
            assert found.setdefault(number, (name, labels)) == (name, labels)
    assert len(found) == sum(map(len, source.splits.values()))
    return found


def assert_reads(samples, write):
    source = read(SET, detecting=write in OF_BOXES)
    assert sorted(source.splits["train"].classes) == CLASSES
    assert samples_in(source) == {s.number: (s.split, s.boxes if write in OF_BOXES else s.label) for s in samples}


# All formats get their files from one listing, so a very large folder is tried on one of each family.
SIZES = [(write, *size) for write in (*OF_CLASSES, *OF_BOXES) for size in [(50, 1), (330, 330)]]
SIZES += [(write, 3300, 1) for write in (label_sets.table, label_sets.one_hot, label_sets.darknet, label_sets.labelme)]


@pytest.mark.parametrize(("write", "count", "folders"), SIZES)
def test_a_set_reads_the_same_at_any_size(write, count, folders):
    draw = random.Random(f"{count}{write.__name__}")
    write(SET, samples := generated(count, folders, seed=count))
    clutter = {name: text for name, text in CLUTTER.items() if draw.random() < 0.7 or name.startswith("venv")}
    for suffix, text in [("csv", "a,b\n1,2\n"), ("txt", ""), ("json", "{}"), ("xml", "<a/>"), ("yaml", "a: 1\n")]:
        clutter |= {f"0-notes-{index}.{suffix}": text for index in range(draw.randint(6, 9))}
    write_files({SET / name: text for name, text in clutter.items()})
    assert_reads(samples, write)


@pytest.mark.parametrize("write", [*OF_CLASSES[:5], *OF_BOXES])
def test_names_match_in_any_unicode_form(write):
    samples = [label_sets.Sample(**vars(s) | {"stem": s.stem.replace("/", "/é/")}) for s in generated(50, 25)]
    write(SET, samples)
    for file in list(SET.rglob("*.png")):  # as macOS stores them, while the labels stay composed
        os.renames(file, unicodedata.normalize("NFD", str(file)))
    assert_reads(samples, write)


@pytest.mark.parametrize("write", [*OF_CLASSES[:5], *OF_BOXES])
def test_names_keep_forward_slashes_on_windows(write, monkeypatch):
    """The readers get Windows' rules for paths, on a disk that takes either slash as Windows' does."""
    write(SET, samples := generated(50, 25))

    class WindowsPath:
        def __getattr__(self, name):
            if name in ("exists", "isfile", "isdir", "realpath"):
                return lambda path: getattr(os.path, name)(str(path).replace("\\", "/"))
            return getattr(ntpath, name)

    class Windows:
        path = WindowsPath()

        def __getattr__(self, name):
            return getattr(os, name)

    for name, module in list(sys.modules.items()):
        if name.startswith(("runner.formats.", "runner.data.listing")) and hasattr(module, "os"):
            monkeypatch.setattr(module, "os", Windows())
    assert_reads(samples, write)


@pytest.mark.parametrize("write", [label_sets.yolo, label_sets.darknet, label_sets.labelme, label_sets.table])
def test_the_root_alone_tells_clips_from_classes(write):
    write(SET, generated(50, 25))
    Path("set/data.yaml").unlink(missing_ok=True)
    report = cli("check", "data.root=set", "data.image_size=32", "data.batch_size=2", "logger=none", "--json").json
    assert [split["images"] for split in report["splits"].values()] == [46, 2, 2] and len(report["classes"]) == 3


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (label_sets.one_hot, "train/_classes.csv"),
        (label_sets.one_hot, "val/_classes.csv"),
        (label_sets.json_lines, "val/metadata.jsonl"),
        (label_sets.box_table, "val_labels.csv"),
        (label_sets.coco, "annotations/instances_val2017.json"),
    ],
)
def test_a_damaged_label_file_is_refused_and_not_passed_over(write, name):
    write(SET, generated(50))
    (SET / name).write_text("lost\n")
    with pytest.raises(UserError, match=re.escape(name)):
        read(SET, detecting=write in OF_BOXES)


@pytest.mark.parametrize(("write", "labels"), [(label_sets.one_hot, "*.csv"), (label_sets.labelme, "*.json")])
def test_validation_never_stands_in_for_training_images_that_lost_their_labels(write, labels):
    write(SET, generated(50))
    shutil.rmtree(SET / "test")
    for file in SET.glob(f"train/{labels}"):
        file.unlink()
    with pytest.raises(UserError, match="46 training image"):
        read(SET, detecting=write in OF_BOXES)


def test_a_list_for_validation_alone_leaves_the_other_images_to_training():
    label_sets.darknet(SET, generated(50))
    Path("set/train.txt").unlink()
    assert {name: len(split) for name, split in read(SET).splits.items()} == {"train": 46, "val": 2, "test": 2}


def test_folders_that_a_table_sorts_into_fewer_classes_are_in_doubt():
    label_sets.table(SET, [label_sets.Sample(**vars(s) | {"stem": f"day {s.stem}"}) for s in generated(50, 25)])
    with pytest.raises(UserError, match="data=csv"):
        read(SET, detecting=False)
    assert sorted(read(SET, "data=csv", detecting=False).splits["train"].classes) == CLASSES
    assert len(read(SET, "data.labels=single", detecting=False).splits["train"].classes) == 25


def test_a_root_that_does_not_exist_is_refused():
    picture("photos/cat/1.jpg")
    assert "photos?" in refused("data.root=phtos", "logger=none") and not Path("outputs").exists()
    assert "phtos" in refused("-m", "data.root=phtos", "seed=1,2", "logger=none")
