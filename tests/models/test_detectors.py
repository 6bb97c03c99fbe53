import copy
import math
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torchvision import models, ops

import runner
from runner.coco import scoring
from runner.coco.reading import parse_coco
from runner.models.detectors import backbone_detector, torchvision_detector
from runner.models.geometry import keep_geometry_in_fp32
from runner.models.weights import load_weights, take_origin
from runner.tasks.detection.task import Detection
from runner.training.precision import Precision
from support import TINY_DETECTOR, train


class PerfectHead(nn.Module):
    """Gives, in autocast's dtype as a convolution would, the outputs that decode to the true boxes."""

    def __init__(self, model, boxes):
        super().__init__()
        with torch.no_grad():
            images, _ = model.transform([torch.zeros(3, 800, 800)])
            anchors = model.anchor_generator(images, list(model.backbone(images.tensors).values()))[0]
        best = ops.box_iou(boxes, anchors).argmax(1)
        self.logits, self.deltas = torch.full((1, len(anchors), 2), -20.0), torch.zeros(1, len(anchors), 4)
        self.logits[0, best, 1], self.deltas[0, best] = 20, model.box_coder.encode_single(boxes, anchors[best])

    def forward(self, features):
        return {"cls_logits": self.logits.to(features[0].dtype), "bbox_regression": self.deltas.to(features[0].dtype)}


@pytest.mark.parametrize(("amp", "plain_limit"), [("bf16", 0.9), ("fp16", 0.9999)])
def test_perfect_head_outputs_score_one_only_with_fp32_geometry(amp, plain_limit):
    random = np.random.RandomState(0)
    boxes = [
        [*(np.array([x, y]) + random.uniform(0, 15, 2)), *random.uniform(14, 40, 2)]
        for x in range(10, 750, 80)
        for y in range(10, 750, 80)
    ]
    document = {
        "images": [{"id": 1}],
        "categories": [{"id": 1}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": b} for b in boxes],
    }
    precision = Precision(amp, torch.device("cpu"))

    def average_precision(protect):
        model = backbone_detector("retinanet", "test_resnet", False, 8, 8, 8, {}, 1, 0).eval()
        model.head = PerfectHead(model, ops.box_convert(torch.tensor(boxes).float(), "xywh", "xyxy"))
        if protect:
            keep_geometry_in_fp32(model)
        with torch.no_grad(), precision.kernels(), precision.autocast():
            (found,) = Detection("bbox", "auto", 0).predict(
                model, ([torch.zeros(3, 800, 800)], [{"index": 0, "size": (800, 800)}])
            )
        return scoring.score(parse_coco(document, "boxes").annotations, found, "bbox").figures["AP"]

    assert average_precision(protect=True) == pytest.approx(1, abs=1e-12)
    assert average_precision(protect=False) < plain_limit


@pytest.mark.parametrize("amp", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("detector", ["fasterrcnn", "retinanet", "fcos", "maskrcnn", "keypointrcnn"])
def test_every_detector_steps_and_evaluates_with_empty_images(detector, amp):
    # The eighth image is empty, so one micro-batch has no object at all.
    overrides = (
        f"trainer.amp={amp}",
        f"trainer.eval_amp={amp}",
        "trainer.initial_loss_scale=8",
        "data.augment=strong",
        "data.batch_size=4",
        "trainer.accumulate=4",
    )
    run = train(f"model.detector={detector}", *overrides, base=TINY_DETECTOR)
    row = run.rows[-1]
    parts = [value for name, value in row.items() if name.startswith("train/loss_") and name != "train/loss_scale"]
    assert len(parts) >= 2 and sum(parts) == pytest.approx(row["train/loss"]) and math.isfinite(row["train/grad_norm"])
    kind = {"maskrcnn": "segm", "keypointrcnn": "keypoints"}.get(detector, "bbox")
    assert run.summary["best"]["metric"] == f"val/{kind}_AP" and 0 <= row[f"val/{kind}_AP"] <= 1
    assert any(name.startswith("val/bbox_AP/") for name in row) and len(list(run.path.glob("pictures/*.jpg"))) == 3


@pytest.mark.parametrize("name", ["fasterrcnn_resnet18", "keypointrcnn_resnet18"])
def test_two_stage_geometry_is_fp32_and_convolutions_are_not(name):
    model = backbone_detector(
        name.partition("_")[0], "test_resnet", False, 8, 8, 8, {"box_detections_per_img": 2}, 2, 3
    ).eval()
    keep_geometry_in_fp32(model)
    seen = {}
    model.rpn.head.cls_logits.register_forward_hook(lambda m, i, o: seen.update(convolution=o.dtype))
    model.rpn.anchor_generator.register_forward_hook(lambda m, i, o: seen.update(anchors=o[0].dtype))
    model.rpn.register_forward_hook(lambda m, i, o: seen.update(proposals=o[0][0].dtype))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        (output,) = model([torch.rand(3, 64, 64)])
    assert seen == {"convolution": torch.bfloat16, "anchors": torch.float32, "proposals": torch.float32}
    assert {value.dtype for key, value in output.items() if key != "labels"} == {torch.float32}


@pytest.mark.parametrize("autocast", [False, True])
def test_a_box_moves_to_the_mean_of_its_own_class_s_close_candidates(autocast):
    heads = copy.deepcopy(backbone_detector("fasterrcnn", "test_resnet", False, 8, 8, 8, {}, 2, 0, 0.6)).roi_heads
    # The second and third have IoUs of 0.8 and 0.55 with the first. The last is close too, but of the other class.
    proposals = torch.tensor([[0.0, 0, 100, 100], [0, 0, 100, 80], [0, 0, 100, 55], [0, 0, 90, 100]]) + 701
    chances = torch.tensor([[0.1, 0.9, 0], [0.4, 0.6, 0], [0.2, 0.8, 0], [0.3, 0, 0.7]])
    with torch.autocast("cpu", enabled=autocast):
        boxes, scores, labels = heads.postprocess_detections(
            chances.log().repeat(2, 1), torch.zeros(8, 12), [proposals, proposals - 701], [(900, 900)] * 2
        )
    bottom = (0.9 * 0.4 * 100 + 0.6 * 0.2 * 80) / (0.9 * 0.4 + 0.6 * 0.2)
    expected = torch.tensor([[0, 0, 100, bottom], [0, 0, 90, 100]])
    torch.testing.assert_close(boxes, [expected + 701, expected])
    assert (scores[0].tolist(), labels[0].tolist()) == (pytest.approx([0.9, 0.7]), [1, 2])


@pytest.mark.parametrize("backbone", ["test_vit", "swin_tiny_patch4_window7_224", "test_efficientnet"])
def test_other_kinds_of_backbone(backbone):
    model = backbone_detector("fcos", backbone, False, 32, 8, 8, {}, 2, 0)
    assert [f.shape[2:] for f in model.backbone(torch.rand(1, 3, 96, 128)).values()][:3] == [(12, 16), (6, 8), (3, 4)]


@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_resnet50_fpn"])
@pytest.mark.usefixtures("shallow_resnets")
def test_a_pretrained_architecture_is_rebuilt_without_a_download(name, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "hub")
    model = torchvision_detector(name, True, {}, 90, 0)
    assert not Path("hub").exists()

    published, cached = models.get_model_weights(name).DEFAULT, Path("hub/hub/checkpoints")
    cached.mkdir(parents=True)
    torch.save(torchvision_detector(name, True, {}, 90, 0).state_dict(), cached / Path(published.url).name)
    reference = models.get_model(name, weights=published)
    assert repr(model) == repr(reference)  # FrozenBatchNorm's eps is in it
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in reference.parameters()]
    load_weights(model, take_origin(model).weights.download(), name)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", ["fasterrcnn_mobilenet_v3_large_fpn", "fasterrcnn_resnet50_fpn_v2"])
@pytest.mark.usefixtures("shallow_resnets")
def test_pooling_strides_are_those_that_torchvision_finds_on_an_unpadded_image(name):
    ours, reference = (
        torchvision_detector(name, False, {}, 1, 0).roi_heads.box_roi_pool,
        models.get_model(name, weights_backbone=None),
    )
    theirs = reference.roi_heads.box_roi_pool
    theirs(reference.backbone(torch.zeros(2, 3, 128, 128)), [torch.zeros(0, 4)] * 2, [(128, 128)] * 2)
    assert (ours.scales, vars(ours.map_levels)) == (theirs.scales, vars(theirs.map_levels))


def test_coco_weights_get_a_new_head(monkeypatch):
    name = "ssdlite320_mobilenet_v3_large"
    monkeypatch.setenv("TORCH_HOME", "hub")
    Path("hub/hub/checkpoints").mkdir(parents=True)
    published = models.get_model(name, weights_backbone=None).state_dict()
    torch.save(published, Path("hub/hub/checkpoints", Path(models.get_model_weights(name).DEFAULT.url).name))
    weights = train(
        f"model={name}", "model.pretrained=true", "lr_scale=1e-30", "trainer.max_steps=1", base=TINY_DETECTOR[:7]
    ).weights
    key = "head.regression_head.module_list.0.1.weight"
    assert (
        torch.equal(weights[key], published[key])
        and len(weights["head.classification_head.module_list.0.1.weight"]) == 6 * 4
    )


def test_predictions_return_to_the_originals_pixels():
    mask = torch.zeros(1, 1, 20, 40)
    mask[..., 5:10, 10:30] = 1
    output = {
        "boxes": torch.tensor([[10.0, 5, 30, 10]]),
        "labels": torch.tensor([2]),
        "scores": torch.tensor([0.5]),
        "masks": mask,
    }
    output = {key: torch.cat([value] * 3) for key, value in output.items()}
    output["boxes"][1, 0], output["labels"][2] = math.nan, 0
    (found,) = Detection("segm", "auto", 0).predict(
        lambda images: [output], ([torch.zeros(3, 20, 40)], [{"index": 4, "size": (80, 60)}])
    )
    assert (found.boxes.tolist(), found.labels.tolist(), found.images.tolist()) == ([[20, 15, 40, 15]], [1], [4])
    assert scoring.masks.box(found.masks[0]) == [20, 15, 40, 15]


def test_a_detectors_normalisation_is_recorded_and_inherited():
    backbone = ("model.backbone=test_vit", "trainer.max_steps=1", "data.val_images=1")
    wanted = list(timm.get_pretrained_cfg("test_vit").mean)
    assert wanted == [0.5] * 3
    torch.save(train(*backbone, base=TINY_DETECTOR, name="source").weights, "weights.pt")
    first = train(*backbone, "model.pretrained=weights.pt", base=TINY_DETECTOR)
    second = train(*backbone, f"init_from={first.path}", base=TINY_DETECTOR, name="second")
    for run in (first, second):
        assert list(run.checkpoint()["preprocessing"]["mean"]) == wanted
        assert runner.load(run.path).model.transform.image_mean == wanted
