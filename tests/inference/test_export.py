"""The exported file is run by onnxruntime alone, on pixels that Pillow reads."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

import runner
from runner.data.datasets import View
from runner.data.preprocessing import Preprocessing, Sizes
from runner.inference.inputs import store_of
from runner.inference.onnx_steps import preparing
from runner.tasks.classification.split import ClassSplit
from support import ROOT, TINY_DETECTOR, cli, refused, train, trained
from support.data import PHOTOS, photo_folder, picture
from support.exports import only_trace, opened
from support.parts import own
from support.repositories import repository


@pytest.fixture
def by_tracing(monkeypatch):
    only_trace(monkeypatch)


def pixels(file):
    return np.asarray(Image.open(file).convert("RGB"))


def scenes():
    """Of other shapes than any that the export saw, with detail that a wrong crop or filter would change."""
    for seed, size in enumerate([(57, 31), (23, 70), (11, 9)]):
        patches = np.random.RandomState(seed).randint(0, 256, (5, 5, 3), dtype=np.uint8)
        Image.fromarray(patches).resize(size, Image.Resampling.NEAREST).save(f"{seed}.png")
        yield f"{seed}.png"


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.resize=pad", "model=mlp"],
        ["data.resize=squash", "data.channels=1", "trainer.amp=bf16"],
        ["model=timm", "model.name=test_resnet", "data.image_size=32", "data.eval_crop=0.8"],
        ["model=huggingface", "model.name=vit"],
        ["model=huggingface", "model.name=dinov2", "trainer.probe=true"],
    ],
)
def test_a_classifier_gives_predicts_probabilities(overrides, request):
    if overrides[0].startswith("data.resize"):  # These are about the steps before the network.
        request.getfixturevalue("by_tracing")
    for kind in re.findall(r"name=(vit|dinov2)", str(overrides)):
        repository(kind)
    base = [line for line in PHOTOS if "widths" not in line]
    run = train(f"data.root={photo_folder('set')}", "lr_scale=0.1", *overrides, base=base)
    assert cli("export", run.path, "--out", "model.onnx", "--json").json["agreement"] == 1
    model, metadata = opened()
    for result in runner.Run(run.path).predict(scenes(), top_k="all"):
        found = dict(zip(metadata["classes"], model(image=pixels(result["file"]))["probabilities"], strict=True))
        assert found == pytest.approx({one["label"]: one["score"] for one in result["top"]}, abs=0.01)
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest-exact"])
@pytest.mark.parametrize("seed", range(5))
def test_the_steps_equal_torchvisions(mode, seed):
    random = np.random.RandomState(seed)
    image = random.randint(0, 256, (*random.randint(5, 200, 2), 3), dtype=np.uint8)
    prep = Preprocessing("class", 3, 24, None, 24, 29, None, (0,) * 3, (1 / 255,) * 3, mode)
    found = opened(preparing(prep).SerializeToString())[0](image=image)["pixels"][0]
    expected = TF.center_crop(TF.resize(torch.tensor(image).permute(2, 0, 1), [29], InterpolationMode(mode)), [24, 24])
    assert np.mean(np.abs(found - expected.numpy()) > 1.01) <= (0.1 if mode == "nearest-exact" else 0.002)


def test_several_labels_and_the_bare_network(request):
    photo_folder("set", [("", 4)])
    rows = (
        f"{file.relative_to('set')},{file.parent.name}{'|x' * int(file.stem == '0')}"
        for file in Path("set").glob("*/*")
    )
    Path("set/labels.csv").write_text("\n".join(["file,labels", *rows]))
    run = runner.train(*PHOTOS, "data=csv", "data.root=set", "data.val_fraction=0.3")
    run.export("raw.onnx", raw=True)
    (model, metadata), batch = opened("raw.onnx"), torch.randn(3, 3, 16, 16)
    assert model(pixels=batch.numpy())["logits"] == pytest.approx(run.model(batch).detach().numpy(), abs=1e-4)
    assert metadata["preprocessing"]["mean"] == [0.485, 0.456, 0.406]

    request.getfixturevalue("by_tracing")
    found = run.export("small.onnx", shape=(20, 30), precision="fp16")
    assert found["metric"] == "val/mAP" and found["torch_score"] == run.evaluate()["val/mAP"]
    found = run.export("model.onnx")
    assert found["score"] == pytest.approx(found["torch_score"])
    (model, metadata), (result,) = opened(), run.predict(picture("a.png"))
    assert model(image=pixels("a.png"))["probabilities"] == pytest.approx(list(result["scores"].values()), abs=0.01)
    assert metadata["thresholds"] == [run.summary["best"]["metrics"][f"val/threshold/{name}"] for name in run.classes]


@pytest.mark.parametrize("kind", ["fasterrcnn", "maskrcnn", "keypointrcnn", "detr", "rt_detr"])
def test_a_detector_gives_predicts_objects(kind):
    base = [line for line in TINY_DETECTOR if "detr" not in kind or not line.startswith("model")]
    model = (
        ["experiment=detect_detr", f"model.name={repository(kind)}"]
        if "detr" in kind
        else [f"model.detector={kind}", "model.fpn_channels=16"]
    )
    run = train(*model, "data.train_images=2", "data.val_images=1", base=base)
    cli("export", run.path, "--out", "model.onnx")
    model, metadata = opened()
    assert metadata["threshold"] == run.summary["best"]["metrics"]["val/threshold"]
    # At the model's own size resizing rounds nothing, so no near tie is tipped.
    image = np.random.RandomState(0).randint(0, 32, (64, 80, 3), dtype=np.uint8) * 8
    loaded = runner.Run(run.path)
    for given in (image, image.transpose(1, 0, 2).copy()):
        ours = sorted(loaded.predict(given)[0]["detections"], key=lambda one: -one["score"])
        found = model(image=given)
        assert ours and [metadata["classes"][label] for label in found["labels"]] == [one["label"] for one in ours]
        assert found["scores"] == pytest.approx([one["score"] for one in ours], abs=1e-3)
        assert found["boxes"] == pytest.approx(np.array([one["bbox"] for one in ours]), abs=0.1)
        if kind == "maskrcnn":
            assert np.mean(found["masks"] != [coco_mask.decode(one["segmentation"]) for one in ours]) < 1e-3
        if kind == "keypointrcnn":
            assert np.mean(np.abs(found["keypoints"].ravel() - np.ravel([o["keypoints"] for o in ours])) > 0.1) < 0.05
    larger = model(image=np.repeat(np.repeat(image, 3, axis=0), 3, axis=1))
    assert {name: metadata["preprocessing"][name] for name in ("kind", "std")} == {"kind": "detection", "std": [1] * 3}
    assert (larger["boxes"][:, 0] + larger["boxes"][:, 2]).max() > 80 and larger["boxes"][:, 2].max() <= 241


def test_a_file_that_fails_is_not_kept_and_the_reason_is_given(monkeypatch, by_tracing):
    run = train(f"data.root={photo_folder('set')}", base=PHOTOS)
    Path("model.onnx").write_text("earlier")
    relu, calls = torch.nn.ReLU.forward, itertools.count(1)
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda self, x: relu(self, x) * next(calls))
    assert (
        "did not give the model's outputs" in cli("export", run.path, "--out", "model.onnx", "--overwrite", code=1).text
    )
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: torch.special.bessel_j0(x))
    assert "bessel" in cli("export", run.path, "--out", "model.onnx", "--overwrite", code=1).text
    assert Path("model.onnx").read_text() == "earlier"
    assert ".onnx" in refused("export", run.path, "--out", "model.pt")
    assert "--out" in refused("export", run.path, "--out", "model.onnx/a.onnx")


def test_a_dataset_of_ones_own_exports_only_its_network(by_tracing):
    run = train(base=own())
    assert "--raw" in refused("export", run.path, "--out", "model.onnx", "--trust")
    assert cli("export", run.path, "--out", "model.onnx", "--trust", "--raw", "--json").json["agreement"] == 1


def test_the_manuals_example(capsys, by_tracing):
    run = train(
        f"data.root={photo_folder('set')}",
        "trainer.epochs=12",
        "trainer.eval_every_epochs=12",
        "monitor.metric=loss",
        base=PHOTOS,
    )
    cli("export", run.path, "--out", "model.onnx")
    picture("photo.jpg", (30, 200, 30))
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out.startswith("green ") and len(example.splitlines()) <= 10 and "runner" not in example


@pytest.mark.parametrize("size", [(24, 271), (273, 11), (9, 200), (7, 300)])
def test_thin_strips_are_cropped_as_in_training(size):
    noise = np.random.RandomState(0).randint(0, 256, (*size, 3), dtype=np.uint8)
    split = ClassSplit.unlabelled(store_of([noise]), ["a"])
    prep = replace(split.preprocessing(Sizes(16, eval_crop=0.875)), mean=(0,) * 3, std=(1 / 255,) * 3)
    found = opened(preparing(prep).SerializeToString())[0](image=noise)["pixels"][0]
    assert np.abs(found - split.dataset(View(prep))[0][0].numpy()).mean() < 0.5


def test_a_bare_detector_gives_boxes_in_the_prepared_image():
    run = runner.load(trained(base=TINY_DETECTOR).path)
    measured = run.export("raw.onnx", raw=True)
    assert measured["compared"] and measured["agreement"] == 1
    image = torch.rand(3, 64, 80, generator=torch.Generator().manual_seed(0))
    (expected,) = run.model([image])
    found = opened("raw.onnx")[0](pixels=image[None].numpy())
    assert found["boxes"][:, :2] == pytest.approx(expected["boxes"][:, :2].detach().numpy(), abs=0.1)
