import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from runner.training.progress import Progress, StepResult
from runner.training.trouble import Remedies, trouble_of
from support import SavedRun, cli, train
from support.data import write_files
from support.parts import odd, own

pytestmark = pytest.mark.quick
MLP = ("logger=none", "trainer.device=cpu", "model=mlp", "trainer.epochs=3")


def advised(advice):
    """Returns the arguments of the command that the advice ends in."""
    return shlex.split(advice[advice.rindex(" fork ") :])


@pytest.mark.parametrize("amp", ["fp32", "bf16", "fp16"])
def test_a_huge_lr_diverges_and_leaves_no_best(amp):
    run = train("lr_scale=1e30", "model=mlp", f"trainer.amp={amp}", "trainer.initial_loss_scale=1", code=1)
    assert run.summary["status"] == "diverged" and run.summary["best"] is None
    assert not (run.path / "checkpoints/best.pt").exists()
    assert run.read("divergence.json")["cause"] == "lr"
    assert (
        "nothing was trained"
        in train("lr_scale=1e30", "model=mlp", f"trainer.amp={amp}", "trainer.initial_loss_scale=1", code=1).text
    )


def test_a_bad_sample_is_named():
    report = train(base=own(poisoned=17), code=1).read("divergence.json")
    assert (report["cause"], report["inputs_finite"], report["loss_terms"]) == ("data", False, ["cross_entropy"])
    assert "#17" in report["samples"] and len(report["samples"]) == 12


def test_an_fp16_overflow_is_told_from_the_rest():
    run = train("trainer=fp16", "+model.gain=1e6", base=own(), code=1)
    report = run.read("divergence.json")
    assert (report["cause"], report["finite_in_fp32"], report["step"]) == ("precision", True, 1)
    assert report["first_non_finite_module"] == "conv (Conv2d)" and report["recent"][-1]["loss_scale"]
    assert "conv (Conv2d)" in run.text


@pytest.mark.parametrize("amp", ["fp32", "fp16"])
def test_a_gradient_that_is_never_finite_is_not_blamed_on_the_lr(amp):
    report = train(f"trainer={amp}".replace("fp32", "default"), "trainer.epochs=20", base=odd("root"), code=1).read(
        "divergence.json"
    )
    assert (report["cause"], report["step"]) == ("model", 64 if amp == "fp16" else 1) and "square root" in report[
        "advice"
    ]


def test_a_loss_scale_that_never_comes_down_is_named():
    high = ("trainer=fp16", "trainer.initial_loss_scale=1e30")
    report = train(*high, "trainer.epochs=20", base=own(), code=1).read("divergence.json")
    assert report["cause"] == "precision" and "trainer.initial_loss_scale" in report["advice"]
    short = train(*high, base=own(), name="short")
    assert "weights are untrained" in short.text and short.summary["trouble"]["kind"] == "all_skipped"


def test_an_overflow_after_the_loss_ran_away_is_the_fault_of_the_lr():
    run = train("lr_scale=100", "trainer.amp=fp16", "trainer.epochs=10", base=MLP, code=1)
    report = run.read("divergence.json")
    assert (report["cause"], report["finite_in_fp32"]) == ("lr", True)
    assert report["climb"]["calm_step"] < report["climb"]["step"] < report["step"]
    assert report["advice"] in run.text and advised(report["advice"])[:2] == ["fork", "outputs/run"]


def test_an_overflow_after_one_huge_update_is_the_fault_of_the_lr():
    run = train(
        "lr_scale=1e6", "scheduler=constant", "trainer.amp=fp16", "trainer.initial_loss_scale=1", base=MLP, code=1
    )
    report = run.read("divergence.json")
    assert (report["cause"], report["finite_in_fp32"], report["step"]) == ("lr", True, 2)


def test_a_run_that_blew_up_and_finished_at_chance_says_when():
    run = train("optimizer=adamw", "lr_scale=1000", "trainer.log_every_steps=1", base=MLP)
    losses, trouble = run.column("train/loss"), run.summary["trouble"]
    step = next(step for step, loss in enumerate(losses, 1) if loss > 4 * losses[0])
    assert (run.summary["status"], trouble["kind"], trouble["step"]) == ("finished", "blew_up", step)
    assert f"step {step}," in trouble["what"] and f"{max(losses):.3g}" in trouble["what"]
    for text in (run.text, (run.path / "train.log").read_text(), cli("resume", run.path).text):
        assert text.count(trouble["what"]) == 1 and trouble["advice"] in text


def test_the_advice_can_be_pasted_and_keeps_the_changes_of_a_fork():
    parent = train("trainer.epochs=2", "optimizer=adamw", base=MLP)
    cli("fork", parent.path, "--at", 25, "lr_scale=3000", "task.label_smoothing=0.1", "name=wild")
    arguments = advised(SavedRun(Path("outputs/wild")).summary["trouble"]["advice"])
    assert arguments[1:] == ["outputs/wild", "--at", "25", "lr_scale=1"]
    cli(*arguments, "name=tame")
    tame = SavedRun(Path("outputs/tame"))
    assert tame.summary["trouble"] is None and tame.summary["metrics"]["val/top1"] > 0.8
    assert tame.checkpoint()["config"]["task"]["label_smoothing"] == 0.1


def test_gradients_that_all_underflow_are_named():
    run = train("trainer.amp=fp16", "trainer.initial_loss_scale=1e-9", base=own())
    trouble = run.summary["trouble"]
    assert set(run.column("train/grad_norm")) == {0} and (trouble["kind"], trouble["step"]) == ("zero_gradients", 1)
    assert advised(trouble["advice"])[2:] == ["--at", "0", "trainer.initial_loss_scale=65536", "--trust"]


def faulty(factor, at=1, code=0):
    write_files(
        {"own/optimizer/faulty.yaml": f"{{_target_: support.planted.Faulty, lr: 0.1, factor: {factor}, at: {at}}}"}
    )
    base = ("--config-dir", "own", *MLP, "optimizer=faulty", "scheduler=constant", "model.widths=[8]")
    return train("trainer.max_steps=40", base=base, name=f"{factor}-{at}", code=code)


@pytest.mark.parametrize("step", [10, 23])  # Step 23 is evaluated, so its weights are looked at at once.
def test_an_optimizer_that_breaks_the_weights_is_blamed(step):
    report = faulty(".nan", step, code=1).read("divergence.json")
    assert report["cause"] == "optimizer" and advised(report["advice"])[2:4] == ["--at", str(step - 1)]
    assert "features.1.weight" in report["advice"]


def test_an_optimizer_that_stands_still_or_steps_uphill_is_named():
    assert faulty(0).summary["trouble"]["kind"] == "no_updates"
    assert "sign" in faulty(-0.25).summary["trouble"]["advice"]
    assert faulty(0.001).summary["trouble"] is None


def judged(losses, norms=None, scores=None, init_from=None):
    """Returns the trouble of a finished run with these losses and gradient norms."""
    progress = Progress(step=len(losses), latest=scores or {})
    for step, (loss, norm) in enumerate(zip(losses, norms or [1.0] * len(losses), strict=True), 1):
        progress.record(StepResult(step, {"loss": loss}, norm, 1.0, False))
    trainer = SimpleNamespace(amp="fp32", initial_loss_scale=65536)
    config = SimpleNamespace(settings={}, init_from=init_from, lr_scale=1.0, trainer=trainer)
    return trouble_of(progress, SimpleNamespace(classes=range(10)), Remedies(Path("run").absolute(), config))


FALLING = [2.3 * 0.97**step for step in range(200)]
GOOD, CHANCE = {"val/balanced_accuracy": 0.9}, {"val/balanced_accuracy": 0.11}


@pytest.mark.parametrize(
    "history",
    [
        {"losses": FALLING + [0.0] * 50, "norms": [1.0] * 200 + [0.0] * 50},
        {"losses": [0.0] * 50, "norms": [0.0] * 50, "init_from": "perfect"},
        {"losses": [1e-6] * 50 + [3.0, 2.0] + [1e-3] * 5},
        {"losses": [-(1.1**step) for step in range(200)]},
        {"losses": [0.0] + [-1.0] * 80, "norms": [1.0] + [0.0] * 80},
        {"losses": [*FALLING[:50], 5e4, 900.0, *FALLING], "scores": GOOD},
        {"losses": [*FALLING[:50], 5e4, 900.0, *FALLING]},
        {"losses": [2.3] * 5 + [5e4] + [2.3] * 5, "scores": CHANCE},
        {"losses": [0.02] * 50 + [500.0, 200.0] + [0.03] * 90, "init_from": "trained"},
        {"losses": [0.7, 14.0, 12.0] + [1.5] * 30, "scores": {"val/bbox_AP": 0.0}},
        {"losses": [2.3] * 40, "norms": [1.0] * 35 + [0.0] * 5, "scores": CHANCE},
    ],
    ids=[
        "floor",
        "perfect",
        "noisy",
        "negative",
        "negative_floor",
        "spike",
        "own_spike",
        "odd_batch",
        "fine_tuned",
        "detector",
        "empty",
    ],
)
def test_a_healthy_run_raises_no_alarm(history):
    assert judged(**history) is None


@pytest.mark.parametrize(
    ("ending", "scores"), [(2.3, CHANCE), (2.3, {}), (1.0, {"val/bbox_AP": 0.0}), (1e5, {"val/balanced_accuracy": 0.4})]
)
def test_a_late_blow_up_is_told_from_an_earlier_spike_and_the_fork_starts_before_it(ending, scores):
    trouble = judged([2.3, 90.0, 80.0, *FALLING, 1.0, 4.0, 15.0, 60.0, 1e5, *[ending] * 100], scores=scores)
    assert (trouble.kind, trouble.step) == ("blew_up", 206)
    assert advised(trouble.advice)[2:] == ["--at", "183", "lr_scale=0.3"]


def test_a_loss_that_creeps_up_counts_only_at_chance():
    creeping = [2.3 + 0.07 * step for step in range(40)]
    assert judged(creeping, scores=CHANCE).step == 18 and judged(creeping, scores=GOOD) is None


def test_gradients_that_die_later_are_named():
    trouble = judged([2.3] * 100, [1.0] * 60 + [0.0] * 40)
    assert (trouble.kind, trouble.step) == ("zero_gradients", 61)
