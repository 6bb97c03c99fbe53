import errno
import math
import multiprocessing
import os
import random
import shlex
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

from support import (
    TINY,
    TINY_DETECTOR,
    Process,
    SavedRun,
    alive,
    assert_same_run,
    cli,
    refused,
    rows_logged,
    train,
    trained,
    wait_for,
)
from support.data import PHOTOS, photo_folder, picture
from support.formats import states_at_each_write
from support.parts import own

EVERYTHING = (
    "data.augment=strong",
    "data.crop_padding=1",
    "task.mixup_alpha=0.5",
    "task.cutmix_alpha=1",
    "model.dropout=0.3",
    "trainer.accumulate=2",
    "trainer.ema_decay=0.9",
    "trainer.log_every_steps=3",
    "trainer.epochs=3",
    "monitor.patience=2",
)
RUN = Path("outputs/run")


@pytest.mark.parametrize(
    "case",
    [
        "sampler=epoch trainer.amp=fp16 optimizer=sgd trainer.initial_loss_scale=1e6",
        "sampler=stream trainer.amp=bf16 optimizer=adamw",
        "sampler=epoch_subset sampler.subset_size=40 optimizer=adam_amsgrad",
        "sampler=stream_subset sampler.subset_size=37 trainer.amp=fp16 optimizer=adamw_amsgrad",
        "sampler=balanced optimizer=adam",
        "sampler=repeat_factor lr_scale=1e-9 trainer.epochs=9",
    ],
)
def test_paused_again_and_again_equals_unbroken(case):
    whole = train(*EVERYTHING, *case.split(), name="whole")
    assert train(*EVERYTHING, *case.split(), "trainer.stop_after_steps=1").summary["status"] == "paused"
    for steps in (2, 3):
        cli("resume", RUN, f"trainer.stop_after_steps={steps}")
    cli("resume", RUN)
    assert_same_run(SavedRun(RUN), whole)
    assert [entry["step"] for entry in SavedRun(RUN).meta["resumes"]] == [1, 3, 6]


@pytest.mark.parametrize(
    "case", ["model.detector=maskrcnn trainer=bf16 sampler.group_by_aspect=true", "trainer=fp16 sampler=stream"]
)
def test_a_detector_resumes_exactly_with_other_workers(case):
    overrides = (*case.split(), "data.augment=strong", "trainer.ema_decay=0.5", "trainer.initial_loss_scale=64")
    train(*overrides, "trainer.stop_after_steps=3", base=TINY_DETECTOR)
    assert_same_run(
        train(*overrides, "data.workers=1", base=TINY_DETECTOR), train(*overrides, base=TINY_DETECTOR, name="whole")
    )


@pytest.mark.parametrize("base", [(*TINY, *EVERYTHING, "trainer=fp16"), TINY_DETECTOR], ids=["classifier", "detector"])
def test_killed_at_random_moments(base):
    """RUNNER_TEST_KILLS=20 is the long form."""
    kills, draw = int(os.environ.get("RUNNER_TEST_KILLS", 3)), random.Random(0)
    overrides = (
        *base,
        f"trainer.max_steps={4 * kills + 4}",
        "monitor.patience=null",
        "trainer.log_every_steps=1",
        "trainer.checkpoint_every_steps=2",
    )
    whole = train(base=overrides, name="whole")
    for kill in range(kills):
        process = Process(*overrides, "name=run", f"data.workers={kill % 2}")
        process.until(lambda kill=kill: rows_logged(RUN) > 4 * kill)
        if kill % 2:  # inside a save, where one can be caught
            deadline = time.monotonic() + 0.1
            while not any(RUN.glob("checkpoints/.*.part")) and time.monotonic() < deadline:
                pass
        else:
            time.sleep(draw.uniform(0, whole.summary["perf"]["seconds"] / whole.summary["step"]))
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
    assert_same_run(train(base=overrides), whole)
    assert len(SavedRun(RUN).meta["resumes"]) >= kills - 1


TESTED = "data.test={_target_:support.parts.Points,size:9}"


def test_killed_between_any_two_writes():
    command = (*own(val=9), TESTED, "monitor.metric=loss", "trainer.checkpoint_every_steps=3", "trainer.max_steps=6")
    states = states_at_each_write(RUN, lambda: train(base=command))
    whole = SavedRun(RUN.rename("whole"))
    assert len(states) > 15
    for state in states:
        shutil.copytree(state, RUN)
        assert_same_run(train(base=command), whole)
        shutil.rmtree(RUN)
        if (last := state / "checkpoints/last.pt").exists():
            last.write_bytes(last.read_bytes()[:500])
            shutil.copytree(state, RUN)
            assert_same_run(train(base=command), whole)
            shutil.rmtree(RUN)


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[: len(raw) // 2], lambda raw: b"", lambda raw: raw.replace(b"grad_norm", b"grad_nory")]
)
def test_a_damaged_checkpoint_falls_back_and_says_so(damage):
    trained("trainer.stop_after_steps=6")
    last = RUN / "checkpoints/last.pt"
    last.write_bytes(damage(last.read_bytes()))
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "tra')
    run = train()
    assert "last.previous.pt" in run.text and [resume["step"] for resume in run.meta["resumes"]] == [4]
    assert_same_run(run, trained(name="whole"))


def test_with_no_good_checkpoint_nothing_is_touched():
    before = trained("trainer.stop_after_steps=6").rows
    for file in RUN.glob("checkpoints/last*.pt"):
        file.write_bytes(b"x")
    assert "last.previous.pt" in refused(*TINY, "name=run") and SavedRun(RUN).rows == before


def test_a_worse_epoch_after_a_resume_leaves_the_best_alone():
    overrides = ("monitor.metric=loss", "monitor.mode=max")
    train(*overrides, "trainer.stop_after_steps=5", base=own())
    best = (RUN / "checkpoints/best.pt").read_bytes()
    assert (
        train(*overrides, base=own()).summary["best"]["step"] == 4
        and (RUN / "checkpoints/best.pt").read_bytes() == best
    )


def test_a_changed_setting_is_refused_or_recorded():
    train("scheduler=constant", "trainer.stop_after_steps=2")
    assert "optimizer.lr: 0.05 -> 0.01" in refused("resume", RUN, "optimizer.lr=0.01")
    assert "init_from" in refused("resume", RUN, "data.batch_size=8", "allow_changes=true")
    cli("resume", RUN, "trainer.log_every_steps=1", "trainer.stop_after_steps=1")
    cli("resume", RUN, "optimizer.lr=0.01", "param_groups.no_decay=[head]", "trainer.amp=fp16", "allow_changes=true")
    run = SavedRun(RUN)
    assert run.column("lr/default") == [0.05] + [0.01] * 5
    assert {"key": "optimizer.lr", "old": 0.05, "new": 0.01, "step": 3} in run.meta["changes"]
    assert "allow_changes=true" in refused("resume", RUN, "optimizer.lr=0.02")  # the permission was not carried over


def test_a_finished_run_trains_nothing_until_it_is_extended_or_restarted():
    overrides = (TESTED,)
    rows = train(*overrides, base=own()).rows
    again = train(*overrides, base=own())
    assert not again.meta["resumes"] and "Warning" not in again.text
    longer = train(*overrides, "trainer.epochs=3", "allow_changes=true", base=own())
    assert [row["step"] for row in longer.rows if "test/top1" in row] == [12]
    assert train(*overrides, "restart=true", base=own()).rows == rows
    assert SavedRun(next(Path("outputs").glob("run.old-*"))).summary["step"] == 12


def test_moved_data_is_fine_and_changed_data_is_not():
    train(f"data.root={photo_folder('set')}", "trainer.stop_after_steps=1", base=PHOTOS)
    Path("set").rename("moved")
    cli("resume", RUN, "data.root=moved", "trainer.stop_after_steps=1")
    extra = picture("moved/train/red/new.jpg")
    assert "data fingerprint (train)" in refused("resume", RUN)
    extra.unlink()
    cli("resume", RUN)
    picture("moved/val/red/0.jpg", seed=99)
    assert "data fingerprint (val)" in refused("resume", RUN)


def test_a_time_limit_pauses():
    run = train("trainer.stop_after_minutes=1e-6")
    assert run.summary["status"] == "paused"
    cli(*shlex.split(run.text.partition("To continue: ")[2].splitlines()[0])[3:])
    assert_same_run(run, trained(name="whole"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_the_whole_group_saves_and_leaves_nothing_behind(number):
    overrides = (*own(noisy=True), "trainer.epochs=9", "trainer.log_every_steps=1", "trainer.eval_every_epochs=9")
    whole = train(base=overrides, name="whole")
    Path("slow").touch()
    process = Process(*overrides, "name=run", "data.workers=2", "logger=wandb")
    process.until(lambda: rows_logged(RUN) >= 2)
    helpers = process.descendants()
    assert len(helpers) >= 3 and "is locked" in refused(*overrides, "name=run")
    os.killpg(process.pid, number)
    assert "resume outputs/run --trust" in process.finish(128 + number)
    wait_for(lambda: not any(map(alive, helpers)), timeout=3)
    run = SavedRun(RUN)
    assert run.summary["status"] == "interrupted" and run.checkpoint()["step"] == run.rows[-1]["step"]
    Path("slow").unlink()
    assert_same_run(train(base=overrides), whole)


def test_a_second_ctrl_c_exits_at_once():
    Path("slow").touch()
    process = Process(*own(train=480), "name=run", "data.batch_size=120", "trainer.accumulate=120")
    process.until(lambda: (RUN / "summary.json").exists())
    time.sleep(0.5)
    os.kill(process.pid, signal.SIGINT)
    process.until(lambda: "Ctrl-C" in process.text)
    os.kill(process.pid, signal.SIGINT)
    assert process.wait() == 130 and not (RUN / "checkpoints").exists()


def test_a_signal_does_not_wait_for_an_evaluation():
    Path("interrupt-evaluation").touch()
    base = (*own(), "trainer.channels_last=false")  # or the trial of the layout would get the signal
    run = train(base=base, code=128 + signal.SIGTERM)
    assert run.checkpoint()["step"] == 4 and not rows_logged(RUN)
    assert_same_run(train(base=base), train(base=base, name="whole"))


def small_disk():
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))


def test_a_full_disk_names_the_path_and_loses_nothing():
    trained("trainer.stop_after_steps=2")
    saved = (RUN / "checkpoints/last.pt").read_bytes()
    text = Process("resume", RUN, before=small_disk).finish(1)
    assert "No space left" in text and "checkpoints/last.pt" in text and "Traceback" not in text
    assert (RUN / "checkpoints/last.pt").read_bytes() == saved and not list(RUN.glob("checkpoints/.*"))
    assert_same_run(train(), trained(name="whole"))


def test_a_read_only_folder_names_the_path(monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    trained("trainer.stop_after_steps=2")
    monkeypatch.setattr(os, "fsync", refuse)
    assert "outputs/run/summary.json: Read-only" in train(code=1).text


def test_running_out_of_memory_names_the_remedy():
    Path("exhaust").touch()
    run = train(base=own(), code=1)
    assert "trainer.accumulate" in run.text and run.summary["status"] == "failed"


def test_a_dead_loader_worker_loses_nothing():
    overrides = (*own(noisy=True, fatal=5), "trainer.epochs=6")
    Path("die").touch()
    assert "loader process died" in Process(*overrides, "name=run", "data.workers=1").finish(1)
    Path("die").unlink()
    assert_same_run(train(base=overrides), train(base=overrides, name="whole"))


def test_a_worker_that_dies_while_it_hands_a_batch_over_is_named(monkeypatch):
    others = set(multiprocessing.active_children())

    def hang_up(handle):
        for worker in set(multiprocessing.active_children()) - others:
            threading.Timer(0.2, worker.kill).start()  # its socket closes before its death shows
        raise ConnectionResetError

    monkeypatch.setattr("multiprocessing.resource_sharer.DupFd.detach", hang_up)
    assert "loader process died" in cli(*own(), "data.workers=1", code=1).text


def test_optimizer_state_of_another_layout_is_restrided():
    train("optimizer=adamw", "trainer.channels_last=false", "trainer.stop_after_steps=3")
    cli("resume", RUN, "trainer.channels_last=true", "allow_changes=true")
    whole = train("optimizer=adamw", name="whole")
    assert (SavedRun(RUN).weights["features.4.weight"] - whole.weights["features.4.weight"]).abs().max() < 1e-5


@pytest.mark.parametrize("change", ["seed=1", "monitor.metric=loss"])
def test_a_finished_run_is_never_relabelled(change):
    summary = trained().summary
    assert change.partition("=")[0] in refused("resume", RUN, change, "allow_changes=true")
    assert SavedRun(RUN).summary == summary


def test_deleted_checkpoints_cost_no_history():
    rows = trained().rows
    for file in RUN.glob("checkpoints/last*"):
        file.unlink()
    assert (
        "init_from" in refused("resume", RUN, "trainer.epochs=3", "allow_changes=true") and SavedRun(RUN).rows == rows
    )


def test_a_trainer_option_on_resume_changes_only_what_it_sets():
    trained("trainer.stop_after_steps=2")
    cli("resume", RUN, "trainer=bf16", "allow_changes=true")
    meta = SavedRun(RUN).meta
    assert [change["key"] for change in meta["changes"]] == ["trainer.amp"] and meta["choices"]["trainer"] == "bf16"


@pytest.mark.parametrize(
    "change", ["data.image_size=24", "data.eval_size=20", "data.eval_crop=0.5", "trainer.eval_amp=bf16"]
)
def test_a_change_to_evaluation_chooses_the_best_anew(change):
    photo_folder("set", [("train", 4), ("val", 2), ("test", 2)])
    # Maximising the loss makes the first evaluation the best.
    train("data.root=set", "monitor.metric=loss", "monitor.mode=max", "optimizer=adamw", base=PHOTOS)
    assert change.partition("=")[0] in cli("resume", RUN, change, "trainer.epochs=4", "allow_changes=true").text
    run = SavedRun(RUN)
    tested = cli("eval", RUN, "--split", "test", "--json").json["metrics"]
    assert run.summary["best"]["step"] > 6 and tested.items() <= run.summary["metrics"].items()


def test_changes_that_the_weights_cannot_take_are_refused():
    run = train("data=image_folder", f"data.root={photo_folder('set')}", "model=mlp", base=PHOTOS)
    summary, longer = run.summary, ("resume", RUN, "trainer.epochs=4", "allow_changes=true")
    assert "data.channels" in refused(*longer, "data.channels=1")
    assert "data.image_size" in refused(*longer, "data.image_size=24") and run.summary == summary


def test_killed_at_any_write_while_a_finished_run_is_lengthened():
    short = (*own(val=9), TESTED, "trainer.epochs=1")
    longer = (*short, "trainer.epochs=2", "allow_changes=true")
    train(base=short)
    states = states_at_each_write(RUN, lambda: train(base=longer))
    whole = SavedRun(RUN.rename("whole"))
    for state in states[:8]:
        shutil.copytree(state, RUN)
        assert_same_run(train(base=longer), whole)
        shutil.rmtree(RUN)


def test_another_monitored_metric_brings_its_own_mode():
    trained("trainer.stop_after_steps=2")
    cli("resume", RUN, "monitor.metric=loss", "allow_changes=true")
    run = SavedRun(RUN)
    assert run.summary["best"]["value"] == min(run.column("val/loss")) < max(run.column("val/loss"))


def test_a_jump_of_the_lr_is_said():
    trained()
    # The eighth step of a cosine over 8 steps, and over 16.
    jump = (1 + math.cos(math.pi * 7 / 16)) / (1 + math.cos(math.pi * 7 / 8))
    assert f"{jump:.1f}-fold" in cli("resume", RUN, "trainer.epochs=4", "allow_changes=true").text
    train("scheduler=constant", "restart=true")
    assert "Warning" not in cli("resume", RUN, "trainer.epochs=4", "lr_scale=0.1", "allow_changes=true").text
