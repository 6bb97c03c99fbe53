import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner.data.datasets import View
from runner.data.preprocessing import Preprocessing
from runner.errors import UserError
from runner.formats.boxes.coco import coco
from runner.formats.builtin.shapes import shapes
from runner.tasks.detection.split import mirrored_keypoints
from support import TINY_DETECTOR, cli, refused, train
from support.data import coco_document, picture, write_coco

pytestmark = pytest.mark.quick


def read(root="set", iou_type="bbox", **keys):
    unset = dict.fromkeys(["train_annotations", "val_annotations", "test_annotations", "images", "keypoint_sigmas"])
    return coco(root, iou_type=iou_type, **unset | keys)


def training(split, augment):
    return split.dataset(
        View(
            Preprocessing("objects", 3, 96, max_size=200),
            training=True,
            augment=augment,
            flip=True,
            scale_range=(0.7, 1.3),
        )
    )


@pytest.mark.parametrize(
    "layout",
    [
        {"annotations/instances_train2017.json": "train2017", "annotations/instances_val2017.json": "val2017"},
        {"train/_annotations.coco.json": "train", "valid/_annotations.coco.json": "valid"},
        {
            "annotations/instances_Train.json": "images/Train",
            "annotations/instances_Validation.json": "images/Validation",
        },
        {"train/labels.json": "train/data", "validation/labels.json": "validation/data"},
        {"train.json": "images", "val.json": "images"},
        {"annotations/instances_default.json": "images/default"},
        {"result.json": "."},
    ],
)
def test_layouts(layout):
    for file, images in layout.items():  # every split has a 0.png of its own
        write_coco(Path("set", file), images=Path("set", images))
    Path("set/notes.json").write_text('{"version": 1}')
    assert [split.store.file(0) for split in read().splits.values()] == [
        Path("set", images, "0.png") for images in layout.values()
    ]


def test_an_ambiguous_folder_lists_the_candidates():
    for name in ("first", "second"):
        write_coco(f"set/{name}.json", images="set")
    with pytest.raises(UserError, match=r"(?s)first.json.*second.json.*data.train_annotations"):
        read()
    assert list(read(train_annotations="set/first.json").splits) == ["train"]


def test_foreign_paths_and_missing_sizes():
    document = coco_document()
    write_coco("set/train.json", document, "set/images")
    document["images"][0] = {"id": 0, "file_name": "D:\\work\\photos\\0.PNG"}
    document["images"][1]["file_name"] = "/data/local-files/?d=upload%2F1.png"
    write_coco("set/train.json", document)
    split = read().splits["train"]
    assert [split.store.file(i) for i in range(3)] == [
        Path(f"set/images/{i}.png") for i in range(3)
    ] and split.stated_size(0) == (64, 48)


def test_a_size_that_ignores_exif_names_the_file():
    write_coco("set/train.json", images="set")
    exif = Image.Exif()
    exif[274] = 6
    Image.open(picture("a.png", size=(64, 48))).save("set/1.png", "JPEG", exif=exif)
    assert "1.png is 48x64 pixels" in (text := refused("check", "data=coco", "data.root=set")) and "EXIF" in text


def test_categories_are_matched_by_name_across_splits():
    other = coco_document()
    swap = {0: 7, 7: 0, 90: 90}
    for record, key in [*((c, "id") for c in other["categories"]), *((a, "category_id") for a in other["annotations"])]:
        record[key] = swap[record[key]]
    write_coco("set/train.json", images="set")
    write_coco("set/val.json", other)
    first, second = read().splits.values()
    assert second.with_classes(first.classes, "val").labels() == first.labels()


@pytest.mark.parametrize("augment", ["none", "basic", "strong"])
def test_pixels_boxes_masks_and_keypoints_stay_in_step(augment):
    with_masks, with_points = (
        training(shapes(8, 0, 0, kind).splits["train"], augment) for kind in ("segm", "keypoints")
    )
    for seed in range(40):
        torch.manual_seed(seed)
        image, target = with_masks[seed % 8]
        torch.manual_seed(seed)
        points = with_points[seed % 8][1]["keypoints"]
        assert target["boxes"].shape == (len(points), 4) and target["masks"].shape[1:] == image.shape[1:]
        covered, brightness = target["masks"].any(0).bool(), image.float().mean(0)
        assert covered.sum() < 50 or brightness[covered].quantile(0.2) > brightness[~covered].quantile(0.8)
        for (x1, y1, x2, y2), mask, (top, left, right) in zip(target["boxes"], target["masks"], points, strict=True):
            ys, xs = np.nonzero(mask.numpy())
            assert (
                x2 > x1
                and y2 > y1
                and (
                    not len(xs)
                    or (xs.min() >= x1 - 2 and xs.max() <= x2 + 2 and ys.min() >= y1 - 2 and ys.max() <= y2 + 2)
                )
            )
            assert all(x1 <= x <= x2 and y1 <= y <= y2 for x, y, seen in (top, left, right) if seen)
            assert not (left[2] and right[2]) or left[0] < right[0]  # a flip swaps their names


def test_left_and_right_are_paired_by_name():
    assert mirrored_keypoints(
        ["nose", "left_eye", "right_eye", "L_ear", "R_ear", "legL1", "legR1", "LHip", "RHip"]
    ) == [0, 2, 1, 4, 3, 6, 5, 8, 7]
    assert mirrored_keypoints(["corner0", "corner1"]) is None and mirrored_keypoints(["left_eye", "nose"]) is None


def test_bad_boxes_crowds_and_empty_images_are_reported_and_train():
    document = coco_document(4)
    changes = [
        {"bbox": [5, 5, 0, 0]},
        {"bbox": [9, 9, -4, 5]},
        {"bbox": [60, 40, 30, 30]},
        {"bbox": [70, 5, 9, 9]},
        {"iscrowd": 1},
        {"iscrowd": 1},
    ]
    for record, change in zip(document["annotations"], changes, strict=False):
        record |= change
    write_coco("set/train.json", document, "set")
    write_coco("set/val.json", document)
    dataset = training(read().splits["train"], "none")
    assert [dataset[i][1]["boxes"].tolist() for i in range(3)] == [[], [[120, 80, 128, 96]], []]

    base = [one for one in TINY_DETECTOR if not one.endswith(("_images=8", "_images=3"))] + ["data.drop_leaks=false"]
    report = cli("check", *base, "data=coco", "data.root=set", "--json").json
    assert report["splits"]["train"] == {"images": 4, "annotations": 8}
    assert "dropped: annotation 0 (number 1), annotation 1" in report["problems"][0]["message"]
    run = train("data=coco", "data.root=set", "sampler=repeat_factor", "sampler.group_by_aspect=true", base=base)
    assert run.summary["status"] == "finished"
    found = cli("predict", run.path, "set/0.png", "--json").json[0]["detections"]
    assert found and {(one["label"], one["category_id"]) for one in found} <= {("cat", 0), ("dog", 7), ("émeu", 90)}


def test_a_file_from_elsewhere_takes_its_own_images_before_the_roots():
    write_coco("set/train.json", images="set/images")
    write_coco("other/labels.json", images="other/images")
    write_coco("bare/labels.json")
    assert read(val_annotations="other/labels.json").splits["val"].store.file(0) == Path("other/images/0.png")
    assert read(val_annotations="bare/labels.json").splits["val"].store.file(0) == Path("set/images/0.png")


def test_two_records_of_one_image():
    document = coco_document()
    write_coco("set/train.json", document, "set/images")
    document["images"][1]["file_name"] = "0.png"
    write_coco("set/train.json", document)
    assert "repeat a file under another id: 0.png" in read().problems[0].message
    document["images"][1]["file_name"] = "D:/batch_2/0.png"
    write_coco("set/train.json", document)
    with pytest.raises(UserError, match="both lead to"):
        read()


def test_a_lone_file_is_the_whole_set_and_a_tiny_set_gets_a_validation_image():
    document = coco_document(2)  # one image has the only dog, and the other the only emu
    write_coco("set/test_pets.json", document, "set")
    report = cli("check", *TINY_DETECTOR[5:], "data=coco", "data.root=set", "--json").json
    assert [split["images"] for split in report["used"].values()] == [1, 1]
    assert "only COCO file" in report["problems"][0]["message"]


def test_real_exports_that_have_images_are_ready_from_their_folder_alone(real_data):
    for name, case in json.loads((real_data / "coco-exports/expected.json").read_text()).items():
        if (case["image_root"] or "").startswith(name):
            root = f"data.root={real_data / 'coco-exports' / name}"
            report = cli("check", *TINY_DETECTOR[5:], "data=coco", root, "--json").json
            assert report["splits"] == {"train": {key: case[key] for key in ("images", "annotations")}}
