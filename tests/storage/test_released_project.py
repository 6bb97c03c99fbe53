"""The runs and sweeps of release 1af8034 open, evaluate and continue, with the results that the release itself gave.

tests/fixtures/make_project.py says how they were made.
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import runner
from runner.training import loop
from support import ROOT, SavedRun, cli

PROJECT = ROOT / "tests/fixtures/project-1af8034"
EXPECTED = json.loads((PROJECT / "expected.json").read_text())
CLASSES = {"multilabel": ["blue", "dark", "green", "red"], "detection": ["red", "green"]}


@pytest.fixture(autouse=True)
def _in_the_project(tmp_path):
    """Copies the project, and points its records at the copy."""
    shutil.copytree(PROJECT, tmp_path, dirs_exist_ok=True)
    for file in [*tmp_path.glob("outputs/**/*.json"), *tmp_path.glob("outputs/**/*.yaml")]:
        file.write_text(file.read_text().replace("/tmp/project", tmp_path.as_posix()))


def close_to(expected):
    """Allows for another CPU's rounding. Without AVX2, the release's own losses and scores move by up to 0.0006."""
    return pytest.approx(expected, abs=2e-3)


def assert_scores(scores, expected):
    assert {name: scores[name] for name in expected} == close_to(expected)


def assert_compares(folder, results):
    arms = runner.compare(folder).arms
    assert {arm["label"]: arm["n"] for arm in arms} == {label: arm["n"] for label, arm in results["arms"].items()}
    means = {label: arm["mean"] for label, arm in results["arms"].items()}
    assert_scores({arm["label"]: arm["mean"] for arm in arms}, means)


def assert_reached(run, expected):
    assert (run.summary["status"], run.summary["step"]) == (expected["status"], expected["step"])
    assert run.column("train/loss") == close_to(expected["losses"])
    if expected["best"]:
        assert_scores(run.summary["best"]["metrics"], expected["best"])
    if "weights" in expected:
        weights = [tensor for tensor in run.weights.values() if tensor.is_floating_point()]
        total = sum(tensor.double().abs().sum().item() for tensor in weights)
        assert total == pytest.approx(expected["weights"], rel=3e-4)


def steps_in(results):
    return sum(run["step"] for run in results["runs"].values())


def test_ls_lists_every_run_and_sweep():
    listed = {Path(entry["folder"]).name: entry for entry in cli("ls", "--json").json}
    assert listed.keys() == EXPECTED.keys()
    for name, entry in listed.items():
        runs = EXPECTED[name]["stored"]["runs"]
        if "." in runs:
            assert (entry["kind"], entry["status"]) == ("run", runs["."]["status"])
        else:
            assert (entry["kind"], entry["status"]) == ("sweep", "interrupted")


@pytest.mark.parametrize("name", EXPECTED)
def test_it_loads_evaluates_and_compares_as_in_the_release(name):
    folder, stored = Path("outputs", name), EXPECTED[name]["stored"]
    for job, scores in stored["eval"].items():
        run = runner.load(folder / job)
        assert run.classes == CLASSES.get(name.partition("-")[0], ["blue", "green", "red"])
        assert [row["train/loss"] for row in run.history if "train/loss" in row] == stored["runs"][job]["losses"]
        assert_scores(run.evaluate(), scores)
    if name.endswith("-paused"):  # The command also draws a report, which is too slow to do for every run.
        assert_scores(cli("eval", folder, "--json").json["metrics"], stored["eval"]["."])
    if "arms" in stored:
        assert_compares(folder, stored)


@pytest.mark.parametrize("way", ["repeat", "resume"])
@pytest.mark.parametrize("name", [name for name in EXPECTED if name != "search"])
def test_it_continues_as_in_the_release_and_takes_no_step_twice(name, way):
    folder, stored, continued = Path("outputs", name), EXPECTED[name]["stored"], EXPECTED[name]["continued"]
    with mock.patch.object(loop, "take_step", wraps=loop.take_step) as take_step:
        cli(*(EXPECTED[name]["command"] if way == "repeat" else ["resume", folder]))
    assert take_step.call_count == steps_in(continued) - steps_in(stored)
    jobs = {file.parent.relative_to(folder).as_posix() for file in folder.rglob("summary.json")}
    assert jobs == continued["runs"].keys()
    for job, expected in continued["runs"].items():
        assert_reached(SavedRun(folder / job), expected)
    assert_compares(folder, continued)
    for job, scores in continued["eval"].items():
        if way == "resume" and continued["runs"][job] != stored["runs"].get(job):  # Both ways gave the same weights.
            assert_scores(runner.load(folder / job).evaluate(), scores)


@pytest.mark.parametrize("way", ["repeat", "resume"])
def test_a_search_keeps_its_trials_and_adds_only_the_missing_one(way):
    """The release's Optuna proposed another fourth trial than today's does."""
    folder, stored, continued = Path("outputs/search"), EXPECTED["search"]["stored"], EXPECTED["search"]["continued"]
    for steps in (steps_in(continued) - steps_in(stored), 0):
        with mock.patch.object(loop, "take_step", wraps=loop.take_step) as take_step:
            cli(*(EXPECTED["search"]["command"] if way == "repeat" else ["resume", folder]))
        assert take_step.call_count == steps
    for job in stored["runs"]:
        assert_reached(SavedRun(folder / job), continued["runs"][job])
    assert [SavedRun(file.parent).summary["status"] for file in folder.glob("*/summary.json")] == ["finished"] * 4


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        pytest.param("classification-finished", [], id="copies in a split"),
        pytest.param("fold-finished", [], id="copies in folds"),
        pytest.param("detection-finished", ["data.group_copies=false"], id="repeated lines"),
    ],
)
def test_a_new_run_reads_the_same_files_differently(name, overrides):
    """Otherwise the tests above would not show that a stored run keeps its own reading."""
    cli(*EXPECTED[name]["command"][:-1], *overrides, "trainer.max_steps=1", "name=new")
    new, stored = (SavedRun(Path("outputs", folder)).meta["data"]["fingerprint"] for folder in ("new", name))
    assert new["train"] != stored["train"] and new["val"] != stored["val"]
