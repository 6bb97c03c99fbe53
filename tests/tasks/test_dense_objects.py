import json
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from runner.inference.load import open_trained
from support import TINY_DETECTOR, cli, train
from support.data import coco_document, own_results, write_coco
from support.formats import as_format_1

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
def test_perfect_boxes_score_one_unless_a_cap_is_set(evaluator):
    Path("found.json").write_text(json.dumps(own_results(forest())))
    command = ("score", write_coco("truth.json", forest()), "found.json", "--evaluator", evaluator, "--json")
    capped, lifted = cli(*command, "--max-detections", 100), cli(*command)
    assert "--max-detections=300" in capped.err and "Warning" not in lifted.err
    assert capped.json["metrics"]["AP"] == pytest.approx(72 / 101) and lifted.json["metrics"]["AP"] == pytest.approx(1)
    assert lifted.json["metrics"]["AR100"] == pytest.approx(100 / 140)


@pytest.mark.parametrize("kind", ["bbox", "segm", "keypoints"])
def test_a_cap_that_is_not_reached_changes_no_figure(kind):
    results = own_results(coco_document())[1:]
    results[0]["bbox"][0] += 4
    Path("found.json").write_text(json.dumps(results))
    command = ("score", write_coco("truth.json"), "found.json", "--iou-type", kind, "--json")
    assert cli(*command, "--max-detections", 150).json["metrics"] == pytest.approx(cli(*command).json["metrics"])


class Forester(torch.nn.Module):
    """Finds the trees of `forest(140)`, but for a limit such as torchvision's detectors have."""

    def __init__(self):
        super().__init__()
        self.weight, self.detections_per_img = torch.nn.Parameter(torch.ones(())), 100

    def forward(self, images, targets=None):
        boxes = torch.tensor([one["bbox"] for one in forest()["annotations"][:140]])[: self.detections_per_img].float()
        boxes[:, 2:] += boxes[:, :2]
        found = {"boxes": boxes, "scores": torch.ones(len(boxes)), "labels": torch.ones(len(boxes), dtype=torch.long)}
        return {"loss": self.weight**2} if targets else [found] * len(images)


@pytest.fixture
def base(monkeypatch):
    monkeypatch.setitem(sys.modules, "forests", sys.modules[__name__])
    write_coco("dense/labels.json", forest(), "dense")
    model = ("~model", "+model._target_=forests.Forester")
    sizes = ("data.image_size=200", "data.batch_size=1", "trainer.epochs=1")
    return ("logger=none", "data=coco", *model, *sizes, "task.pictures=0")


def test_the_cap_follows_the_data_in_training_and_in_eval(base):
    write_coco("sparse/labels.json", forest(100), "sparse", seed=5)

    def scored(run, *overrides):
        return cli("eval", run.path, "--trust", "--json", *overrides).json["metrics"]["val/bbox_AP"]

    dense, sparse = (train(f"data.root={name}", base=base, name=name) for name in ("dense", "sparse"))
    assert [run.checkpoint()["config"]["task"]["max_detections"] for run in (dense, sparse)] == [300, None]
    assert [*dense.column("val/bbox_AP"), scored(dense), scored(sparse, "data.root=dense")] == pytest.approx([1] * 3)
    assert scored(sparse, "data.root=dense", "task.max_detections=null") == pytest.approx(72 / 101)
    capped = train("data.root=dense", "task.max_detections=null", base=base, name="capped")
    assert capped.column("val/bbox_AP") == [scored(capped)] == pytest.approx([72 / 101])
    assert "task.max_detections=300" in capped.text and "task.max_detections=" not in dense.text


def test_a_subclass_gets_the_keys_that_its_constructor_lacks(base):
    def settings():
        task = open_trained(run.path, trust=True).task
        return task.max_detections, task.cross_fit_thresholds

    run = train("data.root=dense", "task._target_=support.extensions.Boxes", base=base)
    assert run.column("val/bbox_AP") == pytest.approx([1]) and settings() == (300, True)
    as_format_1(run.path, revision=1)
    checkpoint = run.checkpoint("best")
    named = {key: checkpoint["config"]["task"][key] for key in ("_target_", "iou_type", "evaluator", "pictures")}
    for stored in ({}, {"max_detections": None}):
        checkpoint["config"]["task"] = named | stored
        torch.save(checkpoint, run.path / "checkpoints/best.pt")
        assert settings() == (None, False)


def test_torchvisions_own_caps_are_lifted():
    write_coco("set/labels.json", forest(), "set")
    options = ("data.root=set", "data.batch_size=1", "data.image_size=200", "+model.options.box_nms_thresh=0.9")
    run = train(*options, "lr_scale=0.001", base=DETECTOR)
    assert len(cli("predict", run.path, "set/1.jpg", "--json").json[0]["detections"]) == 300


def test_small_boxes_get_a_tile_that_would_do():
    write_coco("set/labels.json", forest(3, 20, (4000, 3000)))
    for name in "12":
        Image.new("L", (4000, 3000), int(name)).save(f"set/{name}.jpg")
    command = ("check", *DETECTOR, "data.root=set", "data.image_size=320", "data.batch_size=1")
    text = cli(*command, "data.tile=none").text
    assert "at 2.1 px" in text and "data.tile=320 would make them 20 px" in text
