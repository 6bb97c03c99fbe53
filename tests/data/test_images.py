import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from runner.data.images import UnreadableImage, read_image, upright_size, verify
from support import cli, trained
from support.data import picture

pytestmark = pytest.mark.quick


def pixels(path, **options):
    return read_image(Path(path), **options).permute(1, 2, 0).numpy().astype(int)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, suffix):
    exif, path = Image.Exif(), Path(f"turned.{suffix}")
    exif[274] = orientation
    Image.open(picture("plain.png")).save(path, exif=exif)
    wanted = ImageOps.exif_transpose(Image.open(path))
    assert np.array_equal(pixels(path), np.array(wanted))
    assert upright_size(path) == verify(path, False) == wanted.size == ((30, 40) if orientation > 4 else (40, 30))


@pytest.mark.parametrize(
    ("image", "file", "wanted"),
    [
        (Image.new("I;16", (4, 4), 32896), "a.png", [128] * 3),
        (Image.new("I;16B", (4, 4), 0x4040), "a.tif", [64] * 3),
        (Image.new("I", (4, 4), 200), "a.tif", [200] * 3),
        (Image.new("F", (4, 4), 0.2), "a.tif", [51] * 3),
        (Image.new("1", (4, 4), 1), "a.png", [255] * 3),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", [255, 0, 0]),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "a.png", [255] * 3),
        (Image.new("LA", (4, 4), (0, 128)), "a.png", [127] * 3),
        (Image.new("RGB", (4, 4), (0, 51, 204)).convert("P"), "a.gif", [0, 51, 204]),
    ],
)
def test_modes_under_a_wrong_extension(image, file, wanted):
    image.save(file)
    assert np.abs(pixels(Path(file).rename("photo.bmp")) - wanted).max() <= 1


def test_a_large_jpeg_is_decoded_small_but_not_too_small():
    assert pixels(picture("a.jpg", size=(640, 480)), at_least=100).shape == (120, 160, 3)
    assert pixels("a.jpg", at_least=241).shape == (480, 640, 3)


def test_damaged_files_are_named():
    for name in ("cut.jpg", "cut.png"):
        Path(name).write_bytes(picture(name, size=(200, 200)).read_bytes()[:2000])
    Path("empty.jpg").touch()
    Path("page.jpg").write_text("<html>")
    for name in ("cut.jpg", "cut.png", "empty.jpg", "page.jpg", "gone.jpg"):
        with pytest.raises(UnreadableImage, match=name):
            verify(Path(name), thorough=False)


def test_the_pixel_limit_refuses_from_the_header():
    raw = bytearray(picture("a.png").read_bytes())
    raw[16:24] = struct.pack(">II", 20_000, 20_000)
    raw[29:33] = struct.pack(">I", zlib.crc32(raw[12:29]))
    Path("a.png").write_bytes(raw)
    with pytest.raises(UnreadableImage, match="250,000,000 pixels"):
        pixels("a.png")


def test_real_awkward_images(real_data):
    root = real_data / "awkward-images"
    expected = json.loads((root / "expected.json").read_text())
    upright = pixels(root / "exif/Landscape_1.jpg")
    for name, facts in expected.items():
        image = pixels(root / name)
        assert list(image.shape[1::-1]) == facts["upright_size"], name
        if name.startswith("exif"):
            assert np.abs(image - upright).mean() < 5, name
        if facts["mode"] == "I;16":
            assert image.max() == round(facts["max_value"] / 257), name
    assert np.abs(pixels(root / "pillow/pil_sample_cmyk.jpg") - pixels(root / "pillow/pil_sample_rgb.jpg")).mean() < 30
    assert len(cli("predict", trained().path, root, "--json").json) == len(expected)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photograph_is_read_by_several_threads():
    limit = Image.MAX_IMAGE_PIXELS
    Image.new("L", (16_320, 12_240), 90).save("large.jpg")
    with ThreadPoolExecutor(2) as pool:
        for image in pool.map(lambda _: read_image(Path("large.jpg"), 1, at_least=224), range(2)):
            assert image.shape == (1, 1530, 2040) and image.unique().tolist() == [90]
    with pytest.raises(Image.DecompressionBombError):
        Image.open("large.jpg")
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(("mode", "file"), [("RGB", "a.png"), ("RGB", "a.tif"), ("P", "a.tif"), ("RGB", "a.bmp")])
def test_pillows_own_limit_plays_no_part(monkeypatch, mode, file):
    Image.open(picture("plain.png")).convert(mode).save(file)
    wanted = np.array(Image.open(file).convert("RGB"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(pixels(file), wanted)
