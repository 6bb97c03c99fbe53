"""The loop against a plain PyTorch one."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support import assert_same_weights, train
from support.parts import ORDERS, WEIGHT_SEED, Net, Points, own

pytestmark = pytest.mark.quick

PLAIN = {
    "sgd": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, nesterov=True, weight_decay=5e-4),
    "adam": lambda p: torch.optim.Adam(p, 0.002),
    "adam_amsgrad": lambda p: torch.optim.Adam(p, 0.002, amsgrad=True),
    "adamw": lambda p: torch.optim.AdamW(p, 0.002, weight_decay=0.05),
    "adamw+amsgrad": lambda p: torch.optim.AdamW(p, 0.002, weight_decay=0.05, amsgrad=True),
}


def plain_loop(make_optimizer, clip=None, smoothing=0.0):
    torch.manual_seed(WEIGHT_SEED)
    model, data = Net(3, 1), Points(48)
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    log = []
    for order in ORDERS:
        for batch in torch.tensor(order).split(12):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(data.images[batch]), data.targets[batch], label_smoothing=smoothing)
            loss.backward()
            norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            if clip:
                clip(list(model.parameters()))
            log.append((loss.item(), norm.item(), schedule.get_last_lr()[0]))
            optimizer.step()
            schedule.step()
    return model, log


def logged(run):
    return list(zip(run.column("train/loss"), run.column("train/grad_norm"), run.column("lr/default"), strict=True))


@pytest.mark.parametrize("name", PLAIN)
def test_equals_a_plain_loop(name):
    run = train(f"optimizer={name}", "trainer.log_every_steps=1", base=own())
    model, log = plain_loop(PLAIN[name])
    assert_same_weights(run.weights, model.state_dict(), atol=1e-6)
    torch.testing.assert_close(logged(run), log, rtol=1e-5, atol=1e-9)

    val = Points(101)
    logits = model(val.images)
    assert run.rows[-1]["val/loss"] == pytest.approx(F.cross_entropy(logits, val.targets).item(), rel=1e-5)
    assert run.rows[-1]["val/top1"] == (logits.argmax(1) == val.targets).sum().item() / 101


def test_amsgrad_is_not_plain_adam():
    runs = [
        train(f"optimizer={name}", "optimizer.betas=[0.9,0.5]", base=own(), name=name)
        for name in ("adam", "adam_amsgrad")
    ]
    assert not torch.allclose(runs[0].weights["head.weight"], runs[1].weights["head.weight"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "clip"),
    [
        (["mode=norm"], lambda ps: nn.utils.clip_grad_norm_(ps, 0.05)),
        (["mode=norm", "p=inf"], lambda ps: nn.utils.clip_grad_norm_(ps, 0.05, math.inf)),
        (["mode=norm_per_param", "p=1"], lambda ps: [p.grad.mul_(min(1, 0.05 / p.grad.abs().sum())) for p in ps]),
        (["mode=value"], lambda ps: [p.grad.clamp_(-0.05, 0.05) for p in ps]),
    ],
)
def test_clipping_equals_a_plain_loop_and_logs_the_norm_before_it(overrides, clip):
    settings = [f"trainer.clip.{one}" for one in [*overrides, "threshold=0.05"]]
    run = train(*settings, "trainer.log_every_steps=1", "task.label_smoothing=0.2", base=own())
    model, log = plain_loop(PLAIN["sgd"], clip, smoothing=0.2)
    assert_same_weights(run.weights, model.state_dict(), atol=1e-6)
    torch.testing.assert_close(logged(run), log, rtol=1e-5, atol=1e-9)


def test_a_row_holds_the_mean_since_the_last_row():
    run = train("trainer.log_every_steps=3", base=own())
    losses = [entry[0] for entry in plain_loop(PLAIN["sgd"])[1]]
    assert run.column("step") == [3, 4, 6, 8]
    assert run.column("train/loss") == pytest.approx(
        [sum(losses[a:b]) / (b - a) for a, b in [(0, 3), (3, 4), (4, 6), (6, 8)]]
    )
    assert run.column("train/epoch_loss") == pytest.approx([sum(losses[:4]) / 4, sum(losses[4:]) / 4])


def test_accumulation_changes_nothing_without_batchnorm():
    base = (
        "logger=none",
        "model=mlp",
        "data.batch_size=8",
        "trainer.max_steps=6",
        "data.augment=strong",
        "data.crop_padding=1",
    )
    whole, split = (train(f"trainer.accumulate={n}", base=base, name=n) for n in (1, 4))
    assert_same_weights(whole.weights, split.weights, atol=1e-6)
    assert whole.column("train/loss") == pytest.approx(split.column("train/loss"))


def test_seeds_decide_the_weights():
    first, again, other = (train(f"seed={seed}", name=name).weights for name, seed in [("a", 0), ("b", 0), ("c", 1)])
    assert_same_weights(first, again)
    assert not torch.equal(first["head.weight"], other["head.weight"])


def test_early_stopping_keeps_the_best_and_the_last():
    run = train("lr_scale=1e-9", "trainer.epochs=9", "monitor.patience=2", base=own())
    assert (run.summary["status"], run.summary["step"], run.summary["best"]["step"]) == ("finished", 12, 4)
    assert (run.checkpoint("best")["step"], run.checkpoint("last")["step"]) == (4, 12)
    assert run.summary["best"]["metrics"]["val/loss"] == run.rows[0]["val/loss"]


def test_the_test_split_is_scored_once_from_the_best_checkpoint():
    # Maximising the loss makes the first evaluation the best. The test data equals the validation data.
    test = "data.test={_target_:support.parts.Points,size:101}"
    run = train(test, "monitor.metric=loss", "monitor.mode=max", "trainer.epochs=3", base=own())
    assert run.column("test/loss") == [run.rows[0]["val/loss"]] != [run.rows[-1]["val/loss"]]
    assert run.column("step") == [4, 8, 12]


def test_ema_equals_a_hand_average_through_its_warm_up_and_past_it():
    overrides = ("trainer.ema_decay=0.3", "trainer.stop_after_steps=1")
    average = None
    for step, decay in enumerate([None, 2 / 11, 3 / 12, 0.3, 0.3, 0.3, 0.3]):
        saved = train(*overrides).checkpoint()
        live = saved["model"]
        average = (
            {k: decay * average[k] + (1 - decay) * v if v.is_floating_point() else v for k, v in live.items()}
            if step
            else live
        )
        assert_same_weights(saved["ema"], average, atol=1e-6)
    run = train("trainer.ema_decay=0.3")
    assert "val_ema/top1" in run.text and "chosen by the" in run.text
    assert run.summary["best"]["value"] == max(run.column("val/top1") + run.column("val_ema/top1"))


def test_mixing_stops_at_its_off_epoch():
    frozen = ("lr_scale=1e-30", "trainer.log_every_steps=1")
    plain = train(*frozen, base=own(), name="plain").column("train/loss")
    for key in ("mixup_alpha", "cutmix_alpha"):
        mixed = train(*frozen, f"task.{key}=5", "task.mixup_off_epoch=1", base=own(), name=key).column("train/loss")
        assert mixed[:4] != plain[:4] and mixed[4:] == plain[4:]


@pytest.mark.parametrize("mode", ["stats", "all"])
def test_frozen_batchnorm_stays_frozen_after_evaluation(mode):
    weights = train(f"trainer.freeze_bn={mode}").weights
    assert weights["features.1.running_mean"].eq(0).all() and weights["features.1.num_batches_tracked"] == 0
    assert weights["features.1.weight"].eq(1).all() == (mode == "all")


@pytest.mark.parametrize(("sampler", "steps"), [("epoch", 2), ("stream", 1)])
def test_five_images_with_a_batch_of_32(sampler, steps):
    assert (
        train("data.batch_size=32", f"sampler={sampler}", "data.workers=0", base=own(train=5)).summary["step"] == steps
    )


def test_a_profile_is_written():
    assert train("trainer.profile=true").read("profile.json")["traceEvents"]
