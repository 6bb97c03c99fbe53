"""The head that starts from a fit, the frozen first blocks, and the recipe that uses both."""

import json
import re
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import Ridge

from runner.storage.upgrade.composer import composer_at
from runner.training.param_groups import group_parameters
from support import assert_same_run, cli, train
from support.repositories import repository

SIDE, IMAGES = 32, 18
RECIPE = ("experiment=finetune", "logger=none", "trainer.device=cpu", "data.root=set", f"data.image_size={SIDE}")
SMALL = (*RECIPE, "data.batch_size=4", "model.name=test_convnext", "model.pretrained=weights.safetensors")
STILL = ("lr_scale=1e-30", "trainer.max_steps=1")


@pytest.fixture
def pixels():
    """Writes noise of three classes and a small model's weights, and returns the training images."""
    images = np.random.RandomState(0).randint(0, 256, (IMAGES + 6, SIDE, SIDE, 3), dtype=np.uint8)
    for index, image in enumerate(images):
        folder = Path("set", "train" if index < IMAGES else "val", "abc"[index % 3])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    torch.manual_seed(0)
    save_file(timm.create_model("test_convnext").state_dict(), "weights.safetensors")
    return torch.from_numpy(images[:IMAGES]).permute(0, 3, 1, 2) / 255


def assert_is_fitted(run, pixels, labels):
    model, preprocessing = timm.create_model("test_convnext", num_classes=3).eval(), run.checkpoint()["preprocessing"]
    model.load_state_dict(run.weights)
    inputs = torchvision.transforms.functional.normalize(pixels, preprocessing["mean"], preprocessing["std"])
    with torch.no_grad():
        features = model.forward_head(model.forward_features(inputs), pre_logits=True).double().numpy()
        logits = model(inputs).numpy()
    ridge = Ridge(alpha=3 * len(features) * features.var(axis=0).mean()).fit(features, 6 * labels - 3)
    np.testing.assert_allclose(logits, ridge.predict(features), atol=0.01)


@pytest.mark.parametrize("overrides", [[], ["trainer.processes=2"], ["optimizer=sgd", "trainer.amp=bf16"]])
def test_the_head_starts_as_ridge_regression_on_the_features(pixels, overrides):
    run = train(*STILL, *overrides, base=SMALL)
    assert_is_fitted(run, pixels, np.eye(3)[np.arange(IMAGES) % 3])


def test_the_head_is_fitted_to_several_labels_too(pixels):
    labels = np.eye(3)[np.arange(IMAGES + 6) % 3]
    labels[::4, 1] = 1
    rows = ["file,split,a,b,c"]
    for index, own in enumerate(labels.astype(int)):
        split = "train" if index < IMAGES else "val"
        rows.append(f"{split}/{'abc'[index % 3]}/{index}.png,{split},{','.join(map(str, own))}")
    Path("set/labels.csv").write_text("\n".join(rows))
    assert_is_fitted(train(*STILL, "data.root=set/labels.csv", base=SMALL), pixels, labels[:IMAGES])


@pytest.mark.parametrize("limit", [["trainer.head_fit_images=6"], ["sampler=epoch_subset", "sampler.subset_size=6"]])
def test_the_fit_keeps_to_its_limit_and_to_the_samplers_subset(pixels, limit):
    assert "features of 6 training" in train(*STILL, *limit, base=SMALL).text


def test_a_fitted_run_resumes_and_forks_exactly_and_init_from_keeps_its_head(pixels):
    base = (*SMALL, "trainer.max_steps=3")
    whole = train(base=base, name="whole")
    train("trainer.stop_after_steps=1", base=base)
    resumed = train(base=base)
    assert "Fitting" not in resumed.text
    assert_same_run(resumed, whole)
    cli("fork", whole.path, "--at", 1, "name=fork")
    assert_same_run(type(whole)(whole.path.with_name("fork")), whole)

    second = train(*STILL, f"init_from={whole.path}", base=SMALL, name="second")
    torch.testing.assert_close(second.weights["head.fc.weight"], whole.checkpoint("best")["model"]["head.fc.weight"])


def test_a_stored_run_of_the_former_recipe_continues_when_its_command_is_repeated(pixels, shallow_resnets):
    base = (
        *RECIPE,
        "model.pretrained=false",
        "data.batch_size=2",
        "trainer.steps_per_epoch=1",
        "trainer.eval_every_epochs=5",
    )
    with mock.patch("runner.cli.train.Composer", partial(composer_at, 1)):  # These are release 1af8034's files.
        train("trainer.stop_after_steps=1", base=base)
    run = train(base=base)
    config = run.checkpoint()["config"]
    assert (config["model"]["name"], config["lr_scale"], config["trainer"]["epochs"]) == ("resnet18", 0.5, 5)
    assert config["param_groups"]["freeze_blocks"] is config["trainer"]["head_fit_images"] is None
    assert (run.summary["step"], len(run.meta["resumes"]), run.meta["changes"]) == (5, 1, [])


def test_random_weights_are_neither_frozen_nor_fitted(pixels):
    pretrained = json.loads(cli("check", *SMALL, "--json").out)["param_groups"]
    random = json.loads(cli("check", *SMALL, "model.pretrained=false", "--json").out)["param_groups"]
    everything = sum(one.numel() for one in timm.create_model("test_convnext", num_classes=3).parameters())
    assert pretrained[0]["values"] < random[0]["values"] == everything
    assert "Fitting" not in train(*STILL, "model.pretrained=false", base=SMALL).text


def test_batchnorm_keeps_the_statistics_that_the_head_was_fitted_with(pixels, shallow_resnets):
    torch.save(torchvision.models.resnet18().state_dict(), "resnet.pt")
    base = (*RECIPE, "model=resnet18", "data.batch_size=4", "trainer.max_steps=1")
    first = train("model.pretrained=resnet.pt", base=base)
    second = train(f"init_from={first.path}", base=base, name="second")
    random = train("model.pretrained=false", base=base, name="random")
    has_moved = [bool(run.weights["layer4.0.bn2.running_mean"].any()) for run in (first, second, random)]
    assert has_moved == [False, False, True]


def test_a_large_gradient_moves_the_weights_by_no_more_than_the_lr(pixels):
    plain = ("optimizer=sgd", "optimizer.nesterov=false", "optimizer.weight_decay=0", "scheduler=constant")
    start = train(*STILL, base=SMALL, name="start")
    run = train(*plain, "optimizer.lr=0.1", "lr_scale=1", "trainer.max_steps=1", base=SMALL)
    moved = torch.cat([(run.weights[name] - start.weights[name]).flatten() for name in run.weights])
    assert run.column("train/grad_norm")[0] > 1.5 and moved.norm() == pytest.approx(0.1, rel=0.01)


def test_the_recipe_fits_and_freezes_a_transformer_of_hugging_faces(pixels):
    run = train(*STILL, "model=huggingface", f"model.name={repository('dinov2')}", "data.image_size=auto", base=RECIPE)
    assert "Fitting" in run.text and "keeps its start" not in run.text
    assert re.search(r"Training [\d,]+ of [\d,]+ parameters", run.text)


def test_a_head_that_is_no_linear_layer_keeps_its_start(pixels):
    torch.save(torchvision.models.squeezenet1_1().state_dict(), "squeezenet.pt")
    model = ("model=torchvision", "model.name=squeezenet1_1", "model.pretrained=squeezenet.pt")
    assert "The head keeps its start" in train(*STILL, *model, base=RECIPE).text


@pytest.mark.parametrize(
    ("build", "blocks", "first_trained"),
    [
        (torchvision.models.resnet18, 0, "conv1.weight"),
        (torchvision.models.resnet18, 3, "layer2.0.conv1.weight"),
        (torchvision.models.resnet18, 99, "fc.weight"),
        (torchvision.models.resnet50, 0.65, "layer3.4.conv1.weight"),
        (torchvision.models.vit_b_32, 0.65, "encoder.layers.encoder_layer_8.ln_1.weight"),
        (lambda: timm.create_model("convnext_tiny"), 0.65, "stages.2.blocks.6.gamma"),
    ],
)
def test_the_first_blocks_are_frozen_in_any_model(build, blocks, first_trained):
    with torch.device("meta"):
        model = build()
    unset = dict.fromkeys(["norm_weight_decay", "bias_weight_decay", "bias_lr_factor"])
    (group,) = group_parameters(model, 0.1, **unset, no_decay=[], lr_factors={}, freeze=[], freeze_blocks=blocks)
    names = [name for name, _ in model.named_parameters()]
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert list(group.parameters) == trained == names[names.index(first_trained) :]
