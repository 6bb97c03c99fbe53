"""`eval` and `compare --on` of models whose classes are not the data's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import f1_score

import runner
from runner.stats.statistics import Sample, difference, group_effects
from runner.tasks.detection.merging import merged_detections
from support import cli, once, refused, train
from support.data import PHOTOS, photo_folder, picture, tagged

GREYS = {name: (level,) * 3 for name, level in zip(["a", "b", "c", "d"], [100, 110, 120, 130], strict=True)}
BASE = (*PHOTOS, "trainer.epochs=1", "data.near_copies=false")


@once
def rounds():
    """The old model knows three classes. The new one also knows d. Each was trained on a few images of `later`."""
    for root, count, seed in [("first", 3, 0), ("second", 4, 1), ("later", 4, 2)]:
        for number, (name, colour) in enumerate(list(GREYS.items())[:count]):
            for index in range(15 if root == "later" else 8):
                tint = np.random.RandomState([seed, number, index]).randint(-25, 25, 3)
                picture(f"{root}/{name}/{index}.png", np.add(colour, tint), seed=1000 * seed + 100 * number + index)
    shutil.copy("later/a/0.png", "first/a/copy0.png")
    shutil.copy("later/b/0.png", "second/b/copy1.png")
    train("data.root=first", base=BASE, name="old")
    train("data.root=second", "init_from=outputs/old", "trainer.epochs=4", base=BASE, name="new")
    return {
        run: {one["file"]: one["label"] for one in runner.load(f"outputs/{run}").predict("later")}
        for run in ("old", "new")
    }


def answers(predicted, classes, without=("a/0.png",), names=None):
    names = names or {}
    files = [file for file in sorted(predicted) if Path(file).parent.name in classes and not file.endswith(without)]
    pairs = [(Path(file).parent.name, predicted[file]) for file in files]
    return np.array([[names.get(name, name) for name in pair] for pair in pairs]).T


def test_eval_scores_the_known_classes_and_names_the_others():
    true, given = answers(rounds()["old"], "abc")
    result = cli("eval", "outputs/old", "data.root=later", "--json", "--out", "page")
    assert (result.json["unknown_classes"], result.json["images"]) == ({"d": 15}, 44)
    assert result.json["metrics"]["val/top1"] == pytest.approx(np.mean(true == given))
    assert "cannot know d" in result.text and "cannot know: d" in Path("page/report.html").read_text()


def test_eval_merges_and_drops_in_the_models_answers_too():
    true, given = answers(rounds()["new"], "abc", ("a/0.png", "b/0.png"), {"b": "ab", "a": "ab"})
    found = cli("eval", "outputs/new", "data.root=later", "data.classes={a: ab, b: ab, d: null}", "--json").json
    assert found["metrics"]["val/top1"] == pytest.approx(np.mean(true == given))
    assert found["metrics"]["val/macro_f1"] == pytest.approx(f1_score(true, given, labels=["ab", "c"], average="macro"))
    assert "no class" in refused("eval", "outputs/new", "data.classes={e: a}")


def test_eval_takes_a_respelled_class_for_no_new_one():
    run = train(f"data.root={photo_folder('set')}", base=PHOTOS)
    plain = cli("eval", run.path, f"data.root={photo_folder('other', seed=1)}", "--json").json["metrics"]
    Path("other/val/green").rename("other/val/greens")
    assert "'data.classes={greens: green}'" in refused("eval", run.path, "data.root=other")
    assert cli("eval", run.path, "data.root=other", "data.classes={greens: green}", "--json").json["metrics"] == plain
    Path("other/val/red").rename("other/val/green")
    Path("other/val/greens").rename("other/val/red")
    swapped = cli("eval", run.path, "data.root=other", "data.classes={red: green, green: red}", "--json")
    assert swapped.json["metrics"] == pytest.approx(plain)


def test_a_renamed_tag_keeps_its_threshold_and_a_dropped_one_is_not_scored():
    run = train(base=tagged())
    plain = cli("eval", run.path, "--split", "test", "--json").json["per_class"]
    mapped = cli("eval", run.path, "--split", "test", "data.classes={red: rouge, blue: null}", "--json").json[
        "per_class"
    ]
    rows = {row["class"]: row for row in plain}
    assert mapped == [rows["green"], rows["red"] | {"class": "rouge"}]


def test_an_object_that_was_found_as_two_merged_classes_counts_once():
    found = {"boxes": torch.tensor([[0.0, 0, 9, 9]] * 5), "scores": torch.tensor([0.9, 0.8, 0.7, 0.6, 0.5])}
    merged = merged_detections(found | {"labels": torch.tensor([4, 2, 1, 3, 3])}, {"ab": [0, 1], "c": [2]}, 4)
    assert merged["labels"].tolist() == [1, 2, 2] and merged["scores"].tolist() == pytest.approx([0.8, 0.6, 0.5])


def test_two_rounds_are_compared_on_the_images_and_classes_that_they_share():
    predicted = rounds()
    right = {run: np.equal(*answers(own, "abc", ("a/0.png", "b/0.png"))) for run, own in predicted.items()}
    files = ("--html", "page.html", "--csv", "arms.csv", "--latex", "arms.tex")
    found = cli("compare", "outputs/old", "outputs/new", "--on", "later", "--baseline", "old", "--json", *files).json
    assert {key: found["on"][key] for key in ("images", "seen", "classes", "unshared")} == {
        "images": 43, "seen": 2, "classes": ["a", "b", "c"], "unshared": ["d"]
    }  # fmt: skip
    arms = {arm["label"]: arm for arm in found["arms"]}
    assert {run: arm["mean"] for run, arm in arms.items()} == pytest.approx(
        {run: own.mean() for run, own in right.items()}
    )
    gaps = right["new"].astype(float) - right["old"]
    half = stats.t.ppf(0.975, 42) * np.hypot(stats.sem(gaps), 1 / 43)
    assert gaps.any() and arms["new"]["difference_interval"] == pytest.approx([gaps.mean() - half, gaps.mean() + half])
    assert runner.compare("outputs/old", "outputs/new", on="later", baseline="old").document["arms"] == found["arms"]


def test_a_class_that_one_run_dropped_is_left_out_for_all():
    rounds()
    train("data.root=first", "data.classes={a: null, b: bee}", base=BASE, name="mapped")
    found = runner.compare("outputs/old", "outputs/mapped", on="later").document["on"]
    assert (found["classes"], sorted(found["unshared"]), found["images"]) == (["bee", "c"], ["a", "d"], 30)


def test_without_a_shared_set_no_score_is_taken_from_another():
    rounds()
    found = cli("compare", "outputs/old", "outputs/new", "--json").json
    assert "--on" in found["verdict"] and not any(arm["difference"] for arm in found["arms"])
    assert "no such file" in refused("compare", "outputs/old", "outputs/new", "--on", "latter")
    Path("seen/a").mkdir(parents=True)
    shutil.copy("later/a/0.png", "seen/a")
    assert "none is left" in refused("compare", "outputs/old", "outputs/new", "--on", "seen")


def test_a_sweep_is_held_against_a_single_model_after_labels_were_added_in_place():
    rounds()
    shutil.copytree("first", "set")
    train("data.root=set", base=BASE, name="before")
    shutil.copytree("second/d", "set/d")
    cli("-m", *BASE, "data.root=set", "seed=0,1,2", "name=after")
    assert "--on" in refused("compare", "outputs/before", "outputs/after")
    found = cli("compare", "outputs/before", "outputs/after", "--on", "later", "--json").json
    arms = {arm["label"]: arm for arm in found["arms"]}
    assert {label: arm["n"] for label, arm in arms.items()} == {"before": 1, "after": 3}
    assert any(arm["difference_interval"] for arm in arms.values()) and found["counts_images"]


@pytest.mark.parametrize(("seeds", "group"), [(1, 1), (1, 8), (4, 1)])
def test_the_interval_against_a_fixed_model_covers_the_true_difference(seeds, group):
    """Images are right with 80% and 75% chance, share half of their luck between the models, and all within a group."""
    random, covered, count = np.random.RandomState(0), 0, 100

    def sample(right):
        right = np.repeat(right, group, axis=1).reshape(len(right), 50, -1).mean(axis=2)
        groups = {seed: group_effects((row.sum() - row) / 49) for seed, row in enumerate(right)}
        return Sample(dict(enumerate(right.mean(axis=1))), groups, "", 1 / (count * group), is_fixed=len(right) == 1)

    for _ in range(600):
        luck = np.where(random.rand(seeds + 1, count) < 0.7, random.rand(count), random.rand(seeds + 1, count))
        skill = 0.8 + (random.normal(0, 0.03, (seeds, 1)) if seeds > 1 else 0)
        low, high = difference(sample(luck[1:] < skill), sample(luck[:1] < 0.75)).interval(0.05)
        covered += low <= 0.05 <= high
    assert 0.93 <= covered / 600 <= 0.99


def test_every_command_takes_another_spelling_for_the_same_class_and_asks_about_a_near_one():
    train(f"data.root={photo_folder('set')}", base=PHOTOS, name="old")

    def with_green_as(name):
        photo_folder(name, seed=1)
        for folder in list(Path(name).glob("*/green")):
            folder.rename(folder.with_name(name))
        return train(f"data.root={name}", base=PHOTOS, name=f"on-{name}").path

    def means(*arguments):
        found = cli("compare", "outputs/old", *arguments, "--json").json
        assert not found["on"]["unshared"]
        return sorted(arm["mean"] for arm in found["arms"])

    plain, capital, plural = map(with_green_as, ["green", "Green", "greens"])
    expected = means(plain, "--on", "green")
    assert means(capital, "--on", "Green") == means(capital, "--on", "green") == expected
    assert means(plain, "--on", "Green") == expected
    assert cli("eval", "outputs/old", "data.root=Green", "--json").json["metrics"]["val/top1"] in expected
    assert "--classes '{green: greens}'" in refused("compare", "outputs/old", plural, "--on", "greens")
    assert "--classes '{greens: green}'" in refused("compare", "outputs/old", plain, "--on", "greens")
    assert means(plural, "--on", "greens", "--classes", "{green: greens}") == expected
    apart = runner.compare("outputs/old", plural, on="greens", classes={"green": None}).document["on"]
    assert "greens" in apart["unshared"] and "greens" not in apart["classes"]
    assert "no class" in refused("compare", "outputs/old", plain, "--on", "green", "--classes", "{gren: red}")


def test_too_few_images_are_the_reason_for_no_interval():
    rounds()
    for name in "ac":
        picture(f"few/{name}/0.png", GREYS[name], seed=77 + ord(name))
    verdict = cli("compare", "outputs/old", "outputs/new", "--on", "few", "--json").json["verdict"]
    assert "2 image(s) are too few" in verdict and "seeds alone" not in verdict
