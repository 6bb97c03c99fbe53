from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import TINY, TINY_DETECTOR, cli, refused
from support.data import COLOURS, PHOTOS, photo_folder, tagged
from support.parts import own


def first_tile(file):
    return np.array(Image.open(file))[100:180, 60:140].mean(axis=(0, 1))


def test_each_class_has_its_own_images_and_batches_show_the_augmentation():
    base = (*PHOTOS, f"data.root={photo_folder('set')}")
    inverted = "data.transforms=[{_target_:torchvision.transforms.v2.RandomInvert,p:1}]"
    before = cli("check", *base, inverted, "--draw", "set/train/sheets", "--json").json
    for number, name in enumerate(sorted(COLOURS)):
        assert first_tile(f"set/train/sheets/class-{number}-{name}.drawn.jpg") == pytest.approx(COLOURS[name], abs=12)
    shown = 255 - first_tile("set/train/sheets/augmented-1.drawn.jpg")
    assert any(shown == pytest.approx(colour, abs=12) for colour in COLOURS.values())
    assert cli("check", *base, "--json").json["splits"] == before["splits"]  # the sheets are not taken for data


@pytest.mark.parametrize(
    "overrides",
    [
        (*TINY, "task.mixup_alpha=1"),
        (*TINY_DETECTOR, "model.detector=maskrcnn", "model.fpn_channels=8", "data.augment=strong"),
        (*TINY_DETECTOR, "model.detector=keypointrcnn"),
    ],
)
def test_drawing_leaves_the_step_as_it_was(overrides):
    report = cli("check", *overrides, "--draw", "out", "--json").json
    assert report["step"]["loss"] == cli("check", *overrides, "--json").json["step"]["loss"]
    assert sorted(report["drawn"]) == sorted(map(str, Path("out").absolute().iterdir()))
    assert len(list(Path("out").glob("class-*"))) == len(report["classes"]) < len(report["drawn"])


def test_each_arm_has_a_folder_and_own_data_is_refused():
    cli("check", "-m", *TINY, "data.augment=none,strong", "--draw", "out")
    assert sorted(folder.name for folder in Path("out").iterdir()) == ["data.augment=none", "data.augment=strong"]
    assert "--draw" in refused("check", *own(), "--draw", "out")


def test_each_of_several_labels_has_its_sheet():
    report = cli("check", *tagged(), "--draw", "out", "--json").json
    assert report["used"]["train"] == {"images": 24, "per_class": dict.fromkeys(sorted(COLOURS), 12)}
    for number, name in enumerate(sorted(COLOURS)):
        assert first_tile(f"out/class-{number}-{name}.drawn.jpg").argmax() == np.argmax(COLOURS[name])
