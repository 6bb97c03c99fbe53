from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import runner
from runner import components
from runner.config.compose import Composer
from runner.data.datasets import View
from runner.data.preprocessing import Sizes
from runner.seeds import seed_globals
from support import TINY, TINY_DETECTOR, assert_resumes_and_scores_again, assert_same_run, cli, refused, train
from support.data import PHOTOS, photo_folder, write_files
from support.parts import SEEN

V2 = "_target_:torchvision.transforms.v2."
JITTER = f"[{{{V2}ColorJitter,brightness:0.4}},{{{V2}RandomRotation,degrees:20,interpolation:bilinear}}]"


def photos():
    return (*PHOTOS, f"data.root={photo_folder('set')}")


def fed(*overrides):
    """The first training batch."""
    write_files({"own/model/spy.yaml": "_target_: support.parts.Spy\n"})
    SEEN.clear()
    plain = [line for line in overrides if not line.startswith("model")]
    train(*plain, "model=spy", "trainer.max_steps=1", "restart=true", base=("--config-dir", "own"))
    return SEEN[0]


def pixels(images):
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return ((images * std + mean) * 255).round()


def samples(split, **options):
    """Returns some training images, each drawn twice from one seed. A cache serves the second."""
    dataset = split.dataset(View(split.preprocessing(Sizes(16)), training=True, **options))
    images = []
    for index in [*range(6), *range(6)]:
        seed_globals(index)
        images.append(dataset[index][0])
    return torch.stack(images)


@pytest.mark.parametrize("augment", ["randaugment", "trivialaugment", "augmix"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_each_policy_changes_images_and_depends_on_the_seed_alone(augment, in_memory):
    source = components.digits() if in_memory else components.image_folder(str(photo_folder("set")))
    split = source.splits["train"]
    drawn = samples(split, augment=augment)
    assert torch.equal(drawn[:6], drawn[6:]) and torch.equal(drawn, samples(split, augment=augment, cache_mb=1))
    assert not torch.equal(drawn, samples(split, augment="basic", transforms=[v2.Identity()]))


@pytest.mark.parametrize("in_memory", [False, True])
def test_augmentation_changes_training_alone_and_depends_on_neither_cache_nor_workers(in_memory):
    base = (*(TINY if in_memory else photos()), "trainer.epochs=1")
    choices = ("data.augment=randaugment", f"data.transforms={JITTER}")
    run = assert_resumes_and_scores_again((*base, *choices))
    uncached = [] if in_memory else ["data.cache_mb=0"]
    assert_same_run(run, train(*choices, "data.workers=1", *uncached, base=base, name="other"))
    still = (*base, "optimizer.lr=0", "trainer.freeze_bn=stats")
    plain, *others = (train(*more, base=still, name=n) for n, more in enumerate([(), choices[:1], choices[1:]]))
    for other in others:
        assert other.column("val/loss") == plain.column("val/loss")
        assert other.column("train/loss") != plain.column("train/loss")


def test_transforms_get_pixels_and_may_change_their_type_size_and_channels():
    plain = pixels(fed(*photos())["images"])
    assert torch.equal(pixels(fed(*photos(), f"data.transforms=[{{{V2}RandomInvert,p:1}}]")["images"]), 255 - plain)
    floats = f"data.transforms=[{{{V2}ToDtype,dtype:torch.float32,scale:true}},{{{V2}RandomInvert,p:1}}]"
    assert torch.equal(pixels(fed(*photos(), floats)["images"]), 255 - plain)
    grey = pixels(
        fed(*photos(), "data.augment=none", f"data.transforms=[{{{V2}Grayscale}},{{{V2}RandomCrop,size:9}}]")["images"]
    )
    assert grey.shape == (4, 3, 16, 16) and torch.equal(grey[:, 0], grey[:, 2])


def test_autoaugments_policy_is_given_by_name():
    base = (*photos(), "data.augment=none")
    assert not torch.equal(
        *(fed(*base, f"data.transforms=[{{{V2}AutoAugment,policy:{p}}}]")["images"] for p in ("cifar10", "svhn"))
    )


def test_boxes_and_masks_follow_a_transform():
    small = (*TINY_DETECTOR, "data.train_images=4", "data.val_images=1", "model.fpn_channels=8")
    base = (*small, "data.augment=none", "task.iou_type=bbox")
    plain, turned = fed(*base), fed(*base, f"data.transforms=[{{{V2}RandomVerticalFlip,p:1}}]")
    for index, image in enumerate(plain["images"]):
        left, top, right, bottom = plain["targets"][index]["boxes"].T
        assert torch.equal(turned["images"][index], image.flip(1))
        expected = torch.stack([left, len(image[0]) - bottom, right, len(image[0]) - top], dim=1)
        torch.testing.assert_close(turned["targets"][index]["boxes"], expected)
    zoom = f"data.transforms=[{{{V2}RandomZoomOut}},{{{V2}RandomIoUCrop}},{{{V2}SanitizeBoundingBoxes}}]"
    Path("outputs/run").rename("spied")
    assert_resumes_and_scores_again((*small, "model.detector=maskrcnn", zoom))
    assert "keypoints" in refused(*small, "model.detector=keypointrcnn", zoom)
    assert "data.augment=randaugment" in refused(*TINY_DETECTOR, "data.augment=randaugment")


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        (f"[{{{V2}Normalize,mean:[0],std:[1]}}]", "Normalize"),
        (f"[{{{V2}CutMix}}]", "task.cutmix_alpha"),
        (f"[{{{V2}ColorJitter,bright:1}}]", "bright"),
        (f"[{{{V2}ColourJitter}}]", "ColourJitter"),
        (f"[{{{V2}RandomCrop,size:99}}]", "RandomCrop"),
        (f"[{{{V2}FiveCrop,size:8}}]", "tuple"),
        ("[ColorJitter]", "_target_"),
    ],
)
def test_what_cannot_be_a_transform(transforms, message):
    text = refused(*photos(), f"data.transforms={transforms}")
    assert message in text and "data.transforms" in text


@pytest.mark.charts
def test_a_sweep_of_transforms_has_readable_arms_and_needs_no_trust():
    cli("-m", *TINY, f"data.transforms=[],{JITTER}", "name=study", "trainer.max_steps=2", "trainer.stop_after_steps=1")
    cli("resume", "outputs/study")
    assert {arm["label"] for arm in runner.compare("outputs/study").arms} == {
        "data.transforms=none",
        "data.transforms=ColorJitter(brightness=0.4)+RandomRotation(degrees=20,interpolation=bilinear)",
    }
    assert Path("outputs/study/data.transforms=none").is_dir()
    own = train("data.transforms=[{_target_:torch.nn.Identity}]", "trainer.stop_after_steps=4")
    assert "--trust" in refused("resume", own.path) and cli("eval", own.path)


def strips(width):
    """Images of 16 px height whose class shows only in their two leftmost columns of every 16."""
    for split, count in [("train", 8), ("val", 4)]:
        for label, name in enumerate(["dark", "light"]):
            Path("strips", split, name).mkdir(parents=True)
            for index in range(count):
                seed = index + 10 * count + 100 * label
                image = np.random.RandomState(seed).randint(60, 180, (16, width, 3), dtype=np.uint8)
                image[:, : width // 8] = 255 * label
                Image.fromarray(image).save(f"strips/{split}/{name}/{index}.png")
    return (*PHOTOS, "data.root=strips", "trainer.epochs=12", "trainer.eval_every_epochs=12")


@pytest.mark.parametrize("width", [28, 64])
def test_a_mark_at_the_edge_is_seen_in_training_evaluation_and_prediction(width):
    base = strips(width)
    for name, overrides in {"plain": (), "padded": ("data.resize=pad",)}.items():
        run = train(*overrides, base=base, name=name)
        assert run.column("val/top1")[-1] == 1
        assert {one["label"] for one in cli("predict", run.path, "strips/val/light", "--json").json} == {"light"}
    # Every training image keeps its black or white mark, which is far from the noise and from the border's grey.
    assert ((pixels(fed(*base, "data.batch_size=16")["images"]) - 120).abs().amax(dim=(1, 2, 3)) > 100).all()
    cropped = pixels(fed(*base, "data.batch_size=16", "data.resize=crop")["images"])
    assert ((cropped - 120).abs().amax(dim=(1, 2, 3)) < 100).any()


def test_padding_keeps_the_shape_and_resumes():
    base = (*strips(64), "data.resize=pad", "trainer.epochs=1")
    assert_resumes_and_scores_again(base)
    padded = fed(*base, "data.augment=none")["images"].abs()
    assert max(padded[:, :, :6].max(), padded[:, :, 10:].max()) < 0.01 and padded[:, :, 6:10, 0].min() > 1


@pytest.mark.parametrize("flip", [(), ("data.flip=true",)])
@pytest.mark.parametrize("kind", ["classes", "boxes"])
def test_own_images_are_mirrored_only_when_asked(kind, flip):
    base = (*strips(16), "data.batch_size=16")
    if kind == "boxes":
        write_files(
            {
                f"strips/{file.relative_to('strips').with_suffix('.txt')}": "0 0.2 0.5 0.2 0.5"
                for file in Path("strips").rglob("*.png")
            }
        )
        base = (
            *TINY_DETECTOR[:2],
            "data=yolo",
            "data.root=strips",
            "data.image_size=16",
            "data.batch_size=16",
            "task.iou_type=bbox",
        )
    images = fed(*base, *flip)["images"]
    marked = [(image - image.median()).mean(dim=(0, 1)).abs().argmax() / image.shape[2] for image in images]
    assert (max(marked) > 0.5) == bool(flip) and min(marked) < 0.5


@pytest.mark.parametrize(
    "choice",
    ["data=fashion_mnist", "data=cifar10", "data=shapes", "experiment=imagenet_resnet50", "experiment=coco_fasterrcnn"],
)
def test_the_builtin_sets_and_published_recipes_keep_their_flips(choice):
    assert Composer().compose([choice]).data.flip is True
