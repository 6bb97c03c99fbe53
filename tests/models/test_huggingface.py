import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import runner
from support import assert_resumes_and_scores_again, cli, python, refused, train
from support.data import PHOTOS, photo_folder, picture
from support.repositories import publish, repository

AUTO = ("data.image_size=auto", "data.eval_crop=auto", "data.resize=auto")


def settings(name):
    plain = [line for line in PHOTOS if "widths" not in line]
    return (*plain, f"data.root={photo_folder('set')}", "model=huggingface", f"model.name={name}")


@pytest.mark.parametrize(("kind", "resize"), [("vit", "squash"), ("resnet", "crop")])
def test_a_classifier_answers_as_its_own_library_does(kind, resize):
    folder = repository(kind)
    run = train(*AUTO, "optimizer.lr=0", "trainer.freeze_bn=stats", base=settings(folder))
    assert (run.checkpoint()["preprocessing"]["resize"], run.checkpoint()["config"]["data"]["image_size"]) == (
        resize,
        16,
    )
    file = picture("a.png", (200, 90, 20), (40, 40))
    own = transformers.pipeline("image-classification", str(folder))(Image.open(file))[0]
    (ours,) = cli("predict", run.path, file, "--json").json
    assert ours["label"] == run.checkpoint()["classes"][int(own["label"][-1])]
    assert ours["score"] == pytest.approx(own["score"], abs=2e-3)


@pytest.mark.parametrize("kind", ["dinov2", "vit", "mae", "dinov3", "clip"])
def test_a_backbone_keeps_its_weights_and_takes_another_size(kind):
    folder = repository(kind)
    run = train("data.image_size=24", "data.eval_size=32", "param_groups.freeze=all_but_head", base=settings(folder))
    published = {value.sum().item() for value in load_file(folder / "model.safetensors").values()}
    new = [name for name, value in run.weights.items() if value.sum().item() not in published]
    assert [name.rpartition(".")[2] for name in new] == ["weight", "bias"]


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_probe_takes_the_published_image_embedding(kind):
    folder, images = repository("clip"), torch.randn(2, 3, 16, 16)
    if kind == "siglip":
        towers = transformers.AutoConfig.from_pretrained(folder).to_dict()
        sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
        small = {size: towers["vision_config"][size] for size in sizes}
        config = transformers.SiglipConfig(
            vision_config=small | {"image_size": 16, "patch_size": 8}, text_config=small | {"vocab_size": 8}
        )
        transformers.SiglipModel(config).save_pretrained(folder)
    published = transformers.AutoModel.from_pretrained(folder).get_image_features(images).pooler_output
    run = train("trainer.probe=true", "trainer.max_steps=1", base=settings(folder))
    torch.testing.assert_close(runner.load(run.path).model.features(images), published)
    assert not any("text" in name for name in run.weights)
    averaged = train("model.pooling=patches", "trainer.max_steps=1", base=settings(folder), name="patches")
    following = train(f"init_from={averaged.path}", "trainer.max_steps=1", base=settings(folder), name="next")
    assert following.weights.keys() == averaged.weights.keys() != run.weights.keys()


def test_weights_without_a_processor_are_refused_until_their_normalisation_is_chosen():
    base = (*settings(folder := repository("vit")), "trainer.max_steps=1")
    (folder / "preprocessor_config.json").unlink()
    assert "model.without_processor" in refused(*base)
    imagenet = (0.485, 0.456, 0.406)
    cases = {
        "without_processor=model_type": (0.5,) * 3,
        "without_processor=imagenet": imagenet,
        "pretrained=false": imagenet,
    }
    for number, (choice, mean) in enumerate(cases.items()):
        assert train(f"model.{choice}", base=base, name=number).checkpoint()["preprocessing"]["mean"] == mean


def test_a_run_resumes_and_opens_without_its_repository():
    home = publish(repository("dinov2"), "lab/tiny", "a" * 40)
    base = (*settings("lab/tiny"), "model.options.drop_path_rate=0.2", *AUTO)
    whole = assert_resumes_and_scores_again(base)
    assert whole.checkpoint()["config"]["model"]["revision"] == "a" * 40
    paused = train("trainer.stop_after_steps=1", base=base, name="paused")
    shutil.rmtree(home)
    train(base=base, name="paused")
    assert paused.rows == whole.rows
    shutil.copy(whole.path / "checkpoints/best.pt", "alone.pt")
    assert cli("predict", "alone.pt", picture("a.jpg"), "--json").json[0]["label"]
    assert train(f"init_from={whole.path}", base=base, name="next").summary["status"] == "finished"
    assert "give a folder" in refused(*base, "name=new")


def test_a_checkpoint_with_another_versions_names_still_opens():
    folder = repository("vit")
    run = train("optimizer.lr=0", base=settings(folder))
    older = {f"net.{name}": value for name, value in load_file(folder / "model.safetensors").items()}
    assert older.keys() != run.weights.keys()
    torch.save(run.checkpoint("best") | {"model": older}, "older.pt")
    assert runner.load("older.pt").predict(picture("a.jpg")) == runner.load(run.path).predict("a.jpg")


def test_no_code_of_a_repository_or_a_checkpoint_runs():
    folder = repository("vit")
    (folder / "mine.py").write_text("open('ran', 'w')\nclass Config: pass\nclass Model: pass\n")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "mine.Config", "AutoModelForImageClassification": "mine.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = train("trainer.max_steps=1", base=settings(folder)).checkpoint("best")
    checkpoint["definition"]["config"] |= {"auto_map": config["auto_map"], "attn_implementation": "lab/kernel"}
    torch.save(checkpoint, "edited.pt")
    cli("predict", "edited.pt", picture("a.jpg"))
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "mine"}))
    assert "own code is never run" in refused(*settings(folder)) and not Path("ran").exists()


def test_what_is_wrong_with_a_repository_is_named():
    folder = repository("dinov2")
    assert "Did you mean drop_path_rate?" in refused(*settings(folder), "model.options.drop_path=0.1")
    assert "model=huggingface_detector" in refused(*settings(repository("detr")))
    state = load_file(folder / "model.safetensors")
    save_file({name: value for name, value in state.items() if ".1.mlp" not in name}, folder / "model.safetensors")
    assert "layer.1.mlp.fc1.weight is missing" in refused(*settings(folder))


def test_a_hub_that_never_answers_is_given_up():
    program = (
        "import sys, runner.models.hub as hub; from huggingface_hub import constants; "
        "from runner.cli.main import main; hub.SECONDS = 0.3; constants.HF_HUB_OFFLINE = False"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        program += f"; constants.ENDPOINT = 'http://127.0.0.1:{silent.getsockname()[1]}'; sys.exit(main())"
        said = python("-c", program, "model=resnet18", "model.pretrained=true", "logger=none", code=2).err
    assert "timm/resnet18.a1_in1k" in said and "does not answer" in said


def test_the_recipe_decays_the_lr_by_block_and_spares_tokens_and_norms():
    base = ("experiment=finetune_vit", f"data.root={photo_folder('set')}", f"model.name={repository('dinov2')}")
    base += ("logger=none", "data.batch_size=4", "trainer.epochs=1")
    groups = {group["name"]: group for group in cli("check", *base, "--json").json["param_groups"]}
    top = groups["task_head"]["lr"] / 10
    for depth in range(4):
        assert groups[f"layer_{depth:02}"]["lr"] == pytest.approx(top * 0.8 ** (4 - depth))
    assert (groups["layer_00"]["tensors"], groups["layer_00_no_decay"]["tensors"]) == (1, 4)
    assert_resumes_and_scores_again(base)
