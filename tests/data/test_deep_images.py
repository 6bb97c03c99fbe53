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
from runner.data.images import read_image
from support import TINY_DETECTOR, assert_resumes_and_scores_again, cli, refused, train
from support.data import PHOTOS, coco_document, photo_folder, write_coco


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


def colour_tiff(path, values, order, deflate):
    """Writes three 16-bit samples a pixel in one strip, as section 6 of the TIFF 6.0 specification has it."""
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if deflate else strip
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 8, 277: 3}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in (tags | {279: len(strip)}).items()]
    strip += bytes(len(strip) % 2)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    Path(path).write_bytes(head + strip + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4))


@pytest.mark.quick
@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_a_colour_tiff_keeps_its_low_bits(order, deflate):
    values = np.random.RandomState(0).randint(900, 1156, (5, 4, 3))
    colour_tiff("a.tif", values, order, deflate)
    assert np.array_equal(read_image(Path("a.tif"), levels=(900, 1155)).permute(1, 2, 0), values - 900)


def tiffs(folder, *values, dtype=np.float32):
    for index, value in enumerate(values):
        Path(folder, "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((4, 4), value, dtype)).save(f"{folder}/{'ab'[index % 2]}/{index}.tif")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("dtype", "low", "high", "black", "white"),
    [
        (np.float32, 0.01, 0.99, 0, 1),
        (np.float32, 0.002, 0.03, 0, 1 / 32),
        (np.float32, -19.5, 41.5, -24, 48),
        (np.int32, -1000, 3000, -1024, 3071),
        (np.int32, 200, 1_000_000, 0, 2**20 - 1),
    ],
)
def test_floats_and_32_bits_get_a_range_too(dtype, low, high, black, white):
    tiffs("set/train", low, high, dtype=dtype)
    tiffs("set/val", middle := dtype(0.4 * high), high, dtype=dtype)
    data = assembled(pixel_max="auto")
    assert [data.implied[f"data.pixel_{end}"][0] for end in ("min", "max")] == [black, white]
    assert data.splits["val"].picture(0).unique().tolist() == [round((middle - black) * 255 / (white - black))]
    assert not [problem for problem in data.problems if problem.level == "error" or "clipped" in problem.message]


@pytest.mark.quick
def test_nan_is_black_and_clipping_is_said_or_refused():
    tiffs("set/train", 10, 18, np.nan, np.inf)
    tiffs("set/val", 12, 14, 16, 500)
    data = assembled(pixel_max="auto", allow_doubts=False)
    assert [int(data.splits["train"].picture(index).max()) for index in range(4)] == [0, 0, 255, 255]
    assert [problem.level for problem in data.problems if "25%" in problem.message] == ["info"]
    tiffs("set/val", 200, 300, 400, 500)
    with pytest.raises(runner.UserError, match="another scale"):
        assembled(pixel_max="auto", allow_doubts=False).raise_errors()


def test_a_run_on_floats_finds_copies_and_predicts_on_files_and_arrays():
    random = np.random.RandomState(0)
    arrays = [(random.rand(16, 16) * 8 - 30 + 8 * (index % 2)).astype(np.float32) for index in range(12)]
    for index, values in enumerate([*arrays, arrays[0] + 0.01]):
        Path("set", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(f"set/{'ab'[index % 2]}/{index}.tif")
    run = train("data.root=set", base=PHOTOS)
    assert "2 training images form 1 group" in run.text and "Warning" not in run.text
    from_file, from_array = runner.load(run.path).predict(["set/a/0.tif", arrays[0]])
    assert from_file["score"] == pytest.approx(from_array["score"])
    tiffs("other", -20, 70)
    assert "50% of the values" in cli("predict", run.path, "other").err


def spotted(dtype, spots):
    for index in range(12):
        values = np.random.RandomState(index).randint(1000, 1124, (16, 16)).astype(dtype)
        values[: 16 if index == 0 else 1] = spots(index) or 1000  # The first image has nothing else.
        Path("set", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(f"set/{'ab'[index % 2]}/{index}.tif")
    return assembled(pixel_max="auto", allow_doubts=False)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("dtype", "spots", "is_refused"),
    [
        (np.uint16, lambda index: 65535 * (index == 3), False),
        (np.int32, lambda index: -9999, False),
        (np.uint16, lambda index: 20_000 + 9000 * (index % 2), True),
    ],
)
def test_stray_values_do_not_flatten_the_rest(dtype, spots, is_refused):
    data = spotted(dtype, spots)
    assert [data.implied[f"data.pixel_{end}"][0] for end in ("min", "max")] == [992, 1151]
    assert ("error" in {problem.level for problem in data.problems}) == is_refused


@pytest.mark.quick
def test_8_bit_images_are_not_scored_by_a_run_on_deep_ones():
    tiffs("set/train", 10, 18)
    tiffs("set/val", 12, 14, dtype=np.uint8)
    with pytest.raises(runner.UserError, match="100% have 8 bits"):
        assembled(pixel_max="auto", allow_doubts=False).raise_errors()
