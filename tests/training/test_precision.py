import copy
import itertools

import pytest
import torch
from torch import nn

from runner.training.cpu_half import Fp32Kernels
from runner.training.precision import Precision
from runner.training.progress import MAX_SKIPS_IN_A_ROW, Diverged, Progress, StepResult
from runner.training.step_metrics import StepMetrics
from support import assert_same_run, assert_same_weights, train
from support.parts import own


@pytest.mark.parametrize("clip", ["none", "norm"])
def test_one_fp16_step_agrees_with_fp32(clip):
    common = (
        "trainer.max_steps=1",
        f"trainer.clip.mode={clip}",
        "trainer.clip.threshold=0.1",
        "trainer.initial_loss_scale=1024",
    )
    full, half = (train(*common, f"trainer.amp={amp}", base=own(), name=amp) for amp in ("fp32", "fp16"))
    assert half.column("train/grad_norm") == pytest.approx(full.column("train/grad_norm"), rel=5e-3)
    assert half.column("train/loss") != full.column("train/loss")
    assert (full.column("train/loss_scale"), half.column("train/loss_scale")) == ([1], [1024])
    assert_same_weights(full.weights, half.weights, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adam_amsgrad", "adamw", "adamw_amsgrad"])
def test_a_huge_loss_scale_skips_counts_and_recovers(optimizer):
    overrides = (
        f"optimizer={optimizer}",
        "trainer=fp16",
        f"trainer.initial_loss_scale={2**40}",
        "trainer.ema_decay=0.9",
    )
    overrides += (
        "trainer.max_steps=60",
        "trainer.log_every_steps=1",
        "trainer.eval_every_epochs=99",
        "scheduler=constant",
    )
    early = train(*overrides, "trainer.stop_after_steps=10", base=own()).checkpoint()
    assert (early["ema_updates"], early["scaler"]["scale"]) == (0, 2**30)
    assert_same_weights(early["ema"], early["model"])

    run = train(*overrides, base=own())
    skipped = run.rows[-1]["train/skipped_steps"]
    assert skipped == run.column("train/grad_norm").count(None) == 60 - run.checkpoint()["ema_updates"]
    assert run.rows[-1]["train/loss_scale"] == 2 ** (40 - skipped)
    assert run.column("train/epoch_loss")[-1] < run.column("train/epoch_loss")[0] - 0.02


def test_endless_skips_stop_the_run():
    progress = Progress()
    with pytest.raises(Diverged, match="in a row"):
        for step in range(1, MAX_SKIPS_IN_A_ROW + 1):
            progress.record(StepResult(step, {"loss": 1.0}, float("nan"), 1.0, True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fast_route_gives_what_plain_autocast_gives(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.Flatten(2), nn.TransformerEncoderLayer(16, 2, 8, 0.0, batch_first=True), nn.Linear(16, 3)
    )
    twin, images = copy.deepcopy(model), torch.randn(2, 2, 6, 6)

    def run(network):
        with torch.autocast("cpu", dtype):
            output = network(images)
        output.float().square().sum().backward()
        return output, network[0].weight.grad

    with Fp32Kernels():
        fast = run(model)
    assert fast[0].dtype == dtype
    torch.testing.assert_close(fast, run(twin), rtol=0.05, atol=0.08)


@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_gradients_on_tiny_feature_maps_are_those_of_float64(kind, name):
    """The kernels of a CPU with bf16 instructions get several of these wrong."""
    torch.manual_seed(0)
    precision = Precision(name, torch.device("cpu"), initial_scale=1)
    for kernel, stride, size in itertools.product([3, 7], [1, 2, 3], [(1, 1), (2, 2), (8, 1), (1, 8), (4, 4)]):
        layer, images = kind(64, 64, kernel, stride, kernel // 2), torch.randn(2, 64, *size)
        exact = copy.deepcopy(layer).double()
        exact(images.double()).square().sum().backward()
        with precision.kernels():
            with precision.autocast():
                output = layer(images)
            precision.backward(output.float().square().sum())
        error = (layer.weight.grad - exact.weight.grad).norm() / exact.weight.grad.norm()
        assert error < 0.02, (kernel, stride, size)


def test_the_fast_route_overflows_as_fp16_does_and_is_announced(monkeypatch):
    with Fp32Kernels():
        assert (torch.full((1, 2), 300.0).half() @ torch.full((2, 1), 300.0).half()).isinf()
    monkeypatch.setattr("runner.training.precision.has_native_kernels", lambda dtype: False)
    assert "no bf16 instructions" in train("trainer=bf16").text


@pytest.mark.parametrize("amx", [False, True])
def test_fp16_is_native_on_x86_only_with_amx(amx, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_fp16_supported", lambda: amx)
    assert Precision("fp16", torch.device("cpu")).emulated != amx


def test_evaluation_is_fp32_unless_asked():
    still = ("lr_scale=1e-30", "trainer.max_steps=1")
    cases = [["trainer.amp=fp32"], ["trainer.amp=bf16"], ["trainer.eval_amp=bf16"]]
    losses = [train(*still, *case, base=own(), name=index).rows[-1]["val/loss"] for index, case in enumerate(cases)]
    assert losses[0] == losses[1] != losses[2]


def test_reading_late_as_on_a_gpu_gives_the_same_run_and_names_the_same_step(monkeypatch):
    def runs(name):
        return train("trainer=fp16", "trainer.checkpoint_every_steps=3", name=name), train(
            base=own(poisoned=17), name=f"{name}-bad", code=1
        )

    prompt, prompt_bad = runs("prompt")
    monkeypatch.setattr(
        "runner.training.state.StepMetrics", lambda progress, world, each_step: StepMetrics(progress, world, False)
    )
    late, late_bad = runs("late")
    assert_same_run(prompt, late)
    reports = [(run.path / "divergence.json").read_text().replace(run.path.name, "") for run in (prompt_bad, late_bad)]
    assert reports[0] == reports[1]


def test_the_gate_for_gpus_holds_the_weights_from_the_first_bad_gradient_on():
    precision = Precision("fp32", torch.device("cpu"))
    precision.gate_on_device = True
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], 1.0, fused=True)
    for gradient in (1.0, float("nan"), 1.0):
        weight.grad = torch.full((2,), gradient)
        precision.step(optimizer, weight.grad.norm())
    assert weight.tolist() == [-1, -1]
