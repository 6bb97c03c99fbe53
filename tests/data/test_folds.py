import csv
import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import runner
from runner import components
from runner.data.assembly import Splitting, assemble
from runner.reports.cautions import cautions_of
from runner.reports.claim import verdict_of
from runner.reports.comparison import compare_runs
from runner.reports.question import Question
from support import TINY, TINY_DETECTOR, SavedRun, assert_resumes_and_scores_again, cli, refused, train
from support.data import COLOURS, PHOTOS, photo_folder, picture, write_coco
from support.records import record, with_images


def dealt(source, folds):
    return [assemble(source, Splitting(0.1, None, folds=folds, fold=fold)).splits for fold in range(folds)]


def contents(split):
    return [split.store.file(index).read_bytes() for index in range(len(split))]


def test_every_image_validates_once_and_copies_stay_together():
    photo_folder("set", [("train", 7), ("val", 3), ("test", 1)])
    shutil.copy("set/train/red/0.jpg", "set/val/red/copy.jpg")
    folds = dealt(components.image_folder("set"), 4)
    assert Counter(c for fold in folds for c in contents(fold["val"])) == Counter(
        f.read_bytes() for f in Path("set").glob("[tv][ra]*/*/*")
    )
    for fold in folds:
        assert not set(contents(fold["train"])) & set(contents(fold["val"])) and len(fold["test"]) == 3
        assert len(fold["train"]) + len(fold["val"]) == 31 and set(fold["val"].class_counts()[:2]) <= {2, 3}
        assert all(fold["val"].classes[label] in fold["val"].name(i) for i, label in enumerate(fold["val"].labels()))
    before = [set(contents(fold["val"])) for fold in folds]
    Path("set/train/red/1.jpg").rename("set/val/red/renamed.jpg")
    assert [set(contents(fold["val"])) for fold in dealt(components.image_folder("set"), 4)] == before


def patients(seed):
    random, lines = np.random.RandomState(seed), ["file,label,patient"]
    for patient in range(24):
        name = list(COLOURS)[patient % 3]
        for visit in range(random.randint(1, 4)):
            picture(f"set/{patient}_{visit}.png", COLOURS[name], (8, 8), len(lines))
            lines.append(f"{patient}_{visit}.png,{name},p{patient}")
    Path("set/labels.csv").write_text("\n".join(lines))
    return components.label_table("set", None, None, None, None, False, "patient")


@pytest.mark.parametrize("seed", range(5))
def test_a_group_is_never_split_and_the_classes_stay_even(seed):
    def owners(split):
        return {split.name(index).partition("_")[0] for index in range(len(split))}

    source = patients(seed)
    folds = dealt(source, 4)
    assert all(
        not owners(s["train"]) & owners(s["val"]) for s in [*folds, assemble(source, Splitting(0.2, None)).splits]
    )
    assert sum(len(fold["val"]) for fold in folds) == len(source.splits["train"])
    assert np.ptp([fold["val"].class_counts() for fold in folds], axis=0).max() <= 2


def test_runs_by_group_and_of_boxes_resume_and_score_again():
    patients(0)
    base = (*PHOTOS, "data=csv", "data.root=set", "data.group_column=patient", "trainer.epochs=1")
    run = assert_resumes_and_scores_again((*base, "data.folds=3", "data.fold=2"))
    assert len(run.read("jackknife.json")["last"]["val/top1"]) < run.meta["data"]["images"]["val"]  # by patient
    assert "25 folds" in refused(*base, "data.folds=25")
    assert "data.group_column=person" in refused(*base, "data.group_column=person")
    shutil.rmtree("outputs")
    for seed, split in enumerate(["train", "val"]):
        write_coco(f"boxes/{split}/_annotations.coco.json", images=f"boxes/{split}", seed=9 * seed)
    boxes = (
        *TINY_DETECTOR[:2],
        *TINY_DETECTOR[5:],
        "data=coco",
        "data.root=boxes",
        "data.folds=3",
        "model.detector=maskrcnn",
        "model.fpn_channels=8",
    )
    assert assert_resumes_and_scores_again(boxes).meta["data"]["images"] == {"train": 4, "val": 2}


def test_bad_folds_are_refused():
    assert "data.folds" in refused(*TINY, "data.fold=1")
    assert "data.folds=3" in refused(*TINY, "data.folds=3", "data.fold=3")
    assert "sweeps=decide" in refused(*TINY, "sweeps=search", "data.folds=3", "data.fold=0,1")


@pytest.mark.parametrize("how", [("data.fold=0,1", "seed=0,1"), ("sweeps=decide", "decide.seeds=[2]")])
@pytest.mark.charts
def test_a_sweep_pools_each_seeds_folds(how):
    verdict = runner.sweep(
        *TINY, "trainer.max_steps=1", "data.folds=2", "optimizer=sgd,adamw", *how, "name=study"
    ).document
    assert sorted(arm["label"] for arm in verdict["arms"]) == ["optimizer=adamw", "optimizer=sgd"]
    assert verdict["counts_images"] and not verdict["warnings"]
    for arm in verdict["arms"]:
        right = Counter()
        for run in (SavedRun(Path(path)) for path in arm["runs"]):
            right[str(run.checkpoint()["config"]["seed"])] += (
                run.column("val/top1")[-1] * run.meta["data"]["images"]["val"]
            )
        assert len(arm["runs"]) == 4 and arm["scores"] == pytest.approx({seed: n / 1797 for seed, n in right.items()})
    shutil.rmtree(arm["runs"][0])
    assert "lacks some folds" in cli("compare", "outputs/study").text


def test_pooled_folds_give_the_interval_of_all_their_images():
    random, runs = np.random.RandomState(0), []
    right = {arm: np.tile(random.rand(5000) < accuracy, (3, 1)) for arm, accuracy in [("a", 0.8), ("b", 0.7)]}
    for arm in right:
        for fold, part in enumerate(np.split(right[arm], [1000, 3500], axis=1)):
            for run in with_images(arm, part, **{"data.folds": 3, "data.fold": fold}):
                run.fingerprints["val"], run.meta.data.folds = str(fold), 3
                runs.append(run)
    (block,) = compare_runs(runs).blocks
    gap, by_image = block.gap(*block.arms), right["a"][0].astype(int) - right["b"][0]
    assert gap.value == pytest.approx(by_image.mean()) and gap.image_variance == pytest.approx(
        by_image.var() / 5000, rel=0.25
    )
    assert len(compare_runs(runs, Question(by="data.fold")).blocks[0].scored) == 3


def test_a_verdict_that_needs_more_images_offers_folds():
    random = np.random.RandomState(0)
    runs = [
        run for arm in "ab" for run in with_images(arm, np.tile(random.rand(100) < 0.8, (5, 1)), **{"data.folds": None})
    ]
    for run in runs:
        run.images["train"] = 900
    assert "data.folds=5 would rest on all 1,000 images" in verdict_of(compare_runs(runs))


@pytest.mark.charts
def test_folds_are_pooled_beside_a_plain_run_but_a_readers_own_folds_are_arms():
    verdict = runner.sweep(*TINY, "trainer.epochs=1", "data.folds=null,2", "name=study").document
    assert sorted((len(arm["runs"]), len(arm["scores"])) for arm in verdict["arms"]) == [(1, 1), (2, 1)]
    own = [record("a", 0, 0.9, **{"data.folds": 2, "data.fold": fold}) for fold in (0, 1)]
    assert len(compare_runs(own).arms) == 2


@pytest.mark.charts
def test_a_mean_over_classes_is_pooled_from_the_answers_when_folds_lack_a_class():
    lines = ["file,label,patient"]
    for index in range(24):
        picture(f"set/{index}.png", size=(8, 8), seed=index)
        lines.append(f"{index}.png,{'ill' if index < 2 else 'ab'[index % 2]},p{index // 2}")
    Path("set/labels.csv").write_text("\n".join(lines))
    base = (*PHOTOS, "data=csv", "data.root=set", "data.group_column=patient", "trainer.epochs=1", "data.folds=3")
    (arm,) = runner.sweep(*base, "seed=0", "name=study").document["arms"]
    rows = []
    for run in arm["runs"]:
        cli("eval", run, "--checkpoint", "last", "--out", "scored")
        rows += csv.DictReader(Path("scored/predictions.csv").read_text().splitlines())
    true, predicted = ([row[key] for row in rows] for key in ("true", "predicted"))
    expected = {
        "balanced_accuracy": metrics.balanced_accuracy_score(true, predicted),
        "macro_f1": metrics.f1_score(true, predicted, average="macro"),
    }
    for name, value in expected.items():
        verdict = runner.compare("outputs/study", metric=f"val/{name}").document
        assert verdict["arms"][0]["scores"] == pytest.approx({"0": value}) and verdict["counts_images"]


def test_a_mean_of_aps_warns_of_a_fold_that_lacks_a_class():
    runs = [record("a", 0, 0.9, metric="val/bbox_AP", **{"data.folds": 2, "data.fold": fold}) for fold in (0, 1)]
    for lacking, run in enumerate(runs):
        run.meta.data.folds, run.meta.data.classes_not_in_fold = 2, lacking
    assert "Some folds lack a class" in str(cautions_of(compare_runs(runs)))
    assert "Some folds lack a class" not in str(cautions_of(compare_runs(runs[:1])))


def test_a_folds_report_tells_namesakes_apart_and_other_data_keeps_its_own_split():
    for seed, (root, split, label, index) in enumerate(product(["set", "new"], ["train", "val"], "ab", range(4))):
        picture(f"{root}/{split}/{label}/{index}.png", size=(8, 8), seed=seed)

    def scored(*overrides):
        cli("eval", run.path, "--out", "out", *overrides)
        files = [row["file"] for row in csv.DictReader(Path("out/predictions.csv").read_text().splitlines())]
        return files, Path("out/report.html").read_text()

    run = train("data.root=set", "data.folds=2", "trainer.epochs=1", base=PHOTOS)
    files, page = scored()
    assert len(set(files)) == 8 and all(Path("set", file).is_file() for file in files) and "flatters" in page
    shutil.copytree("set", "moved")
    assert scored("data.root=moved")[0] == files
    files, page = scored("data.root=new")
    assert [file[-7:] for file in files] == [f"{label}/{index}.png" for label in "ab" for index in range(4)]
    assert "<code>new</code>" in page and "flatters" not in page
    assert "--out cannot be written" in refused("eval", run.path, "--out", "out/report.html")
