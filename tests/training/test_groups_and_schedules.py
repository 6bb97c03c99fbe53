import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from runner.clock import Clock
from runner.errors import UserError
from runner.training.param_groups import group_parameters
from runner.training.schedules import make_schedule
from support import train

pytestmark = pytest.mark.quick

UNSET = {
    "norm_weight_decay": None,
    "bias_weight_decay": None,
    "bias_lr_factor": None,
    "no_decay": [],
    "lr_factors": {},
    "freeze": [],
}


def grouped(model, **rules):
    return {
        g.name: (g.lr_factor, g.weight_decay, list(g.parameters)) for g in group_parameters(model, 0.1, **UNSET | rules)
    }


def net():
    return nn.ModuleDict({"conv": nn.Conv2d(1, 1, 1), "bn": nn.BatchNorm2d(1), "fc": nn.Linear(1, 1)})


def test_the_rules_in_order_of_precedence():
    assert grouped(net(), norm_weight_decay=0.01, bias_lr_factor=2.0, bias_weight_decay=0.02, no_decay=["fc.bias"]) == {
        "default": (1, 0.1, ["conv.weight", "fc.weight"]),
        "bias": (2, 0.02, ["conv.bias"]),
        "norm": (1, 0.01, ["bn.weight", "bn.bias"]),
        "no_decay": (2, 0, ["fc.bias"]),
    }
    assert grouped(net(), bias_lr_factor=2.0)["bias"] == (2, 0.1, ["conv.bias", "bn.bias", "fc.bias"])
    assert len(grouped(net(), norm_weight_decay=0.0, bias_weight_decay=0.0)) == 2


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm3d(2),
        nn.SyncBatchNorm(2),
        nn.GroupNorm(1, 2),
        nn.InstanceNorm1d(2, affine=True),
        nn.LayerNorm(2),
        nn.RMSNorm(2),
    ],
)
def test_every_norm_layer_counts(layer):
    assert list(grouped(nn.Sequential(layer), norm_weight_decay=0.0)) == ["norm"]


def test_frozen_and_shared_parameters():
    model = net()
    model["twin"] = model["fc"]
    assert grouped(model, freeze=["conv", "b*"], lr_factors={"twin": 10.0}) == {"twin": (10, 0.1, ["fc.weight"])}
    assert not model["conv"].weight.requires_grad


@pytest.mark.parametrize("rules", [{"freeze": ["con"]}, {"no_decay": ["^weight"]}, {"lr_factors": {"fcc": 2}}])
def test_a_pattern_that_matches_nothing_is_refused(rules):
    with pytest.raises(UserError, match="matches no parameter"):
        grouped(net(), **rules)


def test_each_group_logs_its_lr():
    row = train("param_groups.lr_factors.head=10", "lr_scale=0.5", "scheduler=constant").rows[-1]
    assert (row["lr/default"], row["lr/head"]) == pytest.approx((0.025, 0.25))


@pytest.mark.parametrize(
    ("options", "after_warmup"),
    [
        ({"name": "cosine", "final_factor": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, 30, 0.1)),
        ({"name": "linear", "final_factor": 0.1}, lambda o: lr_scheduler.LinearLR(o, 1, 0.1, 30)),
        (
            {"name": "multistep", "milestones": [2, 3.5], "gamma": 0.5},
            lambda o: lr_scheduler.MultiStepLR(o, [10, 25], 0.5),
        ),
        (
            {"name": "wsd", "decay_fraction": 0.25},
            lambda o: lr_scheduler.LambdaLR(o, lambda step: min(1, (30 - step) / 10)),
        ),
        ({"name": "wsd", "decay_fraction": 1.0}, lambda o: lr_scheduler.LinearLR(o, 1, 0, 30)),
        ({"name": "wsd", "decay_fraction": 0.0}, lambda o: lr_scheduler.ConstantLR(o, 1)),
        ({"name": "constant"}, lambda o: lr_scheduler.ConstantLR(o, 1)),
    ],
)
def test_schedules_equal_torchs(options, after_warmup):
    schedule = make_schedule(
        Clock(100, 10, 40), warmup_fraction=0.9, warmup_epochs=1, warmup_steps=None, warmup_start=0.01, **options
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    reference = lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, 0.01, 1, 10), after_warmup(optimizer)], [10]
    )
    for step in range(40):
        assert schedule(step) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def factors_by_name(model, **options):
    groups = group_parameters(model, 0.1, **UNSET | options)
    return {name: (group.lr_factor, group.weight_decay) for group in groups for name in group.parameters}


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_layer_decay_and_the_models_own_list_are_timms(name):
    import timm.optim

    model = timm.create_model(name)
    ours = factors_by_name(model, layer_decay=0.5, no_decay=["model_no_decay"])
    listed = getattr(model, "no_weight_decay", set)()
    names = {parameter: name for name, parameter in model.named_parameters()}
    for group in timm.optim.param_groups_layer_decay(model, 0.1, listed, layer_decay=0.5):
        for parameter in group["params"]:
            assert ours[names[parameter]] == (group["lr_scale"], 0 if names[parameter] in listed else 0.1)


def test_layer_decay_finds_the_blocks_of_other_models():
    from torchvision import models

    resnet = factors_by_name(models.resnet18(), layer_decay=0.5)
    assert [resnet[f"{name}.weight"][0] for name in ("conv1", "layer1.0.bn2", "layer4.1.conv1", "fc")] == [
        2**-9,
        2**-8,
        0.5,
        1,
    ]
    vit = factors_by_name(models.VisionTransformer(16, 8, 2, 2, 8, 8), layer_decay=0.5)
    assert [
        vit[name][0]
        for name in ("encoder.pos_embedding", "encoder.layers.encoder_layer_1.mlp.0.bias", "heads.head.bias")
    ] == [0.125, 0.5, 1]


def test_layer_decay_says_when_it_finds_no_blocks(caplog):
    caplog.set_level("INFO", "runner")
    factors_by_name(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), layer_decay=0.5)
    assert not caplog.text
    factors_by_name(nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}), layer_decay=0.5)
    assert "layer_decay has no effect" in caplog.text
