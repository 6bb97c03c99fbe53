"""Files of one input shape, and of a lower precision. Their answers are worked out with onnxruntime alone."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

import runner
from runner.data.preprocessing import Preprocessing
from runner.inference import export as exporting
from runner.inference import onnx_precision
from runner.inference.export_inputs import fitted
from runner.inference.export_scores import Score
from runner.inference.onnx_editing import folded
from runner.inference.onnx_fixed import without_antialiasing
from runner.inference.onnx_steps import preparing
from runner.tasks.detection.mask_pasting import pasted_masks
from support import TINY_DETECTOR, cli, once, refused, train, trained
from support.data import PHOTOS, photo_folder, picture
from support.exports import only_trace, opened
from support.repositories import repository

PREP = Preprocessing("class", 3, 24, None, 24, 29, None, (0,) * 3, (1 / 255,) * 3)


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    only_trace(monkeypatch)


@once
def _train_on_photos():
    root = photo_folder("set", [("train", 4), ("val", 4)])
    picture(root / "val/red/mislabelled.jpg", (30, 200, 30))
    settings = ["model.widths=[32,64]", "trainer.epochs=12", "trainer.eval_every_epochs=12", "data.resize=crop"]
    train(
        f"data.root={root}", *settings, base=[line for line in PHOTOS if "widths" not in line and "epochs" not in line]
    )


@pytest.fixture
def run():
    _train_on_photos()
    return runner.load("outputs/run")


def fixed_shape(file):
    """Returns the input's shape, having checked that the file is standard ONNX with no antialiased resize."""
    model = onnx.load(file)
    onnx.checker.check_model(model)
    assert [opset.domain for opset in model.opset_import] == [""]
    assert not any(one.name == "antialias" and one.i for node in model.graph.node for one in node.attribute)
    (given,) = model.graph.input
    return [side.dim_value for side in given.type.tensor_type.shape.dim]


def graph_of(module, example):
    buffer = io.BytesIO()
    torch.onnx.export(module.eval(), (example,), buffer, dynamo=False, input_names=["x"], output_names=["y"])
    return folded(onnx.load_from_string(buffer.getvalue()))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(97, 160), (130, 41), (29, 29), (9, 13), (1, 2)])
def test_fixed_steps_equal_torchvisions(mode, shape):
    image = torch.from_numpy(np.random.RandomState(0).randint(0, 256, (*shape, 3), dtype=np.uint8))
    steps = without_antialiasing(preparing(replace(PREP, interpolation=mode), shape), image)
    assert not {"Resize", "Shape"} & {node.op_type for node in steps.graph.node}
    found = opened(steps.SerializeToString())[0](image=image.numpy())["pixels"][0]
    expected = TF.center_crop(TF.resize(image.permute(2, 0, 1), [29], InterpolationMode(mode)), [24, 24])
    assert np.mean(np.abs(found - expected.numpy()) > 1.01) <= 0.002


@pytest.mark.parametrize("how", ["crop", "pad", "squash"])
def test_an_image_is_fitted_to_the_shape_as_pillow_fits_it(how):
    image = Image.fromarray(np.random.RandomState(0).randint(0, 256, (4, 8, 3), np.uint8)).resize((160, 90))
    fit = {"crop": ImageOps.fit, "pad": ImageOps.pad, "squash": Image.Image.resize}[how]
    found, _ = fitted(TF.pil_to_tensor(image), (30, 40), replace(PREP, resize=how))
    assert np.abs(found.permute(1, 2, 0).numpy() - np.asarray(fit(image, (40, 30)), int)).mean() < 2


def test_a_classifier_of_one_shape_gives_predicts_probabilities(run):
    found = cli("export", run.path, "--out", "model.onnx", "--shape", "45x70", "--json").json
    assert fixed_shape("model.onnx") == [45, 70, 3] and found["shape"] == [45, 70]
    assert found["torch_score"] == run.evaluate()["val/top1"]
    image = np.random.RandomState(0).randint(0, 256, (45, 70, 3), dtype=np.uint8)
    (result,), (model, metadata) = run.predict(image, top_k="all"), opened()
    given = dict(zip(metadata["classes"], model(image=image)["probabilities"], strict=True))
    assert given == pytest.approx({one["label"]: one["score"] for one in result["top"]}, abs=0.005)

    run.export("raw.onnx", raw=True, shape=(16, 16), precision="int8")
    assert fixed_shape("raw.onnx") == [1, 3, 16, 16]
    assert "16x16" in refused("export", run.path, "--out", "other.onnx", "--raw", "--shape", "32x32")


@pytest.mark.parametrize("shape", ["224", "0x5", "3x224x224", "-4x4", "4.5x4", "9000x10", ""])
def test_a_bad_shape_is_refused_before_the_run_is_opened(shape):
    assert "--shape" in refused("export", "no-run", "--out", "model.onnx", f"--shape={shape}")


@pytest.mark.parametrize(("precision", "fraction"), [("fp16", 0.55), ("int8", 0.35)])
def test_a_smaller_file_has_the_size_and_score_that_are_printed(run, precision, fraction):
    result = cli("export", run.path, "--out", "model.onnx", "--precision", precision, "--json")
    found, (model, metadata) = result.json, opened()
    right = [
        metadata["classes"][model(image=np.asarray(Image.open(file)))["probabilities"].argmax()] == file.parent.name
        for file in Path("set/val").glob("*/*")
    ]
    assert 0.8 < np.mean(right) < 1 and found["score"] == found["fp32"]["score"] == pytest.approx(np.mean(right))
    assert found["bytes"] == Path("model.onnx").stat().st_size < fraction * found["fp32"]["bytes"]
    assert "fp32 file" in result.text and f"{precision} file" in result.text and f"{np.mean(right):.4f}" in result.text


def test_only_training_images_calibrate_and_only_so_many_are_scored(run, monkeypatch):
    def exported():
        found = cli("export", run.path, "data.root=set", "--out", "a.onnx", "--precision", "int8", "--json").json
        assert found["layers"]["integer"] and found["scored_images"] == 5
        return Path("a.onnx").read_bytes()

    def brighten(split):
        for file in Path("set", split).glob("*/*"):
            Image.open(file).point(lambda value: value + 20).save(file)

    monkeypatch.setattr(exporting, "_SCORED_IMAGES", 5)
    before = exported()
    brighten("val")
    assert exported() == before
    brighten("train")
    assert exported() != before
    assert "training" in refused("export", run.path, "data.root=set/val", "--out", "a.onnx", "--precision", "int8")


def test_a_file_that_loses_its_score_gives_way_or_is_refused(run, monkeypatch):
    monkeypatch.setattr(onnx_precision, "_MAX_DRIFT", np.inf)
    monkeypatch.setattr(onnx_precision, "_MULTIPLIED", 0.1)  # Every weight of an integer layer rounds to zero.
    found = run.export("model.onnx", precision="int8")
    assert found["layers"]["integer"] == 0 and found["score"] == found["fp32"]["score"]

    monkeypatch.setattr(onnx_precision, "_STORED", 0.1)
    before = Path("model.onnx").read_bytes()
    assert "fp16" in cli("export", run.path, "--out", "model.onnx", "--precision", "int8", code=1).text
    assert Path("model.onnx").read_bytes() == before


@pytest.mark.parametrize(("images", "lost", "is_far"), [(20, 1, False), (20, 6, True), (50, 2, False), (50, 7, True)])
def test_a_near_tie_or_two_is_no_great_loss(images, lost, is_far):
    def score(wrong):
        right = np.arange(images) >= wrong
        return Score(right.mean(), [np.delete(right, one).mean() for one in range(images)], images)

    assert score(lost).is_far_below(score(0)) == is_far


def test_outlying_channels_do_not_ruin_int8():
    """As in a ConvNeXt, one channel of each activation is a thousand times the rest, and the next layer undoes that."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    net.extend([nn.Linear(16, 32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)]).requires_grad_(False)
    for parameter in (net[0].weight, net[0].bias, net[4].weight, net[4].bias):
        parameter[0] *= 1000
    net[1].weight[0] /= 1000
    net[5].weight[:, 0] /= 1000
    inputs = torch.randn(80, 1, 3, 8, 8)
    smaller = next(onnx_precision.in_int8(graph_of(net, inputs[0]), list(inputs[:64])))
    model, _ = opened(smaller.model.SerializeToString())
    found, expected = np.concatenate([model(x=one.numpy())["y"] for one in inputs[64:]]), net(inputs[64:, 0]).numpy()
    assert (smaller.layers, smaller.integer_layers) == (5, 2) and (found - expected).std() < 0.05 * expected.std()


def test_a_weight_beyond_fp16_stays_in_fp32():
    layer = nn.Linear(4, 4).requires_grad_(False)
    layer.weight[0, 0] = 1e6
    (smaller,) = onnx_precision.in_fp16(graph_of(layer, torch.ones(1, 4)))
    found = opened(smaller.model.SerializeToString())[0](x=np.ones((1, 4), np.float32))["y"]
    assert found == pytest.approx(layer(torch.ones(1, 4)).numpy(), rel=1e-5)


def test_a_detectors_score_is_pycocotools_score_of_the_written_file(monkeypatch):
    """The labels are some of the model's own boxes, on images that the file gets at half their size, and padded."""
    monkeypatch.setattr(Score, "is_far_below", lambda *_: False)  # An untrained model's boxes are all near ties.
    run = runner.load(trained(base=TINY_DETECTOR).path)
    images, objects = [], []
    for number in range(6):
        image = Image.fromarray(np.random.RandomState(number).randint(0, 256, (8, 10, 3), np.uint8)).resize((160, 128))
        images.append({"id": number, "file_name": f"{number}.png", "width": 160, "height": 128})
        for one in run.predict(image)[0]["detections"][::2]:
            objects.append(one | {"id": len(objects) + 1, "image_id": number, "area": 100, "iscrowd": 0})
        Path(folder := "set/val" if number < 4 else "set/train").mkdir(parents=True, exist_ok=True)
        image.save(f"{folder}/{number}.png")
    categories = list({one["label"]: {"id": one["category_id"], "name": one["label"]} for one in objects}.values())
    for split, chosen in [("val", images[:4]), ("train", images[4:])]:
        own = [one for one in objects if one["image_id"] in [image["id"] for image in chosen]]
        labels = {"images": chosen, "annotations": own, "categories": categories}
        Path("set", split, "_annotations.coco.json").write_text(json.dumps(labels))
    options = ["--shape", "64x96", "--precision", "int8", "--json"]
    found = cli("export", run.path, "data=coco", "data.root=set", "--out", "model.onnx", *options).json
    assert fixed_shape("model.onnx") == [64, 96, 3]

    (model, metadata), results = opened(), []
    for number in range(4):
        padded = Image.new("RGB", (96, 64), (124, 116, 104))
        padded.paste(TF.to_pil_image(TF.resize(TF.pil_to_tensor(Image.open(f"set/val/{number}.png")), [64, 80])))
        for box, score, label in zip(*model(image=np.asarray(padded)).values(), strict=True):
            category = metadata["category_ids"][label]
            results.append({"image_id": number, "bbox": (2 * box).tolist(), "score": score, "category_id": category})
    truth = COCO("set/val/_annotations.coco.json")
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert found["score"] == pytest.approx(evaluation.stats[0], abs=1e-6) and found["score"] > 0.02


def test_box_arithmetic_stays_in_fp32(monkeypatch):
    monkeypatch.setattr(onnx_precision, "_MAX_DRIFT", np.inf)
    monkeypatch.setattr(Score, "loss_from", lambda *_: 0)
    layers = runner.load(trained(base=TINY_DETECTOR).path).export("raw.onnx", raw=True, precision="int8")["layers"]
    assert 0 < layers["integer"] < layers["all"]
    nodes = {name: node for node in onnx.load("raw.onnx").graph.node for name in node.output}
    waiting, operators = ["boxes"], {}
    while waiting:  # Goes back from the boxes, as far as the layers that predict them.
        if (node := nodes.get(name := waiting.pop())) and name not in operators:
            operators[name] = node.op_type
            waiting += [] if node.op_type in ("Conv", "Gemm", "Shape") else node.input
    assert {"Exp", "Conv", "Gemm"} <= set(operators.values()) and "DequantizeLinear" not in operators.values()


@pytest.mark.parametrize("count", [0, 20])
def test_masks_are_pasted_as_torchvision_pastes_them(count):
    torch.manual_seed(0)
    corners = torch.rand(count, 2, 2).sort(dim=1).values * torch.tensor([70, 50])
    masks, boxes = torch.rand(count, 1, 28, 28), corners.flatten(1)
    torch.testing.assert_close(pasted_masks(masks, boxes, (50, 70)), paste_masks_in_image(masks, boxes, (50, 70)))


def test_a_resize_inside_the_network_is_replaced_too():
    base = [line for line in TINY_DETECTOR if not line.startswith("model")]
    model = ["experiment=detect_detr", f"model.name={repository('rt_detr')}"]
    run = runner.load(train(*model, "data.train_images=2", "data.val_images=1", base=base).path)
    run.export("model.onnx", shape="64x80")
    assert fixed_shape("model.onnx") == [64, 80, 3]
    image = np.random.RandomState(0).randint(0, 256, (64, 80, 3), dtype=np.uint8)
    scores = sorted((one["score"] for one in run.predict(image)[0]["detections"]), reverse=True)
    assert scores and opened()[0](image=image)["scores"] == pytest.approx(scores, abs=1e-3)
