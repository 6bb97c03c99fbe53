import warnings

import pytest
import torch

from support import TINY, TINY_DETECTOR, assert_same_run, cli, train
from support.data import PHOTOS, photo_folder
from support.parts import own

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = ("trainer.device=cuda", "trainer.deterministic=true")


@pytest.mark.parametrize("amp", ["fp32", "bf16", "fp16"])
def test_amp_agrees_with_the_cpu(amp):
    overrides = ("trainer.max_steps=1", "trainer.initial_loss_scale=256")
    cpu, gpu = train(*overrides, name="cpu"), train(*overrides, *CUDA, f"trainer.amp={amp}")
    assert gpu.column("train/grad_norm") == pytest.approx(cpu.column("train/grad_norm"), rel=0.05)
    assert (
        train("trainer.device=cuda", f"trainer.amp={amp}", base=TINY_DETECTOR, name="detector").summary["status"]
        == "finished"
    )


@pytest.mark.parametrize("amp", ["fp32", "fp16"])
def test_resume_is_exact(amp):
    base = (*TINY, *CUDA, f"trainer.amp={amp}", "model.dropout=0.3", "trainer.ema_decay=0.9", "task.mixup_alpha=1")
    train("trainer.stop_after_steps=3", base=base)
    assert_same_run(train(base=base), train(base=base, name="whole"))


def test_pinned_prefetching_changes_nothing():
    base = (*PHOTOS, *CUDA, f"data.root={photo_folder('set')}")
    run = train("data.workers=2", base=base)
    assert_same_run(run, train("data.workers=0", base=base, name="plain"))
    assert cli("eval", run.path, "--json").json["metrics"] == run.summary["best"]["metrics"]


def test_a_late_read_still_names_the_step_that_diverged():
    steps = [
        train(f"trainer.device={device}", base=own(poisoned=17), name=device, code=1).read("divergence.json")["step"]
        for device in ("cpu", "cuda")
    ]
    assert steps[0] == steps[1]


def test_a_checkpoint_names_no_device():
    run, places = train(*CUDA, "optimizer=adamw", "trainer.ema_decay=0.9", "trainer.max_steps=2"), set()
    torch.load(run.path / "checkpoints/last.pt", map_location=lambda storage, place: places.add(place) or storage)
    assert places == {"cpu"}


def waits_in(work):
    """How often the host waits for the device. A stand-in device keeps its own count."""
    if (counted := torch.cuda.is_available.__globals__.get("waits")) is not None:
        before = counted.total()
        work()
        return counted.total() - before
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "more",
    [
        "trainer.amp=fp32 trainer.clip.mode=norm",
        "trainer.amp=bf16 optimizer=adamw task.mixup_alpha=1 task.cutmix_alpha=1 data.augment=strong",
        "trainer.amp=fp16 trainer.accumulate=2",
        "trainer.amp=fp16 optimizer=adamw photos",
    ],
)
def test_ten_more_steps_add_no_wait(more):
    base = (
        (*PHOTOS, f"data.root={photo_folder('set', [('train', 20), ('val', 1)])}")
        if "photos" in more
        else (*TINY, "trainer.steps_per_epoch=null", "data.eval_subset=4")
    )
    overrides = (
        "trainer.device=cuda",
        "trainer.ema_decay=0.9",
        "data.batch_size=4",
        *more.removesuffix(" photos").split(),
    )
    _, short, long = (
        waits_in(lambda n=n, steps=steps: train(*overrides, f"trainer.max_steps={steps}", base=base, name=n))
        for n, steps in enumerate([2, 2, 12])
    )
    assert 0 < short == long


def test_the_average_passes_over_the_steps_that_fp16_skips():
    overrides = (
        "trainer.amp=fp16",
        "trainer.initial_loss_scale=1e6",
        "trainer.ema_decay=0.3",
        "trainer.log_every_steps=1",
    )
    average, updates, skipped = None, 0, 0
    for _ in range(8):
        run = train(*overrides, *CUDA, "trainer.stop_after_steps=1")
        before, skipped = skipped, run.column("train/skipped_steps")[-1]
        if before == skipped:
            decay, now = min(0.3, (1 + updates) / (10 + updates)), run.weights
            average = {name: decay * average[name] + (1 - decay) * now[name] for name in now} if updates else now
            updates += 1
    assert 0 < skipped < 5 and run.checkpoint()["ema_updates"] == updates
    for name, value in run.checkpoint()["ema"].items():
        if value.is_floating_point():
            torch.testing.assert_close(value, average[name])
