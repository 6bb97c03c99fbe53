"""`runner.runs` and `runner.history`, against the stored files as plain JSON and YAML."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from pandas.api.types import is_numeric_dtype

import runner
from runner import UserError, history, runs
from support import ROOT, SavedRun, trained
from support.records import record, save

pytestmark = pytest.mark.quick

RELEASED = ROOT / "tests/fixtures/project-1af8034/outputs"


@pytest.fixture
def outputs():
    """Holds the release's runs and killed sweeps, whose jobs have finished, paused, been pruned or not started."""
    return shutil.copytree(RELEASED, Path("outputs"), ignore=shutil.ignore_patterns("*.pt"))


def test_each_run_and_planned_job_has_a_row_with_what_its_files_say(outputs):
    frame = runs().set_index("run")
    planned = {
        f"{file.parent}/{name}": job
        for file in outputs.glob("*/sweep.json")
        for name, job in json.loads(file.read_text())["jobs"].items()
    }
    started = {str(file.parent) for file in outputs.rglob("config.yaml")}
    assert sorted(frame.index) == sorted({*planned, *started})
    assert set(frame.status) >= {"finished", "paused", "pruned", "pending", "interrupted"}
    for path, row in frame.iterrows():
        alone = {"arm": Path(path).name, "role": "run", "seed": row.seed}
        assert [row[key] for key in alone] == [planned.get(path, alone)[key] for key in alone]
        assert row.sweep == (str(Path(path).parent) if path in planned else "")
        if path in started:
            config, summary = yaml.safe_load(Path(path, "config.yaml").read_text()), SavedRun(Path(path)).summary
            assert (row.status, row.step, row.seed) == (summary["status"], summary["step"], config["seed"])
            assert row.lr == config["optimizer"]["lr"] * config["lr_scale"]
            assert row["data.batch_size"] == config["data"]["batch_size"]
            if row.status == "finished":
                assert row.score == row[row.metric] == summary["metrics"][config["monitor"]["metric"]]
    assert frame.score[frame.status != "finished"].isna().all()
    numbers = ["seed", "lr", "score", "step", "best_score", "seconds", "val/loss", "lr_scale", "data.image_size"]
    assert [name for name in numbers if not is_numeric_dtype(frame[name])] == []
    for name in frame:
        frame.groupby(name).size()


def test_the_history_has_each_logged_step_once(outputs):
    frame = history("outputs/grid", outputs / "study", "outputs/grid", runner.Run("outputs/detection-paused"))
    files = [file for name in ("grid", "study", "detection-paused") for file in (outputs / name).rglob("metrics.jsonl")]
    logged = {str(file.parent): rows for file in files if (rows := SavedRun(file.parent).rows)}
    assert set(frame.run) == logged.keys()
    for path, rows in frame.groupby("run"):
        assert list(rows.step) == [row["step"] for row in logged[path]]
        assert list(rows["train/loss"].dropna()) == SavedRun(Path(path)).column("train/loss")
    assert len(frame.merge(runs(), on=["run", "sweep", "arm", "role", "seed", "status", "lr"])) == len(frame)


def test_the_mean_score_of_an_arm_is_the_verdicts():
    """The EMA weights are the better ones for the arm, although not for its first run."""
    made = [record("a", seed, 0.5) for seed in range(3)]
    for run, ema in zip(made, [0.4, 0.7, 0.7], strict=True):
        run.summary.metrics["val_ema/top1"] = ema
        run.meta.sweep = run.sweep
    folder = save(made)
    assert list(runs(folder).score) == [0.4, 0.7, 0.7]
    assert runner.compare(folder).arms[0]["mean"] == pytest.approx(0.6)


def test_running_failed_and_unreadable_runs_have_rows():
    whole = trained().path
    for name in ("running", "failed", "unreadable"):
        shutil.copytree(whole, f"outputs/{name}", ignore=shutil.ignore_patterns("*.pt", "summary.json"))
    with open("outputs/running/metrics.jsonl", "a") as file:
        file.write('{"step": 9, "train/loss": null}\n{"step": 10, "tra')
    Path("outputs/failed/metrics.jsonl").unlink()
    Path("outputs/failed/summary.json").write_text('{"format_version": 2, "status": "failed", "error": "no disk"}')
    config = Path("outputs/failed/config.yaml")
    config.write_text(re.sub("image_size: .*", "image_size: auto", config.read_text()))
    Path("outputs/unreadable/config.yaml").write_text("[")
    frame = runs().set_index("arm")
    assert dict(frame.status) == {"run": "finished", "running": "running", "failed": "failed", "unreadable": "failed"}
    assert frame.error["failed"] == "no disk" and is_numeric_dtype(frame["data.image_size"])
    steps = history()
    assert set(steps.arm) == {"run", "running"} and steps.step.max() == 9 and is_numeric_dtype(steps["train/loss"])
    assert history("outputs/failed").empty and "step" in history("outputs/failed")


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(UserError, match="nowhere"):
        runs("nowhere")
    with pytest.raises(UserError, match=r"\*"):
        history(["a", "b"])
    monkeypatch.setattr("runner.extras.is_installed", lambda module: False)
    with pytest.raises(UserError, match=r"pip install .*pandas"):
        runs()


def test_they_import_no_torch(outputs):
    program = "import sys, runner; runner.runs(); runner.history(); exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
