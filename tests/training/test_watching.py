"""The watchers, against norms and Hessians that are computed directly."""

import math
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from runner.models.blocks import block_of_each
from runner.training.norms import underflow
from runner.training.sharpness import top_eigenvalue
from support import TINY, assert_same_run, assert_same_weights, cli, refused, research, train, trained
from support.data import write_files
from support.parts import ORDERS, WEIGHT_SEED, Net, Points, own

pytestmark = pytest.mark.quick


def under(row, prefix):
    return {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}


def test_block_norms_equal_those_of_a_plain_loop():
    settings = ("scheduler=constant", "trainer.clip.mode=norm", "trainer.clip.threshold=0.05", "trainer.accumulate=2")
    rows = {row["step"]: row for row in train(*settings, "trainer.log_every_steps=3", base=own()).rows}
    torch.manual_seed(WEIGHT_SEED)
    model, data = Net(3, 1), Points(48)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True, weight_decay=5e-4)

    def flat(part):
        blocks = model.named_children()
        return {name: torch.cat([part(p).flatten() for p in block.parameters()]) for name, block in blocks}

    for step, batch in enumerate(torch.tensor(ORDERS).view(8, 12), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(data.images[batch]), data.targets[batch]).backward()
        gradients, before = flat(lambda p: p.grad), flat(torch.detach)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        after = flat(torch.detach)
        expected = {
            "grad_norm/": {name: one.norm().item() for name, one in gradients.items()},
            "weight_norm/": {name: one.norm().item() for name, one in after.items()},
            "update_ratio/": {name: ((after[name] - one).norm() / one.norm()).item() for name, one in before.items()},
        }
        if step in (3, 4, 6, 8):
            for prefix, values in expected.items():
                assert under(rows[step], prefix) == pytest.approx(values, rel=1e-4)
            assert "train/underflow" not in rows[step]


@pytest.mark.parametrize(
    ("overrides", "blocks"),
    [
        ("model=resnet18", "conv1 bn1 layer1.0 layer1.1 layer2.0 layer2.1 layer3.0 layer3.1 layer4.0 layer4.1 fc"),
        (
            "model=resnet18 watch=layers param_groups.freeze=[conv1,bn1,layer1,layer2,layer3,layer4.0]",
            "layer4.1.conv2 layer4.1.bn2 fc",
        ),
    ],
)
def test_the_blocks_grad_norms_give_the_whole_norm(overrides, blocks):
    (row,) = train(
        *overrides.split(), "data.batch_size=4", "data.eval_subset=4", "trainer.max_steps=1", base=TINY[:2]
    ).rows
    assert list(under(row, "grad_norm/")) == blocks.split()
    assert math.hypot(*under(row, "grad_norm/").values()) == pytest.approx(row["train/grad_norm"], rel=1e-5)


def test_blocks_follow_the_models_lists_and_no_block_is_most_of_a_model():
    def blocks(model):
        found = block_of_each(model)
        assert all(f"{name}.".startswith(f"{block}.") for name, block in found.items())
        return list(dict.fromkeys(found.values()))

    with torch.device("meta"):
        vit, resnet = timm.create_model("test_vit"), torchvision.models.resnet18()
    assert blocks(vit) == ["cls_token", "pos_embed", "patch_embed", *(f"blocks.{n}" for n in range(6)), "norm", "head"]
    assert blocks(nn.Sequential(resnet, nn.Linear(1, 1))) == [*(f"0.{name}" for name in blocks(resnet)), "1"]
    assert blocks(nn.ModuleDict({"net": Net(3, 1)})) == ["net.conv", "net.head"]


def test_underflow_falls_as_the_loss_scale_rises():
    def rows(scale):
        return train("trainer.amp=fp16", f"trainer.initial_loss_scale={scale}", base=own(), name=scale).rows

    dead, low, healthy, overflowing = (rows(scale)[0] for scale in (1e-9, 1e-3, 1024, 1e12))
    assert dead["train/underflow"] == 1 and 0.2 < low["train/underflow"] < 1 and healthy["train/underflow"] == 0
    assert overflowing["train/underflow"] is None and set(under(overflowing, "update_ratio/").values()) == {0}


def test_underflow_counts_zeros_at_the_rate_of_their_tensor():
    inactive, tiny, lost = torch.tensor([0, 0, 0, 1.0]), torch.tensor([0, 0, 1e-6, 1.0]), torch.zeros(2)
    assert underflow([inactive, tiny, lost], 1.0) == pytest.approx((0 + 2 + 2) / 10)
    assert underflow([inactive, tiny, lost], 128.0) == pytest.approx(2 / 10)


@pytest.mark.parametrize("overrides", ["trainer.amp=fp32", "trainer.amp=bf16 trainer.accumulate=3"])
def test_sharpness_is_the_top_eigenvalue_of_the_whole_hessian(overrides):
    base = (*own(), "model._target_=support.research.tanh_net", "watch=sharpness", "data.batch_size=48")
    run = train(*overrides.split(), base=base)
    model, data = research.tanh_net(3), Points(48)

    def loss(vector):
        parts = vector.split([one.numel() for one in run.weights.values()])
        weights = {name: part.view_as(one) for (name, one), part in zip(run.weights.items(), parts, strict=True)}
        return F.cross_entropy(torch.func.functional_call(model, weights, data.images.double()), data.targets)

    hessian = torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(run.weights.values()).double())
    assert run.rows[-1]["watch/sharpness"] == pytest.approx(torch.linalg.eigvalsh(hessian)[-1].item(), rel=0.005)


@pytest.mark.parametrize("seed", range(20))
def test_the_top_eigenvalue_is_found_beside_a_larger_negative_one(seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.cat([torch.tensor([-9.0, 2.0]), 1.9 * torch.rand(8, generator=generator), torch.zeros(5000)])
    start = torch.randn(len(values), generator=generator)
    assert top_eigenvalue(values.mul, start, 0.01, 60) == pytest.approx(2, rel=0.02)
    assert top_eigenvalue(values.mul, start, 0.01, 2) is None


def test_no_watcher_changes_a_weight_or_a_score():
    write_files({"own/watch/vandal.yaml": "_target_: support.research.Vandal\n"})
    base = (
        "--config-dir",
        "own",
        *TINY,
        "optimizer=adamw",
        "model.dropout=0.3",
        "task.mixup_alpha=0.5",
        "trainer.amp=fp16",
    )
    base += ("trainer.ema_decay=0.5", "trainer.initial_loss_scale=64")
    watched = train("watch=[layers,sharpness,vandal]", "watch.sharpness.max_products=2", base=base)
    plain = train("watch=none", base=base, name="plain")
    for key in ("model", "ema"):
        assert_same_weights(watched.checkpoint()[key], plain.checkpoint()[key])
    assert [{name: row[name] for name in plain.rows[0]} for row in watched.rows] == plain.rows
    assert not under(plain.rows[0], "grad_norm/")
    tensors = len(plain.checkpoint()["optimizer"]["names"])
    assert under(watched.rows[-1], "watch/") == {"sharpness": None, "moments": 3 * tensors, "step": 8, "nothing": None}
    assert cli("eval", watched.path, "--json").json["images"] == 359  # It needs no trust in a watcher.


def test_a_watcher_sees_the_state_of_a_wrapped_optimizer():
    write_files({"own/optimizer/sam.yaml": "_target_: support.research.Sam\nlr: 0.1\n"})
    run = train("optimizer=sam", "+watch.vandal._target_=support.research.Vandal", base=own())
    assert run.column("watch/moments") == [4, 4]


def test_a_watcher_that_raises_is_turned_off_and_may_be_changed_on_resume():
    write_files({"own/watch/fragile.yaml": "_target_: support.research.Fragile\nuntil: 2\n"})
    base = (*own(), "trainer.log_every_steps=1")
    paused = train("watch=[fragile,blocks]", "trainer.stop_after_steps=3", base=base)
    assert paused.column("watch/left") == [1] and len(paused.column("grad_norm/head")) == 3
    assert "left is not one number" in paused.text
    cli("resume", paused.path, "watch=sharpness", "--trust")
    assert len(paused.column("watch/sharpness")) == 5 and not paused.meta["changes"]
    assert "runner.Watcher" in refused(*own(), "watch=fragile", "watch.fragile._target_=builtins.dict")


def test_a_row_is_whole_after_a_signal_in_its_evaluation():
    Path("interrupt-evaluation").touch()
    train(base=own(), code=143)
    assert_same_run(train(base=own()), train(base=own(), name="whole"))
    assert len(trained().column("grad_norm/head")) == 2
