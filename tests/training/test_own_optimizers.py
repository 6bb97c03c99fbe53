"""Optimizers and schedules of a user's own, against a plain loop."""

import functools
from pathlib import Path

import pytest
import timm.optim
import torch
from torch.nn import functional as F

from support import TINY, assert_same_run, assert_same_weights, cli, refused, research, train
from support.data import write_files
from support.parts import ORDERS, WEIGHT_SEED, Points, odd, odd_net, own

FILES = {
    "sam": "_target_: support.research.Sam\nlr: 0.1\n",
    "lbfgs": "_target_: torch.optim.LBFGS\nlr: 0.1\nmax_iter: 3\n",
    "wolfe": "_target_: torch.optim.LBFGS\nlr: 1.0\nmax_iter: 2\nline_search_fn: strong_wolfe\n",
    "ordinary": "_target_: support.research.Ordinary\nlr: 0.1\n",
    "halving": "_target_: support.research.Ordinary\nlr: 0.1\nhalving: true\n",
    "by_shape": "_target_: support.research.by_shape\nlr: 0.1\n",
}
PLAIN = {
    "sam": lambda p: research.Sam(p, 0.1),
    "lbfgs": lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3),
    "wolfe": lambda p: torch.optim.LBFGS(p, 1.0, max_iter=2, line_search_fn="strong_wolfe"),
    "ordinary": lambda p: research.Ordinary(p, 0.1),
    "halving": lambda p: research.Ordinary(p, 0.1, halving=True),
    "by_shape": lambda p: research.by_shape([{"params": list(p)}], 0.1),
}


@pytest.fixture(autouse=True)
def files():
    write_files({f"own/optimizer/{name}.yaml": text for name, text in FILES.items()})
    write_files({"own/scheduler/saw.yaml": "_target_: support.research.sawtooth\nteeth: 3\n"})


def plain_loop(make_optimizer, accumulate=1, factor=None, passes_again=True):
    """Returns the weights and each step's first loss. Only a step's first pass moves BatchNorm's statistics."""
    torch.manual_seed(WEIGHT_SEED)
    model, data, losses = odd_net(3, "normed"), Points(48), []
    optimizer = make_optimizer(model.parameters())

    def closure(batch):
        optimizer.zero_grad()
        with torch.enable_grad():
            parts = [F.cross_entropy(model(data.images[one]), data.targets[one]) for one in batch.chunk(accumulate)]
            for part in parts:
                (part / accumulate).backward()
        return sum(part.detach() / accumulate for part in parts)

    for step, batch in enumerate(batch for order in ORDERS for batch in torch.tensor(order).split(12)):
        for group in optimizer.param_groups:
            if factor:  # As torch's chained schedulers do, this scales whatever lr the group has.
                group["lr"] *= factor(step) / (factor(step - 1) if step else 1)
        model[1][1].momentum = 0.1
        losses.append(closure(batch).item())
        model[1][1].momentum = 0.0
        optimizer.step(functools.partial(closure, batch) if passes_again else None)
    model[1][1].num_batches_tracked.fill_(8 * accumulate)
    return model.state_dict(), losses


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", PLAIN)
def test_equals_a_plain_loop_under_an_own_schedule_and_resumes_exactly(name, accumulate):
    base = (*odd("normed"), f"optimizer={name}", "scheduler=saw", f"trainer.accumulate={accumulate}")
    run = train("trainer.log_every_steps=1", base=base)
    weights, losses = plain_loop(PLAIN[name], accumulate, lambda step: research.sawtooth(step, 8, 3))
    assert_same_weights(run.weights, weights, atol=1e-5)
    assert run.column("train/loss") == pytest.approx(losses, abs=1e-5)
    if accumulate == 2:
        train("trainer.log_every_steps=1", "trainer.stop_after_steps=5", base=base, name="paused")
        assert_same_run(train("trainer.log_every_steps=1", base=base, name="paused"), run)
        assert cli("eval", run.path, "--json", "--trust").json["images"] == 101


def test_plain_steps_continue_as_runs_without_a_closure_were_made():
    for name, same in [("sam", "sam"), ("halving", "ordinary")]:
        run = train(
            f"optimizer={name}", "scheduler=constant", "trainer.plain_steps=true", base=odd("normed"), name=name
        )
        assert_same_weights(run.weights, plain_loop(PLAIN[same], passes_again=False)[0], atol=1e-5)


def test_an_lr_that_the_optimizer_sets_is_logged_and_follows_lr_scale():
    base = (*odd("normed"), "optimizer=halving", "scheduler=constant", "trainer.log_every_steps=1")
    train("trainer.stop_after_steps=4", base=base)
    run = train("lr_scale=3", "allow_changes=true", base=base)
    assert run.column("lr/default") == pytest.approx([0.1, 0.1, 0.05, 0.05, 0.15, 0.075, 0.075, 0.075])


@pytest.mark.parametrize(("name", "passes"), [("ordinary", 8), ("sam", 16)])
def test_only_a_closure_at_other_weights_costs_a_pass_and_it_gets_the_same_batch(name, passes):
    research.Counted.passes = 0
    base = (*own(), "model._target_=support.research.Counted", f"optimizer={name}")
    run = train(*(["+optimizer.rho=1e-6"] if name == "sam" else []), base=base)
    assert research.Counted.passes == passes
    # The model halves its input in place. So near the weights, only the same batch gives the same gradient.
    assert_same_weights(run.weights, train("trainer.plain_steps=true", base=base, name="plain").weights, atol=1e-5)


def test_a_second_pass_has_the_same_dropout_and_mixup():
    base = (
        *own(),
        "model._target_=support.research.tanh_net",
        "+model.dropout=0.5",
        "task.mixup_alpha=1",
        "optimizer=sam",
    )
    near, plain = (train("+optimizer.rho=1e-6", f"trainer.plain_steps={one}", base=base, name=one) for one in (0, 1))
    assert_same_weights(near.weights, plain.weights, atol=1e-5)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_sam_in_16_bits_follows_fp32_and_resumes_exactly(amp):
    base = (*odd("normed"), "optimizer=sam", "scheduler=constant", f"trainer.amp={amp}", "trainer.ema_decay=0.5")
    base += ("trainer.initial_loss_scale=1024",)
    train("trainer.stop_after_steps=3", base=base)
    run = train(base=base)
    assert_same_run(run, train(base=base, name="whole"))
    sam, sgd = (plain_loop(PLAIN["sam"], passes_again=again)[0]["2.weight"] for again in (True, False))
    assert (run.weights["2.weight"] - sam).norm() < 0.1 * (sgd - sam).norm()


def test_fp16_skips_a_step_whose_first_pass_overflows_and_rescales_a_later_pass():
    base = (*own(), "model._target_=support.research.Steep", "optimizer=sam", "trainer.max_steps=1", "trainer.epochs=1")
    exact = train(base=base, name="exact")
    rescaled = train("trainer.amp=fp16", "trainer.initial_loss_scale=4096", base=base, name="rescaled")
    assert rescaled.column("train/skipped_steps") == [0]
    assert (rescaled.weights["weight"] - exact.weights["weight"]).norm() < 0.01 * exact.weights["weight"].norm()
    skipped = train("trainer.amp=fp16", "trainer.initial_loss_scale=1e8", "trainer.max_steps=2", base=base)
    assert skipped.column("train/skipped_steps") == [2] and skipped.column("train/loss_scale") == [2.5e7]
    assert skipped.column("update_ratio/weight") == [0]


def test_a_line_search_on_two_ranks_equals_two_micro_batches():
    base = (*own(), "model._target_=support.research.tanh_net", "optimizer=wolfe", "trainer.threads=1")
    base += ("trainer.max_steps=3", "watch=[blocks,sharpness]")
    ranks, alone = train("trainer.processes=2", base=base), train("trainer.accumulate=2", base=base, name="alone")
    assert_same_weights(ranks.weights, alone.weights, atol=1e-5)
    for metric in ("watch/sharpness", "grad_norm/1"):
        assert ranks.column(metric) == pytest.approx(alone.column(metric), rel=1e-3)


def test_a_setting_that_follows_from_a_changed_one_changes_with_it():
    base = (*odd("normed"), "optimizer=lbfgs", "trainer.max_steps=2")
    train("trainer.stop_after_steps=1", base=base)
    (group,) = train("optimizer.max_iter=8", "allow_changes=true", base=base).checkpoint()["optimizer"]["param_groups"]
    assert (group["max_iter"], group["max_eval"]) == (8, 10)


def test_lbfgs_gets_a_layout_that_it_can_view():
    base = ("--config-dir", "own", *TINY, "optimizer=lbfgs", "trainer.max_steps=1")
    assert train(base=base).meta["channels_last"] is False
    assert train("optimizer=ordinary", base=base, name="other").meta["channels_last"] is True
    assert "trainer.channels_last" in refused(*base, "trainer.channels_last=true")


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("optimizer=lbfgs trainer.clip.mode=norm", "trainer.clip.mode=none"),
        ("optimizer=lbfgs param_groups.bias_lr_factor=2", "param_groups"),
        ("optimizer=lbfgs trainer.plain_steps=true", "trainer.plain_steps"),
        ("optimizer=sam optimizer._target_=support.research.TwoCalls", "step(closure)"),
        ("optimizer=sam optimizer._target_=support.research.NeedsTheLoss", "step(loss)"),
        ("optimizer=sam optimizer._target_=support.research.merged param_groups.bias_lr_factor=2", "merges"),
        ("optimizer=timm optimizer.name=adahessian", "Adahessian"),
        ("optimizer=timm optimizer.name=adabelif", "adabelief"),
        ("optimizer=timm optimizer.name=sgd optimizer.eps=0.1", "optimizer.eps"),
        ("optimizer=timm +optimizer.rectify=true", "+optimizer.options.rectify"),
        ("optimizer=timm +optimizer.options.nothing=1", "nothing"),
        ("scheduler=saw scheduler._target_=support.research.negative_at_last ~scheduler.teeth", "step 7"),
        ("scheduler=saw scheduler._target_=torch.optim.lr_scheduler.StepLR", "total_steps"),
        ("scheduler=saw +scheduler.tooth=1", "teeth"),
    ],
)
def test_what_cannot_work_is_refused_before_training(overrides, named):
    assert named in refused(*odd("normed"), *overrides.split(), "name=run")
    assert not Path("outputs/run").exists()


@pytest.mark.parametrize("name", ["adabelief", "lookahead_nadamw"])
def test_timms_optimizers_by_name_equal_a_plain_loop_and_resume(name):
    base = (*odd("normed"), "optimizer=timm", f"optimizer.name={name}", "optimizer.betas=[0.8,0.9]", "scheduler=saw")
    train("trainer.stop_after_steps=4", base=base)
    make = functools.partial(timm.optim.create_optimizer_v2, opt=name, lr=0.002, betas=(0.8, 0.9))
    weights, _ = plain_loop(make, factor=lambda step: research.sawtooth(step, 8, 3), passes_again=False)
    assert_same_weights(train(base=base).weights, weights, atol=1e-6)


def test_an_optimizer_that_makes_its_own_backward_pass_is_told_why_that_fails():
    assert ".grad" in refused(*own(), "optimizer=sam", "optimizer._target_=support.research.CallsBackward")


def test_an_own_schedule_gets_no_warm_up_from_a_recipe():
    write_files({"own/experiment/warm.yaml": "# @package _global_\nscheduler: {warmup_fraction: 0.5}\n"})
    run = train("experiment=warm", "scheduler=saw", "trainer.log_every_steps=1", base=own())
    assert run.column("lr/default") == pytest.approx([0.05 * (1 - step * 3 % 8 / 8) for step in range(8)])
    assert "scheduler.warmup_fraction" in run.text


def test_evaluating_by_steps_wins_over_epochs():
    run = train("trainer.eval_every_steps=3", base=own())
    assert [row["step"] for row in run.rows if "val/loss" in row] == [3, 6, 8]
    assert [row["step"] for row in run.rows if "train/epoch_loss" in row] == [4, 8]
