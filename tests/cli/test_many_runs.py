"""`ls`, `rerun` and notes."""

import os
import pty
import shutil
import sys
import termios
from pathlib import Path

import pytest

import runner
from support import ROOT, TINY, TINY_DETECTOR, SavedRun, assert_same_run, cli, refused, train, trained
from support.data import PHOTOS, photo_folder
from support.forking import ForkedPython
from support.parts import own
from support.records import record, save
from support.sweeps import SHORT, jobs, trained_by
from support.wandb_server import offline_run

NOTES = "it's ${not} a list, <b>[x]</b> = 5% \\o/"


def test_notes_stay_as_typed_and_change_nothing():
    run = train(f"notes={NOTES}", "logger=wandb", "trainer.stop_after_steps=1")
    assert offline_run(run.path)["config"]["notes"] == NOTES == runner.Run(run.path).config["notes"]
    cli("resume", run.path, "logger=none")
    assert not run.meta["changes"] and NOTES in cli("ls").out
    cli("-m", *SHORT, f"notes={NOTES}", "name=sweep")
    assert not trained_by("resume", "outputs/sweep")
    cli("compare", "outputs/sweep", "--html", "report.html")
    assert "${not} a list, &lt;b&gt;[x]" in Path("report.html").read_text()


def test_ls_lists_runs_and_sweeps_newest_first():
    assert cli("ls", "--json").json == []
    first = train("seed=3", name="first")
    cli("-m", *SHORT, "optimizer=sgd,adam", "name=sweep")
    train("trainer.stop_after_steps=1", "notes=later", name="deep/last")
    last, sweep, run = cli("ls", "--json").json
    assert Path(last["folder"]).name == "last"
    assert (last["status"], last["score"], last["notes"]) == ("paused", None, "later")
    assert (run["overrides"], run["score"]) == ([*TINY, "seed=3"], first.rows[-1]["val/top1"])
    inside = cli("ls", "outputs/sweep", "--json").json
    assert (sweep["kind"], sweep["runs"], sweep["score"]) == ("sweep", 2, max(job["score"] for job in inside))
    assert inside[0]["overrides"] == ["optimizer=adam", "seed=0"] and "outputs/sweep  sweep of 2" in cli("ls").out


@pytest.mark.parametrize(
    ("made", "change"),
    [
        ("optimizer=adamw optimizer.eps=1e-3 param_groups.lr_factors.head=2 +optimizer.foreach=true", "seed=1"),
        ("trainer.amp=fp16 trainer.ema_decay=0.5 monitor.metric=loss", "trainer=bf16"),
        ("lr_scale=2", "optimizer=schedule_free"),
        ("optimizer=schedule_free", "optimizer=adam"),
    ],
)
def test_rerun_equals_the_command_with_the_change(made, change):
    train(*made.split(), "trainer.stop_after_steps=1")
    cli("rerun", "outputs/run", change, "name=again")
    kept = [one for one in made.split() if one != "trainer.amp=fp16"]
    again, direct = SavedRun(Path("outputs/again")), train(*kept, change, name="direct")
    assert_same_run(again, direct)
    assert again.checkpoint()["config"] | {"name": ""} == direct.checkpoint()["config"] | {"name": ""}


def test_rerun_takes_the_saved_settings_not_the_first_command():
    train(f"data.root={photo_folder('a, b (1)')}", "optimizer.lr=0.3", base=PHOTOS)
    cli("resume", "outputs/run", "trainer.epochs=3", "allow_changes=true")
    cli("rerun", "outputs/run", "optimizer=adam,sgd", "model=mlp", "name=again")
    for name, lr in [("adam", 0.002), ("sgd", 0.05)]:
        config = runner.Run(f"outputs/again/optimizer={name}").config
        assert (config["trainer"]["epochs"], config["optimizer"]["lr"], config["model"]["widths"]) == (
            3,
            lr,
            [256, 128],
        )


def test_rerun_of_a_detector_a_sweep_a_released_run_and_own_code(shallow_resnets):
    trained("trainer.stop_after_steps=1", base=TINY_DETECTOR)
    cli("rerun", "outputs/run", "model=maskrcnn_resnet18", "trainer.stop_after_steps=1", "name=masks")
    assert runner.Run("outputs/masks").config["monitor"]["metric"] == "val/segm_AP"

    cli("-m", *SHORT, "seed=0,1", "name=sweep")
    cli("rerun", "outputs/sweep", "optimizer=sgd,adam", "name=wider")
    assert len(jobs("outputs/wider")) == 4

    shutil.copytree(ROOT / "tests/fixtures/format-1/detector", "old/detector")
    cli("rerun", "old/detector", "trainer.stop_after_steps=1", "name=again")
    assert runner.Run("old/again").config["model"] == runner.Run("old/detector").config["model"]

    first = train(base=own(), name="own")
    assert "--trust" in refused("rerun", first.path)
    cli("rerun", first.path, "--trust", "name=own again")
    assert_same_run(SavedRun(Path("outputs/own again")), first)


def test_a_two_key_sweep_fits_a_terminal_of_80_columns():
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    places = [(name, smoothing) for name in ("adamw_amsgrad", "schedule_free") for smoothing in (0, 0.1)]
    runs = [
        record(name, seed, 0.5 + index / 10 + seed**index / 100, **{"task.label_smoothing": smoothing})
        for index, (name, smoothing) in enumerate(places)
        for seed in range(3)
    ]
    plain = os.environ | {"TERM": "dumb", "COLUMNS": "80"}
    with open(device, "w", closefd=False) as terminal:
        command = [sys.executable, "-m", "runner", "compare", save(runs)]
        assert ForkedPython(command, plain, terminal, terminal).wait() == 0
    os.set_blocking(screen, False)
    lines = os.read(screen, 2**16).decode().splitlines()
    assert max(map(len, lines)) <= 80 and sum(line.startswith("schedule_free ") for line in lines) >= 5


def test_a_run_without_weights_still_opens_with_its_history():
    run = trained()
    shutil.rmtree(run.path / "checkpoints")  # as a sweep does to a trial that it prunes
    loaded = runner.load(run.path)
    assert [row["step"] for row in loaded.history] == [4, 8] and loaded.summary["step"] == 8
    with pytest.raises(runner.UserError, match="no checkpoint"):
        loaded.predict("photo.jpg")
