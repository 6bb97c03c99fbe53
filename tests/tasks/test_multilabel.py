import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics

import runner
from runner import components
from support import assert_resumes_and_scores_again, assert_same_run, cli, refused, train
from support.data import COLOURS, PHOTOS, photo_folder, tagged

NAMES = sorted(COLOURS)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(20))
def test_the_metrics_are_scikit_learns_and_no_threshold_is_better(seed):
    random = np.random.RandomState(seed)
    truth = random.rand(40, 4) < 0.4
    logits = torch.tensor((random.randn(40, 4) + truth).round(seed % 3))  # with ties
    task, scores = components.Multilabel(4, 0, 0, 0, None, cross_fit_thresholds=False), logits.sigmoid().numpy()
    predictions = [
        task.predict(lambda x: x, batch) for batch in zip(logits.split(7), torch.tensor(truth).split(7), strict=True)
    ]
    found = task.score(predictions, None)
    said = scores >= [found[f"threshold/{c}"] for c in range(4)]
    subsets = np.vstack([np.ones(40, dtype=bool), random.rand(2, 40) < 0.7])
    parts = task.subset_scores(predictions, None, subsets)
    for row, kept in enumerate(subsets):
        assert {name: values[row] for name, values in parts.items()} == pytest.approx(
            {
                "loss": metrics.log_loss(truth[kept].ravel(), scores[kept].ravel()),
                "mAP": metrics.average_precision_score(truth[kept], scores[kept]),
                "macro_f1": metrics.f1_score(truth[kept], said[kept], average="macro"),
                "micro_f1": metrics.f1_score(truth[kept], said[kept], average="micro"),
            }
        )
    curves = [metrics.precision_recall_curve(truth[:, c], scores[:, c]) for c in range(4)]
    assert found["macro_f1"] == pytest.approx(np.mean([(2 * p * r / (p + r + 1e-12)).max() for p, r, _ in curves]))


def test_the_data_chooses_the_task_and_validation_the_thresholds():
    base = (*tagged(), "trainer.epochs=6", "task.mixup_alpha=0.2", "task.class_weights=balanced")
    run = assert_resumes_and_scores_again(base)
    assert run.summary["best"]["metric"] == "val/mAP" and run.summary["best"]["value"] > 0.8
    assert_same_run(run, train("task=multilabel", base=base, name="named"))
    written = (run.path / "checkpoints/last.pt").stat().st_mtime_ns
    assert (train(base=base).path / "checkpoints/last.pt").stat().st_mtime_ns == written

    rows = [row for row in csv.DictReader(Path("set/labels.csv").read_text().splitlines()) if row["split"] == "test"]
    found = runner.load(run.path).predict([f"set/{row['file']}" for row in rows])
    thresholds = {name: run.summary["best"]["metrics"][f"val/threshold/{name}"] for name in NAMES}
    assert all(set(one["labels"]) == {n for n in NAMES if one["scores"][n] >= thresholds[n]} for one in found)
    truth, said = ([[name in one["labels"] for name in NAMES] for one in side] for side in (rows, found))
    tested = {name: value for name, value in run.summary["metrics"].items() if name.startswith("test/")}
    assert tested["test/micro_f1"] == pytest.approx(metrics.f1_score(truth, said, average="micro"))
    assert cli("eval", run.path, "--split", "test", "--json").json["metrics"] == tested
    assert (
        cli("eval", run.path, "--checkpoint", "last", "--json").json["metrics"]["val/macro_f1"]
        == run.column("val/macro_f1")[-1]
    )
    cli("predict", run.path, "set/7.png", "--out", "out.csv", "--draw", "drawn")
    assert Path("out.csv").read_text().startswith("file,labels,score blue") and Path("drawn/7.predicted.jpg").exists()


@pytest.mark.charts
def test_sweeps_samplers_probes_and_reruns_take_it():
    base = (*tagged(), "trainer.epochs=1", "monitor.metric=val/micro_f1")
    overrides = (
        *base,
        "trainer.probe=true",
        "data.augment=none",
        "sampler=balanced,repeat_factor",
        "name=study",
    )
    verdict = runner.sweep(*overrides).document
    assert verdict["counts_images"] and len(verdict["arms"]) == 2
    histories = {file: file.stat().st_mtime_ns for file in Path("outputs/study").glob("*/metrics.jsonl")}
    cli("-m", *overrides)
    assert len(histories) == 2 and all(file.stat().st_mtime_ns == time for file, time in histories.items())
    cli("rerun", train(base=base).path, "seed=1", "name=again")
    assert runner.load("outputs/again").summary["best"]["metric"] == "val/micro_f1"


def test_what_does_not_fit_is_named():
    assert "val/mAP" in refused(*tagged(), "monitor.metric=top1")
    assert "task=classification" in refused(*PHOTOS, f"data.root={photo_folder('plain')}", "task=multilabel")
    run = train("trainer.epochs=1", base=tagged())
    assert "task=classification" in refused("eval", run.path, "data=image_folder", "data.root=plain")


def test_an_own_reader_gives_lists_of_labels():
    tagged()
    content = "{train:[[0.png,[]],[3.png,[a,b]],[1.png,[a]]],val:[[2.png,[b]],[5.png,[a]]]}"
    base = (*PHOTOS, "data._target_=support.extensions.read_this", f"+data.content={content}", "data.root=set")
    assert "task=multilabel" in refused(*base)
    assert train("task=multilabel", base=base).checkpoint()["classes"] == ["a", "b"]


def test_a_verdict_on_f1_without_cross_fitting_says_that_it_is_flattered():
    run = train("task.cross_fit_thresholds=false", base=(*tagged(), "trainer.epochs=1"))
    assert "Validation F1 is too high" in cli("compare", run.path, "--metric", "val/macro_f1").text
    assert "too high" not in cli("compare", run.path).text


def test_a_class_weight_leaves_the_smoothed_loss_of_negative_images_alone():
    logits, labels = torch.tensor([[0.3], [-1.2]]), torch.tensor([[1], [0]])
    task = components.Multilabel(1, 0.2, 0, 0, None, {"a": 50}, ["a"], cross_fit_thresholds=False)
    yes, no = -logits.sigmoid().log(), -(1 - logits.sigmoid()).log()
    expected = (50 * (0.9 * yes[0] + 0.1 * no[0]) + 0.1 * yes[1] + 0.9 * no[1]) / 2
    assert task.losses(torch.nn.Identity(), (logits, labels))["binary_cross_entropy"] == pytest.approx(expected.item())


def test_weights_that_were_never_validated_get_their_thresholds_from_validation():
    run = train("trainer.stop_after_steps=1", base=tagged())
    val, test = (cli("eval", run.path, "--checkpoint", "last", "--split", s, "--json").json for s in ("val", "test"))
    chosen = [val["metrics"][f"val/threshold/{name}"] for name in NAMES]
    assert chosen == [test["metrics"][f"test/threshold/{name}"] for name in NAMES] and 0.5 not in chosen
    for found in cli("predict", run.path, "set", "--checkpoint", "last", "--json").json:
        assert set(found["labels"]) == {n for n, cut in zip(NAMES, chosen, strict=True) if found["scores"][n] >= cut}
