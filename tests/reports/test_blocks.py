"""Conditions make blocks, and arms are compared within each."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import runner
from runner.reports.comparison import compare_runs
from runner.reports.document import as_document
from runner.reports.question import Question
from runner.reports.runs import RunResult
from runner.status import Status
from runner.storage.ingredients import Fingerprints, Ingredients
from runner.storage.records import Meta, Rounds, Summary, SweepPlace
from support import cli
from support.records import CLEAR, record, records, save, with_images
from support.sweeps import SHORT

pytestmark = [pytest.mark.quick, pytest.mark.charts]

A, B, C = (np.array(CLEAR[arm]) for arm in "abc")


def compared(runs, **question):
    return as_document(compare_runs(runs, Question(**question)))


def on(root, scores, val=None, **settings):
    """Returns runs on the data in this folder, which has a validation set of its own unless `val` names one."""
    runs = records(scores, **{"data.root": f"/sets/{root}"}, **settings)
    for index, run in enumerate(runs):
        run.fingerprints.update(train=root, val=val or root)
        runs[index] = RunResult(Path(str(run.path).replace("/", "")), run.summary, run.settings, run.meta)
    return runs


def winners(document):
    return {block["label"]: block["winner"] for block in document["blocks"]}


def record_of(arm):
    return {key: arm[key] for key in ("wins", "ties", "loses", "missing", "unranked") if arm[key]}


def test_each_data_set_has_its_own_verdict_and_no_score_is_averaged():
    document = compared(on("easy", {"a": A, "b": B}) + on("hard", {"a": C - 0.4, "b": B - 0.4}))
    assert winners(document) == {"data.root=easy": "model.name=a", "data.root=hard": "model.name=a"}
    assert (document["outcome"], document["winner"], document["warnings"]) == ("winner", "model.name=a", [])
    for block, leader in zip(document["blocks"], (A, C), strict=True):
        assert block["arms"][1]["difference_interval"] == pytest.approx(
            stats.ttest_rel(B, leader).confidence_interval()
        )
        assert block["verdict"].startswith("model.name=a wins")
    assert [(arm["label"], arm["mean"], len(arm["runs"])) for arm in document["arms"]] == [
        ("model.name=a", None, 10),
        ("model.name=b", None, 10),
    ]


def test_the_whole_verdict_says_where_an_arm_wins_ties_and_loses():
    runs = on("x", {"a": A, "b": B}) + on("y", {"a": A, "b": A[::-1]}) + on("z", {"a": B, "b": A})
    document = compared(runs)
    assert (document["outcome"], document["winner"]) == ("undecided", None)
    assert record_of(document["arms"][0]) == {
        "wins": ["data.root=x"],
        "ties": ["data.root=y"],
        "loses": ["data.root=z"],
    }
    assert re.search("a wins on data.root=x.*ties on data.root=y.*loses on data.root=z", document["verdict"])


def test_one_seed_is_no_tie():
    document = compared(on("x", {"a": A, "b": B}) + on("y", {"a": A[:1], "b": B[:1]}))
    assert record_of(document["arms"][0]) == {"wins": ["data.root=x"], "unranked": ["data.root=y"]}


def test_a_workload_is_named_by_its_data_and_its_conditions():
    runs = on("x", {"a": A, "b": B}, **{"task.x": 1}) + on("y", {"a": A, "b": B}, **{"task.x": 2})
    assert list(winners(compared(runs))) == ["data.root=x", "data.root=y"]
    assert list(winners(compared(runs, across="task.x"))) == ["data.root=x task.x=1", "data.root=y task.x=2"]


def test_a_workload_is_named_by_the_axis_that_was_swept():
    runs = on("x", {"a": A, "b": B}) + on("y", {"a": A, "b": B})
    for run in runs:
        run.meta.choices["mine"] = option = run.fingerprints["val"] * 2
        run.meta.sweep = SweepPlace("s", f"mine={option} model.name={run.settings['model.name']}", "run")
    assert list(winners(compared(runs, label="xx=First"))) == ["First", "mine=yy"]


def test_arms_are_equivalent_only_if_the_same_ones_are_in_every_block():
    level = 0.8 + np.tile([0.001, -0.002, 0.0005, 0.0015, -0.001], 4)
    first = on("x", {"a": level, "b": level[::-1], "c": level - 0.2})
    assert compared(first + on("y", {"a": level, "b": level[::-1], "c": level - 0.2}))["outcome"] == "equivalent"
    assert compared(first + on("y", {"a": level, "c": level[::-1], "b": level - 0.2}))["outcome"] == "undecided"


def test_an_arm_that_is_missing_from_a_block_leaves_no_overall_winner():
    document = compared(on("x", CLEAR) + on("y", {"a": A, "b": B}))
    assert set(winners(document).values()) == {"model.name=a"} and document["winner"] is None
    assert {arm["label"][-1]: arm["missing"] for arm in document["arms"]} == {"a": [], "b": [], "c": ["data.root=y"]}
    assert "model.name=c did not run here" in document["blocks"][1]["verdict"]


def test_a_run_that_failed_before_reading_its_data_holds_up_only_its_own_block():
    failed = on("y", {"c": C}, status="failed")
    for run in failed:
        run.meta.data = None
    document = compared(on("x", CLEAR) + on("y", {"a": A, "b": B}) + failed)
    assert winners(document) == {"data.root=x": "model.name=a", "data.root=y": None} and document["winner"] is None
    assert "no score of model.name=c" in document["blocks"][1]["verdict"] and "5 failed" in document["verdict"]


@pytest.mark.parametrize(("arm", "first"), [("y model.name=b", "model.name=a"), ("a new arm", None)])
def test_a_job_that_has_yet_to_start_holds_up_the_blocks_that_it_may_be_in(arm, first):
    runs = on("x", {"a": A, "b": B}) + on("y", {"a": A, "b": B})
    for run in runs:
        run.meta.sweep = SweepPlace("s", f"{run.fingerprints['val']} model.name={run.settings['model.name']}", "run")
    meta = Meta(defaults_revision=0, sweep=SweepPlace("s", arm, "run"))
    document = compared([*runs, RunResult(Path("later"), Summary(Status.PENDING), meta=meta)])
    assert list(winners(document).values()) == [first, None] and document["winner"] is None


def test_data_sets_alone_are_not_ranked_but_training_sets_alone_are():
    apart = compared(on("x", {"a": A}) + on("y", {"a": B}))
    assert (apart["outcome"], len(apart["blocks"])) == ("none", 2)
    assert [arm["mean"] for arm in apart["arms"]] == pytest.approx([A.mean(), B.mean()])
    shared = compared(on("x", {"a": A}, val="one") + on("y", {"a": B}, val="one"))
    assert (shared["winner"], len(shared["blocks"]), shared["warnings"]) == ("data.root=/sets/x", 1, [])
    crossed = on("x", {"a": A, "b": B}, val="one") + on("y", {"a": B, "b": A}, val="one")
    assert list(winners(compared(crossed))) == ["data.root=x", "data.root=y"]
    assert len(compared(crossed, by="data.root,model.name")["effects"]) == 2


def test_budgets_are_blocks_unless_they_are_what_is_compared():
    def at(epochs, scores):
        runs = records(scores, **{"trainer.epochs": epochs})
        for run in runs:
            run.summary.step = 10 * epochs
        return runs

    crossed = [run for epochs in (100, 20, 5) for run in at(epochs, {"a": A - 1 / epochs, "b": B - 1 / epochs})]
    assert list(winners(compared(crossed))) == [f"trainer.epochs={epochs}" for epochs in (5, 20, 100)]
    alone = compared(at(20, {"a": A}) + at(5, {"a": B}))
    assert (alone["winner"], alone["warnings"]) == ("trainer.epochs=20", [])
    assert "200 steps, and trainer.epochs=5 for 50" in alone["verdict"]
    mixed = at(20, {"a": A, "b": B}) + at(5, {"a": A, "b": B})
    for run in mixed[10:]:
        run.settings["trainer.max_steps"] = run.summary.step = 900
    assert [block["arms"][0]["steps"] for block in compared(mixed)["blocks"]] == [200, 900]
    recipes = compared(at(20, {"a": A, "b": B}) + at(5, {"c": C}))
    assert recipes["winner"] == "model.name=a trainer.epochs=20"
    for run in crossed:  # The rules of a stored sweep have no `across`, and all its arms competed.
        run.meta.sweep = SweepPlace("s", "", "run", rounds=Rounds(None, [5], None, 0))
    assert len(compared(crossed)["blocks"]) == 1


def test_across_makes_blocks_from_the_command_or_from_the_sweeps_rules():
    runs = records({"a": A, "b": B}, **{"task.x": 10}) + records({"a": B, "b": A}, **{"task.x": 9})
    expected = {"task.x=9": "model.name=b", "task.x=10": "model.name=a"}
    assert len(compared(runs)["blocks"]) == 1
    assert list(winners(compared(runs, across="task.x")).items()) == list(expected.items())
    for run in runs:
        run.meta.sweep = SweepPlace("s", "", "run", rounds=Rounds(None, [5], "model.name=b", 0, across=["task.x"]))
    document = compared(runs)
    assert winners(document) == expected and document["baseline"] == "model.name=b"
    assert len(compared(runs, by="task.x")["blocks"]) == 1


def test_workloads_of_different_tasks_keep_their_own_metrics():
    runs = on("x", {"a": A, "b": B}) + on("y", {"a": B, "b": A}, metric="val/error", mode="min")
    document = compared(runs)
    assert [block["metric"] for block in document["blocks"]] == ["val/top1", "val/error"]
    assert (document["metric"], document["winner"]) == (None, "model.name=a")


def test_the_size_of_a_users_images_makes_arms_and_not_blocks():
    runs = [
        run
        for size, scores in [(32, B), (64, A)]
        for run in on("x", {"a": scores}, val=str(size), **{"data.image_size": size})
    ]
    for run in runs:
        run.settings["data._target_"] = "mine.read"
    assert compared(runs)["winner"] == "data.image_size=64"


def test_blocks_do_not_hide_data_that_differs_for_no_setting():
    runs = on("x", {"a": A}) + on("x", {"b": B}, val="mended") + on("y", {"a": A, "b": B})
    for run in runs:
        vars(run)["ingredients"] = Ingredients(Fingerprints(run.fingerprints))
    with pytest.raises(runner.UserError, match="different data"):
        compared(runs)


def test_by_counts_the_runs_and_the_images_of_each_data_set():
    random, runs = np.random.RandomState(0), []
    for root in "xy":
        for arm, accuracy in [("a", 0.9), ("b", 0.6)]:
            for run in with_images(arm, random.rand(3, 200) < accuracy, test=0.5, **{"data.root": root}):
                run.fingerprints["val"] = root
                runs.append(run)
    text = cli("compare", save(runs), "--by", "model.name", "--baseline", "b").text
    assert "did not save" not in text and "Warning" not in text and text.count("The test split") == 2
    assert len(re.findall(r"\na .*\(3/3\)", text)) == 2


def test_by_averages_only_over_the_same_mix_of_other_settings():
    runs = records({"a": A, "b": B}, **{"task.x": 0}) + records({"a": A - 0.5, "b": B - 0.5}, **{"task.x": 1})
    assert "(5/10)" in cli("compare", save(runs), "--by", "model.name").out
    runs[-1].summary.status = Status.FAILED  # What is left of this seed would flatter its arm.
    document = compared(runs, by="model.name")
    assert document["arms"][1]["scores"] == pytest.approx(dict(enumerate(B[:4] - 0.25)))
    with pytest.raises(runner.UserError, match="--across"):
        compared(runs[:15], by="model.name")


def test_the_table_of_workloads_in_the_terminal_in_latex_and_as_csv():
    folder = save(on("x", CLEAR) + on("y", {"a": B, "b": A}))
    text = cli("compare", folder, "--latex", "t.tex", "--csv", "t.csv").out
    assert re.search(r"\na +91.20 ± 1.30 \(wins\) +81.60 ± 1.82 \(loses\)\n", text)
    source = Path("t.tex").read_text()
    assert r"model.name & data.root=x & data.root=y \\" in source and r"c & 86.20 $\pm$ 1.30 (loses) & -- \\" in source
    labels = re.findall(r"\\label{(.*)}", source)
    assert len(set(labels)) == len(labels) > 2
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [(row["block"][-1], row["label"][-1], row["standing"]) for row in rows[2:]] == [
        ("x", "b", "loses"),
        ("y", "b", "wins"),
        ("y", "a", "loses"),
    ]


def test_a_plain_sweep_over_validation_sets_has_a_block_for_each():
    document = runner.sweep(*SHORT, "optimizer=sgd,adamw", "data.val_fraction=0.1,0.2").document
    assert list(winners(document)) == ["data.val_fraction=0.1", "data.val_fraction=0.2"] and not document["warnings"]
    assert sorted(arm["label"] for arm in document["arms"]) == ["optimizer=adamw", "optimizer=sgd"]


def test_labels_rename_arms_and_workloads():
    runs = on("x", {"a": A, "b": B}) + on("y", {"a": A, "b": B})
    document = compared(runs, label=["model.name=a=lr=3", "b=The other", "y=Set Y"], baseline="The other")
    assert winners(document) == {"Set Y": "lr=3", "data.root=x": "lr=3"} and document["baseline"] == "The other"
    assert "model.name" not in document["verdict"]
    assert compared(runs, label={"a": "A"}, baseline="a")["baseline"] == "A"


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"label": "a"}, "old name and the new"),
        ({"label": "a="}, "old name and the new"),
        ({"label": "z=Z"}, "fits no arm"),
        ({"label": ["a=same", "b=same"]}, "two things"),
        ({"across": "colour"}, "--across colour"),
        ({"across": "seed", "by": "seed"}, "both"),
    ],
)
def test_bad_labels_and_conditions_are_refused(question, message):
    with pytest.raises(runner.UserError, match=message):
        compared(records(CLEAR), **question)


def test_single_runs_are_named_by_their_folders_unless_those_are_generated():
    def pair(*names, **more):
        runs = [record("a", 0, 0.9, **more), record("b", 0, 0.8)]
        runs = [
            RunResult(Path(name), run.summary, run.settings, run.meta) for name, run in zip(names, runs, strict=True)
        ]
        return [arm["label"] for arm in compared(runs, baseline="model.name=b")["arms"]]

    stamps = ["2026-01-02_03-04-05_abc123", "2026-01-02_03-04-06_def456"]
    assert pair("/o/new", "/o/old") == ["new", "old"] and pair("/o/x/run", "/o/y/run") == ["x/run", "y/run"]
    assert pair(*stamps) == ["model.name=a", "model.name=b"] and pair(*stamps, **{"task.long": "x" * 40}) == stamps


def test_a_grids_columns_are_in_numeric_order_whichever_leads():
    runs = [run for x in (100, 20, 80) for run in records({"a": A + x / 1e4, "b": B + x / 1e4}, **{"task.x": x})]
    assert re.search(r"\nmodel.name +20 +80 +100\n", cli("compare", save(runs)).out)
