import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import models

import runner
from support import TINY, TINY_DETECTOR, assert_resumes_and_scores_again, assert_same_run, cli, refused, train
from support.data import photo_folder, picture
from support.parts import own
from support.repositories import repository

CACHE = Path("cache/vision-runner/features.sqlite")


def settings(*model):
    model = model or (f"model.name={repository('dinov2')}",)
    return (
        "experiment=probe",
        "logger=none",
        f"data.root={photo_folder('set')}",
        "data.batch_size=4",
        "trainer.epochs=3",
        *model,
    )


def computed(run):
    return sum(int(line.split()[4]) for line in run.text.splitlines() if line.startswith("Computing the features"))


@pytest.mark.parametrize(
    "model",
    [
        (),
        ("model=timm", "model.name=test_resnet", "model.pretrained=false", "data.image_size=32"),
        ("model=torchvision", "model.name=squeezenet1_1", "model.pretrained=false", "data.image_size=32"),
    ],
)
def test_any_backbone_gives_an_ordinary_run(model):
    run = assert_resumes_and_scores_again(settings(*model))
    assert run.column("val/top1")[-1] == 1
    assert [one["label"] for one in cli("predict", run.path, "set/val", "--json").json] == ["blue"] * 2 + [
        "green"
    ] * 2 + ["red"] * 2


def test_the_features_are_the_frozen_models_own():
    torch.save(models.resnet18().state_dict(), "weights.pt")
    run = train(base=settings("model=resnet18", "model.pretrained=weights.pt", "data.image_size=32"))
    plain, images = models.resnet18(), torch.randn(3, 3, 32, 32)
    plain.load_state_dict(torch.load("weights.pt"))
    plain.fc = torch.nn.Identity()
    weights = run.weights
    expected = (plain.eval()(images) - weights["mean"]) / weights["std"] @ weights["head.weight"].T + weights[
        "head.bias"
    ]
    torch.testing.assert_close(runner.load(run.path).model(images), expected, atol=1e-3, rtol=1e-3)


def test_a_hit_equals_a_miss_and_only_what_changed_is_computed():
    base = settings()
    first, second = train(base=base, name="first"), train(base=base, name="second")
    uncached = train("trainer.feature_cache_mb=0", "trainer.threads=2", base=base, name="uncached")
    assert [computed(run) for run in (first, second, uncached)] == [18, 0, 18]
    assert_same_run(first, second)
    assert_same_run(first, uncached)

    shutil.move("set", "moved")
    picture("moved/train/red/0.jpg", (220, 0, 0))
    base += ("data.root=moved",)
    changed = train("seed=1", "optimizer=sgd", "trainer.amp=bf16", base=base, name="changed")
    assert computed(changed) == 1
    assert_same_run(
        changed, train("seed=1", "optimizer=sgd", "trainer.amp=bf16", "trainer.feature_cache_mb=0", base=base)
    )
    for number, other in enumerate(["data.resize=pad", "model.pretrained=false", "model.options.layer_norm_eps=0.5"]):
        assert computed(train(other, base=base, name=number)) == 18


def test_a_damaged_cache_costs_only_time():
    base = settings()
    first = train(base=base, name="first")
    with sqlite3.connect(CACHE) as database:
        database.execute("UPDATE features SET value = zeroblob(length(value)) WHERE rowid < 4")
    database.close()
    mended = train(base=base, name="mended")
    CACHE.write_bytes(b"not a database" * 100)
    run = train(base=base)
    assert computed(mended) == 3 and "cannot be used" in run.text
    assert_same_run(first, mended)
    assert_same_run(first, run)


def test_the_cache_keeps_to_its_size_and_drops_the_least_recently_used():
    from runner.data.features import FeatureCache

    cache, keys = FeatureCache(CACHE, b"model", 1), [bytes([n // 256, n % 256]) for n in range(1000)]
    features = np.random.RandomState(0).rand(1000, 768).astype(np.float32)
    for start in range(0, 1000, 20):
        cache.write(keys[start : start + 20], features[start : start + 20])
        cache.read(keys[:1], np.empty((1, 768), np.float32))
    found = cache.read(keys, copies := np.zeros_like(features))
    cache.close()
    assert CACHE.stat().st_size <= 2**20 and found[0] and not found[1:500].any() and found[-150:].all()
    assert (copies[found] == features[found]).all()


def test_ranks_augmentation_and_an_average_work_with_it():
    base = settings("model=small_cnn", "model.pretrained=false", "model.widths=[8]", "data.image_size=16")
    two = train("trainer.processes=2", "trainer.ema_decay=0.5", base=base, name="two")
    one = train("trainer.feature_cache_mb=0", "trainer.ema_decay=0.5", base=base, name="one")
    assert two.column("val_ema/loss") == pytest.approx(one.column("val/loss"), abs=0.05)
    assert torch.equal(two.weights["mean"], one.checkpoint()["ema"]["mean"])
    augmented = assert_resumes_and_scores_again((*base, "data.augment=basic", "task.mixup_alpha=1"))
    assert augmented.column("train/loss") != one.column("train/loss")


def test_it_starts_from_a_trained_run_or_another_probe():
    tuned = train(name="tuned")
    probe = train("trainer.probe=true", f"init_from={tuned.path}", name="probe")
    assert torch.equal(
        probe.weights["backbone.features.1.running_mean"], tuned.checkpoint("best")["model"]["features.1.running_mean"]
    )
    again = train("trainer.probe=true", f"init_from={probe.path}", "optimizer.lr=0")
    assert again.column("val/loss")[0] == probe.summary["best"]["metrics"]["val/loss"]
    assert train("trainer.probe=true", base=own(), name="own").summary["status"] == "finished"
    assert "for classification" in refused(*TINY_DETECTOR, "trainer.probe=true")
    assert "feature_cache_mb has no effect" in cli("check", *TINY, "trainer.feature_cache_mb=1").text


def test_a_change_in_any_module_of_an_own_model_is_a_miss(monkeypatch):
    Path("probed.py").write_text(
        "from torch import nn\n"
        "def make(num_classes):\n"
        "    return nn.Sequential(nn.Conv2d(3, 4, 16), nn.Tanh(), nn.Flatten(), nn.Linear(4, num_classes))\n"
    )
    base = settings("~model", "+model._target_=probed.make", "~model.pretrained", "data.image_size=16")
    assert [computed(train(base=base, name=name)) for name in "ab"] == [18, 0]
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda _, values: values.cos())
    assert computed(train(base=base)) == 18


def test_a_task_that_handles_its_batches_gets_images():
    Path("mirroring.py").write_text(
        "from runner import components\n"
        "class Mirroring(components.Classification):\n"
        "    def predict(self, model, batch):\n"
        "        return super().predict(model, (batch[0].flip(-1), batch[1]))\n"
    )
    base = (*TINY, "trainer.probe=true", "data.augment=none", "task._target_=mirroring.Mirroring")
    run = assert_resumes_and_scores_again(base, "--trust")
    seen = []
    trained = runner.load(run.path, trust=True)
    trained.model.register_forward_pre_hook(lambda _, given: seen.append(given[0].ndim))
    trained.evaluate()
    assert set(seen) == {4} and "may need the images" in run.text


@pytest.mark.parametrize("model", ["dinov2", "squeezenet1_1"])
def test_fine_tuning_starts_where_a_probe_ended(model):
    named = ("model=torchvision", f"model.name={model}", "model.pretrained=false", "data.image_size=32")
    base = settings() if model == "dinov2" else settings(*named)
    probe = train(base=base, name="probe")
    tuned = train("trainer.probe=false", f"init_from={probe.path}", "optimizer.lr=0", "trainer.epochs=1", base=base)
    if model == "dinov2":
        assert tuned.column("val/loss") == pytest.approx([probe.summary["best"]["metrics"]["val/loss"]], abs=1e-3)
    else:
        assert "start anew" in tuned.text
        assert torch.equal(tuned.weights["features.0.weight"], probe.weights["backbone.features.0.weight"])
