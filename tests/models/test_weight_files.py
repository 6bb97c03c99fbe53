"""Files that torchvision or timm load for a model, and the sizes that weights were published for."""

import argparse
import re

import pytest
import timm
import torch
from torchvision import models
from torchvision.models.vision_transformer import interpolate_embeddings

from support import TINY_DETECTOR, assert_same_weights, cli, refused, train
from support.data import PHOTOS, cache_on_hub, photo_folder

STILL = ("optimizer.lr=0", "trainer.max_steps=1", "trainer.freeze_bn=stats")


def classifier(*overrides):
    return (*(line for line in PHOTOS if "widths" not in line), f"data.root={photo_folder('set')}", *STILL, *overrides)


def test_a_detector_with_the_older_names_of_its_pyramid():
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    state = models.get_model(name, weights_backbone=None, num_classes=4).state_dict()
    older = {re.sub(r"(_blocks\.\d)\.0", r"\1", key).replace("conv.0.0", "conv"): value for key, value in state.items()}
    assert older.keys() != state.keys()
    torch.save(older, "older.pth")
    base = (*TINY_DETECTOR[:7], f"model={name}", "model.pretrained=older.pth", *STILL)
    weights = train(base=base).weights
    assert_same_weights(weights, {key: state[key] for key in weights})
    del older["rpn.head.conv.weight"]
    torch.save(older, "older.pth")
    assert "rpn.head.conv.0.0.weight is missing" in refused(*base)


def test_a_convnext_as_a_detectors_backbone():
    state = timm.create_model("test_convnext").state_dict()
    torch.save(state, "net.pth")
    base = (*TINY_DETECTOR, "model.backbone=test_convnext", "model.pretrained=net.pth", *STILL)
    assert torch.equal(train(base=base).weights["backbone.body.net.stem_0.weight"], state["stem.0.weight"])
    torch.save({key: value for key, value in state.items() if key != "stem.1.bias"}, "net.pth")
    assert "stem_1.bias is missing" in refused(*base)


def test_a_checkpoint_of_timms_training_script():
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save({"epoch": 3, "state_dict": state, "args": argparse.Namespace(lr=0.1), "version": 2}, "last.pth.tar")
    assert_same_weights(
        train(base=classifier("model=timm", "model.name=test_resnet", "model.pretrained=last.pth.tar")).weights, state
    )
    torch.save({"state_dict": state, "args": argparse.Namespace(parser=argparse.Action([], "x"))}, "last.pth.tar")
    assert "Python objects" in refused(
        *classifier("model=timm", "model.name=test_resnet", "model.pretrained=last.pth.tar")
    )


@pytest.mark.parametrize("name", ["densenet121", "mnasnet0_5"])
def test_torchvision_files_that_need_its_own_handling(name):
    state = models.get_model(name, num_classes=3).state_dict()
    torch.save({re.sub(r"(layer\d+\.[a-z]+)(\d)", r"\1.\2", key): value for key, value in state.items()}, "net.pth")
    run = train(
        base=classifier("model=torchvision", f"model.name={name}", "model.pretrained=net.pth", "data.image_size=32")
    )
    assert_same_weights(run.weights, state)


def test_a_vit_at_another_size_from_a_file_and_from_a_run():
    torch.save(timm.create_model("test_vit", img_size=32, num_classes=3).state_dict(), "vit.pth")
    base = classifier("model=timm", "model.name=test_vit")
    small = train("model.pretrained=vit.pth", "data.image_size=32", base=base, name="small")
    expected = timm.create_model(
        "test_vit", True, img_size=64, pretrained_cfg_overlay={"file": "vit.pth", "num_classes": 3}
    )
    for number, start in enumerate(["model.pretrained=vit.pth", f"init_from={small.path}"]):
        assert_same_weights(train(start, "data.image_size=64", base=base, name=number).weights, expected.state_dict())


def test_a_torchvision_vit_at_another_size(monkeypatch):
    real = models.VisionTransformer.__init__
    small = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "mlp_dim": 8}
    monkeypatch.setattr(models.VisionTransformer, "__init__", lambda self, **given: real(self, **given | small))
    state = models.vit_b_16(image_size=32, num_classes=3).state_dict()
    torch.save(state, "vit.pth")
    run = train(
        base=classifier("model=torchvision", "model.name=vit_b_16", "model.pretrained=vit.pth", "data.image_size=64")
    )
    assert_same_weights(run.weights, interpolate_embeddings(64, 16, state))


def test_a_size_that_a_vit_cannot_be_evaluated_at_is_refused_first():
    base = classifier("model=timm", "model.name=test_vit", "data.image_size=32", "model.options.dynamic_img_size=false")
    assert "dynamic_img_size" in refused(*base, "data.eval_size=48")
    assert "32 px only" in refused("eval", train(base=base).path, "data.image_size=48")
    train("data.eval_size=48", "model.options.dynamic_img_size=true", base=base, name="free")


def test_published_sizes_are_followed_or_pointed_out():
    cache_on_hub("timm/test_vit.r160_in1k", timm.create_model("test_vit").state_dict())
    base, published = (
        classifier("model=timm", "model.name=test_vit", "model.pretrained=true", "data.resize=crop"),
        timm.get_pretrained_cfg("test_vit"),
    )
    assert f"data.image_size=160 data.eval_crop={published.crop_pct}" in " ".join(cli("check", *base).text.split())
    auto = (*base, "data.image_size=auto", "data.eval_crop=auto")
    run = train(base=auto)
    assert "published for" not in run.text and "finished already" in train(base=auto).text
    used = run.checkpoint()["preprocessing"]
    assert (used["size"], used["eval_resize"]) == (160, round(160 / published.crop_pct))
