"""What a release wrote must open in every later one. tests/fixtures/README.md says how these were made."""

import shutil
from pathlib import Path

import pytest

from support import ROOT, SavedRun, cli
from support.data import picture

FORMATS = sorted(path.name for path in (ROOT / "tests/fixtures").glob("format-*"))


@pytest.fixture(params=FORMATS)
def saved(request):
    return Path(shutil.copytree(ROOT / "tests/fixtures" / request.param, "saved"))


def test_todays_format_has_a_fixture():
    from runner.storage.directory import FORMAT_VERSION

    assert f"format-{FORMAT_VERSION}" in FORMATS


@pytest.mark.parametrize(("name", "steps"), [("classifier", 12), ("detector", 4)])
def test_a_run_evaluates_predicts_and_resumes(saved, name, steps):
    run = SavedRun(saved / name)
    best, rows = run.summary["best"], run.rows
    prefix = "val_ema/" if best["selected"] == "ema" else "val/"
    recorded = {
        f"val/{key.removeprefix(prefix)}": value for key, value in best["metrics"].items() if key.startswith(prefix)
    }
    assert cli("eval", run.path, "--json").json["metrics"] == pytest.approx(recorded, abs=1e-3)
    assert len(cli("predict", run.path, picture("a.jpg"), "--json").json) == 1
    cli("resume", run.path)
    assert (run.summary["status"], run.summary["step"]) == ("finished", steps) and run.rows[: len(rows)] == rows


def test_a_sweep_resumes_and_compares(saved):
    assert "1 job(s) are over already" in cli("resume", saved / "sweep").text
    assert [arm["n"] for arm in cli("compare", saved / "sweep", "--json").json["arms"]] == [2]
