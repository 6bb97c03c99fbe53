"""What the runs' own records add to a verdict."""

from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import pytest

from runner.reports.comparison import compare_runs
from runner.reports.document import as_document
from runner.storage.records import FormerSettings, Origin, RecordedChange, Trouble
from support.records import CLEAR, records

pytestmark = pytest.mark.quick

LEVEL = 0.8 + np.tile([0.001, -0.002, 0.0005, 0.0015, -0.001], 4)


def compared(runs):
    return as_document(compare_runs(runs))


def weighing(digest, runs):
    for run in runs:
        run.summary.weights = f"{digest}{run.seed}"
    return runs


def test_identical_weights_are_said_to_be_so_and_are_no_equivalence():
    twins = weighing("w", records({"a": LEVEL, "b": LEVEL}))
    for runs in (twins, twins + weighing("v", records({"c": LEVEL - 0.1})), twins[:3] + twins[20:23]):
        document = compared(runs)
        assert document["outcome"] == "none" and "quivalent" not in document["verdict"]
        assert "model.name=a and model.name=b have identical weights" in document["verdict"]
    beside = compared(twins + weighing("v", records({"c": LEVEL[::-1]})))
    assert beside["outcome"] == "equivalent" and "identical weights" in beside["verdict"]
    twins[-1].summary.weights = "another"
    assert compared(twins)["outcome"] == "equivalent" and "identical" not in compared(twins)["verdict"]


def test_identical_weights_that_are_scored_in_two_ways_can_be_equivalent():
    runs = [run for amp in ("fp32", "bf16") for run in records({"a": LEVEL}, **{"trainer.eval_amp": amp})]
    document = compared(weighing("w", runs))
    assert document["outcome"] == "equivalent" and "differ only in how they are scored" in document["verdict"]


def forks(scores, step, lr_scale, root="parent"):
    runs = records({"a": scores}, lr_scale=lr_scale, **{"task.unused": step})
    for run in runs:
        del run.settings["task.unused"]
        parent = f"/outputs/{root.format(seed=run.seed)}"
        run.meta.origin, run.meta.past = (
            Origin(parent, step, "digest", parent, 0),
            [FormerSettings(step, {"lr_scale": 1.0})],
        )
        run.meta.changes = [RecordedChange("lr_scale", 1.0, lr_scale, step)]
    return runs


@pytest.mark.parametrize(("root", "is_one_past"), [("parent", True), ("parent{seed}", False)])
def test_branches_are_said_to_share_a_past(root, is_one_past):
    document = compared(forks(CLEAR["a"], 50, 0.3, root) + forks(CLEAR["b"], 50, 3.0, root))
    assert (document["winner"], document["warnings"]) == ("lr_scale=0.3", [])
    assert f"All arms share a past with {'parent' if is_one_past else '5 runs'}, up to step 50" in document["verdict"]
    assert ("not for runs in general" in document["verdict"]) == is_one_past


def test_equal_settings_with_different_pasts_are_not_pooled():
    runs = forks(CLEAR["a"], 50, 0.3) + forks(CLEAR["c"], 100, 0.3) + records({"a": CLEAR["b"]}, lr_scale=0.3)
    assert [arm["label"] for arm in compared(runs)["arms"]] == ["forked_at=50", "forked_at=100", "forked_at=never"]


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_run_that_blew_up_is_named_with_its_step(blocks):
    runs = [run for root in "xy"[:blocks] for run in records(CLEAR, **{"data.root": root})]
    for run in runs:
        run.fingerprints["val"] = run.settings["data.root"]
    runs[6].summary.trouble = Trouble("blew_up", 7, "", "")
    document = compared(runs)
    assert "1-b-x-1 (step 7) blew up" in document["verdict"] and list(map(Path, document["troubled"])) == [runs[6].path]


@pytest.mark.parametrize("kind", get_args(get_type_hints(Trouble)["kind"]))
def test_every_kind_of_trouble_has_its_words(kind):
    runs = records(CLEAR)
    runs[0].summary.trouble = Trouble(kind, 3, "", "")
    assert "1-a-0 (step 3)" in compared(runs)["verdict"]
