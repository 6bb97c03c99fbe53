"""Against a server that refuses, forgets and stalls."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from runner.loggers import wandb_client, wandb_model
from runner.loggers.wandb_labels import peak_lr
from runner.loggers.wandb_logger import WandbLogger
from runner.storage.directory import RunDirectory
from support import ROOT, TINY, TINY_DETECTOR, Process, SavedRun, cli, refused, rows_logged, train
from support.formats import as_format_1
from support.parts import own
from support.wandb_server import count_once, give_up_soon

RUN = Path("outputs/run")
ONLINE = (*TINY, "logger=wandb", "name=run", "trainer.log_every_steps=1")
OFFLINE = (*ONLINE, "logger.wandb.mode=offline")
IMAGES = "logger.wandb.images=true"
STEPS = list(range(1, 9))


def state(path=RUN):
    return SavedRun(path).meta["wandb"]


def test_a_refused_history_is_not_called_delivered(server):
    server.refuses_history = True
    assert "has 0 of the 8 rows" in Process(*ONLINE, before=count_once).finish() and not state()["uploaded"]["clean"]
    assert "has 0 of the 8 rows" in Process("sync", RUN, before=count_once).finish(1)
    server.refuses_history = False
    Process("sync", RUN).finish()
    assert server.steps(state()["id"]) == STEPS and state()["uploaded"]["clean"] and len(server.runs) == 1


@pytest.mark.parametrize("how", ["deleted", "moved"])
def test_a_run_that_is_gone_is_replaced_whole(server, how):
    def lose():
        if how == "deleted":
            server.delete(state()["id"])
        else:
            server.runs[state()["id"]]["project"] = "elsewhere"

    Process(*ONLINE, "trainer.stop_after_steps=3").finish()
    lose()
    assert "Warning" not in Process(*ONLINE).finish() and server.steps(state()["id"]) == STEPS
    lose()
    assert "replacement" in Process("sync", RUN).finish()
    assert server.steps(state()["id"]) == STEPS and len(state()["replaces"]) == 2


def test_a_receipt_of_the_first_version_is_checked_too(server):
    Process(*ONLINE).finish()
    as_format_1(RUN, revision=0)
    meta = SavedRun(RUN).meta
    del meta["wandb"]["uploaded"]["lines"]
    (RUN / "meta.json").write_text(json.dumps(meta))
    assert "up to date" in Process("sync", RUN).finish()
    del server.runs[state()["id"]]["history"][5:]
    assert "replacement" in Process("sync", RUN).finish() and server.steps(state()["id"]) == STEPS


def test_rate_limits_are_waited_out(server):
    server.rate_limits = 2
    assert "offline" not in Process("-m", *ONLINE, "seed=0,1").finish()
    assert [server.steps(run) for run in server.runs] == [STEPS, STEPS]
    server.rate_limits = 1
    Process("sync", RUN / "seed=0", "--force").finish()
    assert len(server.runs) == 3 and server.steps(state(RUN / "seed=0")["id"]) == STEPS


def note_the_waits():
    """Writes down how long the logger takes to start and to close."""

    def timed(method):
        @functools.wraps(method)
        def call(*arguments, **options):
            start = time.monotonic()
            method(*arguments, **options)
            with open("waits", "a") as file:
                print(time.monotonic() - start, file=file)

        return call

    wandb_client.client_settings()  # This starts the client's own process, which a busy machine can take long over.
    WandbLogger.__init__, WandbLogger.close = timed(WandbLogger.__init__), timed(WandbLogger.close)


@pytest.mark.parametrize("request_word", ["viewer", "upsertBucket", "file_stream"])
def test_a_server_that_stalls_costs_less_than_thirty_seconds(server, request_word):
    server.hangs_on = request_word
    assert "sync outputs/run" in Process(*ONLINE, before=note_the_waits).finish()
    start, close = map(float, Path("waits").read_text().split())
    assert start + close < 30


def open_a_run_of_ones_own():
    import wandb

    wandb.init(id="mine", project="other")


def test_a_proxy_and_an_open_run_leave_it_online(server, monkeypatch):
    monkeypatch.setenv("WANDB_HTTP_PROXY", server.url)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    assert "is offline" not in Process(*ONLINE, before=open_a_run_of_ones_own).finish()
    assert server.steps(state()["id"]) == STEPS and state()["uploaded"]["clean"] and not server.steps("mine")


def test_variables_survive_the_shell_and_sync_mends_them(server, monkeypatch):
    variables = {
        "ENTITY": "laab",
        "RUN_GROUP": "g" * 129,
        "TAGS": "a,b",
        "NAME": "mine",
        "JOB_TYPE": "j",
        "NOTES": "why",
    }
    with monkeypatch.context() as shell:
        for name, value in variables.items():
            shell.setenv(f"WANDB_{name}", value)
        Process(*OFFLINE, "trainer.stop_after_steps=2").finish()
    Process(*OFFLINE).finish()
    text = Process("sync", RUN).finish(1)
    assert "entity laab not found" in text and "logger.wandb.entity=" in text
    assert "logger.wandb.entity?" in refused("sync", RUN, "logger.wandb.entiti=lab")
    Process("sync", RUN, "logger.wandb.entity=lab").finish()
    (run,) = server.runs.values()
    assert [run[key] for key in ("entity", "tags", "displayName", "jobType", "notes")] == [
        "lab",
        ["a", "b"],
        "mine",
        "j",
        "why",
    ]
    assert run["groupName"].startswith("g" * 100) and "up to date" in Process("sync", RUN).finish()
    Process("sync", RUN, "logger.wandb.project=paper", "logger.wandb.tags=[c]").finish()
    run = server.runs[state()["id"]]
    assert (run["entity"], run["project"], run["tags"], server.steps(state()["id"])) == ("lab", "paper", ["c"], STEPS)


def wait_for_the_model_alone():
    give_up_soon()
    wandb_model._SECONDS_STALLED, wandb_model._SECONDS_BETWEEN_LINES = 60, 1


def test_the_best_checkpoint_goes_up_once(server):
    options = ("logger.wandb.log_model=true", "logger.wandb.name=mine", "logger.wandb.job_type=train", "notes=why")
    Process(*ONLINE, *options, "trainer.stop_after_steps=5").finish()
    assert not server.artifacts
    server.pauses = {"best.pt": 5}  # That is longer than the run may wait for all else.
    text = Process(*ONLINE, *options, before=wait_for_the_model_alone).finish()
    assert "Warning" not in text and " of 0.0 MB" in text
    assert "up to date" in Process("sync", RUN).finish()
    (artifact,), (run,) = (
        [one for one in server.artifacts if one["artifactTypeName"] != "run_table"],
        server.runs.values(),
    )
    assert artifact["committed"] and artifact["artifactTypeName"] == "model"
    assert server.uploads["/upload/best.pt"] == (RUN / "checkpoints/best.pt").read_bytes()
    assert (run["displayName"], run["jobType"], run["notes"]) == ("mine", "train", "why")
    assert run["exit_code"] == 0 and server.steps(state()["id"]) == STEPS


def test_a_real_agent_runs_the_example(server):
    example = yaml.safe_load((ROOT / "examples/wandb_sweep.yaml").read_text())
    values = {"optimizer": "adamw", "lr_scale": 0.5, "trainer.epochs": 2}
    assert values.keys() == example["parameters"].keys()
    values |= {"model": {"widths": [8, 8]}, "trainer.max_steps": None, "trainer.stop_after_steps": 3, "name": "run"}
    values |= {"trainer.steps_per_epoch": 4, "trainer.log_every_steps": 1, "logger.wandb.project": "ignored"}
    arguments = {key: {"value": value} for key, value in values.items()}
    server.agent_commands = [
        {"type": "run", "run_id": "chosen", "program": str(ROOT / example["program"]), "args": arguments}
    ]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    agent = subprocess.run(
        [sys.executable, "-m", "wandb", "agent", "--count=1", "lab/search/sweep1"],
        env={k: v for k, v in os.environ.items() if k != "WANDB_SERVICE"} | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert "Paused at step 3" in agent.stdout + agent.stderr
    Process("resume", RUN).finish()
    run = server.runs["chosen"]
    assert list(server.runs) == [state()["id"]] and server.steps("chosen") == STEPS
    assert (run["entity"], run["project"], run["sweep"], state()["project"]) == ("lab", "search", "sweep1", "search")
    config = {key: entry["value"] for key, entry in json.loads(run["config"]).items()}
    assert (config["optimizer"], config["optimizer._target_"], config["model.depth"]) == (
        "adamw",
        "torch.optim.AdamW",
        1,
    )
    assert example["metric"]["name"] in run["summary"]


@pytest.mark.parametrize(
    "variables",
    [{"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "chosen"}, {"SM_TRAINING_ENV": "{}", "TRAINING_JOB_NAME": "job"}],
)
def test_each_job_has_its_own_run_where_the_client_would_choose_the_id(server, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Process("-m", *ONLINE, "seed=0,1", "trainer.stop_after_steps=3").finish()
    Process("resume", RUN).finish()
    ids = [state(RUN / f"seed={seed}")["id"] for seed in (0, 1)]
    assert list(server.runs) == ids and [server.steps(one) for one in ids] == [STEPS, STEPS]


def fill_the_disk_for_pictures():
    import wandb

    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    wandb.Image = fail


def test_a_history_that_a_picture_cut_short_is_not_called_delivered(server):
    options = ("logger=wandb", "name=run", "trainer.epochs=2", "trainer.log_every_steps=1", IMAGES)
    Process(*TINY_DETECTOR, *options, before=fill_the_disk_for_pictures).finish()
    assert not state()["uploaded"]["clean"] and "digest" not in state()["uploaded"]


def test_each_job_gives_the_true_reason_for_being_offline(server, monkeypatch):
    text = Process("-m", *ONLINE, "seed=0,1", "logger.wandb.entity=laab").finish()
    assert sum("is offline" in line and "laab not found" in line for line in text.splitlines()) == 2
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert "WANDB_MODE=offline forbids" in Process(*ONLINE, "name=other", "logger.wandb.mode=online").finish()


def test_after_a_stalled_upload_the_run_ends_properly_and_keeps_its_model(server):
    server.hangs_on, job = "/upload/best.pt", RUN / "run"
    command = ("-m", *ONLINE, "logger.wandb.log_model=true", "trainer.keep=none", "logger.wandb.dashboard=false")
    assert "lacks the model" in Process(*command, before=give_up_soon).finish()
    (run,) = server.runs.values()
    assert run["exit_code"] == 0 and run["summary"]["status"] == "finished" and server.steps(state(job)["id"]) == STEPS
    assert not (RUN / ".wandb-unreachable").exists()
    server.hangs_on = None
    Process("sync", RUN).finish()
    assert server.uploads["/upload/best.pt"] == (job / "checkpoints/best.pt").read_bytes() and not server.views
    cli(*command)
    assert not list(job.glob("checkpoints/*.pt"))


def test_a_run_that_is_told_to_stop_is_marked_as_pre_empted(server):
    Path("slow").touch()
    process = Process(*own(), "logger=wandb", "name=run", "trainer.log_every_steps=1")
    process.until(lambda: rows_logged(RUN) >= 1)
    os.kill(process.pid, signal.SIGTERM)
    process.finish(143)
    (run,) = server.runs.values()
    assert run["preempting"] and run["exit_code"] != 0


def forget_the_original(copy):
    """As if the copy lay on another machine."""
    meta = SavedRun(copy).meta
    meta["wandb"]["home"] = "/nowhere"
    (copy / "meta.json").write_text(json.dumps(meta))


def test_each_copy_of_a_folder_gets_a_run_of_its_own(server):
    Process(*ONLINE, "trainer.stop_after_steps=3").finish()
    first, near, far = state()["id"], RUN.with_name("near"), RUN.with_name("far")
    shutil.copytree(RUN, near)
    forget_the_original(shutil.copytree(RUN, far))
    Process("resume", near, "lr_scale=2", "allow_changes=true").finish()
    Process("resume", moved := RUN.rename("outputs/moved")).finish()
    cli("resume", far, "logger=none", "lr_scale=3", "allow_changes=true")
    text = Process("sync", far).finish()
    assert "a run of its own" in text and "delete" not in text and state(moved)["id"] == first
    assert server.runs[state(near)["id"]]["displayName"] == "near"
    assert len(server.runs) == 3 and not any(state(folder).get("replaces") for folder in (near, far))
    for folder, lr in [(moved, 0.05), (near, 0.1), (far, 0.15)]:
        sent = server.runs[state(folder)["id"]]["history"]
        assert [row["train/loss"] for row in sent] == SavedRun(folder).column("train/loss")
        assert server.config(state(folder)["id"])["lr"] == lr


def test_the_lr_is_the_peak_of_a_schedule_of_ones_own():
    Path("halved.py").write_text("def factor(step, total_steps):\n    return 0.5 if step == 2 else 0.1\n")
    Path("conf/scheduler").mkdir(parents=True)
    Path("conf/scheduler/halved.yaml").write_text("_target_: halved.factor")
    run = train("--config-dir=conf", "scheduler=halved", "lr_scale=4", "trainer.log_every_steps=1")
    assert peak_lr(RunDirectory(run.path)) == 0.1


@pytest.mark.parametrize(
    "commands", [[(*ONLINE, IMAGES)], [(*OFFLINE, IMAGES), ("sync", RUN)], [ONLINE, ("sync", RUN, IMAGES)]]
)
def test_the_mistakes_arrive_as_a_table_of_images(server, commands):
    for command in commands:
        assert "Warning" not in Process(*command).finish()
    (run,), (table,) = server.runs.values(), [json.loads(v) for k, v in server.uploads.items() if "table.json" in k]
    assert run["summary"]["val/mistakes"]["nrows"] == len(table["data"]) == 16
    assert table["columns"] == ["image", "file", "mistake"] and table["data"][0][2].startswith("labelled ")
    assert server.uploads[f"/upload/{table['data'][0][0]['path']}"].startswith(b"\xff\xd8")
