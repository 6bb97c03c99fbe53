import csv
import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import runner
from runner import components
from support import TINY_DETECTOR, cli, once, refused, train, trained
from support.data import COLOURS, PHOTOS, photo_folder, picture

pytestmark = pytest.mark.quick


@once
def photo_run():
    train(f"data.root={photo_folder('set')}", "data.eval_crop=1", base=PHOTOS)


@pytest.fixture
def run():
    photo_run()
    return runner.load("outputs/run")


def test_an_image_gives_one_answer_in_every_form(run):
    file = picture("a.png", COLOURS["red"], (24, 17))
    image, array = Image.open(file), np.array(Image.open(file))
    tensor, exif = torch.tensor(array).permute(2, 0, 1), Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    forms = [file, str(file), image, image.convert("RGBA"), Image.open("turned.png"), file.read_bytes()]
    forms += [io.BytesIO(file.read_bytes()), array, array / 255, array.transpose(2, 0, 1), tensor, tensor / 255]
    results = run.predict(forms, torch.stack([tensor, tensor]), np.array(["a.png"]))
    assert [one["file"] for one in results] == ["a.png", "a.png", *[None] * 12, "a.png"]
    assert [one["score"] for one in results] == pytest.approx([results[0]["score"]] * 15, abs=1e-6)
    assert run.predict([]) == []
    for bad, message in [(tensor / 100 - 1, "not normalised"), (np.zeros((5, 5, 5)), "shape"), (3, "not a int")]:
        with pytest.raises(runner.UserError, match=message):
            run.predict(bad)
    results = run.predict(file, b"no image", array, skip_unreadable=True)
    assert ["error" in one for one in results] == [False, True, False]


def test_top_k_and_a_least_score(run):
    file = picture("a.png", size=(16, 16))
    pixels = (np.array(Image.open(file)) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    right = run.model(torch.tensor(pixels).permute(2, 0, 1)[None].float()).softmax(1)[0].sort(descending=True)
    (result,) = cli("predict", run.path, file, "--top-k", 2, "--json", "--out", "a.csv").json
    assert [one["label"] for one in result["top"]] == [run.classes[index] for index in right.indices[:2]]
    assert [one["score"] for one in run.predict(file, top_k=99)[0]["top"]] == pytest.approx(right.values.tolist(), 1e-4)
    assert Path("a.csv").read_text().startswith("file,label,score,top1_label,top1_score,top2_label,top2_score\n")
    assert run.predict(file, min_score=1, draw="drawn")[0]["label"] is None and "top" not in run.predict(file)[0]
    assert "--min-score" in refused("predict", run.path, file, "--min-score", 50)
    assert "--top-k" in refused("predict", run.path, file, "--top-k", 0)
    assert "a.png/b.csv" in refused("predict", "no run", file, "--out", "a.png/b.csv")
    assert "--top-k" in refused("predict", trained(base=TINY_DETECTOR, name="detector").path, file, "--top-k", 2)


def rows_of(file):
    return (
        json.loads(file.read_text()) if file.suffix == ".json" else list(csv.DictReader(file.read_text().splitlines()))
    )


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_a_bad_file_or_an_interrupt_keeps_the_results_so_far(run, suffix, monkeypatch):
    files = [picture(f"new/{index:02}.png", seed=index) for index in range(12)]
    out, kept = Path(f"out.{suffix}"), Path(f"out.partial.{suffix}")
    cli("predict", run.path, "new", "--out", out)
    whole, content = rows_of(out), files[6].read_bytes()
    assert len(whole) == 12 and not kept.exists()

    files[6].write_bytes(content[:100] + bytes(50) + content[150:])  # its header and its end are sound
    result = cli("predict", run.path, "new", "--out", out, "--json", code=2)
    assert all(words in result.err for words in ("06.png", "--skip-unreadable", str(kept)))
    assert [one["file"] for one in rows_of(kept)] == [one["file"] for one in result.json] == list(map(str, files[:6]))

    records, calls = components.Classification.prediction_records, []

    def interrupted(*arguments):
        if calls:
            assert kept.read_text().count("new/") == 4  # as a kill would leave it
            raise KeyboardInterrupt
        calls.append(1)
        return records(*arguments)

    monkeypatch.setattr(components.Classification, "prediction_records", interrupted)
    cli("predict", run.path, "new", "--out", out, "--skip-unreadable", code=130)
    assert rows_of(kept) == whole[:4] and rows_of(out) == whole


def test_a_late_column_of_an_own_task_is_kept(run, monkeypatch):
    cells = iter([{"a": "x\ny"}, {"a": 2, "b": 3}])
    monkeypatch.setattr(components.Classification, "prediction_rows", lambda *_: [next(cells)])
    run.predict(picture("a.png"), "a.png", out="out.csv")
    assert Path("out.csv").read_bytes() == b'file,a,b\r\na.png,"x\ny",\r\na.png,2,3\r\n'


def test_results_are_not_held(run):
    def peak(count):
        tracemalloc.start()
        cli("predict", run.path, *["a.png"] * count, "--out", "out.json", "--top-k", 3)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    picture("a.png")
    peak(1)
    assert (peak(1100) - peak(100)) / 1000 < 200  # a result takes about 1,000 bytes
