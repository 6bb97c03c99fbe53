import json
import struct
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import runner
from runner import components
from runner.data.assembly import Splitting, assemble
from support import TINY_DETECTOR, assert_resumes_and_scores_again, cli, refused, train
from support.data import PHOTOS, coco_document, photo_folder, write_coco
from support.figures import blank_figures  # noqa: F401


def deep_png(path, values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2 * (values.ndim == 3), 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def assembled(**options):
    return assemble(components.image_folder("set"), Splitting(0.5, None, **options))


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 3)])
@pytest.mark.parametrize(
    ("low", "high", "black", "white"),
    [(3, 4000, 0, 4095), (2, 250, 0, 255), (7010, 8990, 6912, 9215), (0, 65535, 0, 65535)],
)
def test_the_range_comes_from_the_training_images_alone(shape, low, high, black, white):
    for name, value in {"train/a": low, "train/b": high, "val/a": (low + high) // 2, "val/b": 65534}.items():
        deep_png(f"set/{name}/0.png", np.full(shape, value))
    data = assembled(pixel_max="auto")
    assert [data.implied[f"data.pixel_{end}"][0] for end in ("min", "max")] == [black, white]
    middle = round(((low + high) // 2 - black) * 255 / (white - black))
    assert [data.splits["val"].picture(index).unique().tolist() for index in (0, 1)] == [[middle], [255]]


@pytest.mark.quick
def test_given_levels_are_kept_and_folds_share_one_range():
    for index in range(8):
        deep_png(f"set/{'train' if index < 6 else 'val'}/{'ab'[index % 2]}/{index}.png", np.full((4, 4), 1000 + index))

    def first_pixel(**options):
        return int(assembled(**options).splits["train"].picture(0).max())

    assert [first_pixel(), first_pixel(pixel_max=4095), first_pixel(pixel_min=900, pixel_max=1155)] == [4, 62, 100]
    for fold in range(3):
        splits = assembled(pixel_max="auto", folds=3, fold=fold).splits
        assert {split.store.levels for split in splits.values()} == {(992, 1023)}
    with pytest.raises(runner.UserError, match=r"data\.pixel_min=5000"):
        assembled(pixel_min=5000, pixel_max="auto")


def test_a_faint_difference_is_learned_and_the_range_reaches_predict_and_the_export():
    random = np.random.RandomState(0)
    for split, count in [("train", 8), ("val", 4)]:
        for index in range(2 * count):  # Scaled from 0 to 65,535, every pixel would be 31.
            values = 7900 + 80 * (index % 2) + random.randint(0, 40, (16, 16))
            deep_png(f"set/{split}/{'ab'[index % 2]}/{index}.png", values)
    base = (*PHOTOS, "data.root=set", "trainer.epochs=6", "trainer.eval_every_epochs=6")
    run = assert_resumes_and_scores_again(base)
    assert run.column("val/top1") == [1] and {"data.pixel_min", "data.pixel_max"} <= run.meta["resolved"].keys()
    assert train("data.pixel_max=null", base=base, name="flat").column("val/top1") == [0.5]
    assert [one["label"] for one in cli("predict", run.path, "set/val", "--json").json] == [*"aaaabbbb"]
    again = cli("eval", run.path, "data=image_folder", "data.root=set", "--json").json["metrics"]
    assert again == run.summary["best"]["metrics"] and "auto" in refused("eval", run.path, "data.pixel_max=auto")

    cli("export", run.path, "--out", "model.onnx")
    metadata = {one.key: json.loads(one.value) for one in onnx.load("model.onnx").metadata_props}
    assert [metadata["preprocessing"][f"pixel_{end}"] for end in ("min", "max")] == [7872, 8031]


def test_a_detector_takes_deep_images_and_photographs_need_no_range():
    write_coco("set/labels.json", coco_document(4))
    for index in range(4):
        Image.fromarray(np.random.RandomState(index).randint(0, 4096, (48, 64), np.uint16)).save(f"set/{index}.png")
    problems = cli("check", *TINY_DETECTOR[5:], "data=coco", "data.root=set", "--json").json["problems"]
    assert [one["level"] for one in problems if "4,095" in one["message"]] == ["info"]
    run = train(f"data.root={photo_folder('photos')}", "trainer.max_steps=1", base=PHOTOS)
    assert run.checkpoint()["config"]["data"]["pixel_max"] is None and "pixel_max" not in run.text
