"""The optimizers of other libraries, against plain loops over those libraries."""

import pytest
import schedulefree
import timm.optim
import torch
from torch import nn
from torch.nn import functional as F

from support import TINY, SavedRun, assert_same_run, assert_same_weights, cli, train
from support.data import write_files
from support.parts import ORDERS, WEIGHT_SEED, Points, odd, odd_net

LIBRARY = {
    "muon": lambda groups: timm.optim.Muon(groups, 0.02, 0.01, nesterov=True),
    "lion": lambda groups: timm.optim.Lion(groups, 5e-4, weight_decay=0.2),
    "lamb": lambda groups: timm.optim.Lamb(groups, 0.02),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, 0.002, weight_decay=1e-5),
    "schedule_free": lambda groups: schedulefree.AdamWScheduleFree(groups, 0.01, weight_decay=0.01),
}


@pytest.mark.parametrize("name", LIBRARY)
def test_equals_its_librarys_plain_loop_with_groups(name):
    grouped = ("param_groups.norm_weight_decay=0", "scheduler=constant", "scheduler.warmup_fraction=0")
    run = train(f"optimizer={name}", *grouped, base=odd("normed"))

    torch.manual_seed(WEIGHT_SEED)
    model, data, val = odd_net(3, "normed"), Points(48), Points(101)
    norm = list(model[1][1].parameters())
    others = [model[1][0].weight, *model[2].parameters()]
    optimizer = LIBRARY[name]([{"params": others}, {"params": norm, "weight_decay": 0.0}])
    getattr(optimizer, "train", model.train)()
    batches = [batch for order in ORDERS for batch in torch.tensor(order).split(12)]
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(data.images[batch]), data.targets[batch]).backward()
        optimizer.step()
    if name == "schedule_free":
        optimizer.eval()
        torch.optim.swa_utils.update_bn([data.images[batch] for batch in batches], model)
    assert_same_weights(run.weights, model.state_dict(), atol=1e-6)
    loss = nn.CrossEntropyLoss()(model.eval()(val.images), val.targets).item()
    assert run.rows[-1]["val/loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("amp", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", LIBRARY)
def test_resumes_exactly_with_ema_in_every_precision(name, amp):
    settings = (f"optimizer={name}", f"trainer.amp={amp}", "trainer.ema_decay=0.5", "param_groups.lr_factors.head=2")
    settings += ("data.eval_batch_size=400",)
    train(*settings, "trainer.stop_after_steps=5")
    run = train(*settings)
    assert_same_run(run, train(*settings, name="whole"))
    best = run.summary["best"]
    loss = best["metrics"]["val_ema/loss" if best["selected"] == "ema" else "val/loss"]
    assert cli("eval", run.path, "--json").json["metrics"]["val/loss"] == loss


def test_evaluating_schedule_free_weights_leaves_training_alone():
    often, once = (train("optimizer=schedule_free", f"trainer.eval_every_epochs={n}", name=n) for n in (1, 2))
    assert_same_weights(often.weights, once.weights)
    assert often.column("lr/default") == [0.01, 0.01] and "training_model" not in often.checkpoint("best")


def test_schedule_free_keeps_its_counts_when_the_lr_changes():
    train("optimizer=schedule_free", "trainer.stop_after_steps=5")
    cli("resume", "outputs/run", "optimizer.lr=0.02", "optimizer.eps=0.001", "allow_changes=true")
    (group,) = train("optimizer=schedule_free", "optimizer.lr=0.02", "optimizer.eps=0.001").checkpoint()["optimizer"][
        "param_groups"
    ]
    assert (group["k"], group["lr"], group["eps"]) == (8, 0.02, 0.001)


def test_two_ranks_equal_two_micro_batches(tmp_path):
    base = (*TINY[:2], "model=mlp", "model.widths=[8]", "trainer.max_steps=3", "trainer.threads=1")
    cli("-m", *base, "optimizer=muon,schedule_free", "trainer.processes=2", "name=ranks")
    for name in ("muon", "schedule_free"):
        alone = train(f"optimizer={name}", "trainer.accumulate=2", base=base, name=name)
        assert_same_weights(SavedRun(tmp_path / f"outputs/ranks/optimizer={name}").weights, alone.weights, atol=1e-6)


@pytest.mark.charts
def test_an_optimizer_of_another_library_needs_no_trust_to_evaluate():
    write_files({"own/optimizer/radam.yaml": "_target_: timm.optim.RAdamLegacy\nlr: 0.01\n"})
    text = cli("--config-dir", "own", *TINY, "-m", "optimizer=sgd,radam", "name=sweep").text
    assert "code differs" not in text and cli("eval", "outputs/sweep/optimizer=radam", "--json").json["images"] == 359
