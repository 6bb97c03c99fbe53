from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torchvision import models

import runner
from support import assert_same_weights, cli, refused, train
from support.data import COLOURS, PHOTOS, cache_on_hub, photo_folder

STILL = ("lr_scale=1e-30", "trainer.max_steps=1", "trainer.freeze_bn=stats", "data.eval_subset=4")


def test_hub_weights_bring_their_id_and_normalisation_and_are_fetched_once():
    published = timm.create_model("resnet18").state_dict()
    file = cache_on_hub("timm/resnet18.a1_in1k", published)
    base = (*PHOTOS[:-2], f"data.root={photo_folder('set')}", "experiment=finetune", "model=resnet18", *STILL)
    run = train(base=base)
    file.unlink()
    saved = run.checkpoint()
    assert saved["config"]["model"]["pretrained"] == "timm/resnet18.a1_in1k"
    assert (saved["preprocessing"]["mean"], saved["preprocessing"]["interpolation"]) == (
        (0.485, 0.456, 0.406),
        "bicubic",
    )
    assert torch.equal(saved["model"]["layer4.1.conv2.weight"], published["layer4.1.conv2.weight"])
    torchvision.models.resnet18(num_classes=3).load_state_dict(saved["model"])
    assert cli("eval", run.path, "--json").json["metrics"]["val/loss"] == run.rows[-1]["val/loss"]
    assert "nothing was trained" in train(base=base).text
    assert "Could not fetch" in refused(*base)


def test_a_timm_model_takes_its_own_normalisation():
    config = timm.get_pretrained_cfg("test_vit")
    cache_on_hub(config.hf_hub_id, timm.create_model("test_vit").state_dict())
    saved = train(
        "model=timm", "model.name=test_vit", "model.pretrained=true", "data.image_size=32", *STILL
    ).checkpoint()
    assert saved["preprocessing"]["mean"] == (0.5,) and saved["config"]["model"]["pretrained"] == config.hf_hub_id


def test_torchvision_weights_on_grey_images():
    published = torchvision.models.squeezenet1_1().state_dict()
    cached = Path(torch.hub.get_dir(), "checkpoints", Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name)
    cached.parent.mkdir(parents=True, exist_ok=True)
    torch.save(published, cached)
    saved = train(
        "model=torchvision", "model.name=squeezenet1_1", "model.pretrained=true", "data.image_size=32", *STILL
    ).checkpoint()
    assert saved["config"]["model"]["pretrained"] == "SqueezeNet1_1_Weights.IMAGENET1K_V1"
    torch.testing.assert_close(saved["model"]["features.0.weight"], published["features.0.weight"].sum(1, keepdim=True))
    assert len(saved["model"]["classifier.1.weight"]) == 10


@pytest.mark.parametrize(("depth", "channels"), [("2", [4, 4, 6, 6]), ("[1,3]", [4, 6, 6, 6])])
def test_the_small_cnn_takes_one_depth_or_one_for_each_stage(depth, channels):
    model = runner.load(train("model.widths=[4,6]", f"model.depth={depth}", *STILL).path).model
    assert [layer.out_channels for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)] == channels


def test_a_weights_file_must_fit():
    torch.save(train(name="first").weights, "weights.pth")
    assert_same_weights(train("model.pretrained=weights.pth", *STILL).weights, torch.load("weights.pth"), atol=1e-20)
    assert "does not fit" in refused("model.pretrained=weights.pth")


def test_init_from_keeps_the_head_only_for_the_same_classes():
    source = train(f"data.root={photo_folder('set')}", base=PHOTOS, name="source")
    best = source.checkpoint("best")["model"]
    same = train("data.root=set", f"init_from={source.path}", *STILL, base=PHOTOS, name="same")
    assert_same_weights(same.weights, best, atol=1e-20)
    renamed = photo_folder("other", classes=dict(zip("xyz", COLOURS.values(), strict=True)))
    other = train(f"data.root={renamed}", f"init_from={source.path}", *STILL, base=PHOTOS, name="other").weights
    assert torch.equal(other["features.0.weight"], best["features.0.weight"]) and not torch.allclose(
        other["head.weight"], best["head.weight"]
    )
    assert "init_from" in refused(*PHOTOS, "data.root=set", f"init_from={source.path}", "model.widths=[9]")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=torchvision model.name=resnet19", "resnet18?"),
        ("model=timm model.name=resnet19", "timm has no model"),
        ("model=resnet18 model.pretrained=V9", "IMAGENET1K_V1"),
        ("model=timm model.pretrained=v9", "resnet18.a1_in1k"),
        ("model.pretrained=true", "no published weights"),
        ("model.widths=[4,4,4] model.depth=[1,2]", "lists 2 stage(s), but model.widths lists 3"),
        ("model.widths=[4,4] model.depth=[1,0]", "model.depth=[1, 0]"),
        ("data=shapes model.options.box_scor_thresh=0.1", "box_score_thresh"),
    ],
)
def test_wrong_names_get_the_right_ones(overrides, message):
    assert message in refused(*overrides.split())


def test_init_from_keeps_the_input_handling_that_pretrained_weights_brought():
    torch.save(models.googlenet(aux_logits=False, init_weights=True).state_dict(), "googlenet.pt")
    base = (*PHOTOS[:-2], f"data.root={photo_folder('set')}", "model=torchvision", "model.name=googlenet", *STILL)
    base = (*base, "data.image_size=32", "trainer.freeze_bn=stats")
    train("model.pretrained=googlenet.pt", base=base, name="first")
    Path("googlenet.pt").unlink()
    second = train("init_from=outputs/first", base=base)
    assert runner.load(second.path).model.transform_input and "Warning" not in second.text
    assert "nothing was trained" in train("init_from=outputs/first", base=base).text
    changed = cli("check", *base, "init_from=outputs/first", "model.options.transform_input=false").text
    assert "other model settings: model.options.transform_input" in changed and "Warning" not in changed


def test_init_from_refuses_to_lose_an_option_but_for_a_rate_of_dropping():
    base = (*PHOTOS[:-2], f"data.root={photo_folder('set')}", "model=timm", "model.name=test_resnet", *STILL)
    train("model.options={act_layer:gelu,drop_rate:0.1}", base=base, name="first")
    assert 'model.options.act_layer="gelu"' in refused(*base, "init_from=outputs/first")
    assert "Warning" not in cli("check", *base, "init_from=outputs/first", "model.options.act_layer=gelu").text
