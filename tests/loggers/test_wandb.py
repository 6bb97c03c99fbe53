import os
import shlex
import signal
from pathlib import Path

from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import TINY, TINY_DETECTOR, Process, SavedRun, assert_same_run, cli, rows_logged, train
from support.data import coco_document, write_coco
from support.parts import own
from support.wandb_server import give_up_soon, offline_run

RUN = Path("outputs/run")
ONLINE = (*TINY, "logger=wandb", "name=run", "trainer.log_every_steps=1")


def test_an_offline_run_holds_the_whole_record_beside_tensorboard():
    run = train(
        "logger=[wandb,tensorboard]",
        "trainer=fp16",
        "optimizer=adam+amsgrad",
        "trainer.log_every_steps=${trainer.epochs}",
    )
    logged = offline_run(run.path)
    assert [{k: v for k, v in row.items() if not k.startswith(("_", "perf/"))} for row in logged["history"]] == run.rows
    assert {
        "train/loss",
        "train/grad_norm",
        "train/loss_scale",
        "train/skipped_steps",
        "lr/default",
        "val/best",
    } <= set(run.rows[-1])
    assert (
        logged["config"]["trainer"]["log_every_steps"] == 2
        and logged["config"]["choices"]["optimizer"] == "adam_amsgrad"
    )
    assert logged["config"]["resolved"]["monitor"]["metric"] == "val/top1"
    assert logged["summary"]["score"] == run.column("val/top1")[-1]
    assert logged["run_id"] == run.meta["wandb"]["id"] and logged["summary"]["status"] == "finished"
    assert run.text.count(" sync outputs/run") == 1
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == run.column("step")


def test_a_job_that_fails_in_set_up_still_has_its_run():
    cli("-m", *own(), "logger=wandb", "+model.fail=false,true", "name=study", code=1)
    runs = [offline_run(f"outputs/study/model.fail={value}") for value in ("false", "true")]
    assert [(run["summary"]["status"], run["exit"]["exit_code"], run["config"]["model"]["fail"]) for run in runs] == [
        ("finished", 0, False),
        ("failed", 1, True),
    ]


def test_drawn_predictions_reach_wandb_at_one_size():
    document = coco_document()
    document["images"][1]["height"] = 100
    for split, seed in [("train", 0), ("val", 9)]:
        write_coco(f"set/{split}/_annotations.coco.json", document, f"set/{split}", seed)
    run = train("logger=wandb", "logger.wandb.images=true", base=("data=coco", "data.root=set", *TINY_DETECTOR[5:]))
    drawn, sent = (
        [Image.open(file).size for file in run.path.glob(pattern)]
        for pattern in ("pictures/*.jpg", "wandb/offline-run-*/files/media/images/**/*.jpg")
    )
    assert (len(drawn), len(set(drawn)), len(sent), len(set(sent))) == (3, 2, 3, 1)


def test_a_broken_logger_does_not_cost_the_run(monkeypatch):
    monkeypatch.setattr("runner.loggers.tensorboard.TensorBoardLogger.log", lambda *arguments: 1 / 0)
    run = train("logger=tensorboard")
    assert run.summary["status"] == "finished" and run.text.count("logger failed") == 1


def test_online_a_resumed_run_keeps_its_id_and_no_credential_is_saved(server):
    Process(*ONLINE, "trainer.stop_after_steps=2", "logger.wandb.mode=offline").finish()
    Process(*ONLINE, "trainer.stop_after_steps=3").finish()
    Process("resume", RUN).finish()
    run_id = SavedRun(RUN).meta["wandb"]["id"]
    assert list(server.runs) == [run_id] and server.steps(run_id) == list(range(1, 9))
    assert server.config(run_id)["optimizer"]["lr"] == server.config(run_id)["lr"] == 0.05
    assert "up to date" in Process("sync", RUN).finish()
    assert not [file for file in RUN.rglob("*") if file.is_file() and server.key.encode() in file.read_bytes()]


def test_the_printed_sync_command_uploads_an_offline_run(server):
    text = Process(*ONLINE, "logger.wandb.mode=offline", "name=two words").finish()
    assert not server.runs
    Process(*shlex.split(text.partition("To upload later: ")[2].splitlines()[0])[3:]).finish()
    run_id = SavedRun(Path("outputs/two words")).meta["wandb"]["id"]
    assert server.steps(run_id) == list(range(1, 9)) and server.runs[run_id]["summary"]["status"] == "finished"


def test_sync_replaces_a_run_that_was_killed_once_and_only_once(server):
    arguments = (*own(), "logger=wandb", "name=run", "trainer.log_every_steps=1", "trainer.epochs=4")
    Path("slow").touch()
    process = Process(*arguments)
    process.until(lambda: rows_logged(RUN) >= 6)
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    (sent,) = server.runs.values()
    sent["history"] = [{"step": step + 1, "_step": step} for step in range(6)]  # the client sends only now and then
    Path("slow").unlink()
    assert " sync outputs/run" in Process(*arguments).finish()
    old = SavedRun(RUN).meta["wandb"]["id"]
    assert ["can delete" in Process("sync", RUN).finish() for _ in range(2)] == [True, False]
    state = SavedRun(RUN).meta["wandb"]
    assert state["replaces"] == [old] and set(server.runs) == {old, state["id"]}
    assert server.steps(state["id"]) == list(range(1, 17))


def test_a_server_that_dies_midway_loses_nothing(server):
    arguments = (*own(), "trainer.log_every_steps=1")
    Path("slow").touch()
    process = Process(*arguments, "logger=wandb", "name=run", before=give_up_soon)
    process.until(lambda: rows_logged(RUN) >= 1)
    server.dead = True
    Path("slow").unlink()
    assert process.wait(timeout=90) == 0 and " sync outputs/run" in process.text  # unbounded, it waits for minutes
    assert_same_run(SavedRun(RUN), train(base=arguments, name="whole"))
    server.dead = False
    Process("sync", RUN).finish()
    assert server.steps(SavedRun(RUN).meta["wandb"]["id"]) == list(range(1, 9))


def test_a_sweep_tries_a_dead_server_once(server):
    server.dead = True
    assert Process("-m", *ONLINE, "seed=0,1").finish().count("the server does not answer") == 2
    assert sum(b"__typename" in request for request in server.requests_while_dead) == 1
    assert "does not answer" in Process("sync", RUN).finish(1)
