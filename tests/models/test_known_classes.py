"""A class that the starting weights know by name keeps what they have learned of it."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, fcos, keypoint_rcnn, mask_rcnn, retinanet, ssd, ssdlite

import runner
from runner import components
from runner.models.heads import carried_head, sources_of
from runner.models.weights import shapes_of
from support import TINY, TINY_DETECTOR, cli, train, trained
from support.data import COLOURS, PHOTOS, photo_folder
from support.repositories import repository

OLD, NEW = ["a", "b", "c"], ["c", "new", "a", "b"]
STILL = ("optimizer.lr=0", "trainer.max_steps=1", "trainer.freeze_bn=stats")


def carried(build, old_classes=OLD, new_classes=NEW):
    """Returns a model with random weights, and one with other classes that has started from it."""
    torch.manual_seed(0)
    old, new = build(len(old_classes)).eval(), build(len(new_classes)).eval()
    with torch.no_grad():
        for parameter in old.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    larger, sources = shapes_of(build(len(new_classes) + 1)), sources_of(old_classes, new_classes)
    head = carried_head(new, larger, old.state_dict(), len(old_classes), sources)
    if head is not None:
        new.load_state_dict(old.state_dict() | head)
    return old, new if head else None


MAPS = [torch.randn(2, 32, side, side, generator=torch.Generator().manual_seed(0)) for side in (3, 2)]
HEADS = {  # Each is built for a number of labels, and gives an output with those along its last axis.
    "ssd": (partial(ssd.SSDClassificationHead, [32, 32], [4, 6]), lambda head: head(MAPS)),
    "ssdlite": (lambda n: ssdlite.SSDLiteClassificationHead([32, 32], [6, 6], n, nn.BatchNorm2d), lambda h: h(MAPS)),
    "retinanet": (partial(retinanet.RetinaNetClassificationHead, 32, 9), lambda head: head(MAPS)),
    "fcos": (partial(fcos.FCOSClassificationHead, 32, 1), lambda head: head(MAPS)),
    "scores": (partial(faster_rcnn.FastRCNNPredictor, 32), lambda head: head(MAPS[0][..., 0, 0])[0]),
    "boxes": (partial(faster_rcnn.FastRCNNPredictor, 32), lambda head: head(MAPS[0][..., 0, 0])[1].view(2, -1, 4).mT),
    "masks": (partial(mask_rcnn.MaskRCNNPredictor, 32, 8), lambda head: head(MAPS[0]).movedim(1, -1)),
    "own": (partial(nn.Linear, 32), lambda head: head(MAPS[0][..., 0, 0])),
}


@pytest.mark.parametrize("kind", HEADS)
def test_each_head_gives_its_known_classes_and_the_background_what_it_gave_before(kind):
    build, run = HEADS[kind]
    before, after = map(run, carried(lambda classes: build(classes + 1)))
    torch.testing.assert_close(after[..., [0, 3, 4, 1]], before)
    if kind not in ("boxes", "masks"):
        assert (100 * after[..., 2].exp() <= 1.001 * before[..., 1:].exp().sum(-1)).all()


def test_keypoints_keep_their_heatmaps():
    before, after = (head(MAPS[0]) for head in carried(partial(keypoint_rcnn.KeypointRCNNPredictor, 32)))
    torch.testing.assert_close(after[:, [2, 3, 0]], before)


def test_a_head_that_could_have_several_orders_is_not_guessed_at():
    assert carried(lambda classes: nn.Conv2d(4, 3 * (5 + classes), 1))[1] is None
    assert carried(lambda classes: nn.Linear(4, 2 * classes))[1] is None


@pytest.mark.parametrize("kind", ["detr", "rt_detr", "d_fine"])
def test_a_transformer_finds_the_same_boxes_and_scores(kind):
    folder = str(repository(kind))
    old, new = carried(lambda count: components.huggingface_detector(folder, None, False, {}, [""] * count, 64))
    before, after = (
        model.net(pixel_values=torch.linspace(-1, 1, 3 * 64 * 64).view(1, 3, 64, 64)) for model in (old, new)
    )
    torch.testing.assert_close(after.logits[..., [2, 3, 0, 4][: before.logits.shape[-1]]], before.logits)
    torch.testing.assert_close(after.pred_boxes, before.pred_boxes)
    if kind != "detr":
        embedded = [
            model.net.model.denoising_class_embed(torch.tensor(rows)) for model, rows in [(old, [0, 3]), (new, [2, 4])]
        ]
        assert torch.equal(*embedded)


def test_all_of_cocos_classes_match_under_pascal_vocs_names():
    coco = [name for name in detection.SSD300_VGG16_Weights.COCO_V1.meta["categories"][1:] if name != "N/A"]
    voc = {"motorcycle": "motorbike", "airplane": "aeroplane", "couch": "sofa", "tv": "tvmonitor"}
    voc |= {"potted plant": "pottedplant", "dining table": "diningtable"}
    theirs = [voc.get(name, name) for name in coco]
    assert sources_of(theirs, coco) == sources_of(coco, theirs) == [[row] for row in range(80)]


def test_names_are_matched_through_either_runs_mapping_but_never_by_a_guess():
    assert sources_of(["a", "b", "c"], ["c", "x"], {"a": "x", "b": "x"}) == [[2], [0, 1]]
    assert sources_of(["x", "c"], ["a", "b", "j"], then={"a": "x", "b": "x", "j": None}) == [[0], [0], []]
    assert sources_of(["a", "B+", "1-2", "x y", "x_y"], ["A", "a", "b", "12", "xy"]) == [[], [0], [], [], []]


@pytest.mark.parametrize(("first", "then"), [("false", "false"), ("true", "true"), ("true", "false")])
def test_a_classifier_or_probe_answers_as_before_and_never_with_the_new_class(first, then):
    old = trained(f"trainer.probe={first}", "data.classes={0: null}", name="old")
    new = train(f"trainer.probe={then}", f"init_from={old.path}", "data.classes={1: one}", *STILL, base=TINY)
    assert "9 of the 10 classes" in new.text
    images = torch.randn(50, 1, 8, 8)
    before, after = (runner.load(run.path).model(images) for run in (old, new))
    torch.testing.assert_close(after[:, 1:], before, atol=1e-4, rtol=1e-4)
    assert (after.argmax(1) > 0).all()


def test_a_detector_keeps_its_masks_and_boxes_and_a_stored_run_starts_as_it_did():
    base = (*TINY_DETECTOR, "model.detector=maskrcnn")
    old = train("data.classes={rectangle: null}", "trainer.max_steps=1", base=base, name="old")
    new = train(f"init_from={old.path}", *STILL, base=base).weights
    anew = train(f"init_from={old.path}", "keep_classes=false", *STILL, base=base, name="anew").weights
    for name, before in old.checkpoint("best")["model"].items():
        if before.shape != new[name].shape:
            assert torch.equal(new[name].unflatten(0, (4, -1))[[0, 2, 3]].flatten(0, 1), before), name
            assert not torch.equal(anew[name][0], before[0])


def test_a_second_round_forks_from_its_start_and_suggests_a_renaming():
    old = train(f"data.root={photo_folder('old')}", base=PHOTOS, name="old")
    photo_folder("new", classes={"reds": COLOURS["red"], "green": COLOURS["green"]}, seed=1)
    base = (*PHOTOS, "data.root=new", f"init_from={old.path}")
    assert "data.classes={red: reds}" in cli("check", *base).text
    run = train("data.classes={red: reds}", base=base)
    assert "2 of the 2 classes" in run.text
    cli("fork", run.path, "--at", "1", "lr_scale=2")


def test_a_published_classifier_keeps_its_labels_by_name():
    folder = repository("vit")
    photo_folder("set", classes={"LABEL_2": (9, 9, 9), "label 0": (99, 9, 9), "new": (9, 99, 9)})
    run = train("data.root=set", "model=huggingface", f"model.name={folder}", *STILL, base=PHOTOS[:5])
    published = transformers.AutoModelForImageClassification.from_pretrained(folder).classifier.weight
    assert torch.equal(run.weights["net.classifier.weight"][:2], published[[2, 0]])


def test_torchvisions_detectors_know_cocos_classes(monkeypatch):
    name = "ssdlite320_mobilenet_v3_large"
    published = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    monkeypatch.setattr("runner.models.detectors.torchvision_state", lambda *_, **__: published.state_dict())
    base = (*TINY_DETECTOR[:7], f"model={name}", "model.pretrained=true", "data.train_images=2", "data.val_images=1")
    ours = train("data.classes={ellipse: sofa}", *STILL, base=base).weights
    key = "head.classification_head.module_list.0.1.weight"
    assert torch.equal(ours[key].view(6, 4, -1)[:, [0, 2]], published.state_dict()[key].view(6, 91, -1)[:, [0, 63]])
