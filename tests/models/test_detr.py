import pytest
import torch
import transformers
from PIL import Image
from torchvision.transforms import functional as TF

from runner import components
from support import TINY_DETECTOR, assert_resumes_and_scores_again, cli, refused, train
from support.data import picture
from support.repositories import repository

KINDS = ["detr", "rt_detr_v2", "d_fine", "rf_detr"]
CLASSES = ["triangle", "unused", "circle"]


def settings(kind):
    plain = [line for line in TINY_DETECTOR if not line.startswith("model")]
    return (
        "experiment=detect_detr",
        *plain,
        "data.train_images=4",
        "data.val_images=1",
        f"model.name={repository(kind)}",
    )


def pretrained(kind, classes=CLASSES):
    model = components.huggingface_detector(str(repository(kind)), None, True, {}, classes, 64)
    model.load_state_dict(vars(model)["_runner_origin"].weights.download())
    return model.eval()


@pytest.mark.parametrize("kind", KINDS)
def test_it_finds_what_its_own_library_finds(kind):
    model, image = (
        pretrained(kind),
        Image.open(picture("a.png", (200, 90, 20), (96, 64) if kind == "detr" else (64, 64))),
    )
    processor = transformers.AutoImageProcessor.from_pretrained(kind)
    with torch.no_grad():
        (ours,) = model([TF.to_tensor(image)])
        output = transformers.AutoModelForObjectDetection.from_pretrained(kind)(**processor(image, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(output, threshold=0, target_sizes=[image.size[::-1]])
    torch.testing.assert_close(ours, theirs | {"labels": theirs["labels"] + 1}, atol=1e-3, rtol=1e-3)


def test_its_loss_is_its_own_librarys_also_with_padding_and_no_objects():
    model = pretrained("detr")
    images = [Image.open(picture(f"{width}.png", size=(width, 64), seed=width)) for width in (96, 70)]
    objects = [[{"bbox": [10, 20, 30, 25], "category_id": 2, "area": 750}], []]
    inputs = transformers.AutoImageProcessor.from_pretrained("detr")(
        images, [{"image_id": 0, "annotations": own} for own in objects], return_tensors="pt"
    )
    for labels, image in zip(inputs["labels"], images, strict=True):  # DETR's boxes are shares of the unpadded image
        labels["boxes"] *= torch.tensor([96 / image.width, 1] * 2)
    targets = [
        {"boxes": torch.tensor([[10.0, 20, 40, 45]]), "labels": torch.tensor([3])},
        {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long)},
    ]
    theirs = transformers.AutoModelForObjectDetection.from_pretrained("detr")(**inputs).loss
    assert model(list(map(TF.to_tensor, images)), targets)["total"].item() == pytest.approx(theirs.item(), rel=1e-4)


def test_classes_keep_their_head_by_name():
    before, after = (pretrained("detr", names).net.class_labels_classifier for names in (CLASSES, ["CIRCLE", "new"]))
    assert torch.equal(after.weight[[0, 2]], before.weight[[2, 3]])
    torch.testing.assert_close(after.weight[1], before.weight[:3].mean(dim=0))


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_backbone_runs_in_16_bits(kind):
    model, seen = pretrained(kind), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            module.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out.dtype}))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        (found,) = model([torch.rand(3, 64, 64)])
    assert {("backbone" in name, dtype) for name, dtype in seen.items()} == {
        (True, torch.bfloat16),
        (False, torch.float32),
    }
    assert found["boxes"].dtype == torch.float32


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_resumes_and_predicts(kind):
    run = assert_resumes_and_scores_again(
        (*settings(kind), "trainer.amp=bf16", "trainer.ema_decay=0.5", "data.batch_size=1", "trainer.max_steps=2")
    )
    assert len(cli("predict", run.path, picture("a.jpg"), "--json").json[0]["detections"]) == 6


def test_a_blow_up_is_a_divergence_and_a_classifier_is_refused():
    assert train("optimizer.lr=1e30", "trainer.epochs=3", base=settings("detr"), code=1).summary["status"] == "diverged"
    assert "is no detector" in refused(*settings("vit"))
