"""`ls`, `rerun` and notes."""

import os
import pty
import shutil
import subprocess
import sys
import termios
from pathlib import Path

import pytest

import runner
from support import ROOT, TINY, TINY_DETECTOR, SavedRun, assert_same_run, cli, refused, train
from support.data import PHOTOS, photo_folder
from support.parts import own
from support.wandb_server import offline_run

NOTES = "it's ${not} a list, <b>[x]</b> = 5% \\o/"


def test_notes_stay_as_typed_and_change_nothing():
    run = train(f"notes={NOTES}", "logger=wandb", "trainer.stop_after_steps=1")
    assert offline_run(run.path)["config"]["notes"] == NOTES == runner.Run(run.path).config["notes"]
    assert "Changed" not in cli("resume", run.path, "logger=none").text and NOTES in cli("ls").out
    cli("-m", *TINY, "seed=0,1", f"notes={NOTES}", "name=sweep")
    assert "Training" not in cli("resume", "outputs/sweep").text
    assert "${not} a list, &lt;b&gt;[x]" in Path("outputs/sweep/report.html").read_text()


def test_ls_lists_runs_and_sweeps_newest_first():
    assert cli("ls", "--json").json == []
    first = train("seed=3", name="first")
    cli("-m", *TINY, "optimizer=sgd,adam", "name=sweep")
    train("trainer.stop_after_steps=1", "notes=later", name="deep/last")
    last, sweep, run = cli("ls", "--json").json
    assert (Path(last["folder"]).name, last["status"], last["score"], last["notes"]) == (
        "last",
        "paused",
        None,
        "later",
    )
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


def test_rerun_of_a_detector_a_sweep_a_released_run_and_own_code():
    train("trainer.stop_after_steps=1", base=TINY_DETECTOR, name="boxes")
    cli("rerun", "outputs/boxes", "model=maskrcnn_resnet18", "trainer.stop_after_steps=1", "name=masks")
    assert runner.Run("outputs/masks").config["monitor"]["metric"] == "val/segm_AP"

    cli("-m", *TINY, "seed=0,1", "name=sweep")
    assert cli("rerun", "outputs/sweep", "optimizer=sgd,adam", "name=wider").text.count("Training") == 4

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
    arguments = (
        "-m",
        *TINY,
        "optimizer=adamw_amsgrad,schedule_free",
        "task.label_smoothing=0,0.1",
        "seed=0,1",
        "name=s",
    )
    cli(*arguments)
    plain = os.environ | {"TERM": "dumb", "COLUMNS": "80"}
    subprocess.run([sys.executable, "-m", "runner", "compare", "outputs/s"], stdout=device, env=plain, check=True)
    os.set_blocking(screen, False)
    lines = os.read(screen, 2**16).decode().splitlines()
    assert max(map(len, lines)) <= 80 and sum(line.startswith("schedule_free ") for line in lines) >= 5
