"""Numbers that a resumed run depends on.

If one of these changes, every paused run on a user's disk continues as another run. Never update them.
"""

import numpy as np
import pytest
import torch
from PIL import Image

from runner import components
from runner.seeds import derive
from support import train
from support.data import write_files
from support.parts import SEEN

pytestmark = pytest.mark.quick


def test_derived_seeds():
    places = [(0, "weights"), (7, "order", 3), (0, "augment", 41), (1, "forward", 5, 2), ("hold out", "cat/1.jpg")]
    assert [derive(*place) for place in places] == [3818541864, 1157754309, 703763808, 3879685933, 1002144486]


LABELS = np.array([0] * 7 + [1] * 2 + [2])


@pytest.mark.parametrize(
    ("name", "arguments", "first", "third"),
    [
        ("Epoch", (10, 4, 3), [7, 1, 2, 0, 6, 5, 3, 8, 9, 4, 7, 1], [1, 6, 9, 8, 2, 7, 3, 4, 0, 5, 1, 6]),
        ("Stream", (10, 3), [7, 1, 2, 0, 6, 5, 3, 8, 9, 4], [1, 6, 9, 8, 2, 7, 3, 4, 0, 5]),
        ("EpochSubset", (10, 4, 3, 0.5, None, 1), [2, 7, 9, 8, 6, 2, 7, 9], [7, 8, 2, 6, 9, 7, 8, 2]),
        ("StreamSubset", (10, 3, 0.5, None, 1), [2, 7, 9, 8, 6], [7, 8, 2, 6, 9]),
        ("Balanced", (10, 4, 3, LABELS), [9, 7, 2, 8, 7, 8, 6, 0, 9, 9, 9, 1], [7, 9, 7, 9, 9, 1, 8, 2, 0, 8, 9, 5]),
        (
            "RepeatFactor",
            (10, 4, 3, LABELS, 0.5),
            [6, 5, 9, 7, 9, 4, 2, 1, 7, 3, 0, 8],
            [7, 8, 0, 5, 9, 9, 3, 8, 6, 2, 1, 4],
        ),
    ],
)
def test_sample_indices(name, arguments, first, third):
    sampler = getattr(components, f"{name}Sampler")(*arguments)
    assert (sampler.order(0).tolist(), sampler.order(2).tolist()) == (first, third)


def fed(*overrides):
    """What the model gets in two steps of two samples."""
    write_files({"own/model/spy.yaml": "_target_: support.parts.Spy\n"})
    SEEN.clear()
    base = ("--config-dir", "own", "logger=none", "trainer.device=cpu", "seed=5")
    train(*overrides, "model=spy", "data.batch_size=2", "trainer.max_steps=2", base=base)
    return list(SEEN)


def moments(steps):
    """For each image, a number that moves with a shift, a flip or a change of brightness."""
    images = torch.cat([step["images"] for step in steps]).double()
    ramp = torch.linspace(0, 1, images.shape[-1])
    return (images * (ramp + 2 * ramp[:, None])).mean(dim=(1, 2, 3)).tolist()


def test_draws_of_a_users_dataset_and_model():
    nodes = [f"data.{split}={{_target_:support.parts.Dice,size:3}}" for split in ("train", "val")]
    steps = fed("data=custom", *nodes)
    drawn = torch.cat([step["images"] for step in steps]).flatten().tolist()
    assert drawn == pytest.approx(
        np.ravel(
            [
                [0.0, 0.4737, 0.8808, 0.2318],
                [1.0, 0.7562, 0.5069, 0.28],
                [2.0, 0.7968, 0.8898, 0.6163],
                [0.0, 0.0109, 0.3125, 0.8364],
            ]
        ),
        abs=1e-4,
    )
    assert [step["draw"] for step in steps] == pytest.approx([0.05, 0.5891], abs=1e-4)


def test_draws_of_data_in_memory():
    steps = fed("data.augment=strong", "data.crop_padding=2", "data.flip=true")
    assert moments(steps) == pytest.approx([-0.1282, -0.4471, -0.1973, 0.2534], abs=1e-3)


def test_draws_of_photographs(tmp_path):
    y, x = np.mgrid[:32, :40]
    for number, folder in enumerate(["train/a", "train/b", "val/a", "val/b"]):
        (tmp_path / "set" / folder).mkdir(parents=True)
        pixels = np.dstack([6 * x, 7 * y, 3 * (x + y) + 10 * number]).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / "set" / folder / "0.png")
    base = ("data=image_folder", "data.root=set", "data.image_size=16", "data.drop_leaks=false")
    steps = fed(*base, "data.resize=crop", "data.flip=true")
    assert moments(steps) == pytest.approx([0.5146, -0.0672, -0.3085, 0.3448], abs=0.02)  # resizing rounds by the CPU


def test_draws_of_detection():
    steps = fed("data=shapes", "data.train_images=4", "data.val_images=1", "data.augment=strong")
    corners = [value for step in steps for target in step["targets"] for value in target["boxes"][0].tolist()]
    assert corners == pytest.approx(
        np.ravel(
            [
                [11.96, 90.12, 63.67, 139.87],
                [108.37, 91.13, 128.0, 128.0],
                [1.73, 0.0, 60.33, 53.87],
                [38.67, 47.19, 62.55, 78.92],
            ]
        ),
        abs=0.01,
    )
