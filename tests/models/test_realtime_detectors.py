"""RF-DETR, D-FINE and RT-DETR: their sizes, their recipes and their export."""

import re

import pytest
import torch
import transformers as hf
from onnx import TensorProto, helper
from PIL import Image
from torchvision.transforms import functional as TF

import runner
from runner import components
from runner.config.compose import Composer, resolve
from runner.inference.onnx_session import Session
from runner.inference.top_k_ties import FileChoices
from runner.models.sides import Sides
from runner.training.param_groups import group_parameters
from support import cli, refused, train
from support.data import picture
from support.repositories import repository

SHAPES = ("logger=none", "trainer.device=cpu", "data=shapes", "data.train_images=4", "data.val_images=1")
ONE_STEP = (*SHAPES, "data.batch_size=2", "trainer.accumulate=2", "trainer.max_steps=1")
CLASSES = ["triangle", "unused", "circle"]


def rf_detr_small():
    vit = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 16, "num_windows": 2, "image_size": 512}
    return hf.RfDetrConfig(backbone_config=hf.RfDetrDinov2Config(**vit, out_indices=[3, 6, 9, 12]), decoder_n_points=2)


def d_fine_small():
    backbone = hf.HGNetV2Config(
        stem_channels=[3, 16, 16],
        hidden_sizes=[64, 256, 512, 1024],
        stage_in_channels=[16, 64, 256, 512],
        stage_mid_channels=[16, 32, 64, 128],
        stage_out_channels=[64, 256, 512, 1024],
        stage_num_blocks=[1, 1, 2, 1],
        stage_numb_of_layers=[3, 3, 3, 3],
        use_learnable_affine_block=True,
        out_indices=[2, 3, 4],
    )
    sizes = {"encoder_in_channels": [256, 512, 1024], "decoder_layers": 3, "decoder_n_points": [3, 6, 3]}
    return hf.DFineConfig(backbone_config=backbone, hidden_expansion=0.5, depth_mult=0.34, **sizes)


def recipe_on(config, recipe, side):
    """Returns the recipe's full-size model, with no weights, and the lr and weight decay of each parameter."""
    config.save_pretrained("full")
    hf.RTDetrImageProcessor(size={"height": side, "width": side}).save_pretrained("full")
    settings = resolve(Composer().compose([f"experiment={recipe}", "name=run"]))
    own = {key: settings["model"][key] for key in ("options", "multiscale")}
    build = components.huggingface_detector
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hf.PreTrainedModel, "initialize_weights", lambda model: None)
        model = build("full", None, False, classes=CLASSES, image_size=side, **own)
    lr, decay = settings["optimizer"]["lr"] * settings["lr_scale"], settings["optimizer"]["weight_decay"]
    groups = group_parameters(model, decay, **settings["param_groups"])
    return model, {name: (lr * one.lr_factor, one.weight_decay) for one in groups for name in one.parameters}


def test_rf_detrs_recipe_gives_each_parameter_its_authors_lr_and_decay():
    model, found = recipe_on(rf_detr_small(), "detect_rfdetr", 512)
    assert model.training_sides == list(range(352, 673, 32))
    for name, _ in model.named_parameters():
        lr, decay = 0.7e-4 if name.startswith("net.model.decoder.") else 1e-4, 1e-4
        if name.startswith("net.model.backbone.backbone."):
            layer = re.search(r"\.layer\.(\d+)\.", name)
            below_top = 14 if "embeddings" in name else 13 - int(layer[1]) if layer else 0
            lr, decay = 1.5e-4 * 0.7**2 * 0.8**below_top, 0 if re.search("bias|norm|embeddings", name) else decay
        assert found[name] == pytest.approx((lr, decay)), name


def test_d_fines_recipe_trains_the_backbone_and_its_batchnorm_at_half_the_lr():
    model, found = recipe_on(d_fine_small(), "detect_dfine", 640)
    assert model.training_sides == list(range(480, 801, 32))
    assert "net.model.backbone.model.embedder.stem1.normalization.weight" in found
    for name, parameter in model.named_parameters():
        if name.endswith((".up", ".reg_scale")):  # These define the bins.
            assert name not in found
            continue
        decays = parameter.ndim > 1 or name.endswith("lab.scale")
        assert found[name] == pytest.approx((1.25e-4 if "backbone" in name else 2.5e-4, 1.25e-4 * decays)), name


def test_the_published_models_sizes():
    assert Sides.of(rf_detr_small()) == Sides(32, 288)  # 18 by 18 patches are the fewest for 300 queries.
    assert Sides.of(d_fine_small()) == Sides(32, 128)
    assert Sides.of(hf.RfDetrConfig()) == Sides(56, 280)
    assert Sides(32, 288).around(320, 0.3125) == [288, 320, 352, 384, 416]


@pytest.mark.parametrize("kind", ["rf_detr", "d_fine"])
def test_boxes_are_transformers_in_a_batch_of_other_shapes(kind):
    model = components.huggingface_detector(str(repository(kind)), None, True, {}, CLASSES, 64, multiscale=0.5)
    model.load_state_dict(vars(model)["_runner_origin"].weights.download())
    # No image is shrunk, since RF-DETR's processor would do that without antialiasing.
    sizes = [(60, 24), (32, 48)]
    images = [TF.to_tensor(Image.open(picture(f"{size[0]}.png", size=size, seed=size[0]))) for size in sizes]
    processor = hf.AutoImageProcessor.from_pretrained(kind)
    with torch.no_grad():
        inputs = processor(images, do_rescale=False, return_tensors="pt")
        output, ours = hf.AutoModelForObjectDetection.from_pretrained(kind)(**inputs), model.eval()(images)
    theirs = processor.post_process_object_detection(output, threshold=0, target_sizes=[size[::-1] for size in sizes])
    torch.testing.assert_close(ours, [one | {"labels": one["labels"] + 1} for one in theirs], atol=1e-3, rtol=1e-3)


def test_the_size_is_chosen_varied_in_training_and_changed_only_to_a_valid_one(monkeypatch):
    folder = repository("rf_detr")
    hf.RfDetrImageProcessor(size={"shortest_edge": 70, "longest_edge": 99}).save_pretrained(folder)
    base, shapes = ("experiment=detect_rfdetr", f"model.name={folder}", *ONE_STEP), {True: set(), False: set()}
    forward = hf.RfDetrForObjectDetection.forward

    def noted(net, pixel_values, pixel_mask, **more):
        shapes[net.training].add(tuple(pixel_values.shape[2:]))
        return forward(net, pixel_values, pixel_mask, **more)

    monkeypatch.setattr(hf.RfDetrForObjectDetection, "forward", noted)
    run = train("trainer.max_steps=5", "trainer.amp=fp16", "trainer.initial_loss_scale=1", base=base)
    assert runner.Run(run.path).config["data"]["image_size"] == 64 and "data.image_size" in run.meta["resolved"]
    assert shapes == {True: {(48, 48), (64, 64), (80, 80)}, False: {(64, 64)}}

    cli("eval", run.path, "data.image_size=96")
    assert shapes[False] == {(64, 64), (96, 96)}
    assert "64 or 80" in cli("eval", run.path, "data.image_size=72", code=2).text
    assert "at least 32. Use 32." in refused(*base, "data.image_size=16")


def test_anchors_that_a_config_fixes_follow_the_size():
    folder = str(repository("rt_detr_v2"))
    hf.AutoConfig.from_pretrained(folder, anchor_image_size=[64, 64]).save_pretrained(folder)
    model = components.huggingface_detector(folder, None, False, {}, CLASSES, 96).eval()
    assert model([torch.rand(3, 50, 70)])[0]["boxes"].shape == (6, 4)


def test_multiscale_is_refused_for_a_model_that_keeps_shapes():
    with pytest.raises(runner.UserError, match=r"data\.scale_range"):
        components.huggingface_detector(str(repository("detr")), None, False, {}, CLASSES, 64, multiscale=0.2)


def test_a_model_whose_proposals_all_tie_is_exported():
    untrained = (f"model.name={repository('rt_detr_v2')}", "model.pretrained=false", "trainer.ema_decay=null")
    run = train(base=("experiment=detect_dfine", *untrained, *ONE_STEP))
    cli("export", run.path, "--out", "model.onnx")


def test_only_ties_are_broken_as_the_file_does():
    graph = helper.make_graph(
        [helper.make_node("TopK", ["scores", "k"], ["values", "indices"])],
        "top",
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [3])],
        [helper.make_tensor_value_info("values", TensorProto.FLOAT, [2])],
        [helper.make_tensor("k", TensorProto.INT64, [1], [2])],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    with FileChoices(Session(model.SerializeToString())).followed_on(torch.tensor([0.0, 1, 2])):
        assert torch.tensor([1.00001, 1, 2]).topk(2).indices.tolist() == [2, 1]
        assert torch.tensor([1.01, 1, 2]).topk(2).indices.tolist() == [2, 0]
