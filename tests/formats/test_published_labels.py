"""Real sets in other formats, and real sets rewritten in them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from support import TINY_DETECTOR, train
from support.labels import WRITERS, boxes_of, folder_as_parquet, folder_as_tars, read

SETS = """yolo-roboflow-colonies yolo-zip-squirrels yolo-cvat-list yolo-cvat-pose darknet-yolo-mark darknet-cvat
voc-devkit-bccd voc-labelimg-nuts voc-roboflow labelme-nuts csv-roboflow-tf-buses csv-boxes-bccd csv-boxes-deepforest
hf-imagefolder-boxes csv-roboflow-onehot-eggs csv-multilabel-datumaro webdataset-digits"""
MODELS = {"keypoints": ["model=keypointrcnn_resnet18"], "instance masks": ["model=maskrcnn_resnet18"]}


@pytest.mark.parametrize("name", SETS.split())
def test_a_published_set(real_data, name):
    expected = json.loads((real_data / "label-formats/expected.json").read_text())[name]
    detecting = "classification" not in expected["task"]
    source = read(real_data / "label-formats" / name, *MODELS.get(expected["task"], ()), detecting=detecting)
    assert list(source.splits) == list(expected["splits"]) and source.splits["train"].classes == expected["classes"]
    for part, split in source.splits.items():
        right = expected["splits"][part]
        assert source.counts[part] == {"images": right["images"], "annotations": right["objects"] or right["labels"]}
        lost = Counter(right["per_class"]) - Counter(dict(zip(split.classes, split.class_counts(), strict=True)))
        assert lost.total() == right.get("zero_size_objects", 0)
    split, first = source.splits["train"], expected["first_image"]
    index = min(range(len(split)), key=lambda index: split.store.names[index])
    assert first["file"].endswith(split.store.names[index])
    if not detecting:
        labels = split.labels()[index]
        assert [split.classes[one] for one in (labels if split.label_kind == "tags" else [labels])] == first["labels"]
        return
    truth = split.annotations
    assert truth.sizes[index].tolist() == first["size"]
    for row, right in zip(truth.objects(index), first["objects"], strict=True):
        assert split.classes[truth.labels[row]] == right["class"]
        assert truth.boxes[row].tolist() == pytest.approx(right["bbox"], abs=1e-3)
        if "keypoints" in right:
            assert truth.keypoints[row].ravel().tolist() == pytest.approx(right["keypoints"], abs=1e-3)
        if "polygon_points" in right:
            assert len(truth.segmentation(row)[0]) == 2 * right["polygon_points"]


def test_bccd_in_every_format_gives_the_same_boxes_and_losses(real_data):
    images = {}
    Path("coco").mkdir()
    Path("coco/images").symlink_to(real_data / "bccd/images")
    for file in (real_data / "bccd").rglob("*.json"):
        document, split = json.loads(file.read_text()), next(s for s in ("train", "val", "test") if s in file.name)
        names = {one["id"]: one["name"] for one in document["categories"]}
        # A format that lists no classes sorts them, and the order of classes decides their first weights.
        ids = {old: sorted(names.values()).index(name) for old, name in names.items()}
        renumbered = {
            "categories": [{"id": ids[old], "name": name} for old, name in names.items()],
            "annotations": [one | {"category_id": ids[one["category_id"]]} for one in document["annotations"]],
        }
        Path("coco", file.name).write_text(json.dumps(document | renumbered))
        images[split] = [
            (
                real_data / "bccd/images" / image["file_name"],
                image["width"],
                image["height"],
                [
                    (names[a["category_id"]], *a["bbox"])
                    for a in document["annotations"]
                    if a["image_id"] == image["id"]
                ],
            )
            for image in document["images"]
        ]
    base = [line for line in TINY_DETECTOR if not line.startswith(("data=", "data.train_", "data.val_"))]
    base += ["data=coco", "trainer.log_every_steps=1", "trainer.stop_after_steps=2"]
    boxes, in_coco = boxes_of(read(real_data / "bccd")), read("coco").splits
    for write in WRITERS:
        write(root := Path(write.__name__), images, sorted(names.values()))
        source = read(root)
        assert boxes_of(source) == boxes
        for name, split in source.splits.items():  # A run depends on the order of the images and objects too.
            assert split.store.digest() == in_coco[name].store.digest() and split.labels() == in_coco[name].labels()
    losses = [train(f"data.root={root}", base=base, name=root).column("train/loss") for root in ("coco", "write_yolo")]
    assert len(losses[0]) == 2 and losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_flowers_packed_in_every_way_has_the_same_fingerprints(real_data):
    def fingerprints(root):
        return {name: split.fingerprint() for name, split in read(root, detecting=False).splits.items()}

    folder = real_data / "flowers"
    shutil.make_archive("flowers", "zip", folder.parent, folder.name)
    folder_as_tars(folder, Path("tars"))
    folder_as_parquet(folder, Path("parquet"))
    assert fingerprints("flowers.zip") == fingerprints("tars") == fingerprints("parquet") == fingerprints(folder)
