import gc
import re
import shlex
import warnings

import pytest
import torch
import torchvision

import runner
from support import TINY, TINY_DETECTOR, assert_resumes_and_scores_again, assert_same_run, cli, train
from support.cards import hungry, set_room
from support.data import PHOTOS, photo_folder, write_files
from support.parts import odd, own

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
        "trainer.amp=fp32 trainer.clip.mode=norm task.class_weights=balanced",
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


def switches():
    return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("overrides", "during"),
    [
        (TINY, (True, False, True)),
        ((*TINY, "trainer.deterministic=true", "trainer.tf32=true"), (True, True, False)),
        ((*TINY, "trainer.tf32=false", "trainer.cudnn_benchmark=false"), (False, False, False)),
        (TINY_DETECTOR, (True, False, False)),
    ],
)
def test_tf32_and_the_kernel_search_hold_for_one_run_and_are_recorded(overrides, during):
    before, seen = switches(), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(switches())):
        run = train("trainer.device=cuda", "trainer.max_steps=1", base=overrides)
    assert seen == {during} and switches() == before and run.meta["cudnn_benchmark"] == during[2]
    if torch.cuda.get_device_capability() >= (8, 0):
        assert run.meta["tf32"] == ["convolutions", "matrix products"][: sum(during[:2])]


def test_a_precision_verdict_says_what_the_gpu_really_computed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    text = " ".join(cli("-m", *TINY, *CUDA, "trainer.max_steps=1", "trainer.amp=fp32,bf16", "seed=0,1").text.split())
    assert "trainer.amp=fp32 computed its convolutions in TF32" in text and "bf16 computed" not in text
    assert text.count("only emulates bf16") == 2 and "* This GPU emulates" in text


def test_memory_is_recorded_and_given_back_after_each_job():
    overrides = (*CUDA, "model.widths=[256,256]", "trainer.ema_decay=0.9", "trainer.max_steps=1", "data.eval_subset=4")
    train(*overrides, name="warm")
    gc.collect()
    gc.disable()
    try:
        before, run = torch.cuda.memory_allocated(), train(*overrides)
        kept = torch.cuda.memory_allocated() - before
    finally:
        gc.enable()
    weights = sum(value.nbytes for value in run.weights.values())
    assert (
        run.summary["perf"]["peak_gpu_memory_mb"] == run.summary["metrics"]["perf/gpu_memory_mb"] > 3 * weights / 2**20
    )
    assert kept < weights / 2


def test_load_puts_the_model_where_it_is_asked():
    run = train("trainer.max_steps=1")
    places = [next(runner.load(run.path, **given).model.parameters()).device.type for given in ({}, {"device": "cpu"})]
    assert places == ["cuda", "cpu"]


def test_pooling_on_the_cpu_as_older_mps_needs_changes_nothing(monkeypatch):
    overrides, pooled = ("trainer.device=cuda", "trainer.max_steps=1", "trainer.tf32=false"), set()
    plain = train(*overrides, base=TINY_DETECTOR, name="plain")
    monkeypatch.setattr("runner.training.mps.breaks_roi_align", lambda device: True)
    real = torchvision.ops.poolers.roi_align
    monkeypatch.setattr(
        "torchvision.ops.poolers.roi_align", lambda x, *a, **k: pooled.add(x.device.type) or real(x, *a, **k)
    )
    run = train(*overrides, base=TINY_DETECTOR)
    assert pooled == {"cpu"} and run.column("train/grad_norm") == pytest.approx(
        plain.column("train/grad_norm"), rel=1e-2
    )


def test_a_probe_and_its_cache():
    base = (
        *PHOTOS,
        *CUDA,
        f"data.root={photo_folder('set')}",
        "trainer.probe=true",
        "data.augment=none",
        "trainer.amp=fp16",
    )
    run = assert_resumes_and_scores_again((*base, "task.class_weights=balanced"))
    assert_same_run(run, train("task.class_weights=balanced", "trainer.feature_cache_mb=0", base=base, name="uncached"))


def test_an_automatic_split_equals_the_given_one():
    set_room(5)
    base = (*hungry(), *CUDA, "optimizer=adamw", "trainer.amp=fp16", "trainer.ema_decay=0.9")
    assert_same_run(train("trainer.accumulate=auto", base=base), train("trainer.accumulate=3", base=base, name="given"))


@pytest.mark.parametrize("optimizer", ["sam", "schedule_free"])
def test_closures_and_watchers_resume_fork_and_diff(optimizer):
    write_files({"own/optimizer/sam.yaml": "_target_: support.research.Sam\nlr: 0.1\n"})
    base = (*odd("normed"), *CUDA, f"optimizer={optimizer}", "watch=[layers,sharpness]", "trainer.amp=fp16")
    run = assert_resumes_and_scores_again((*base, "trainer.initial_loss_scale=128"), "--trust")
    assert "is off" not in run.text and len(run.column("watch/sharpness")) == 2
    cli("fork", run.path, "--at", 3, "lr_scale=0.5", "name=fork", "--trust")
    found = cli("diff", run.path, "outputs/fork", "--json", "--trust").json
    assert (found["first_step"], found["stage"]) == (4, "update")


def test_a_replay_gives_its_memory_back():
    run = train(*CUDA, "model.widths=[256,256]", "trainer.freeze_bn=stats", "trainer.max_steps=3", "data.eval_subset=4")
    cli("fork", run.path, "--at", 1, "lr_scale=0.5", "name=fork")
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        cli("diff", run.path, "outputs/fork")
        kept = torch.cuda.memory_allocated() - before
    finally:
        gc.enable()
    assert kept < 256 * 4


def test_without_deterministic_kernels_a_divergence_advises_a_fork_that_needs_no_replay():
    base = (*own(poisoned=35), "trainer.device=cuda", "trainer.checkpoint_every_steps=2")
    run = train(base=base, code=1)
    advised = shlex.split(re.search(r" (fork .*)", run.read("divergence.json")["advice"])[1])
    assert run.summary["step"] == 4 and advised[2:4] == ["--at", "2"]
    assert "replayed" not in cli(*advised, code=1).text


@pytest.mark.parametrize("detector", ["maskrcnn", "keypointrcnn"])
def test_tiles_are_trained_on_and_merged(detector):
    tiled = ("data.tile=128", f"model.detector={detector}", "data.val_images=1", "trainer.max_steps=1")
    few = ("model.options.box_batch_size_per_image=4", "model.options.box_detections_per_img=1")
    run = train("trainer.device=cuda", "trainer.amp=bf16", "trainer.accumulate=auto", *tiled, *few, base=TINY_DETECTOR)
    assert cli("eval", run.path, "--json").json["metrics"].keys() == run.summary["best"]["metrics"].keys()
