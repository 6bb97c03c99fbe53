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
