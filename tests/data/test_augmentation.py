import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import runner
from runner import components
from runner.data.datasets import View
from runner.data.preprocessing import Sizes
from runner.seeds import seed_globals
from support import TINY, TINY_DETECTOR, assert_resumes_and_scores_again, assert_same_run, cli, refused, train
from support.data import PHOTOS, photo_folder, write_files
from support.figures import blank_figures  # noqa: F401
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


def strips():
    """64x16 images whose class shows at one end."""
    for split, count in [("train", 8), ("val", 4)]:
        for label, name in enumerate(["dark", "light"]):
            Path("strips", split, name).mkdir(parents=True)
            for index in range(count):
                image = np.random.RandomState(index + count).randint(100, 140, (16, 64, 3), dtype=np.uint8)
                image[:, :12] = 255 * label
                Image.fromarray(image).save(f"strips/{split}/{name}/{index}.png")
    return (*PHOTOS, "data.root=strips", "data.augment=none", "trainer.epochs=8", "trainer.eval_every_epochs=8")


def test_long_images_are_warned_of_and_can_be_kept_whole():
    base = strips()
    cropped = train(base=base, name="crop")
    assert "data.resize=squash" in cropped.text and cropped.column("val/top1")[-1] == 0.5
    for resize in ("squash", "pad"):
        run = train(f"data.resize={resize}", base=base, name=resize)
        assert run.column("val/top1")[-1] == 1 and "Warning" not in run.text
        assert {one["label"] for one in cli("predict", run.path, "strips/val/light", "--json").json} == {"light"}
    assert_resumes_and_scores_again((*base, "data.resize=pad", "data.augment=basic", "trainer.epochs=1"))
    padded = fed(*base, "data.resize=pad")["images"]
    assert (
        padded[:, :, :6].abs().max() < 0.01
        and padded[:, :, 10:].abs().max() < 0.01
        and padded[:, :, 6:10, 0].abs().min() > 1
    )


def deep_png(path, values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2 * (values.ndim == 3), 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 3)])
def test_twelve_bits_in_sixteen_are_warned_of_and_can_be_scaled(shape):
    for number, folder in enumerate(["train/a", "train/b", "val/a", "val/b"]):
        deep_png(f"deep/{folder}/0.png", np.full(shape, 1000 + 2000 * (number % 2) + number))
    base = (*PHOTOS, "data.root=deep", "data.batch_size=2")
    assert "data.pixel_max=4095" in cli("check", *base).text
    assert pixels(fed(*base, "data.pixel_max=4095")["images"]).unique().tolist() == [62, 187]
    run = train("data.pixel_max=4095", "trainer.epochs=30", "trainer.eval_every_epochs=30", base=base, name="scaled")
    assert "data.pixel_max=" not in run.text
    assert [one["label"] for one in cli("predict", run.path, "deep/val", "--json").json] == ["a", "b"]
    again = cli(
        "eval", run.path, "data=image_folder", *(line for line in base if line.startswith("data.root")), "--json"
    )
    assert again.json["metrics"]["val/loss"] == run.summary["best"]["metrics"]["val/loss"]
