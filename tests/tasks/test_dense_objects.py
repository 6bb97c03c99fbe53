import json
from pathlib import Path

import pytest
from PIL import Image

from support import TINY_DETECTOR, cli, train
from support.data import coco_document, own_results, write_coco

DETECTOR = (
    *(line for line in TINY_DETECTOR if not line.startswith(("data=", "data.train_", "data.val_"))),
    "data=coco",
)


def forest(trees=140, side=6, size=(200, 200)):
    boxes = [[tree % 20 * 10, tree // 20 * 10, side, side] for tree in range(trees)]
    return {
        "images": [{"id": id, "file_name": f"{id}.jpg", "width": size[0], "height": size[1]} for id in (1, 2)],
        "annotations": [
            {"id": id * 1000 + tree, "image_id": id, "category_id": 1, "bbox": box}
            for id in (1, 2)
            for tree, box in enumerate(boxes)
        ],
        "categories": [{"id": 1, "name": "tree"}],
    }


@pytest.mark.parametrize("evaluator", ["pycocotools", "hotcoco"])
def test_perfect_boxes_score_one_once_the_cap_is_lifted(evaluator):
    Path("found.json").write_text(json.dumps(own_results(forest())))
    command = ("score", write_coco("truth.json", forest()), "found.json", "--evaluator", evaluator, "--json")
    capped, lifted = cli(*command), cli(*command, "--max-detections", 200)
    assert "--max-detections 300" in capped.err and "Warning" not in lifted.err
    assert capped.json["metrics"]["AP"] == pytest.approx(72 / 101) and lifted.json["metrics"]["AP"] == pytest.approx(1)
    assert lifted.json["metrics"]["AR100"] == pytest.approx(100 / 140)


@pytest.mark.parametrize("kind", ["bbox", "segm", "keypoints"])
def test_a_cap_that_is_not_reached_changes_no_figure(kind):
    results = own_results(coco_document())[1:]
    results[0]["bbox"][0] += 4
    Path("found.json").write_text(json.dumps(results))
    command = ("score", write_coco("truth.json"), "found.json", "--iou-type", kind, "--json")
    assert cli(*command, "--max-detections", 150).json["metrics"] == pytest.approx(cli(*command).json["metrics"])


def test_one_key_lifts_the_models_caps_too():
    write_coco("set/labels.json", forest(), "set")
    options = ("data.root=set", "data.batch_size=1", "data.image_size=200", "+model.options.box_nms_thresh=0.9")
    assert "task.max_detections=300" in cli("check", *DETECTOR, *options).text
    run = train(*options, "task.max_detections=200", "lr_scale=0.001", base=DETECTOR)
    assert "max_detections" not in run.text
    assert len(cli("predict", run.path, "set/1.jpg", "--json").json[0]["detections"]) == 200


def test_small_boxes_get_a_size_that_would_do():
    write_coco("set/labels.json", forest(3, 20, (4000, 3000)))
    for name in "12":
        Image.new("L", (4000, 3000), int(name)).save(f"set/{name}.jpg")
    text = cli("check", *DETECTOR, "data.root=set", "data.image_size=320", "data.batch_size=1").text
    assert "under 2.1 px" in text and "data.image_size=2400" in text
