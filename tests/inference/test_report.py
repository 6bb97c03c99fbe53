import csv
import random
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn.linear_model import Ridge

from runner import components
from support import TINY_DETECTOR, cli, train
from support.browser import needs_chromium, seen_in
from support.data import COLOURS, PHOTOS, coco_document, photo_folder, picture, write_coco

pytestmark = pytest.mark.charts

NASTY = "<img src=x onerror=document.title='broken'>$a^$"
NORM_CHARTS = 3
LOOK = """return {title: document.title, captions: all("#gallery figcaption").map(one => one.innerText),
    broken: all("img").filter(one => !one.naturalWidth).length, images: document.images.length,
    classes: all("#classes td:first-child").map(one => one.textContent), charts: all("figure svg").length,
    verdict: all("#verdict")[0].innerText};"""


def table(file):
    with open(file, newline="") as stream:
        return list(csv.DictReader(stream))


@needs_chromium
def test_a_classifiers_page():
    photo_folder("set", classes={NASTY: COLOURS["red"], "blue": COLOURS["blue"]})
    picture("set/val/blue/<b>odd.jpg", COLOURS["red"], seed=99)
    run = train("data.root=set", "trainer.epochs=15", "monitor.metric=val/top1", base=PHOTOS)
    cli("eval", run.path, "--out", "out")
    seen, rows = seen_in("out/report.html", LOOK), table("out/predictions.csv")
    assert (seen["title"], seen["broken"], seen["images"], seen["charts"]) == ("run", 0, 2, 2 + NORM_CHARTS)
    assert seen["classes"] == [NASTY, "blue"] and seen["verdict"].startswith("0.8000")
    (caption,), (wrong,) = seen["captions"], [row for row in rows if row["correct"] == "0"]
    assert "blue/<b>odd.jpg" in caption and f"predicted {NASTY}" in caption
    assert len(rows) == 5 and [wrong[key] for key in ("true", "predicted", "rank")] == ["blue", NASTY, "1"]
    assert float(wrong["score"]) == pytest.approx(
        cli("predict", run.path, "set/val/blue/<b>odd.jpg", "--json").json[0]["score"], 1e-4
    )


class Scripted(torch.nn.Module):
    """Finds the first object of coco_document(1), and something where there is nothing."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, images, targets=None):
        boxes = torch.tensor([[4.0, 5, 24, 29], [30, 35, 60, 46], [0, 35, 20, 46]])
        found = {"boxes": boxes, "scores": torch.tensor([0.3, 0.35, 0.1]), "labels": torch.tensor([1, 2, 2])}
        return {"loss": self.weight**2} if targets else [found] * len(images)


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setitem(sys.modules, "scripted", sys.modules[__name__])
    document = coco_document(1)
    document["categories"][0]["name"] = NASTY
    for seed, split in enumerate(("train", "val")):
        write_coco(f"set/{split}/_annotations.coco.json", document, f"set/{split}", seed)
    document["annotations"][0]["bbox"], document["annotations"][0]["category_id"] = [0, 35, 20, 11], 7
    write_coco("set/test/_annotations.coco.json", document, "set/test", 5)
    model = ("data=coco", "~model", "+model._target_=scripted.Scripted", "data.image_size=48", "data.batch_size=1")
    # The one validation image has no others to take a threshold from.
    return train("data.root=set", "task.cross_fit_thresholds=false", base=("logger=none", "trainer.epochs=1", *model))


@needs_chromium
def test_a_detectors_page_threshold_and_drawing(scripted):
    metrics = cli("eval", scripted.path, "--trust", "--out", "out", "--json").json["metrics"]
    assert [metrics[f"val/{name}"] for name in ("threshold", "precision", "recall", "f1")] == pytest.approx(
        [0.2, 0.5, 0.5, 0.5]
    )
    assert table("out/thresholds.csv")[5] == {"score": "0.05", "precision": str(1 / 3), "recall": "0.5", "f1": "0.4"}
    assert table("out/predictions.csv") == [
        {"file": "0.png", "objects": "2", "found": "1", "missed": "1", "false": "1", "rank": "1"}
    ]
    seen = seen_in("out/report.html", LOOK)
    assert (seen["title"], seen["broken"], seen["classes"][0], seen["charts"]) == ("run", 0, NASTY, 4 + NORM_CHARTS)
    assert seen["captions"][0].startswith("1 found, 1 missed, 1 false")

    Image.new("RGB", (64, 48)).save("black.png")
    assert (
        len(cli("predict", scripted.path, "black.png", "--trust", "--draw", "drawn", "--json").json[0]["detections"])
        == 3
    )
    drawn = np.array(Image.open("drawn/black.predicted.jpg")).max(axis=2)
    assert drawn[150, 24] > 100 and drawn[250, :125].max() < 50  # the box of 0.3, and not that of 0.1


def test_the_test_split_never_chooses_the_threshold(scripted):
    assert scripted.summary["metrics"]["test/f1"] == 0  # where its own best threshold would find an object
    checkpoint = scripted.checkpoint("best")
    del checkpoint["best"]["metrics"]["val/threshold"]
    torch.save(checkpoint, "old.pt")
    for run in (scripted.path, "old.pt"):
        metrics = cli("eval", run, "--split", "test", "--trust", "--json").json["metrics"]
        assert (metrics["test/threshold"], metrics["test/f1"]) == (pytest.approx(0.2), 0)


def test_a_page_stays_small_with_many_noisy_images_and_classes():
    document = coco_document(1)
    document["categories"] += [{"id": id, "name": f"{id} {'long ' * 200}"} for id in range(100, 700)]
    document["images"] = [{"id": id, "file_name": "0.png", "width": 640, "height": 640} for id in range(30)]
    document["annotations"] = [document["annotations"][0] | {"id": id, "image_id": id} for id in range(30)]
    for split in ("train", "val"):
        write_coco(f"set/{split}.json", document)
    Image.fromarray(np.random.RandomState(0).randint(0, 2, (640, 640, 3), dtype=np.uint8) * 255).save("set/0.png")
    run = train(
        "data.root=set",
        "data.drop_leaks=false",
        "data.tile=none",
        "allow_doubts=true",
        "trainer.max_steps=1",
        base=("data=coco", *TINY_DETECTOR[:2], *TINY_DETECTOR[5:]),
    )
    cli("eval", run.path, "--out", "out")
    assert 2e6 < Path("out/report.html").stat().st_size < 5e6 and len(table("out/predictions.csv")) == 30


@pytest.mark.parametrize("right", [0, 170, 199, 200])
def test_the_interval_of_an_accuracy_is_near_wilsons(right):
    from runner.stats.statistics import interval_over_images

    outcomes = np.arange(200) < right
    left_out = [np.delete(outcomes, index).mean() for index in range(200)]
    expected = stats.binomtest(right, 200).proportion_ci(method="wilson")
    assert interval_over_images(right / 200, left_out, 200, True) == pytest.approx(tuple(expected), abs=1e-3)


def test_held_out_answers_are_those_of_a_ridge_fitted_without_the_image():
    from runner.tasks.labelling import held_out_predictions

    random = np.random.RandomState(0)
    labels = np.arange(40) % 2
    features = random.randn(40, 60) + 0.4 * labels[:, None]
    task = components.Classification(2, 0, 0, 0, None)
    (answers,) = held_out_predictions(task, torch.tensor(features).float(), torch.tensor(labels), 2)
    margins = np.log(1 / np.exp(-answers.losses) - 1) * (1 - 2 * labels)
    inputs = np.column_stack([(features - features.mean(0)) / features.std(0), np.full(40, 60**0.5)])

    def refitted(strength):
        for row in range(40):
            ridge = Ridge(40 * strength, fit_intercept=False).fit(
                np.delete(inputs, row, 0), np.delete(2 * labels - 1, row)
            )
            yield ridge.predict(inputs[[row]])[0]

    assert max(np.corrcoef(margins, list(refitted(s)))[0, 1] for s in (0.01, 0.1, 1, 10)) > 0.99999


def test_the_training_split_shows_changed_labels_first_and_holds_no_validation_image():
    photo_folder("set", [("", 20)])
    changed = random.Random(0).sample(sorted(Path("set/red").iterdir()), 3)
    for file in changed:
        file.rename(f"set/blue/moved-{file.name}")
    run = train("data.root=set", "trainer.probe=true", "data.augment=none", "model.widths=[32]", base=PHOTOS)
    result = cli("eval", run.path, "--split", "train", "--json")
    assert result.json["images"] == run.meta["data"]["images"]["train"] < 60 and "Warning" not in result.err
    assert "Computing" not in result.err and "train/top1" in result.json["metrics"]
    rows = sorted(table(run.path / "eval/train-best/predictions.csv"), key=lambda row: int(row["rank"]))
    moved = ["moved" in row["file"] for row in rows]
    assert any(moved) and moved == sorted(moved, reverse=True)
    assert "fitted without that image" in (run.path / "eval/train-best/report.html").read_text()


def test_eval_takes_no_memory_by_the_square_of_the_classes():
    task, names = components.Classification(21_000, 0, 0, 0, None), list(map(str, range(21_000)))
    answers = [task.predict(torch.nn.Identity(), (torch.randn(3, 21_000), torch.arange(3)))]
    task.report_files(answers, None, {"classes": names})  # Tracing would slow matplotlib's import.
    tracemalloc.start()
    for method in (task.class_rows, task.report_files, task.review_images):
        method(answers, None, {"classes": names})
    assert tracemalloc.get_traced_memory()[1] < 3e8
    tracemalloc.stop()
