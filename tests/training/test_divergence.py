import pytest

from support import train
from support.parts import odd, own

pytestmark = pytest.mark.quick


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
    assert "weights are untrained" in train(*high, base=own(), name="short").text
